from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fsbench import LogRange, Step, Task, setting

from .common import (
    MAX_BACKWARD_PASS_COUNT,
    InputGradientMethod,
    WithContext,
    compute_smooth_norms,
    describe_excess,
)


@dataclass(frozen=True, kw_only=True)
class JacobianNorm(WithContext, InputGradientMethod):
    """The norm of the logits' Jacobian with respect to the input.

    The penalty is strength · (meanᵢ √(‖∂f(xᵢ)/∂xᵢ‖²_F + 10⁻⁶))² on `context_size` examples of the batch.
    This is the K^J penalty as Chen et al. implemented it.
    """

    strength: float = setting(0.01, at_least=0, search=LogRange(1e-4, 1e1))

    display_name = "Jacobian norm"
    full_name = "Norm of the input Jacobian"
    equation = r"\mathcal{L} = \ell + \lambda \left( \frac{1}{m} \sum_{i=1}^m \|\nabla_x f(x_i)\|_F \right)^2"
    citation = "Bietti et al. 2019, A Kernel Perspective for Regularizing Deep Neural Networks"

    def declines(self, task: Task) -> str | None:
        return super().declines(task) or describe_excess(
            "method.context_size × classes", self.context_size * task.classes, MAX_BACKWARD_PASS_COUNT
        )

    def penalty(self, step: Step) -> jax.Array:
        points = self.get_batch_context(step)
        # Each output depends only on its own example, so the gradient of the batch sum gives per-example Jacobians.
        jacobian = jax.jacrev(lambda x: step.net(step.params, points._replace(x=x)).sum(axis=0))(points.x)
        return self.strength * compute_smooth_norms(jnp.swapaxes(jacobian, 0, 1)).mean() ** 2
