from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fsbench import (
    Batch,
    LogRange,
    Memory,
    Network,
    Stage,
    Step,
    Task,
    Tree,
    cross_entropy,
    inspect_model,
    setting,
    whitener,
)

from .common import MAX_KERNEL_ENTRY_COUNT, ContinualOnly, describe_excess

_SWAP_COUNT = 1000
_LOGIT_SAMPLE_COUNT = 4


class FrclParams(NamedTuple):
    """The trained parameters: the feature network, and the posterior over the last layer's weights."""

    network: Tree
    #: q(w_c) = N(μ_c, L_c L_cᵀ) for the current stage: μ (D, classes), and L (D, classes, D), whose entries
    #: above the diagonal are ignored.
    mean: jax.Array
    factor: jax.Array

    @property
    def lower_factor(self) -> jax.Array:
        index = jnp.arange(len(self.mean))
        return jnp.where(index[:, None, None] >= index, self.factor, 0)


class InducingPosterior(NamedTuple):
    """The posterior q(u_c) = N(m_c, S_c) at one stage's M inducing points. The state stacks one per stage.

    A stage with fewer points is padded with zero features. Both q and the prior are N(0, εI) on the padding and
    independent of the other points, so it adds nothing to the KL term or to predictions.
    """

    #: Shapes (M, classes) and (classes, M, M).
    mean: jax.Array
    covariance: jax.Array
    #: Σ_c (S_c + m_c m_cᵀ) and Σ_c log det S_c, the sufficient statistics for the KL term.
    second_moment: jax.Array
    log_det: jax.Array
    jitter: jax.Array


class FrclState(NamedTuple):
    """The inducing points of all past stages, and each stage's posterior at its points."""

    memory: Memory
    posteriors: InducingPosterior


