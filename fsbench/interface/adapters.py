"""A Linen or NNX module as a pure function of parameters, state, inputs, a key and a training flag."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors

from ..kernels.backend import Program
from ..utils.errors import InputError
from .layers import intercept_calls
from .modes import call_in_mode, call_nnx_module, list_flags, make_mode_interceptor, switch_linen_module
from .task import Task


class LinenAdapter:
    """The state is the collections other than "params"."""

    def __init__(self, task: Task) -> None:
        self.task = task
        #: The random streams that the model draws from. `init` and `apply` discover them.
        self.stream_names: list[str] = []
        self.has_flags = False
        self._init = Program(self._init_variables)

    def init(self, key: jax.Array, seed: int, x: jax.Array) -> tuple[Any, Any]:
        variables = dict(self._init(key, x))
        return variables.pop("params", {}), variables

    def apply(
        self,
        params: Any,
        state: Any,
        x: jax.Array,
        key: jax.Array,
        is_training: bool,
        for_kernel: bool = False,
    ) -> tuple[Any, Any]:
        module, rngs = self._get_module(is_training, for_kernel), self._split_key(key)

        def apply_with(rngs: dict[str, jax.Array]) -> Any:
            apply = functools.partial(
                module.apply, {"params": params, **state}, rngs=rngs, mutable=list(state)
            )
            with self._switch_mode(is_training):
                return call_in_mode(module, apply, x, is_training)

        # Some models enable dropout whenever they get its stream.
        if not is_training:
            with contextlib.suppress(errors.InvalidRngError):
                return apply_with({name: key for name, key in rngs.items() if name != "dropout"})
        return apply_with(rngs)

    def get_shapes(self, x: jax.ShapeDtypeStruct) -> tuple[Any, Any]:
        variables = dict(self._init.jitted.eval_shape(jax.eval_shape(jax.random.key, 0), x))
        return variables.pop("params", {}), variables

    def _init_variables(self, key: jax.Array, x: jax.Array) -> Any:
        # Training mode reaches every layer, and draws from every stream.
        module = self._get_module(is_training=True)
        while True:
            rngs, known_count = self._split_key(key) | {"params": key}, len(self.stream_names)
            with self._switch_mode(True), self._record_streams():
                try:
                    variables = call_in_mode(module, functools.partial(module.init, rngs), x, True)
                except errors.InvalidRngError:
                    if len(self.stream_names) == known_count:
                        raise
            if len(self.stream_names) == known_count:
                return variables

    def _get_module(self, is_training: bool, for_kernel: bool = False) -> nn.Module:
        written = self.task.kernel_network() if for_kernel else self.task.network()
        module = switch_linen_module(written, is_training)
        self.has_flags |= module is not written or bool(list_flags(module))
        return module

    def _split_key(self, key: jax.Array) -> dict[str, jax.Array]:
        names = dict.fromkeys(["dropout", "default", *self.stream_names])
        return {name: jax.random.fold_in(key, index) for index, name in enumerate(names)}

    def _switch_mode(self, is_training: bool) -> contextlib.AbstractContextManager[None]:
        interceptor = make_mode_interceptor(is_training, lambda: setattr(self, "has_flags", True))
        return intercept_calls(interceptor, trace_id=is_training if self.has_flags else None)

    @contextlib.contextmanager
    def _record_streams(self) -> Iterator[None]:
        """Linen has no list of a model's streams. Parameters draw their keys without this method."""
        make_rng = nn.Module.make_rng

        def record_stream(module: nn.Module, name: str = "params") -> Any:
            self.stream_names += [name] * (name not in self.stream_names)
            return make_rng(module, name)

        with _replace_attribute(nn.Module, "make_rng", record_stream):
            yield


class NnxAdapter:
    """The parameters and the state are nested dicts of arrays. Random streams are reset from the key at each call."""

    has_flags = True

    def __init__(self, task: Task, module: Any) -> None:
        self.task, self._nnx = task, sys.modules["flax.nnx"]
        is_same = type(task).kernel_network is Task.kernel_network
        self._graphs = [self._split(m)[:2] for m in (module, module if is_same else task.kernel_network())]
        self._shapes = jax.eval_shape(lambda: self._split(module)[2:])
        self.stream_names = [str(path) for path, _ in jax.tree.leaves_with_path(self._graphs[0][1])]

    def init(self, key: jax.Array, seed: int, x: jax.Array) -> tuple[Any, Any]:
        """`network()` fixes its own `nnx.Rngs`. Seed 0 gets that model, and other seeds redraw its random weights."""
        draw_key = self._nnx.RngStream.__call__

        def draw_for_seed(stream: Any) -> jax.Array:
            return (
                jax.random.fold_in(draw_key(stream), jax.random.key_data(key)[0])
                if seed
                else draw_key(stream)
            )

        with _replace_attribute(self._nnx.RngStream, "__call__", draw_for_seed):
            return jax.tree.map(jnp.asarray, self._split(self.task.network())[2:])

    def apply(
        self,
        params: Any,
        state: Any,
        x: jax.Array,
        key: jax.Array,
        is_training: bool,
        for_kernel: bool = False,
    ) -> tuple[Any, Any]:
        graph, streams = self._graphs[for_kernel]
        leaves, structure = jax.tree.flatten(streams)
        # The leaves are keys, or counts of the keys drawn.
        leaves = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jnp.zeros_like(leaf)
            for index, leaf in enumerate(leaves)
        ]
        module = self._nnx.merge(
            graph, params, state["variables"], jax.tree.unflatten(structure, leaves), copy=True
        )
        with intercept_calls(make_mode_interceptor(is_training, lambda: None)):
            outputs = call_nnx_module(module, x, is_training)
        return outputs, self._split(module)[3]

    def get_shapes(self, x: jax.ShapeDtypeStruct) -> tuple[Any, Any]:
        return self._shapes

    def _split(self, module: Any) -> tuple[Any, Any, Any, Any]:
        graph, *parts = self._nnx.split(module, self._nnx.RngState, self._nnx.Param, ...)
        streams, params, variables = map(self._nnx.to_pure_dict, parts)
        return graph, streams, params, {"variables": variables}


def make_adapter(task: Task) -> LinenAdapter | NnxAdapter:
    module, nnx = task.network(), sys.modules.get("flax.nnx")
    if isinstance(module, nn.Module):
        return LinenAdapter(task)
    if nnx and isinstance(module, nnx.Module):
        return NnxAdapter(task, module)
    raise InputError(f"network() must return an instance of a Linen or NNX module, got {module!r}")


@contextlib.contextmanager
def _replace_attribute(cls: type, name: str, value: Any) -> Iterator[None]:
    original = getattr(cls, name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        setattr(cls, name, original)
