from dataclasses import dataclass

import jax

from fsbench import LogRange, Step, setting

from .common import InputGradientMethod, compute_squared_norms


@dataclass(frozen=True, kw_only=True)
class GradientL2(InputGradientMethod):
    """The squared norm of each example's loss gradient with respect to its input.

    The penalty is strength · meanᵢ ‖∇ₓ ℓᵢ‖² over the whole batch.
    """

    strength: float = setting(0.1, at_least=0, search=LogRange(1e-3, 1e2))

    display_name = "Gradient L2"
    full_name = "Norm of the loss's input gradient"
    equation = r"\mathcal{L} = \ell + \frac{\lambda}{B} \sum_{i=1}^B \|\nabla_x \ell_i\|^2"
    citation = "Bietti et al. 2019, A Kernel Perspective for Regularizing Deep Neural Networks"
    penalty_averages_batch = True

    def penalty(self, step: Step) -> jax.Array:
        def compute_summed_loss(x: jax.Array) -> jax.Array:
            outputs = step.net(step.params, step.batch._replace(x=x))
            return step.net.task.likelihood.compute_losses(outputs, step.batch.y).sum()

        return self.strength * compute_squared_norms(jax.grad(compute_summed_loss)(step.batch.x)).mean()
