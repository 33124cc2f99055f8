"""Loading `Task.pretrained` into a model's parameters and state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from ..interface.network import Network, Tree
from ..utils.errors import InputError


def load_pretrained(net: Network, params: Tree, pretrained: Mapping[str, Any]) -> tuple[Network, Tree]:
    """An array's path may start with its collection, as in Linen's variables, or leave the collection out."""
    if not pretrained:
        return net, params
    entries, structure = jax.tree.flatten_with_path({**net.state, "params": params})
    leaves = [leaf for _, leaf in entries]
    # A partitioned parameter is boxed, which adds an attribute to its path.
    paths = [tuple(str(part.key) for part in path if hasattr(part, "key")) for path, _ in entries]
    indices = {path[1:]: index for index, path in sorted(enumerate(paths), key=lambda e: e[1][0] == "params")}
    indices = {path: index for index, path in enumerate(paths)} | indices
    for path, weights in flatten_dict(pretrained).items():
        index = indices.get(tuple(map(str, path)))
        if index is None or leaves[index].shape != weights.shape:
            raise InputError(
                f"the network has no parameter {'/'.join(map(str, path))} of shape {weights.shape}"
            )
        leaves[index] = jax.device_put(np.asarray(weights, leaves[index].dtype))
    variables = jax.tree.unflatten(structure, leaves)
    params = variables.pop("params")
    return dataclasses.replace(net, state=variables), params
