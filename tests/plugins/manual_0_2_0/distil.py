# distil.py
from dataclasses import dataclass

from fsbench import LogRange, Memory, Method, setting


@dataclass(frozen=True)
class Distil(Method):
    """Keeps the logits on stored examples where the last stage left them."""

    strength: float = setting(0.1, at_least=0, search=LogRange(1e-3, 1e2))

    def declines(self, task):
        return None if task.continual else "it needs earlier stages"

    def start(self, stage, params):
        memory = Memory.empty(stage, context_size=20)
        return params, (memory, stage.net(params, memory.examples))

    def end_stage(self, stage, params, state):
        memory = state[0].add(stage)
        return memory, stage.net(params, memory.examples)

    def penalty(self, step):
        memory, old = step.state
        chosen = memory.context(step.count)
        change = step.logits_on(memory.examples.take(chosen)) - old[chosen]
        return self.strength * memory.mean((change**2).sum(axis=1))
