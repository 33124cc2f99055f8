"""Dividing each batch of a `data_parallel` task among the local devices."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..interface.network import Tree
from ..interface.task import Task


def replicate_tree(task: Task, tree: Tree) -> Tree:
    """Copy `tree` to every device that takes part in training."""
    sharding = _get_sharding(task)
    return jax.device_put(tree, sharding) if sharding else tree


def constrain_sharding(task: Task, tree: Tree, *axes: str) -> Tree:
    sharding = _get_sharding(task, *axes)
    return jax.lax.with_sharding_constraint(tree, sharding) if sharding else tree


def _get_sharding(task: Task, *axes: str) -> NamedSharding | None:
    if not task.data_parallel or jax.local_device_count() == 1:
        return None
    return NamedSharding(Mesh(jax.local_devices(), ("examples",)), PartitionSpec(*axes))
