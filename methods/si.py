from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fsbench import LogRange, Stage, Step, Tree, Update, setting

from .common import ContinualOnly, compute_weighted_distance


class SiState(NamedTuple):
    importance: Tree
    anchor: Tree
    #: ω, each parameter's contribution to the decrease of the loss in this stage. None between stages.
    path_integral: Tree


@dataclass(frozen=True, kw_only=True)
class SynapticIntelligence(ContinualOnly):
    """Synaptic intelligence: a quadratic weighted by each parameter's contribution to the loss decrease.

    The penalty is strength · Σᵢ Ωᵢ (θᵢ − θ*ᵢ)². Each step adds −g ⊙ Δθ to ω, where g is the gradient of
    the loss without the penalty and Δθ is the applied update. The end of a stage sets
    Ω ← max(0, Ω + ω / ((θ − θ*)² + damping)), θ* ← θ and ω ← 0.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-2, 1e4))
    damping: float = setting(0.1, above=0, search=LogRange(1e-4, 1e1))

    display_name = "SI"
    full_name = "Synaptic intelligence"
    equation = r"\mathcal{L} = \ell + \lambda \sum_i \Omega_i (\theta_i - \theta_i^*)^2"
    citation = "Zenke et al. 2017, Continual Learning Through Synaptic Intelligence"

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, SiState]:
        return params, SiState(optax.tree.zeros_like(params), params, None)

    def learn(self, stage: Stage, params: Tree, state: SiState) -> tuple[Tree, SiState]:
        return stage.fit(params, state._replace(path_integral=optax.tree.zeros_like(params)))

    def penalty(self, step: Step) -> jax.Array:
        distance = compute_weighted_distance(step.state.importance, step.params, step.state.anchor)
        return self.strength * distance

    def after_step(self, step: Step, update: Update) -> SiState:
        if step.state.path_integral is None:  # In the `adapt` of a method that this one is combined with.
            return step.state
        path_integral = jax.tree.map(
            lambda w, g, d: w - g * d, step.state.path_integral, update.loss_gradient(), update.change
        )
        return step.state._replace(path_integral=path_integral)

    def end_stage(self, stage: Stage, params: Tree, state: SiState) -> SiState:
        return self._consolidate_state(params, state)

    @jax.jit
    def _consolidate_state(self, params: Tree, state: SiState) -> SiState:
        def update_importance(
            param: jax.Array, importance: jax.Array, anchor: jax.Array, path_integral: jax.Array
        ) -> jax.Array:
            return jnp.maximum(0, importance + path_integral / ((param - anchor) ** 2 + self.damping))

        return SiState(jax.tree.map(update_importance, params, *state), params, None)
