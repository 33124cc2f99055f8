import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fsbench import Batch, LogRange, Memory, Network, Stage, Step, Task, Tree, setting

from .common import describe_excess
from .mean_field import Gaussian, MeanField, compute_gaussian_kl

_MAX_CORESET_STEP_COUNT = 10_000_000


class VclState(NamedTuple):
    prior: Gaussian
    #: A mask that broadcasts against the parameters: False on the heads of future stages.
    active_mask: Tree
    memory: Memory | None


@dataclass(frozen=True, kw_only=True)
class Vcl(MeanField):
    """Variational continual learning: each stage's posterior is the next stage's prior.

    The penalty is strength · KL(q ‖ q*) / N, summed over weights; strength 1 gives the source's ELBO. The
    prior of the first stage, and of each new head, is N(0, 1). With `coreset`, the stored examples are excluded
    from training, and a temporary copy of q is fine-tuned on them before prediction, once per head.
    Of a stage that has at most `task.memory_size` examples, half are stored and half are trained on.
    Predictions average the softmax. The source first fits the means by maximum likelihood; that would be
    extra training, so here q starts at the initial weights with a small variance.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-3, 1e1))
    coreset: bool = True
    coreset_epochs: int = setting(30, at_least=1, at_most=10_000)

    display_name = "VCL"
    full_name = "Variational continual learning"
    equation = r"\mathcal{L} = \mathbb{E}_q [\ell] + \frac{\lambda}{N} \mathrm{KL}(q \,\|\, q^*)"
    citation = "Nguyen et al. 2018, Variational Continual Learning"
    neutral: ClassVar[dict[str, Any]] = MeanField.neutral | {"coreset": False}

    def declines(self, task: Task) -> str | None:
        step_count = self.coreset_epochs * math.ceil(task.stages * task.memory_size / task.batch_size)
        return super().declines(task) or describe_excess(
            "method.coreset_epochs × batches in the memory", step_count, _MAX_CORESET_STEP_COUNT
        )

    def start(self, stage: Stage, params: Tree) -> tuple[Gaussian, VclState]:
        standard_normal = Gaussian(optax.tree.zeros_like(params), optax.tree.zeros_like(params))
        memory = Memory.empty(stage) if self.coreset else None
        return self.init_posterior(params), VclState(standard_normal, None, memory)

    def learn(self, stage: Stage, params: Gaussian, state: VclState) -> tuple[Gaussian, VclState]:
        first_stages = _find_first_stages(stage.net, params.mean, stage.take(np.arange(1)))
        state = state._replace(
            active_mask=jax.tree.map(lambda first: _compact(first) <= stage.index, first_stages)
        )
        coreset_indices = _select_coreset(stage) if self.coreset else np.arange(0)
        return stage.fit(params, state, indices=np.setdiff1d(np.arange(stage.size), coreset_indices))

    def penalty(self, step: Step) -> jax.Array:
        terms = jax.tree.map(compute_gaussian_kl, *step.params, *step.state.prior)
        kl = jnp.asarray(optax.tree.sum(optax.tree.mul(step.state.active_mask, terms)))
        return self.strength * kl / step.examples

    def end_stage(self, stage: Stage, params: Gaussian, state: VclState) -> VclState:
        prior = jax.tree.map(jnp.where, Gaussian(state.active_mask, state.active_mask), params, state.prior)
        return VclState(
            prior, state.active_mask, state.memory and state.memory.add(stage, _select_coreset(stage))
        )

    def adapt(self, stage: Stage, params: Gaussian, state: VclState, head: int) -> tuple[Gaussian, VclState]:
        if state.memory is None:
            return params, state
        indices = np.arange(state.memory.stored_examples)
        if stage.task.multi_head:
            indices = indices[np.asarray(state.memory.examples.stage)[indices] == head]
        if not len(indices):
            return params, state
        return stage.fit(
            params, state, source=state.memory.examples, indices=indices, epochs=self.coreset_epochs
        )

    def predict(
        self, net: Network, params: Gaussian, state: VclState, batch: Batch, key: jax.Array
    ) -> jax.Array:
        return jax.nn.logsumexp(jax.nn.log_softmax(self.sample_predictions(net, params, batch, key)), axis=0)


def _select_coreset(stage: Stage) -> np.ndarray:
    """Return the shared coreset, or half of it if it is the whole stage and would leave no training data."""
    indices = stage.coreset()
    return indices if len(indices) < stage.size else indices[: stage.size // 2]


@jax.jit
def _find_first_stages(net: Network, params: Tree, example: Batch) -> Tree:
    """Return, for each parameter, the first stage whose head depends on it, however the heads are written.

    A NaN that is propagated back from a head marks those parameters, also where their gradient would be zero.
    """
    stage_count = net.task.stages
    if not net.task.multi_head:
        return jax.tree.map(lambda _: jnp.int32(0), params)

    def mark_parameters(stage_index: jax.Array) -> Tree:
        logits, pull_back = jax.vjp(lambda p: net(p, example._replace(stage=stage_index[None])), params)
        return jax.tree.map(jnp.isnan, pull_back(jnp.full_like(logits, jnp.nan))[0])

    def select_first(is_marked: jax.Array) -> jax.Array:
        # An inactive ReLU hides entries from every head. They go with the rest of their array.
        array_stage = is_marked.reshape(stage_count, -1).any(axis=1).argmax()
        return jnp.where(is_marked.any(axis=0), is_marked.argmax(axis=0), array_stage)

    return jax.tree.map(select_first, jax.lax.map(mark_parameters, jnp.arange(stage_count)))


def _compact(array: jax.Array) -> np.ndarray:
    """Reduce each axis along which `array` is constant to length 1, so that a step reads less memory."""
    compact = np.asarray(array)
    for axis in range(compact.ndim):
        if ((first := compact.take([0], axis)) == compact).all():
            compact = first
    return compact
