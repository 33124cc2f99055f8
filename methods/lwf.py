from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fsbench import LogRange, Stage, Step, Tree, setting

from .common import ContinualOnly


class Teacher(NamedTuple):
    """The network at the end of the previous stage."""

    params: Tree
    model_state: Tree
    #: The outputs that earlier stages trained, (heads, classes).
    is_learned: jax.Array


@dataclass(frozen=True, kw_only=True)
class Lwf(ContinualOnly):
    """Learning without forgetting: distillation from the previous stage's network, on the current batch.

    The penalty is strength · T² · Σ_heads mean_x −Σ_c softmax(f*/T)_c · log softmax(f/T)_c, for T = `temperature`,
    over the heads of earlier stages. Both softmaxes cover only the classes that earlier stages had, so new classes
    on a shared head do not join them. It stores no examples.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-2, 1e2))
    temperature: float = setting(2.0, above=0)

    display_name = "LwF"
    full_name = "Learning without forgetting"
    equation = (
        r"\mathcal{L} = \ell - \lambda T^2 \sum_c \mathrm{softmax}(f^* / T)_c \log \mathrm{softmax}(f / T)_c"
    )
    citation = "Li and Hoiem 2016, Learning without Forgetting"
    penalty_averages_batch = True

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Teacher]:
        shape = stage.task.stages if stage.task.multi_head else 1, stage.task.classes
        return params, Teacher(params, stage.net.state, jax.device_put(np.zeros(shape, bool)))

    def penalty(self, step: Step) -> jax.Array:
        teacher = step.state
        teacher_logits = replace(step.net, state=teacher.model_state).compute_head_logits(
            teacher.params, step.batch
        )
        # A head without learned classes gets a full softmax, which keeps its gradient finite, and no weight.
        mask = teacher.is_learned | ~teacher.is_learned.any(axis=1, keepdims=True)
        targets = jax.nn.softmax(teacher_logits / self.temperature, where=mask)
        log_probs = jax.nn.log_softmax(step.head_logits / self.temperature, where=mask)
        losses = -(targets * jnp.where(teacher.is_learned, log_probs, 0)).sum(axis=(1, 2))
        return self.strength * self.temperature**2 * losses.mean()

    def end_stage(self, stage: Stage, params: Tree, state: Teacher) -> Teacher:
        is_learned = np.array(state.is_learned)
        is_learned[stage.index if stage.task.multi_head else 0, stage.data.y] = True
        return Teacher(params, stage.net.state, jax.device_put(is_learned))
