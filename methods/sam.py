from collections.abc import Callable
from dataclasses import dataclass

import optax

from fsbench import LogRange, Method, Step, Tree, setting


@dataclass(frozen=True, kw_only=True)
class Sam(Method):
    """Sharpness-aware minimization: each step follows the gradient at the worst nearby weights.

    The optimizer receives ∇L(θ + e) for e = strength · g / (‖g‖ + 10⁻¹²) and g = ∇L(θ), with one norm over all
    weights and no gradient through e. A task's gradient clipping applies to the result. Both passes use the same
    batch and random key, and only the first updates running statistics.
    """

    strength: float = setting(0.05, at_least=0, search=LogRange(3e-3, 3.0))

    display_name = "SAM"
    full_name = "Sharpness-aware minimization"
    equation = (
        r"\mathcal{L} = \ell\left(\theta + \lambda \frac{g}{\|g\|}\right), \quad g = \nabla \ell(\theta)"
    )
    citation = "Foret et al. 2021, Sharpness-Aware Minimization for Efficiently Improving Generalization"

    def compute_gradient(self, step: Step, gradient_fn: Callable[..., Tree]) -> Tree:
        gradient = gradient_fn()
        scale = self.strength / (optax.tree.norm(gradient) + 1e-12)
        return gradient_fn(optax.tree.add_scale(step.params, scale, gradient))
