from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fsbench import Batch, LogRange, Method, Network, Stage, Step, Tree, Update, setting


class Average(NamedTuple):
    params: Tree
    #: The collections that training updates, such as batch norm's running statistics.
    model_state: Tree


@dataclass(frozen=True, kw_only=True)
class Ema(Method):
    """Predicts with an exponential moving average of the weights; the strength is its horizon.

    After each step, θ̄ ← d·θ̄ + (1 − d)·θ, with d = exp(−1 / (strength · T)) for a stage of T steps. The average is
    bias-corrected as in Adam, so it gives the initial weights no share, and it restarts at each stage. Running
    statistics are averaged alike. Training itself is unchanged.
    """

    strength: float = setting(0.1, at_least=0, search=LogRange(3e-3, 1.0))

    display_name = "EMA"
    full_name = "Exponential moving average of the weights"
    equation = (
        r"\bar{\theta} \leftarrow d \, \bar{\theta} + (1 - d) \, \theta, \quad d = e^{-1 / (\lambda T)}"
    )
    citation = "Polyak and Juditsky 1992, Acceleration of Stochastic Approximation by Averaging"

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Average]:
        net = stage.net
        return params, Average(params, {name: net.state[name] for name in net.model.updated_collections})

    def after_step(self, step: Step, update: Update) -> Average:
        step_count = step.net.task.epochs * jnp.ceil(step.examples / len(step.batch.y))
        log_decay = -1 / (self.strength * step_count)
        # (1 − d) / (1 − dᵗ), which is 1 at the first step and at a strength of 0.
        weight = jnp.expm1(log_decay) / jnp.expm1((step.count + 1) * log_decay)

        def update_average(average: jax.Array, value: jax.Array) -> jax.Array:
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return value
            return (average + weight * (value - average)).astype(value.dtype)

        latest = Average(optax.apply_updates(step.params, update.change), update.model_state)
        return jax.tree.map(update_average, step.state, latest)

    def predict(
        self, net: Network, params: Tree, state: Average | None, batch: Batch, key: jax.Array
    ) -> jax.Array:
        net, params, _ = self.export_model(net, params, state)
        return net(params, batch)

    def export_model(self, net: Network, params: Tree, state: Average | None) -> tuple[Network, Tree, None]:
        if state is None:
            return net, params, None
        return replace(net, state=net.state | state.model_state), state.params, None
