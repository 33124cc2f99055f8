"""Intercepting the calls of a model's layers, alike in Linen and NNX. A layer always runs its own code."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax

LayerKind = Literal["dense", "convolution", "embedding", "recurrent", "normalization"]
#: The kinds that a method's hook receives. Attention consists of dense layers.
WEIGHTED_KINDS = ("dense", "convolution", "embedding", "recurrent")
#: The names of the classes of each kind, in `flax.linen` or `flax.nnx`.
_CLASS_NAMES: dict[LayerKind, tuple[str, ...]] = {
    "dense": ("Dense", "DenseGeneral", "Einsum", "Linear", "LinearGeneral", "LoRA", "LoRALinear"),
    "convolution": ("Conv", "ConvLocal", "ConvTranspose"),
    "embedding": ("Embed",),
    "recurrent": ("RNNCellBase", "SimpleCell", "GRUCell", "LSTMCell", "OptimizedLSTMCell"),
    "normalization": ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"),
}
#: `intercept(call, module, args, kwargs)` stands in for `call(*args, **kwargs)`.
Interceptor = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
_NNX_INTERCEPTORS: ContextVar[tuple[Interceptor, ...]] = ContextVar("nnx_interceptors", default=())
# A jitted submodule whose trace is cached would not call its layers again. This is part of that cache's key.
_TRACE_ID = jax.make_user_context(None)


class Layer(NamedTuple):
    """One call of a layer."""

    #: The Linen or NNX module.
    module: Any
    kind: LayerKind
    #: The number of layer calls before this one. Inside a `scan`, all iterations have the same number.
    call_index: int
    #: Whether it is the model's first layer, whose input is the data.
    is_first: bool

    @property
    def is_affine(self) -> bool:
        """Whether it is one of Flax's own dense or convolution layers, and not a subclass."""
        is_flax = type(self.module).__module__ in ("flax.linen.linear", "flax.nnx.nn.linear")
        return is_flax and self.kind != "embedding"

    def get_params(self) -> Any:
        """Return the parameters as the layer receives them, after any wrapper such as weight normalization."""
        if isinstance(self.module, nn.Module):
            return self.module.variables.get("params", {})
        return sys.modules["flax.nnx"].state(self.module)

    def apply(self, params: Any, x: jax.Array) -> Any:
        """Call a copy of the layer that has other values for `get_params()`."""
        if isinstance(self.module, nn.Module):
            return self.module.clone(parent=None).apply({"params": params}, x)
        nnx = sys.modules["flax.nnx"]
        return nnx.merge(nnx.graphdef(self.module), params)(x)


#: `hook(layer, x, call)` stands in for `call(x)`, which runs the layer on the input `x`.
LayerHook = Callable[[Layer, jax.Array, Callable[[jax.Array], Any]], Any]


@contextlib.contextmanager
def intercept_calls(intercept: Interceptor, trace_id: object = None) -> Iterator[None]:
    """Intercept the calls of all Linen modules and of NNX's layers. Equal `trace_id`s may share a trace."""

    def intercept_linen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_call = context.method_name == "__call__"
        return intercept(call, context.module, args, kwargs) if is_call else call(*args, **kwargs)

    # A model cannot hold NNX modules unless NNX is imported, which takes time.
    if "flax.nnx" in sys.modules:
        _patch_nnx_layers()
    token = _NNX_INTERCEPTORS.set((*_NNX_INTERCEPTORS.get(), intercept))
    trace_id = _TRACE_ID.value if trace_id is None else (_TRACE_ID.value, trace_id)
    try:
        with nn.intercept_methods(intercept_linen), _TRACE_ID(trace_id):
            yield
    finally:
        _NNX_INTERCEPTORS.reset(token)


def hook_layers(
    hook: LayerHook, kinds: Collection[str] = WEIGHTED_KINDS
) -> contextlib.AbstractContextManager[None]:
    """Route the calls of layers through `hook`. The layers inside a layer, as in a recurrent cell, are not hooked."""
    call_indices, is_inside_layer = itertools.count(), False
    first_layer: list[Any] = []

    def intercept(
        call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        nonlocal is_inside_layer
        if is_inside_layer or (kind := get_layer_kind(module)) is None or kind not in kinds:
            return call(*args, **kwargs)
        # A Linen transformation traces copies of a layer, which have its path.
        identity = module.path if isinstance(module, nn.Module) and module.scope else id(module)
        first_layer[:] = first_layer or [identity]
        layer = Layer(module, kind, next(call_indices), identity == first_layer[0])
        position, is_inside_layer = int(kind == "recurrent"), True
        try:
            if len(args) > position:
                return hook(
                    layer,
                    args[position],
                    lambda x: call(*args[:position], x, *args[position + 1 :], **kwargs),
                )
            name = "inputs" if "inputs" in kwargs else "x"
            return hook(layer, kwargs[name], lambda x: call(*args, **kwargs | {name: x}))
        finally:
            is_inside_layer = False

    return intercept_calls(intercept, trace_id=object())


def get_layer_kind(module: Any) -> LayerKind | None:
    names = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("flax.")}
    return next((kind for kind, class_names in _CLASS_NAMES.items() if names.intersection(class_names)), None)


@functools.cache
def _patch_nnx_layers() -> None:
    """NNX has no interceptors. Outside `intercept_calls`, the patched methods behave as before."""
    nnx = sys.modules["flax.nnx"]

    def patch(cls: type) -> None:
        original = cls.__call__

        @functools.wraps(original)
        def call_layer(module: Any, *args: Any, **kwargs: Any) -> Any:
            def call_from(interceptors: tuple[Interceptor, ...], /, *args: Any, **kwargs: Any) -> Any:
                if not interceptors:
                    return original(module, *args, **kwargs)
                return interceptors[0](functools.partial(call_from, interceptors[1:]), module, args, kwargs)

            return call_from(_NNX_INTERCEPTORS.get(), *args, **kwargs)

        cls.__call__ = call_layer  # type: ignore[method-assign]

    for name in itertools.chain(*_CLASS_NAMES.values()):
        if hasattr(nnx, name):
            patch(getattr(nnx, name))