@dataclass(frozen=True, kw_only=True)
class Frcl(ContinualOnly):
    """Functional regularization with Gaussian processes on the last hidden layer.

    Each stage learns f_c = w_cᵀφ(x) under a full-covariance q(w_c), where φ is the last hidden layer with a
    constant 1 appended. The penalty is strength · [Σ_c KL(q(w_c) ‖ N(0, I)) + Σₛ Σ_c KL(q(u_sc) ‖ N(0, Kₛ))] / N,
    where Kₛ = ΦΦᵀ + εI at stage s's inducing points under the current features. Predictions for stage s use q(uₛ).

    Departures from the source: the likelihood is a softmax, not robust-max, sampled in training and integrated
    by MacKay's approximation in prediction. For stability in float32, ε is `ridge` times the kernel's mean
    diagonal at the end of the stage, not 10⁻³. Each step estimates the sum over s from one past stage, round-robin.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-2, 1e2))
    ridge: float = setting(1e-3, above=0, search=LogRange(1e-4, 1e-1))
    inducing: Literal["trace", "random"] = "trace"
    #: L is initialized to this multiple of I. With the source's 1, sampling noise can keep later stages from training.
    initial_scale: float = setting(0.1, above=0)

    display_name = "FRCL"
    full_name = "Functional regularization for continual learning"
    equation = (
        r"\mathcal{L} = \mathbb{E}_q [\ell] + \frac{\lambda}{N} \left( \mathrm{KL}(q(w) "
        r"\,\|\, p(w)) + \sum_s \mathrm{KL}(q(u_s) \,\|\, p_\theta(u_s)) \right)"
    )
    citation = "Titsias et al. 2019, Functional Regularisation for Continual Learning with Gaussian Processes"
    needs_stage = True
    neutral = None
    anchored = False

    def declines(self, task: Task) -> str | None:
        entry_count = task.stages * task.classes * task.memory_size**2
        excess = describe_excess("stages × classes × task.memory_size²", entry_count, MAX_KERNEL_ENTRY_COUNT)
        return super().declines(task) or excess or _find_model_conflict(task)

    def start(self, stage: Stage, params: Tree) -> tuple[FrclParams, FrclState]:
        size, class_count = stage.task.memory_size, stage.task.classes
        shapes = (size, class_count), (class_count, size, size), (size, size), ()
        zeros = (jnp.zeros((stage.task.stages, *shape)) for shape in shapes)
        posteriors = InducingPosterior(*zeros, jitter=jnp.ones(stage.task.stages))  # type: ignore[misc]
        return FrclParams(params, jnp.zeros(0), jnp.zeros(0)), FrclState(Memory.empty(stage), posteriors)

    def learn(self, stage: Stage, params: FrclParams, state: FrclState) -> tuple[FrclParams, FrclState]:
        feature_count = compute_features(stage.net, params.network, stage.take(stage.coreset())).shape[1]
        mean = stage.rng.normal(0, feature_count**-0.5, (feature_count, stage.task.classes))
        factor = self.initial_scale * np.eye(feature_count)[:, None].repeat(stage.task.classes, axis=1)
        return stage.fit(FrclParams(params.network, jnp.asarray(mean), jnp.asarray(factor)), state)

    def loss(self, step: Step) -> jax.Array:
        # Not jitted, so that this pass updates the model's running statistics.
        phi, q = _trace_features(step.net, step.params.network, step.batch), step.params
        logit_std = jnp.linalg.norm(jnp.tensordot(phi, q.lower_factor, axes=1), axis=-1)
        noise = jax.random.normal(step.key, (_LOGIT_SAMPLE_COUNT, *logit_std.shape))
        logit_samples = phi @ q.mean + logit_std * noise
        return jax.vmap(cross_entropy, (0, None))(logit_samples, step.batch.y).mean()

    def penalty(self, step: Step) -> jax.Array:
        memory = step.state.memory
        past_stage_count = jnp.where(memory.size > 0, memory.examples.stage[memory.size - 1] + 1, 0)
        stage_index = step.count % jnp.maximum(past_stage_count, 1)
        phi, posterior = _get_inducing_posterior(step.net, step.params, step.state, stage_index)
        kl = compute_weight_kl(step.params) + past_stage_count * compute_inducing_kl(phi, posterior)
        return self.strength * kl / step.examples

    def end_stage(self, stage: Stage, params: FrclParams, state: FrclState) -> FrclState:
        indices = stage.coreset()
        if self.inducing == "trace":
            phi = stage.map(lambda batch: compute_features(stage.net, params.network, batch))
            swaps = stage.rng.integers([len(indices), len(phi)], size=(_SWAP_COUNT, 2))
            indices = minimize_residual_trace(phi.astype(np.float64), indices, self.ridge, swaps)
        inducing_phi = compute_features(stage.net, params.network, stage.take(indices))
        padded_phi = np.pad(inducing_phi, ((0, stage.task.memory_size - len(indices)), (0, 0)))
        # The ridge is relative to the mean diagonal of the kernel without the padding.
        ridge = self.ridge * (len(padded_phi) / len(indices))
        posterior = compute_inducing_posterior(padded_phi, params, ridge)
        posteriors = jax.tree.map(
            lambda stack, new: stack.at[stage.index].set(new), state.posteriors, posterior
        )
        return FrclState(state.memory.add(stage, indices), posteriors)

    @jax.default_matmul_precision("highest")
    def predict(
        self, net: Network, params: FrclParams, state: FrclState, batch: Batch, key: jax.Array
    ) -> jax.Array:
        mean, variance = predict_moments(
            compute_features(net, params.network, batch),
            *_get_inducing_posterior(net, params, state, batch.stage[0]),
        )
        # Centre the means before scaling, so that the result keeps the softmax's invariance to a common offset.
        return (mean - mean.mean(axis=1, keepdims=True)) / jnp.sqrt(1 + jnp.pi / 8 * variance)


def _find_model_conflict(task: Task) -> str | None:
    model = inspect_model(task)
    if model.feature_shape is None or model.feature_shape[:-1] != model.inputs.shape[:1]:
        return (
            "it replaces the last layer, which must be a Flax layer with inputs (n, width), not transformed"
        )
    try:
        jax.eval_shape(task.optimizer(1.0, 10**6).init, FrclParams(model.params, jnp.zeros(1), jnp.zeros(1)))
    except Exception:
        return "it trains a posterior beside the network, which the task's optimizer does not accept"
    return None


def _trace_features(net: Network, params: Tree, batch: Batch) -> jax.Array:
    """Return φ(x), the last hidden layer with a constant 1 appended, (n, D)."""
    return jnp.pad(net.get_features(params, batch), ((0, 0), (0, 1)), constant_values=1)


compute_features = jax.jit(_trace_features)


def _get_inducing_posterior(
    net: Network, params: FrclParams, state: FrclState, stage_index: jax.Array
) -> tuple[jax.Array, InducingPosterior]:
    """Return the current features (M, D) of the inducing points of one stage, and its stored posterior."""
    phi = compute_features(net, params.network, state.memory.get_stage_examples(stage_index, net.task))
    phi = jnp.where(state.memory.get_stage_mask(stage_index, net.task)[:, None], phi, 0)
    return phi, jax.tree.map(lambda stack: stack[stage_index], state.posteriors)


def compute_weight_kl(q: FrclParams) -> jax.Array:
    """Return Σ_c KL(q(w_c) ‖ N(0, I))."""
    log_det = jnp.log(jnp.diagonal(q.factor, axis1=0, axis2=2) ** 2).sum()
    return (jnp.square(q.mean).sum() + jnp.square(q.lower_factor).sum() - q.mean.size - log_det) / 2


@jax.jit
@jax.default_matmul_precision("highest")
def compute_inducing_posterior(phi: jax.Array, q: FrclParams, ridge: float) -> InducingPosterior:
    """Return q(u) with m = Φμ and S = ΦLLᵀΦᵀ + εI, for the features Φ (M, D) of the inducing points."""
    jitter = ridge * jnp.square(phi).sum(axis=1).mean()
    mean, covariance_factor = phi @ q.mean, jnp.einsum("md,dce->cme", phi, q.lower_factor)
    covariance = covariance_factor @ covariance_factor.mT + jitter * jnp.eye(len(phi))
    log_det = jnp.linalg.slogdet(covariance).logabsdet.sum()
    return InducingPosterior(mean, covariance, covariance.sum(axis=0) + mean @ mean.T, log_det, jitter)


def _compute_prior_whitener(phi: jax.Array, posterior: InducingPosterior) -> jax.Array:
    return whitener(phi @ phi.T + posterior.jitter * jnp.eye(len(phi)), "trace", 0.0)


@jax.default_matmul_precision("highest")
def compute_inducing_kl(phi: jax.Array, posterior: InducingPosterior) -> jax.Array:
    """Return Σ_c KL(N(m_c, S_c) ‖ N(0, K)) = ½ [tr(K⁻¹A) + C log det K − Σ_c log det S_c − CM].

    A is the second moment and C the number of classes. The gradient with respect to Φ, K⁻¹(CΦ − AK⁻¹Φ), is
    supplied in closed form, because differentiating through the Cholesky factorization is much slower.
    """
    constant_phi, class_count = jax.lax.stop_gradient(phi), posterior.mean.shape[1]
    inverse_factor = _compute_prior_whitener(constant_phi, posterior)
    inverse, log_det = inverse_factor.T @ inverse_factor, -2 * jnp.log(inverse_factor.diagonal()).sum()
    trace = (inverse * posterior.second_moment).sum()
    value = (trace + class_count * log_det - posterior.log_det - posterior.mean.size) / 2
    gradient = inverse @ (class_count * constant_phi - posterior.second_moment @ (inverse @ constant_phi))
    return value + (gradient * (phi - constant_phi)).sum()


def predict_moments(
    phi: jax.Array, inducing_phi: jax.Array, posterior: InducingPosterior
) -> tuple[jax.Array, jax.Array]:
    """Return the logits' mean aᵀm and variance k_xx − aᵀ(K − S)a, each (n, classes), where a = K⁻¹k_Zx."""
    inverse_factor = _compute_prior_whitener(inducing_phi, posterior)
    whitened = phi @ (inverse_factor @ inducing_phi).T
    a = whitened @ inverse_factor
    residual_variance = jnp.maximum(jnp.square(phi).sum(axis=1) - jnp.square(whitened).sum(axis=1), 0)
    posterior_variance = jnp.einsum("nm,cmk,nk->nc", a, posterior.covariance, a)
    return a @ posterior.mean, residual_variance[:, None] + posterior_variance


