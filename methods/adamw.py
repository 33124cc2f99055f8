from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from fsbench import LogRange, Method, SearchSpace, Task, inspect_model, setting


@dataclass(frozen=True, kw_only=True)
class AdamW(Method):
    """Adam with decoupled weight decay, in place of the task's optimizer.

    Each step subtracts ηₜ · (m̂ / (√v̂ + ε) + strength · θ) from every parameter. On a task that trains with
    fsbench's default, Adam at a constant rate, ηₜ is that rate too. A task with its own optimizer usually decays
    its rate, so there ηₜ follows the source's cosine schedule. Unless that optimizer is Adam too, the rate
    is searched in a range of its own, even if the task fixes its rate.
    """

    strength: float = setting(0.01, at_least=0, search=LogRange(1e-4, 10.0))
    schedule: Literal["constant", "cosine"] = "constant"

    display_name = "AdamW"
    full_name = "Adam with decoupled weight decay"
    equation = (
        r"\theta \leftarrow \theta - \eta_t \left( \frac{\hat{m}}{\sqrt{\hat{v}} "
        r"+ \epsilon} + \lambda \theta \right)"
    )
    citation = "Loshchilov and Hutter 2019, Decoupled Weight Decay Regularization"

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        values = super().defaults(task) | {"schedule": "cosine" if _has_own_optimizer(task) else "constant"}
        return values if _uses_adam(task) else values | {"learning_rate": _get_own_rate(task)}

    @classmethod
    def search_space(cls, task: Task) -> SearchSpace:
        space, rate = super().search_space(task), _get_own_rate(task)
        return space if _uses_adam(task) else space | {"learning_rate": LogRange(rate / 10, 30 * rate)}

    def build_optimizer(self, learning_rate: float, step_count: Any) -> optax.GradientTransformation:
        # Optax's cosine schedule requires a static length, which would cost each length a compilation.
        def compute_cosine_rate(count: Any) -> Any:
            return learning_rate * (1 + jnp.cos(jnp.pi * count / step_count)) / 2

        rate: Any = compute_cosine_rate if self.schedule == "cosine" else learning_rate
        return optax.adamw(rate, weight_decay=self.strength)


def _has_own_optimizer(task: Task) -> bool:
    return type(task).optimizer is not Task.optimizer


def _uses_adam(task: Task) -> bool:
    if not _has_own_optimizer(task):
        return True
    state = jax.eval_shape(task.optimizer(1.0, 10**6).init, inspect_model(task).params)
    return bool(optax.tree.get_all_with_path(state, "ScaleByAdamState"))


def _get_own_rate(task: Task) -> float:
    """Pretrained weights need smaller steps."""
    return 1e-3 if type(task).pretrained is Task.pretrained else 1e-4
