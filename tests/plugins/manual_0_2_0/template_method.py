"""Try it with:

fsbench check template_method.py
fsbench tune --plugin template_method.py --method template_method --task digits
fsbench run --plugin template_method.py --method template_method,none --task digits --seeds 5
"""

from dataclasses import dataclass

import jax.numpy as jnp

from fsbench import LogRange, Method, Step, setting


@dataclass(frozen=True)
class TemplateMethodMethod(Method):
    """Keeps the logits small."""

    name = "template_method"

    # Each field is a setting (--set method.strength=0.1). `search` is the range that the tuner tries.
    strength: float = setting(0.01, at_least=0, search=LogRange(1e-5, 1.0))

    def penalty(self, step: Step):
        # `step` also has params, batch.x, batch.y, key and net(params, batch). Return one number.
        return self.strength * jnp.mean(step.logits**2)
