from dataclasses import dataclass

import jax

from fsbench import LogRange, Step, setting

from .common import compute_smooth_norms
from .function_norm import FunctionNorm


@dataclass(frozen=True, kw_only=True)
class FunctionL2(FunctionNorm):
    """The L2 norm of the function, or of its change since the last stage.

    With u = f − f_anchor, the penalty is strength · (meanᵢ √(‖uᵢ‖² + 10⁻⁶))² on logits. Chen et al. use this
    form, the square of a mean norm; Benjamin et al. use probabilities and do not square the norm.
    """

    strength: float = setting(0.03, at_least=0, search=LogRange(1e-4, 1e2))

    display_name = "Function L2"
    full_name = "L2 norm in function space"
    equation = r"\mathcal{L} = \ell + \lambda \left( \frac{1}{m} \sum_{i=1}^m \|f(x_i) - f^*(x_i)\| \right)^2"
    citation = "Benjamin et al. 2018, Measuring and Regularizing Networks in Function Space"

    def penalty(self, step: Step) -> jax.Array:
        norms = compute_smooth_norms(self.compute_logit_change(step))
        return self.strength * (norms.mean() if step.state is None else step.state.memory.mean(norms)) ** 2
