"""A Flax Linen or NNX model as a pure function, for the kernels."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
from flax import errors


@dataclass(frozen=True)
class ModelFunction:
    """`fn(fixed, params, x)`. It is hashable if `definition` and the keywords are, so `jit` can cache by it."""

    #: A Linen module, or the graph definition of an NNX module.
    definition: Any
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, fixed: Any, params: Any, x: Any) -> Any:
        if not isinstance(self.definition, nn.Module):
            module = sys.modules["flax.nnx"].merge(self.definition, params, fixed, copy=True)
            return module(x, **dict(self.keywords))
        try:
            return self.definition.apply({**fixed, "params": params}, x, **dict(self.keywords))
        except (errors.ModifyScopeVariableError, errors.InvalidRngError) as error:
            raise ValueError(
                "the model updates its variables or draws random numbers, as batch norm and dropout do in "
                'training mode; the kernel needs evaluation mode, for instance apply_kwargs={"train": False}'
            ) from error


def is_nnx_module(value: Any) -> bool:
    """NNX is slow to import, and nothing can be one of its modules before that."""
    return "flax.nnx" in sys.modules and isinstance(value, sys.modules["flax.nnx"].Module)


def resolve_inputs(model: Any, variables: Any, x: Any) -> tuple[Any, Any]:
    """Return (variables, x). An NNX module holds its variables, so its inputs may be the second argument."""
    if is_nnx_module(model) and isinstance(x, str):
        raise ValueError(f"with an NNX model and no variables, pass the form by keyword: outputs={x!r}")
    return (None, variables) if is_nnx_module(model) and x is None else (variables, x)


def split_model(
    model: Any, variables: Any, apply_kwargs: Mapping[str, Any] | None
) -> tuple[ModelFunction, Any, Any]:
    """Return the model's function, its parameters and its other variables."""
    keywords = tuple((apply_kwargs or {}).items())
    if is_nnx_module(model):
        nnx = sys.modules["flax.nnx"]
        if variables is not None:
            model = nnx.merge(*nnx.split(model), copy=True)
            nnx.update(model, nnx.state(variables) if is_nnx_module(variables) else variables)
        definition, params, fixed = nnx.split(model, nnx.Param, ...)
        return ModelFunction(definition, keywords), params, fixed
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be a Flax Linen or NNX module, got {type(model).__name__}; "
            "for a function of (params, x), use tangent_kernel"
        )
    if not isinstance(variables, Mapping) or "params" not in variables:
        actual = list(variables) if isinstance(variables, Mapping) else type(variables)
        raise ValueError(f'variables must be a mapping with the key "params", got {actual}')
    fixed = {name: collection for name, collection in variables.items() if name != "params"}
    return ModelFunction(model, keywords), variables["params"], fixed
