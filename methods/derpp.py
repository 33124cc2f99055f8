from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fsbench import LogRange, Memory, Stage, Step, Tree, Update, cross_entropy, setting

from .common import ContinualOnly, WithContext


@dataclass(frozen=True, kw_only=True)
class DerPlusPlus(WithContext, ContinualOnly):
    """Dark experience replay (DER++): matches stored logits and stored labels, from a reservoir.

    The penalty is strength · mean((f(x′) − z′)²) + label_strength · CE(f(x″), y″), for two independent draws of
    `context_size` examples, with replacement. The mean covers examples and outputs, and z′ are the logits of the
    step at which x′ entered the reservoir. The source stores an image before augmentation, and augments it anew
    at each draw. Here the input is stored as the network received it.
    """

    strength: float = setting(0.3, at_least=0, search=LogRange(3e-3, 10.0))
    label_strength: float = setting(0.5, at_least=0, search=LogRange(1e-2, 10.0))

    display_name = "DER++"
    full_name = "Dark experience replay"
    equation = r"\mathcal{L} = \ell + \frac{\lambda}{C} \|f(x') - z'\|^2 + \beta \, \ell(x'', y'')"
    citation = (
        "Buzzega et al. 2020, Dark Experience for General Continual Learning: a Strong, Simple Baseline"
    )
    neutral: ClassVar[dict[str, Any]] = {"strength": 0.0, "label_strength": 0.0}

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Memory]:
        return params, Memory.empty(stage, extras=np.zeros(stage.task.classes, np.float32))

    def penalty(self, step: Step) -> jax.Array:
        memory, count = step.state, self.context_size
        indices = memory.sample(step.key, 2 * count)
        stored = memory.examples.take(indices)
        logits = step.logits_on(stored)
        logit_errors = jnp.square(logits[:count] - memory.extras[indices[:count]]).mean(axis=1)
        label_losses = cross_entropy(logits[count:], stored.y[count:])
        return memory.mean(self.strength * logit_errors + self.label_strength * label_losses)

    def after_step(self, step: Step, update: Update) -> Memory:
        # Repeating the penalty's forward pass lets XLA reuse it for the batch's logits.
        self.penalty(step)
        return step.state.update_reservoir(step.batch, step.key, extras=step.logits.astype(jnp.float32))