def minimize_residual_trace(
    phi: np.ndarray, indices: np.ndarray, ridge: float, swaps: np.ndarray
) -> np.ndarray:
    """Return the inducing `indices` after applying each of `swaps` that lowers Σₓ [k_xx − k_xZ K⁻¹ k_Zx].

    `phi` (N, D) has the features of all examples. Each row of `swaps` is a position in `indices` and the example
    proposed for it. The sum is ε tr(ΦᵀΦ G⁻¹) with G = Φ_ZᵀΦ_Z + εI. A swap is a rank-two update of G, so the
    Woodbury identity gives its effect in O(D²).
    """
    indices, scatter = indices.copy(), phi.T @ phi
    jitter = ridge * scatter.trace() / len(phi)
    inverse = np.linalg.inv(phi[indices].T @ phi[indices] + jitter * np.eye(len(scatter)))
    for position, candidate in swaps:
        if candidate in indices:
            continue
        pair = phi[[candidate, indices[position]]].T
        solved = inverse @ pair
        inverse_capacitance = np.linalg.inv(np.diag([1.0, -1.0]) + pair.T @ solved)
        if np.trace(inverse_capacitance @ solved.T @ scatter @ solved) > 0:
            inverse -= solved @ inverse_capacitance @ solved.T
            indices[position] = candidate
    return indices
