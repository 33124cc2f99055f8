"""Batch norm that is always in training mode takes its statistics from a fixed conditioning set.

No output then depends on the rest of its batch (Chen et al., Appendix 3.2). The layer runs its own code twice: on the
conditioning set with momentum 0, which leaves that set's statistics in `batch_stats`, and then on the batch with those
as its running averages. Passing them as variables makes this work under `nn.scan` and `nn.remat`, and keeps their
gradient. A layer that is called several times has one slot for each call.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .layers import intercept_calls

CONDITIONING_SIZE = 20
_STATISTICS = ("mean", "var")


def uses_batch_statistics(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether this call of a Linen or NNX `BatchNorm` is in training mode."""
    flag = args[1] if len(args) > 1 else kwargs.get("use_running_average")
    flag = module.use_running_average if flag is None else flag
    # `modes` supplies a missing flag.
    return flag is not None and not flag


def add_slots(batch_stats: Any, slot_count: int) -> Any:
    """Give each layer a call counter, and `slot_count` slots for each of its statistics unless it has them."""

    def extend(layer: Mapping[str, Any]) -> Any:
        slots = {f"{name}_slots": jnp.zeros((*layer[name].shape, slot_count)) for name in _STATISTICS}
        return {**slots, **layer, "call_count": jnp.zeros(layer["mean"].shape, jnp.int32)}

    return _map_layers(extend, batch_stats)


def remove_slots(batch_stats: Any) -> Any:
    added = {"call_count", *(f"{name}_slots" for name in _STATISTICS)}
    return _map_layers(lambda layer: {name: layer[name] for name in layer.keys() - added}, batch_stats)


def count_calls(batch_stats: Any) -> jax.Array:
    """Return the most calls that a layer has had since `add_slots`."""
    return jnp.stack(jax.tree.leaves(_map_layers(lambda layer: layer["call_count"].max(), batch_stats))).max()


def condition_layers(
    paths: Collection[tuple[str, ...]], is_recording: bool
) -> contextlib.AbstractContextManager[None]:
    """Make the batch norm layers at `paths` write their statistics to their slots, or else read them."""

    def intercept(call: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(layer, nn.BatchNorm) or layer.path not in paths:
            return call(*args, **kwargs)
        stats = dict(layer.variables["batch_stats"])
        is_slot = stats["call_count"][..., None] == jnp.arange(stats["mean_slots"].shape[-1])
        layer.put_variable("batch_stats", "call_count", stats["call_count"] + 1)
        if not is_recording:
            for name in _STATISTICS:
                value = jnp.where(is_slot, stats[f"{name}_slots"], 0).sum(axis=-1)
                layer.put_variable("batch_stats", name, value.astype(stats[name].dtype))
            with _override_field(layer, "use_running_average", True):
                return call(args[0] if args else kwargs["x"])
        with _override_field(layer, "momentum", 0.0):
            outputs = call(*args, **kwargs)
        for name in _STATISTICS:
            value = layer.get_variable("batch_stats", name)[..., None]
            layer.put_variable(
                "batch_stats", f"{name}_slots", jnp.where(is_slot, value, stats[f"{name}_slots"])
            )
        return outputs

    return intercept_calls(intercept, trace_id=("conditioning", is_recording))


def _map_layers(function: Callable[[Mapping[str, Any]], Any], batch_stats: Any) -> Any:
    def is_layer(node: Any) -> bool:
        return isinstance(node, Mapping) and all(hasattr(node.get(name), "shape") for name in _STATISTICS)

    return jax.tree.map(
        lambda node: function(node) if is_layer(node) else node, batch_stats, is_leaf=is_layer
    )


@contextlib.contextmanager
def _override_field(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    object.__setattr__(module, name, value)
    try:
        yield
    finally:
        object.__setattr__(module, name, original)
