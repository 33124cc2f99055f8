"""The gradient of a method's loss plus penalty on one batch, accumulated over micro-batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ..interface.combination import list_penalty_terms
from ..interface.layers import Layer
from ..interface.method import Method, Step
from ..interface.network import Batch, Tree
from .sharding import constrain_sharding

#: Selects the model's key from the step's. The indices from 0 select those of the layer hook.
_MODEL_KEY_INDEX = 2**31 - 1


class Objective(NamedTuple):
    gradient: Tree
    #: The loss and the penalty, (2,).
    terms: jax.Array
    #: `Network.state` after the batch's forward pass.
    model_state: Tree


def prepare_step(method: Method, step: Step, on_update: Callable[[Tree], None] | None = None) -> Step:
    """Return `step` with its network in training mode, and with no cached logits."""
    hook = jax.tree_util.Partial(_wrap_layer, method, step.key) if method.overrides("wrap_layer") else None
    key = jax.random.fold_in(step.key, _MODEL_KEY_INDEX)
    training_net = dataclasses.replace(step.net, key=key, wrap_layer=hook, on_update=on_update)
    return dataclasses.replace(step, training_net=training_net, _cache=[])


def differentiate_objective(method: Method, step: Step, penalized: bool = True) -> Objective:
    task, batch_size = step.net.task, len(step.batch.y)

    def differentiate(batch: Batch, key: jax.Array, model_state: Tree, is_first: bool) -> Objective:
        fraction = len(batch.y) / batch_size
        net, batch = (
            dataclasses.replace(step.net, state=model_state),
            constrain_sharding(task, batch, "examples"),
        )

        def get_weight(part: Method) -> float:
            return penalized * (fraction if part.penalty_averages_batch else is_first)

        def compute_objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Tree]]:
            micro_step = dataclasses.replace(step, net=net, params=params, batch=batch, key=key)
            terms, new_state = _compute_terms(method, micro_step, get_weight)
            loss, penalty = fraction * terms[0], terms[1]
            return loss + penalty, (jnp.stack([loss, penalty]), new_state)

        gradient, (terms, new_state) = jax.grad(compute_objective, has_aux=True)(step.params)
        return Objective(gradient, terms, new_state)

    size = min(task.micro_batch_size or batch_size, batch_size)
    total = differentiate(step.batch.take(slice(size)), step.key, step.net.state, is_first=True)
    if size == batch_size:
        return total

    def accumulate(total: Objective, part: tuple[Batch, jax.Array]) -> tuple[Objective, None]:
        result = differentiate(*part, total.model_state, is_first=False)
        return Objective(*jax.tree.map(jnp.add, total[:2], result[:2]), result.model_state), None  # type: ignore[call-arg]

    part_count, remainder = divmod(batch_size, size)
    keys = jax.random.split(step.key, part_count)
    middle = step.batch.take(slice(size, part_count * size))
    stacked = jax.tree.map(lambda column: column.reshape(part_count - 1, size, *column.shape[1:]), middle)
    total, _ = jax.lax.scan(accumulate, total, (stacked, keys[1:]))
    return accumulate(total, (step.batch.take(slice(-remainder, None)), keys[0]))[0] if remainder else total


def _compute_terms(
    method: Method, step: Step, get_weight: Callable[[Method], float]
) -> tuple[tuple[Any, Any], Tree]:
    """Return (loss, weighted penalty), and the model's state after the last forward pass in training mode."""
    states, trace = [], core.get_opaque_trace_state()

    def record_state(state: Tree) -> None:
        # A value from inside the method's own `vmap` or `grad` cannot leave it.
        if core.get_opaque_trace_state() == trace:
            states.append(state)

    step = prepare_step(method, step, record_state)
    # The penalty is computed first, so that `logits_on` can share the batch's forward pass.
    penalty: Any = 0.0
    for part, part_step in list_penalty_terms(method, step):
        if weight := get_weight(part):
            if jnp.shape(term := part.penalty(part_step)) != ():
                raise TypeError(f"penalty must return a scalar, got shape {jnp.shape(term)}")
            penalty += weight * term
    training_net = step.training_net or step.net
    loss = method.loss(dataclasses.replace(step, net=training_net))
    if step.net.model.updated_collections and not states:
        training_net(step.params, step.batch)
    return (loss, penalty), states[-1] if states else step.net.state


def _wrap_layer(
    method: Method, key: jax.Array, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any]
) -> Any:
    return method.wrap_layer(layer, x, call, jax.random.fold_in(key, layer.call_index))
