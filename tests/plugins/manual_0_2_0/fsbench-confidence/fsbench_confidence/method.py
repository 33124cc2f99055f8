from dataclasses import dataclass

import jax

from fsbench import LogRange, Method, Step, setting


@dataclass(frozen=True)
class ConfidencePenalty(Method):
    """Penalizes confident predictions: −strength times their mean entropy."""

    strength: float = setting(0.1, at_least=0, search=LogRange(1e-3, 3.0))

    def penalty(self, step: Step) -> jax.Array:
        return self.strength * (jax.nn.softmax(step.logits) * jax.nn.log_softmax(step.logits)).sum(1).mean()
