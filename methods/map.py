from dataclasses import dataclass

import jax
import optax

from fsbench import LogRange, Method, Step, setting


@dataclass(frozen=True, kw_only=True)
class WeightDecay(Method):
    """Weight decay, or MAP estimation under a Gaussian prior.

    The penalty is (strength / 2) ‖θ‖², over every parameter.
    """

    strength: float = setting(5e-4, at_least=0, search=LogRange(1e-6, 1e-1))

    display_name = "Weight decay"
    full_name = "Weight decay (MAP estimation)"
    equation = r"\mathcal{L} = \ell + \frac{\lambda}{2} \|\theta\|^2"
    citation = "Krogh and Hertz 1991, A Simple Weight Decay Can Improve Generalization"

    def penalty(self, step: Step) -> jax.Array:
        return self.strength / 2 * optax.tree.norm(step.params, squared=True)
