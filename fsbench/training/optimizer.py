"""Building the task's or the method's Optax optimizer, with as few static arguments as it accepts."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ..interface.method import Method
from ..interface.model import Model
from ..interface.network import Tree
from ..interface.task import Task

#: By the types of a method and a model: the index of the first candidate of `select_builder` that works.
_CANDIDATE_INDICES: dict[Any, int] = {}


@jax.tree_util.register_static
@dataclass(frozen=True)
class OptimizerBuilder:
    """Most of Optax's schedules compare their arguments in Python. Each distinct static value costs a compilation."""

    #: If set, they replace the traced values.
    step_count: int | None = None
    method: Method | None = None
    #: Whether `update` also takes `obj_fn` and `grad_fn`. A line search rejects arguments that it does not know.
    has_functions: bool = False
    #: Whether each copy of the model's parameters, as a mean and a variance, gets an optimizer of its own. One
    #: that labels parameters by name needs this.
    is_per_copy: bool = False

    def build(self, method: Method, model: Model, step_count: Any) -> optax.GradientTransformationExtraArgs:
        method, step_count = self.method or method, step_count if self.step_count is None else self.step_count
        optimizer = method.build_optimizer(method.learning_rate, step_count)
        optimizer = optax.with_extra_args_support(
            optimizer or model.task.optimizer(method.learning_rate, step_count)
        )
        if self.is_per_copy:
            optimizer = _apply_per_copy(optimizer, model)
        max_norm = model.task.max_gradient_norm
        return optimizer if max_norm is None else optax.chain(optax.clip_by_global_norm(max_norm), optimizer)

    def get_extra_args(
        self, value: jax.Array, gradient: Tree, value_fn: Callable[[Tree], jax.Array]
    ) -> dict[str, Any]:
        functions = {"obj_fn": value_fn, "grad_fn": lambda params, *_: jax.grad(value_fn)(params)}
        return {"value": value, "grad": gradient, "value_fn": value_fn} | (
            functions if self.has_functions else {}
        )


def select_builder(method: Method, model: Model, params: Tree, step_count: int) -> OptimizerBuilder:
    """Return the first builder whose optimizer can be traced. If none can, raise the error of the plainest use."""
    if type(model.task).optimizer is Task.optimizer and not method.overrides("build_optimizer"):
        return OptimizerBuilder()
    statics = [(None, None), (step_count, None), (step_count, method)]
    candidates = [
        OptimizerBuilder(*static, has_functions, is_per_copy)
        for is_per_copy, has_functions, static in itertools.product((False, True), (False, True), statics)
    ]

    def take_step(builder: OptimizerBuilder, method: Method, params: Tree, step_count: jax.Array) -> Tree:
        optimizer = builder.build(method, model, step_count)
        extra_args = builder.get_extra_args(optax.tree.norm(params), params, optax.tree.norm)
        return optimizer.update(params, optimizer.init(params), params, **extra_args)

    key = jax.tree.structure((method, params))
    errors: list[Exception] = []
    while (key, model) not in _CANDIDATE_INDICES:
        try:
            jax.eval_shape(take_step, candidates[len(errors)], method, params, np.int32(step_count))
            _CANDIDATE_INDICES[key, model] = len(errors)
        except Exception as error:
            errors.append(error)
            if len(errors) == len(candidates):
                raise errors[len(statics) - 1] from None
    return candidates[_CANDIDATE_INDICES[key, model]]


def _apply_per_copy(
    optimizer: optax.GradientTransformationExtraArgs, model: Model
) -> optax.GradientTransformationExtraArgs:
    def split(tree: Tree) -> tuple[list[Tree], Any]:
        return jax.tree.flatten(tree, is_leaf=model.is_params)

    def update(
        gradient: Tree, states: list[Any], params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, list[Any]]:
        parts, structure = split(gradient)
        results = [
            optimizer.update(*part, **extra_args)
            for part in zip(parts, states, split(params)[0], strict=True)
        ]
        return structure.unflatten([change for change, _ in results]), [state for _, state in results]

    return optax.GradientTransformationExtraArgs(
        lambda params: [optimizer.init(p) for p in split(params)[0]], update
    )
