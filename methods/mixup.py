from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fsbench import LogRange, Step, Task, inspect_model, setting

from .common import SupervisedOnly


@dataclass(frozen=True, kw_only=True)
class Mixup(SupervisedOnly):
    """Mixup: training on convex combinations of pairs of examples.

    Each batch draws one m ~ Beta(strength, strength) and one permutation π. The input is m·x + (1 − m)·x_π, and the
    loss is m·ℓ(y) + (1 − m)·ℓ(y_π). Under gradient accumulation, each micro-batch has a draw of its own.
    """

    strength: float = setting(0.2, at_least=0, search=LogRange(0.05, 4.0))

    display_name = "Mixup"
    full_name = "Mixup"
    equation = (
        r"\mathcal{L} = m \, \ell(\tilde{x}, y) + (1 - m) \, \ell(\tilde{x}, "
        r"y_\pi), \quad \tilde{x} = m x + (1 - m) x_\pi"
    )
    citation = "Zhang et al. 2018, mixup: Beyond Empirical Risk Minimization"

    def declines(self, task: Task) -> str | None:
        if not task.continual and not (model := inspect_model(task)).has_float_inputs:
            return f"it interpolates the inputs, whose dtype is {model.inputs.dtype}"
        return super().declines(task)

    def loss(self, step: Step) -> jax.Array:
        weight, permutation = self.sample_mixture(step.key, len(step.batch.y))
        batch, other = step.batch, step.batch.take(permutation)
        x = (weight * batch.x + (1 - weight) * other.x).astype(batch.x.dtype)
        outputs, compute_losses = (
            step.net(step.params, batch._replace(x=x)),
            step.net.task.likelihood.compute_losses,
        )
        return (
            weight * compute_losses(outputs, batch.y) + (1 - weight) * compute_losses(outputs, other.y)
        ).mean()

    def sample_mixture(self, key: jax.Array, example_count: int) -> tuple[jax.Array, jax.Array]:
        """Return m and π. At a strength of 0, where Beta is undefined, m is 1."""
        weight_key, permutation_key = jax.random.split(key)
        concentration = jnp.where(self.strength > 0, self.strength, 1)
        weight = jnp.where(self.strength > 0, jax.random.beta(weight_key, concentration, concentration), 1)
        return weight, jax.random.permutation(permutation_key, example_count)
