from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fsbench import Batch, LogRange, Memory, Network, Stage, Step, Tree, setting, tangent_kernel

from .common import WithContext
from .mean_field import Gaussian, MeanField, compute_gaussian_kl


class SfsviState(NamedTuple):
    memory: Memory
    #: The logits' mean and log variance on the memory after the previous stage, each (memory capacity, classes).
    moments: Gaussian


@dataclass(frozen=True, kw_only=True)
class Sfsvi(WithContext, MeanField):
    """Sequential function-space variational inference.

    The linearized network has logits N(m_c, v_c), with m = f(x; μ) and v_c = Σᵢ σᵢ² (∂f_c/∂θᵢ)². The penalty
    is strength · meanₓ Σ_c KL(N(m_c, v_c) ‖ N(m*_c, v*_c)) over context points, with the gradient passing
    through the Jacobian. In the first stage the points are uniform noise and the prior is
    N(0, prior_variance). Predictions average sampled logits. The source takes 40 points from each past
    stage at every step; here `context_size` points come from all past stages, as in the other methods.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-4, 1e1))
    prior_variance: float = setting(1e-3, above=0)

    display_name = "S-FSVI"
    full_name = "Sequential function-space variational inference"
    equation = (
        r"\mathcal{L} = \mathbb{E}_q [\ell] + \frac{\lambda}{m} \sum_{i=1}^m "
        r"\sum_c \mathrm{KL}(q(f_c(x_i)) \,\|\, q^*(f_c(x_i)))"
    )
    citation = "Rudner et al. 2022, Continual Learning via Sequential Function-Space Variational Inference"

    def start(self, stage: Stage, params: Tree) -> tuple[Gaussian, SfsviState]:
        q, memory = self.init_posterior(params), Memory.empty(stage, self.context_size)
        return q, SfsviState(memory, compute_logit_moments(stage.net, q, memory.examples))

    def penalty(self, step: Step) -> jax.Array:
        memory = step.state.memory
        context_indices = memory.context(step.count)
        points = memory.examples.take(context_indices)
        prior = jax.tree.map(lambda moment: moment[context_indices], step.state.moments)

        def sample_noise_context() -> tuple[jax.Array, Gaussian, jax.Array]:
            key, x = jax.random.split(step.key)[0], step.batch.x
            if step.net.model.has_float_inputs:
                noise = jax.random.uniform(key, points.x.shape, x.dtype, x.min(), x.max())
            else:
                noise = jax.random.randint(key, points.x.shape, x.min(), x.max() + 1, x.dtype)
            log_variance = jnp.full_like(prior.log_variance, jnp.log(self.prior_variance))
            return noise, Gaussian(jnp.zeros_like(prior.mean), log_variance), jnp.ones_like(memory.mask)

        x, prior, mask = jax.lax.cond(
            memory.size == 0, sample_noise_context, lambda: (points.x, prior, memory.mask)
        )
        terms = compute_gaussian_kl(
            *compute_logit_moments(step.net, step.params, points._replace(x=x)), *prior
        )
        return self.strength * terms.sum(axis=1).mean(where=mask)

    def end_stage(self, stage: Stage, params: Gaussian, state: SfsviState) -> SfsviState:
        memory = state.memory.add(stage)
        return SfsviState(memory, compute_logit_moments(stage.net, params, memory.examples))

    def predict(self, net: Network, params: Gaussian, state: Tree, batch: Batch, key: jax.Array) -> jax.Array:
        return self.sample_predictions(net, params, batch, key).mean(axis=0)


@jax.jit
def compute_logit_moments(net: Network, q: Gaussian, points: Batch) -> Gaussian:
    variance = tangent_kernel(net.frozen(q.mean), q.mean, points, "diagonal", weights=q.variance)
    # The epsilon keeps the logarithm finite where all hidden units are inactive and the output has no bias.
    return Gaussian(net(q.mean, points), jnp.log(variance.T + 1e-30))
