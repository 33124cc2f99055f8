"""Switching a model between training and evaluation, by the flags that its author declared."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from .layers import Interceptor

#: Each flag's value in training.
_TRAINING_FLAGS = {
    **dict.fromkeys(["train", "training", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}


def call_in_mode(module: Any, call: Callable[..., Any], x: Any, is_training: bool) -> Any:
    """Call a model's top-level module with every flag that its `__call__` accepts."""
    flags = {name: _TRAINING_FLAGS[name] == is_training for name in list_flags(module)}
    # A transformation such as `nn.remat` can treat only positional arguments as static.
    second = _get_parameters(module)[1:2]
    positional = [flags.pop(p.name) for p in second if p.name in flags and p.kind is not p.KEYWORD_ONLY]
    return call(x, *positional, **flags)


def list_flags(module: Any) -> list[str]:
    return [parameter.name for parameter in _get_parameters(module) if parameter.name in _TRAINING_FLAGS]


def switch_linen_module(module: Any, is_training: bool) -> nn.Module:
    """Set the flags that are fields of a top-level module. `use_running_average` there is a lasting choice."""
    names = [
        name
        for name in _TRAINING_FLAGS
        if name in module.__dataclass_fields__ and name != "use_running_average"
    ]
    if not names:
        return module
    # Linen refuses a flag that is both a field and an argument.
    arguments = list_flags(module)
    return module.clone(**{n: None if n in arguments else _TRAINING_FLAGS[n] == is_training for n in names})


def call_nnx_module(module: Any, x: Any, is_training: bool) -> Any:
    """Evaluate after `eval()`, and train as written: `train()` would also release a batch norm that is frozen."""
    if not is_training:
        module.eval()
    for _, node in sys.modules["flax.nnx"].iter_graph(module):
        for name in ("deterministic", "use_running_average"):
            if is_training and getattr(node, "__dict__", {}).get(name, False) is None:
                setattr(node, name, False)
    return call_in_mode(module, module, x, is_training)


def make_mode_interceptor(is_training: bool, on_switch: Callable[[], None]) -> Interceptor:
    """Supply the flags without which a submodule cannot run, as `nn.Dropout` in `nn.Sequential`."""

    def intercept(
        call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        nnx = sys.modules.get("flax.nnx")
        if nnx and isinstance(module, nnx.bridge.ToLinen) and len(args) == 1 and not kwargs:
            on_switch()
            return call(*args, nnx_method=lambda inner, x: call_nnx_module(inner, x, is_training))
        for parameter in _get_parameters(module)[len(args) :] if isinstance(module, nn.Module) else ():
            is_unset = parameter.default is None and getattr(module, parameter.name, False) is None
            if parameter.name in _TRAINING_FLAGS.keys() - kwargs.keys() and (
                is_unset or parameter.default is parameter.empty
            ):
                on_switch()
                kwargs = kwargs | {parameter.name: _TRAINING_FLAGS[parameter.name] == is_training}
        return call(*args, **kwargs)

    return intercept


def _get_parameters(module: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).__call__).parameters.values())[1:]
