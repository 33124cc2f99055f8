from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fsbench import (
    Batch,
    LogRange,
    Memory,
    Network,
    Stage,
    Step,
    Task,
    Tree,
    setting,
    squared_norm,
    stratified,
    tangent_kernel,
    whitener,
)

from .common import MAX_KERNEL_ENTRY_COUNT, ContinualOnly, describe_excess
from .fisher import compute_fisher_sum

# A ridge relative to the kernel's mean diagonal: in float32, the source's absolute jitter can be lost to rounding.
_RIDGE = 1e-5
#: The distinct lengths of `FrompState.priors` after the first stage.
_LENGTH_COUNT = 4


class StagePrior(NamedTuple):
    #: The predicted probabilities p* on one stage's stored points, (M, classes).
    probabilities: jax.Array
    #: The whitener of each class's kernel on those points, (classes, M, M).
    whitener: jax.Array


class FrompState(NamedTuple):
    memory: Memory
    #: The diagonal H of the Gauss–Newton matrix, summed over all past examples.
    curvature: Tree
    #: One per past stage, then priors of zeros. Each length costs a compilation, and each prior adds to every step:
    #: the penalty is too ill-conditioned to be estimated from one stage per step.
    priors: tuple[StagePrior, ...]


@dataclass(frozen=True, kw_only=True)
class Fromp(ContinualOnly):
    """Functional regularization of the memorable past, under the DNN2GP kernel.

    The penalty is (strength / 2) Σₛ Σ_c d_scᵀ K_sc⁻¹ d_sc, where d_sc = p_c − p*_c on the points of past
    stage s, and K_sc = G diag(1 / (H + prior_precision)) Gᵀ + jitter · I with G = ∂p_c/∂θ. At the end of each
    stage, the most uncertain points of each class are stored, and p* and K are recomputed for all past stages.

    The source divides the loss by τ = strength instead of scaling the penalty, so `clip`, the maximum gradient
    norm, is τ times the source's threshold.
    """

    strength: float = setting(0.5, at_least=0, search=LogRange(1e-3, 1e3))
    clip: float = setting(0.005, above=0, search=LogRange(1e-3, 1e1))
    prior_precision: float = setting(1e-5, above=0)
    jitter: float = setting(1e-5, at_least=0)

    display_name = "FROMP"
    full_name = "Functional regularization of the memorable past"
    equation = (
        r"\mathcal{L} = \ell + \frac{\lambda}{2} \sum_s \sum_c (p_{sc} "
        r"- p_{sc}^*)^\top K_{sc}^{-1} (p_{sc} - p_{sc}^*)"
    )
    citation = "Pan et al. 2020, Continual Deep Learning by Functional Regularisation of Memorable Past"
    neutral: ClassVar[dict[str, Any]] = {"strength": 0.0, "clip": 1e30}

    @classmethod
    def defaults(cls, task: Task) -> dict[str, float]:
        """Use the authors' settings for split MNIST on multi-head tasks, and for permuted MNIST otherwise."""
        split_mnist_settings = {
            "strength": 10.0,
            "clip": 1.0,
            "prior_precision": 1e-3,
            "jitter": 1e-6,
            "learning_rate": 1e-4,
        }
        return super().defaults(task) | (split_mnist_settings if task.multi_head else {})

    def declines(self, task: Task) -> str | None:
        entry_count = task.stages * task.classes * task.memory_size**2
        return super().declines(task) or describe_excess(
            "stages × classes × task.memory_size²", entry_count, MAX_KERNEL_ENTRY_COUNT
        )

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, FrompState]:
        return params, FrompState(Memory.empty(stage), optax.tree.zeros_like(params), ())

    def penalty(self, step: Step) -> jax.Array:
        priors = step.state.priors
        if not priors:
            return jnp.zeros(())
        *boundaries, size = np.cumsum([len(prior.probabilities) for prior in priors]).tolist()
        logits = step.logits_on(step.state.memory.examples.take(slice(size)))
        by_stage = zip(priors, jnp.split(jax.nn.softmax(logits), boundaries), strict=True)
        terms = [squared_norm(prior.whitener, p - prior.probabilities, "per_class") for prior, p in by_stage]
        return self.strength / 2 * jnp.stack(terms).sum()

    def transform_gradient(self, gradient: Tree) -> Tree:
        scale = jnp.minimum(1, self.clip / optax.tree.norm(gradient))
        return optax.tree.scale(scale, gradient)

    def end_stage(self, stage: Stage, params: Tree, state: FrompState) -> FrompState:
        uncertainty = stage.map(lambda batch: _compute_uncertainty(stage.net, params, batch))
        indices = stratified(stage.data.y, np.argsort(-uncertainty, kind="stable"), stage.task.memory_size)
        curvature = optax.tree.add(state.curvature, compute_fisher_sum(stage, params))
        memory = state.memory.add(stage, indices)
        sizes = [*(len(prior.probabilities) for prior in state.priors[: stage.index]), len(indices)]
        priors = tuple(
            self._compute_prior(stage.net, params, memory, curvature, index, size)
            for index, size in enumerate(sizes)
        )
        # The last stage is trained with one prior fewer than there are stages.
        lengths = np.ceil(np.linspace(0, stage.task.stages - 1, _LENGTH_COUNT + 1)).astype(int)
        padding_count = min(lengths[lengths >= len(priors)], default=len(priors)) - len(priors)
        return FrompState(memory, curvature, priors + (optax.tree.zeros_like(priors[-1]),) * padding_count)

    @jax.jit(static_argnames="size")
    def _compute_prior(
        self, net: Network, params: Tree, memory: Memory, curvature: Tree, stage_index: jax.Array, size: int
    ) -> StagePrior:
        net, points = net.frozen(params), memory.get_stage_examples(stage_index, net.task).take(slice(size))

        def predict_probabilities(params: Tree, points: Batch) -> jax.Array:
            return jax.nn.softmax(net(params, points))

        variances = jax.tree.map(lambda h: 1 / (h + self.prior_precision), curvature)
        kernel = tangent_kernel(predict_probabilities, params, points, weights=variances)
        factor = whitener(kernel + self.jitter * jnp.eye(len(points.y)), "per_class", _RIDGE)
        return StagePrior(predict_probabilities(params, points), factor)


@jax.jit
def _compute_uncertainty(net: Network, params: Tree, batch: Batch) -> jax.Array:
    """Return Σ_c p_c (1 − p_c) for each example, (n,)."""
    p = jax.nn.softmax(net(params, batch))
    return (p * (1 - p)).sum(axis=1)
