# smoothing.py
from dataclasses import dataclass

import jax.numpy as jnp

from fsbench import LogRange, Method, Step, setting


@dataclass(frozen=True)
class Smoothing(Method):
    """Label smoothing."""

    strength: float = setting(0.1, at_least=0, below=1, search=LogRange(1e-3, 0.8))

    def penalty(self, step: Step):
        own = jnp.take_along_axis(step.logits, step.batch.y[:, None], axis=1)
        return self.strength * (own.mean() - step.logits.mean())
