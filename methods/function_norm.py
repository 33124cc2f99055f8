"""The base class of `ntk` and `function_l2`, which differ only in the norm that they apply to f − f_anchor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fsbench import Memory, Network, Stage, Step, Tree

from .common import WithContext


class Anchor(NamedTuple):
    memory: Memory
    #: The logits on the memory at the end of the previous stage, (memory capacity, classes).
    logits: jax.Array
    #: The result of `precompute_norm`.
    norm_data: Tree


class FunctionNorm(WithContext):
    """A penalty on the logits at context points.

    In a supervised task, f_anchor is zero and the points come from the batch. In a continual task, f_anchor
    is the network at the end of the previous stage, and the points come from the coresets of all past stages,
    each evaluated on its own stage's head. The first continual stage has no penalty.
    """

    def precompute_norm(self, net: Network, params: Tree, memory: Memory) -> Tree:
        """Return the arrays that the norm needs for each context set of `memory`. Called once per stage."""
        return None

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Anchor | None]:
        if not stage.task.continual:
            return params, None
        return params, self._compute_anchor(stage.net, params, Memory.empty(stage, self.context_size))

    def end_stage(self, stage: Stage, params: Tree, state: Anchor | None) -> Anchor | None:
        return state and self._compute_anchor(stage.net, params, state.memory.add(stage))

    @jax.jit
    def _compute_anchor(self, net: Network, params: Tree, memory: Memory) -> Anchor:
        return Anchor(memory, net(params, memory.examples), self.precompute_norm(net, params, memory))

    def compute_logit_change(self, step: Step) -> jax.Array:
        """Return f − f_anchor on this step's context set, (m, classes), with zeros in the rows that are padding."""
        if step.state is None:
            return step.logits[: self.context_size]
        memory = step.state.memory
        context_indices = memory.context(step.count)
        change = step.logits_on(memory.examples.take(context_indices)) - step.state.logits[context_indices]
        return jnp.where(memory.mask[:, None], change, 0)
