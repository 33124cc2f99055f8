from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fsbench import Batch, LogRange, Step, Task, Tree, setting

from .common import (
    MAX_BACKWARD_PASS_COUNT,
    InputGradientMethod,
    WithContext,
    compute_squared_norms,
    describe_excess,
)

_ASCENT_STEP_COUNT = 5
#: The length of an ascent step, as a fraction of `radius`.
_RELATIVE_STEP_SIZE = 0.3


@dataclass(frozen=True, kw_only=True)
class Adversarial(WithContext, InputGradientMethod):
    """The largest change in each logit that a small input perturbation can cause.

    The penalty is strength · Σ_c maxᵢ (f_c(xᵢ + δᵢ_c) − f_c(xᵢ))². Each δ comes from five normalized gradient
    ascent steps on f_c, of length 0.3 · radius, projected onto ‖δ‖₂ ≤ radius, and is then treated as a constant.
    The source takes the maximum over the whole batch; here it is over `context_size` examples of the batch.
    """

    strength: float = setting(1.0, at_least=0)
    radius: float = setting(0.1, above=0, search=LogRange(3e-3, 3.0))

    display_name = "Adversarial"
    full_name = "Adversarial perturbation penalty"
    equation = (
        r"\mathcal{L} = \ell + \lambda \sum_c \max_{i, \|\delta\| \le r} (f_c(x_i + \delta) - f_c(x_i))^2"
    )
    citation = "Bietti et al. 2019, A Kernel Perspective for Regularizing Deep Neural Networks"

    def declines(self, task: Task) -> str | None:
        return super().declines(task) or describe_excess(
            "method.context_size × classes", self.context_size * task.classes, MAX_BACKWARD_PASS_COUNT
        )

    def penalty(self, step: Step) -> jax.Array:
        points, class_count = self.get_batch_context(step), step.net.task.classes
        point_count = len(points.y)
        # Row c · point_count + i is point i, whose perturbation maximizes logit c.
        rows = points.take(jnp.tile(jnp.arange(point_count), class_count))
        target_classes = jnp.arange(class_count).repeat(point_count)
        constant_params: Tree = jax.lax.stop_gradient(step.params)

        def compute_target_logits(x: jax.Array) -> jax.Array:
            logits = step.net(constant_params, rows._replace(x=x))
            return logits[jnp.arange(len(target_classes)), target_classes]

        delta = jnp.zeros_like(rows.x)
        for _ in range(_ASCENT_STEP_COUNT):
            gradient = jax.grad(lambda x: compute_target_logits(x).sum())(rows.x + delta)
            gradient_norms = _compute_clamped_norms(gradient, minimum=1e-12)
            delta += _RELATIVE_STEP_SIZE * self.radius * gradient / gradient_norms
            delta *= self.radius / _compute_clamped_norms(delta, minimum=self.radius)
        perturbed_logits = compute_target_logits(rows.x + delta).reshape(class_count, point_count)
        logit_change = perturbed_logits - step.net(constant_params, points).T
        # The maximum has a gradient only at its argmax, so only one point per class is differentiated.
        argmax_rows = jnp.arange(class_count) * point_count + jnp.abs(logit_change).argmax(axis=1)
        clean = rows.take(argmax_rows)
        pairs: Batch = clean.take(jnp.tile(jnp.arange(class_count), 2))
        logits = step.logits_on(pairs._replace(x=jnp.concatenate([clean.x + delta[argmax_rows], clean.x])))
        return self.strength * jnp.square((logits[:class_count] - logits[class_count:]).diagonal()).sum()


def _compute_clamped_norms(rows: jax.Array, minimum: float) -> jax.Array:
    """Return max(‖row‖, `minimum`) for each row, shaped to broadcast against `rows`."""
    return jnp.maximum(jnp.sqrt(compute_squared_norms(rows)), minimum).reshape(-1, *[1] * (rows.ndim - 1))
