"""The compiled training loop, shared by every method and task."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..interface.method import Method, Step, Update
from ..interface.model import Model
from ..interface.network import Batch, Network, Tree
from ..kernels.backend import Program, get_backend
from .objective import Objective, differentiate_objective, prepare_step
from .optimizer import OptimizerBuilder
from .sharding import constrain_sharding

#: A power of 2, as is the interval between the points of a curve.
_STOP_INTERVAL = 128
#: A larger model saturates a device by itself.
MAX_SMALL_PARAMETER_COUNT = 2_000_000


class Carry(NamedTuple):
    params: Tree
    state: Tree
    optimizer_state: Tree
    #: The collections of `Network.state` that training updates.
    model_state: Tree


class Plan(NamedTuple):
    """The inputs that are constant during one call of `Stage.fit`."""

    source: Batch
    example_count: Any
    step_count: Any
    method_key: jax.Array
    augment_key: jax.Array
    optimizer: OptimizerBuilder = OptimizerBuilder()
    #: Diagnostics are computed once in this many steps, and at the last step.
    point_interval: Any = 1


def get_stop_interval(net: Network) -> int:
    """Return the steps between the points at which the host may read the parameters, without slowing the loop."""
    is_convolutional = any(leaf.ndim > 2 for leaf in jax.tree.leaves(net.model.params))
    has_slow_steps = net.task.micro_batch_size or (is_convolutional and not get_backend().loops_convolutions)
    return 1 if has_slow_steps else _STOP_INTERVAL


def get_steps_per_call(net: Network, example_count: int) -> int:
    """Return the most steps in one call to the device: a small model's whole stage, if the backend allows that."""
    interval, task = get_stop_interval(net), net.task
    if interval == 1 or net.model.parameter_count > MAX_SMALL_PARAMETER_COUNT:
        return interval
    step_count = max(task.epochs * math.ceil(example_count / task.batch_size), 1)
    return min(interval * math.ceil(step_count / interval), get_backend().max_steps_per_call)


@jax.jit
def init_carry(
    method: Method, net: Network, params: Tree, state: Tree, builder: OptimizerBuilder, step_count: Any
) -> Carry:
    optimizer_state = builder.build(method, net.model, step_count).init(params)
    return Carry(
        params, state, optimizer_state, {name: net.state[name] for name in net.model.updated_collections}
    )


def _load_batch(net: Network, plan: Plan, indices: jax.Array, count: jax.Array, raw_inputs: bool) -> Batch:
    batch = plan.source.take(indices)
    if not raw_inputs:
        return batch
    key = jax.random.fold_in(plan.augment_key, count)
    return batch._replace(x=net.task.augment(net.model.prepare(batch.x), key))


def _build_step(
    method: Method, net: Network, plan: Plan, carry: Carry, batch: Batch, count: jax.Array
) -> Step:
    net = dataclasses.replace(net, state=net.state | carry.model_state)
    key = jax.random.fold_in(plan.method_key, count)
    return prepare_step(method, Step(net, carry.params, carry.state, batch, key, count, plan.example_count))


@jax.jit(static_argnames="raw_inputs")
def _compute_diagnostics(
    method: Method, net: Network, plan: Plan, carry: Carry, indices: Any, count: Any, raw_inputs: bool
) -> dict[str, jax.Array]:
    batch = _load_batch(net, plan, indices, count, raw_inputs)
    diagnostics = method.get_diagnostics(_build_step(method, net, plan, carry, batch, count))
    if not isinstance(diagnostics, Mapping):
        raise TypeError(f"get_diagnostics must return a dict of scalars, got {type(diagnostics).__name__}")
    for name, value in diagnostics.items():
        is_real = isinstance(value, jax.Array | np.ndarray | np.generic | float | int) and jnp.isrealobj(
            value
        )
        if not (isinstance(name, str) and is_real and jnp.shape(value) == ()):
            actual = f"{name!r}: {jax.typeof(value) if is_real else type(value).__name__}"
            raise TypeError(f"get_diagnostics must return real scalars with str names, got {actual}")
    return {name: jnp.asarray(value, float) for name, value in diagnostics.items()}


def list_diagnostic_names(
    method: Method, net: Network, plan: Plan, carry: Carry, batch_size: int, raw_inputs: bool
) -> list[str]:
    """Return the names of the diagnostics, in the order of their columns in the result of `train_steps`."""
    if not method.overrides("get_diagnostics"):
        return []
    indices = np.zeros(batch_size, np.int32)
    return sorted(_compute_diagnostics.eval_shape(method, net, plan, carry, indices, np.int32(0), raw_inputs))


