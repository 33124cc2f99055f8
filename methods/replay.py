from dataclasses import dataclass

import jax

from fsbench import LogRange, Memory, Stage, Step, Tree, cross_entropy, setting

from .common import ContinualOnly, WithContext


@dataclass(frozen=True, kw_only=True)
class Replay(WithContext, ContinualOnly):
    """Experience replay: cross-entropy on stored, labelled examples.

    The penalty is strength · the mean cross-entropy on `context_size` stored examples, each evaluated on
    its own stage's head. The source uses reservoir sampling during training; here the memory holds the random
    coreset of each finished stage, which is the same set of examples that the other methods store.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-3, 1e2))

    display_name = "Replay"
    full_name = "Experience replay"
    equation = r"\mathcal{L} = \ell + \lambda \, \ell(\text{stored examples})"
    citation = "Chaudhry et al. 2019, On Tiny Episodic Memories in Continual Learning"
    anchored = False

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Memory]:
        return params, Memory.empty(stage, self.context_size)

    def penalty(self, step: Step) -> jax.Array:
        stored = step.state.examples.take(step.state.context(step.count))
        return self.strength * step.state.mean(cross_entropy(step.logits_on(stored), stored.y))

    def end_stage(self, stage: Stage, params: Tree, state: Memory) -> Memory:
        return state.add(stage)
