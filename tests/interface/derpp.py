from dataclasses import dataclass

import jax

from fsbench import LogRange, Memory, Method, cross_entropy, setting


@dataclass(frozen=True)
class DarkReplay(Method):
    strength: float = setting(0.3, at_least=0, search=LogRange(1e-2, 1e1))
    label_weight: float = setting(2.0, at_least=0)

    def start(self, stage, params):
        return params, Memory.empty(stage, extras=jax.numpy.zeros(stage.task.classes))

    def penalty(self, step):
        memory = step.state
        first, second = (memory.sample(key, 32) for key in jax.random.split(step.key))
        change = step.logits_on(memory.examples.take(first)) - memory.extras[first]
        stored = memory.examples.take(second)
        losses = cross_entropy(step.logits_on(stored), stored.y)
        return self.strength * memory.mean((change**2).mean(axis=1) + self.label_weight * losses)

    def after_step(self, step, update):
        return step.state.update_reservoir(step.batch, step.key, extras=step.logits)