def _take_step(
    method: Method, net: Network, plan: Plan, carry: Carry, batch: Batch, count: jax.Array
) -> tuple[Carry, jax.Array]:
    step = _build_step(method, net, plan, carry, batch, count)
    result = differentiate_objective(method, step)

    def evaluate_at(params: Tree = step.params, batch: Batch = batch) -> Objective:
        if params is step.params and batch is step.batch:
            return result
        return differentiate_objective(method, dataclasses.replace(step, params=params, batch=batch))

    def compute_gradient_at(*args: Any, **kwargs: Any) -> Tree:
        return _zero_frozen_leaves(net.model, evaluate_at(*args, **kwargs).gradient)

    gradient = method.compute_gradient(step, compute_gradient_at)
    gradient = method.transform_gradient(_zero_frozen_leaves(net.model, gradient))
    optimizer = plan.optimizer.build(method, net.model, plan.step_count)
    extra_args = plan.optimizer.get_extra_args(
        result.terms.sum(), result.gradient, lambda p: evaluate_at(p).terms.sum()
    )
    change, optimizer_state = optimizer.update(gradient, carry.optimizer_state, carry.params, **extra_args)
    if method.overrides("build_optimizer"):
        change = _zero_frozen_leaves(net.model, change)
    model_state = {name: result.model_state[name] for name in carry.model_state}
    # XLA merges this second gradient with the first, so it adds little cost.
    update = Update(
        change, lambda: differentiate_objective(method, step, penalized=False).gradient, model_state
    )
    carry = Carry(
        optax.apply_updates(carry.params, change),
        method.after_step(step, update),
        optimizer_state,
        model_state,
    )
    return constrain_sharding(net.task, carry), result.terms


def _zero_frozen_leaves(model: Model, gradient: Tree) -> Tree:
    """A method's penalty or weight decay must not move the parameters that the model freezes with `stop_gradient`."""

    def zero_leaves(tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, model.frozen_leaves, strict=True)
        return jax.tree.unflatten(
            structure, [jnp.zeros_like(leaf) if is_frozen else leaf for leaf, is_frozen in pairs]
        )

    return model.map_params(zero_leaves, gradient) if any(model.frozen_leaves) else gradient


@partial(Program, static_argnames="raw_inputs")
def train_steps(
    method: Method,
    net: Network,
    plan: Plan,
    carry: Carry,
    indices: jax.Array,
    first_step: jax.Array,
    stop_step: jax.Array,
    *,
    raw_inputs: bool,
) -> tuple[Carry, jax.Array]:
    """Take one step for each row of `indices` (T, B), from `first_step` up to `stop_step`.

    If `raw_inputs`, each batch is prepared and augmented first.
    Returns the new carry and each step's loss, penalty and D diagnostics, (T, 2 + D). Diagnostics are NaN
    except at the steps that `plan.point_interval` selects.
    """
    names = list_diagnostic_names(method, net, plan, carry, indices.shape[1], raw_inputs)

    def sample_diagnostics(carry: Carry, row: jax.Array | int) -> jax.Array:
        def stack_values() -> jax.Array:
            values = _compute_diagnostics(method, net, plan, carry, indices[row], count, raw_inputs)
            return jnp.stack([values[name] for name in names])

        count = first_step + row
        is_point = ((count + 1) % plan.point_interval == 0) | (count + 1 == plan.step_count)
        return jax.lax.cond(is_point, stack_values, lambda: jnp.full(len(names), jnp.nan, float))

    def advance(row: jax.Array | int, loop_state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        batch = _load_batch(net, plan, indices[row], first_step + row, raw_inputs)
        carry, terms = _take_step(method, net, plan, loop_state[0], batch, first_step + row)
        if names:
            terms = jnp.concatenate([terms, sample_diagnostics(loop_state[0], row)])
        return carry, loop_state[1].at[row].set(terms)

    start = carry, jnp.zeros((len(indices), 2 + len(names)))
    if len(indices) == 1:
        return advance(0, start)
    return jax.lax.fori_loop(0, stop_step - first_step, advance, start)


def infer_carry(
    method: Method, net: Network, plan: Plan, batch_size: int, raw_inputs: bool, carry: Carry, completed: int
) -> Carry:
    """Return the shapes and dtypes of `carry` after `completed` steps.

    They may differ from the initial ones: a step can promote a weak type, such as that of a state of `0`.
    """
    indices = np.zeros((get_stop_interval(net), batch_size), np.int32)
    for _ in range(0, completed, len(indices)):
        previous = jax.tree.flatten(jax.tree.map(jax.typeof, carry))
        carry, _ = train_steps.jitted.eval_shape(
            method, net, plan, carry, indices, np.int32(0), np.int32(0), raw_inputs=raw_inputs
        )
        if jax.tree.flatten(jax.tree.map(jax.typeof, carry)) == previous:
            break
    return carry
