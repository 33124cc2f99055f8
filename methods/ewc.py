from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fsbench import LogRange, Stage, Step, Task, Tree, setting

from .common import ContinualOnly, compute_weighted_distance
from .fisher import compute_fisher_sum


class EwcState(NamedTuple):
    fisher: Tree
    centre: Tree


@dataclass(frozen=True, kw_only=True)
class Ewc(ContinualOnly):
    """Elastic weight consolidation: a quadratic penalty weighted by the Fisher information.

    `anchors=separate`: (strength / 2) Σₜ Σᵢ Fₜᵢ (θᵢ − θₜᵢ)², where Fₜ is the mean squared per-example gradient
    over all examples of stage t. The terms are merged into one, with weights Σₜ Fₜ and centre Σₜ Fₜθₜ / Σₜ Fₜ,
    which has the same gradient at a cost independent of the number of stages. `anchors=online`: the same
    weights, centred on the latest θₜ (Schwarz et al. 2018, with γ = 1).
    """

    strength: float = setting(1e3, at_least=0, search=LogRange(1e0, 1e9))
    fisher: Literal["true", "empirical"] = "true"
    anchors: Literal["separate", "online"] = "separate"

    display_name = "EWC"
    full_name = "Elastic weight consolidation"
    equation = r"\mathcal{L} = \ell + \frac{\lambda}{2} \sum_t \sum_i F_{t,i} (\theta_i - \theta_{t,i})^2"
    citation = "Kirkpatrick et al. 2017, Overcoming Catastrophic Forgetting in Neural Networks"

    @classmethod
    def defaults(cls, task: Task) -> dict[str, float]:
        return super().defaults(task) | ({} if task.multi_head else {"strength": 100.0})

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, EwcState]:
        return params, EwcState(optax.tree.zeros_like(params), params)

    def penalty(self, step: Step) -> jax.Array:
        distance = compute_weighted_distance(step.state.fisher, step.params, step.state.centre)
        return self.strength / 2 * distance

    def end_stage(self, stage: Stage, params: Tree, state: EwcState) -> EwcState:
        fisher_sum = compute_fisher_sum(stage, params, empirical=self.fisher == "empirical")
        return self._merge_quadratics(state, params, fisher_sum, stage.size)

    @jax.jit
    def _merge_quadratics(
        self, state: EwcState, params: Tree, fisher_sum: Tree, example_count: int
    ) -> EwcState:
        def merge_centres(
            latest: jax.Array, earlier: jax.Array, old_fisher: jax.Array, total_fisher: jax.Array
        ) -> jax.Array:
            return latest + (earlier - latest) * jnp.where(total_fisher > 0, old_fisher / total_fisher, 0)

        fisher = jax.tree.map(lambda old, new: old + new / example_count, state.fisher, fisher_sum)
        if self.anchors == "online":
            return EwcState(fisher, params)
        return EwcState(fisher, jax.tree.map(merge_centres, params, state.centre, state.fisher, fisher))
