from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from fsbench import Memory, Stage, Step, Tree, cross_entropy

from .common import ContinualOnly, WithContext


@dataclass(frozen=True, kw_only=True)
class Agem(WithContext, ContinualOnly):
    """Averaged gradient episodic memory: removes the part of a gradient that would raise the loss on stored examples.

    With g the batch's gradient and r that of the cross-entropy on `context_size` stored examples, the optimizer
    receives g − (g·r / r·r) r if g·r < 0, and otherwise g. The source uses SGD. Adam rescales the result, so its
    step can still raise that loss.
    """

    display_name = "A-GEM"
    full_name = "Averaged gradient episodic memory"
    equation = r"\tilde{g} = g - \frac{\min(g^\top r, 0)}{r^\top r} r"
    citation = "Chaudhry et al. 2019, Efficient Lifelong Learning with A-GEM"
    neutral = None

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Memory]:
        return params, Memory.empty(stage, self.context_size)

    def compute_gradient(self, step: Step, gradient_fn: Callable[..., Tree]) -> Tree:
        stored = step.state.examples.take(step.state.context(step.count))

        def compute_memory_loss(params: Tree) -> jax.Array:
            return step.state.mean(cross_entropy(step.net(params, stored), stored.y))

        gradient, reference = gradient_fn(), jax.grad(compute_memory_loss)(step.params)
        product, squared_norm = optax.tree.vdot(gradient, reference), optax.tree.vdot(reference, reference)
        scale = jnp.where((product < 0) & (squared_norm > 0), -product / squared_norm, 0)
        return optax.tree.add_scale(gradient, scale, reference)

    def end_stage(self, stage: Stage, params: Tree, state: Memory) -> Memory:
        return state.add(stage)
