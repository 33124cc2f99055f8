"""A task's model as methods call it: a pure function of its parameters, on each example's own head."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import conditioning
from .layers import Layer, LayerHook, hook_layers
from .model import Model, get_model
from .task import Task

#: Any pytree of arrays: parameters, gradients or a method's state.
Tree = Any


class Batch(NamedTuple):
    """Examples on the device: prepared inputs (n, ...), labels (n,) and each one's stage (n,)."""

    x: jax.Array
    y: jax.Array
    stage: jax.Array

    def take(self, indices: Any) -> "Batch":
        return Batch(*(column[indices] for column in self))


class StoredBatch(Batch):
    """Examples whose inputs are as the task stores them. Training prepares and augments them at each step."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["state", "conditioning", "statistics", "key", "wrap_layer"],
    meta_fields=["model", "for_kernel"],
    drop_fields=["on_update"],
)
@dataclasses.dataclass(frozen=True)
class Network:
    """`net(params, batch)` gives logits (n, classes), each example on the head of its own stage.

    In evaluation mode no output depends on the rest of its batch.
    """

    model: Model
    #: The model's variables other than its parameters, such as running statistics.
    state: Tree
    #: Prepared inputs for `conditioning`, or None if no batch norm layer needs them.
    conditioning: jax.Array | None = None
    #: The conditioning set's statistics, if they are held constant.
    statistics: Tree = None
    for_kernel: bool = False
    #: These three are set in training mode only: the model's random key, the method's layer hook, and a function
    #: that receives the state after each forward pass.
    key: jax.Array | None = None
    wrap_layer: jax.tree_util.Partial | None = None
    on_update: Callable[[Tree], None] | None = None

    @property
    def task(self) -> Task:
        return self.model.task

    def __call__(self, params: Tree, batch: Batch, hook: LayerHook | None = None) -> jax.Array:
        """Logits (n, classes). `hook(layer, x, call)`, if given, wraps the call of each weighted layer."""
        return self.select_own_heads(self.compute_head_logits(params, batch, hook), batch)

    def compute_head_logits(self, params: Tree, batch: Batch, hook: LayerHook | None = None) -> jax.Array:
        """Return the logits of every head, (n, heads, classes). Unless the task is `multi_head`, there is one."""
        model, state, is_training = self.model, self.state, self.key is not None
        key = jax.random.key(0) if self.key is None else self.key
        apply = functools.partial(
            model.adapter.apply, key=key, is_training=is_training, for_kernel=self.for_kernel
        )
        with contextlib.ExitStack() as stack:
            if model.conditioned_paths:
                state = state | {"batch_stats": self._compute_statistics(params)}
                stack.enter_context(
                    conditioning.condition_layers(model.conditioned_paths, is_recording=False)
                )
            if hook or self.wrap_layer:
                stack.enter_context(hook_layers(functools.partial(self._call_hooks, hook)))
            if self.for_kernel and model.adapter.stream_names:
                # Noise that stays on in evaluation must not depend on an example's index in the batch.
                logits = jax.vmap(lambda x: apply(params, state, x[None])[0][0])(batch.x)
            else:
                logits, state = apply(params, state, batch.x)
        if self.on_update and model.updated_collections:
            self.on_update(self._select_updates(state))
        return logits.reshape(len(logits), -1, self.task.classes)

    def select_own_heads(self, head_logits: jax.Array, batch: Batch) -> jax.Array:
        if not self.task.multi_head:
            return head_logits[:, 0]
        own_head = batch.stage[:, None] == jnp.arange(self.task.stages)
        return jnp.where(own_head[:, :, None], head_logits, 0).sum(axis=1)

    def in_evaluation_mode(self) -> "Network":
        return dataclasses.replace(self, key=None, wrap_layer=None, on_update=None)

    def frozen(self, params: Tree) -> "Network":
        """The task's `kernel_network` in evaluation mode, with all statistics held at their values under `params`.

        Kernels and per-example gradients use it, so that each example has a Jacobian of its own.
        """
        statistics = (
            jax.lax.stop_gradient(self._compute_statistics(params)) if self.model.conditioned_paths else None
        )
        return dataclasses.replace(
            self.in_evaluation_mode(), conditioning=None, statistics=statistics, for_kernel=True
        )

    def get_features(self, params: Tree, batch: Batch) -> jax.Array:
        """Return the input of the last layer, of shape `model.feature_shape`."""
        inputs = []

        def record_input(layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any]) -> Any:
            inputs.append(x)
            return call(x)

        self(params, batch, record_input)
        return inputs[-1]

    def _call_hooks(
        self, hook: LayerHook | None, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any]
    ) -> Any:
        inner = (lambda x: hook(layer, x, call)) if hook else call
        return self.wrap_layer(layer, x, inner) if self.wrap_layer else inner(x)

    def _compute_statistics(self, params: Tree) -> Tree:
        if self.conditioning is None:
            return self.statistics
        model = self.model
        state = self.state | {
            "batch_stats": conditioning.add_slots(self.state["batch_stats"], model.slot_count)
        }
        with conditioning.condition_layers(model.conditioned_paths, is_recording=True):
            _, state = model.adapter.apply(
                params, state, self.conditioning, jax.random.key(0), is_training=False
            )
        return conditioning.add_slots(state["batch_stats"], model.slot_count)

    def _select_updates(self, state: Tree) -> Tree:
        if self.model.conditioned_paths:
            state = state | {"batch_stats": conditioning.remove_slots(state["batch_stats"])}
        updated = self.state | {name: state[name] for name in self.model.updated_collections}
        return jax.tree.map(
            lambda old, new: jax.lax.stop_gradient(new).astype(old.dtype), self.state, updated
        )


@jax.jit(static_argnums=0)
def prepare_inputs(model: Model, x: jax.Array) -> jax.Array:
    return model.prepare(x)


def init_network(task: Task, key: jax.Array, seed: int, examples: Any) -> tuple[Network, Tree]:
    """Return the task's network and its initial parameters. The stored `examples` are the conditioning set."""
    model = get_model(task, examples.shape[1:], examples.dtype)
    x = prepare_inputs(model, examples)
    params, state = model.adapter.init(key, seed, x)
    return Network(model, state, x if model.conditioned_paths else None), params
