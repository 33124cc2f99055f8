from dataclasses import dataclass

import jax
import optax

from fsbench import LogRange, Method, Stage, Step, Tree, setting


@dataclass(frozen=True, kw_only=True)
class L2Init(Method):
    """Weight decay towards the initial weights. With pretrained weights, this is L2-SP.

    The penalty is (strength / 2) ‖θ − θ₀‖², over every parameter. L2-SP (Li et al. 2018) anchors a new head at
    zero, which is where the heads of the built-in fine-tuning tasks start.
    """

    strength: float = setting(1e-3, at_least=0, search=LogRange(1e-5, 1.0))

    display_name = "L2 Init"
    full_name = "Weight decay towards the initial weights"
    equation = r"\mathcal{L} = \ell + \frac{\lambda}{2} \|\theta - \theta_0\|^2"
    citation = (
        "Kumar et al. 2023, Maintaining Plasticity in Continual Learning via Regenerative Regularization"
    )

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Tree]:
        return params, params

    def penalty(self, step: Step) -> jax.Array:
        return self.strength / 2 * optax.tree.norm(optax.tree.sub(step.params, step.state), squared=True)
