"""A diagonal Gaussian over a network's weights, shared by `vcl` and `sfsvi`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fsbench import Batch, Layer, LogRange, Network, Step, Tree, cross_entropy, setting

from .common import ContinualOnly


class Gaussian(NamedTuple):
    mean: Tree
    log_variance: Tree

    @property
    def variance(self) -> Tree:
        return jax.tree.map(jnp.exp, self.log_variance)


def compute_gaussian_kl(mean: Any, log_variance: Any, prior_mean: Any, prior_log_variance: Any) -> jax.Array:
    """Return KL(N(mean, variance) ‖ N(prior mean, prior variance)), elementwise."""
    log_ratio = log_variance - prior_log_variance
    return (jnp.exp(log_ratio) - 1 - log_ratio + (mean - prior_mean) ** 2 * jnp.exp(-prior_log_variance)) / 2


def sample_logits(net: Network, q: Gaussian, batch: Batch, key: jax.Array) -> jax.Array:
    """Return one sample of the logits per example, (n, classes).

    Flax's dense and convolution layers sample their outputs from N(x·μ, x²·σ²), the local reparameterization of
    Kingma et al. 2015. Every other parameter is sampled once per batch, as are those of a layer that a wrapper or a
    transformation stands before, since its output need not be linear in them.
    """
    variance, sample_counter = q.variance, itertools.count()

    def sample_normal(mean: jax.Array, variance: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.fold_in(key, next(sample_counter)), mean.shape, mean.dtype)
        # The epsilon keeps the square root's gradient finite where a layer without bias has a zero input.
        return mean + jnp.sqrt(variance + 1e-30) * noise

    weights = jax.tree.map(sample_normal, q.mean, variance)
    leaves = map(jax.tree.leaves, (weights, q.mean, variance))
    moments = {id(weight): pair for weight, *pair in zip(*leaves, strict=True)}

    def sample_layer_output(layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any]) -> Any:
        params = layer.get_params() if layer.is_affine else None
        if not (ids := set(map(id, jax.tree.leaves(params)))) or not ids <= moments.keys():
            return call(x)
        layer_mean, layer_variance = (
            jax.tree.map(lambda leaf, i=i: moments[id(leaf)][i], params) for i in (0, 1)
        )
        return sample_normal(layer.apply(layer_mean, x), layer.apply(layer_variance, x**2))

    # XLA eliminates the unused weight samples of the layers that `sample_layer_output` replaces.
    return net(weights, batch, sample_layer_output)


@dataclass(frozen=True, kw_only=True)
class MeanField(ContinualOnly):
    """A method whose parameters are a `Gaussian`, and whose loss is the expected cross-entropy.

    The sources share 5 to 10 weight samples across a batch. Here each example has one independent sample.
    """

    initial_variance: float = setting(1e-4, above=0, search=LogRange(1e-7, 1e-2))
    prediction_samples: int = setting(10, at_least=1, at_most=1000)

    neutral: ClassVar[dict[str, Any]] = {"strength": 0.0, "initial_variance": 1e-24}

    @jax.jit
    def init_posterior(self, params: Tree) -> Gaussian:
        """Return a Gaussian with mean `params` and variance `initial_variance`."""
        return Gaussian(params, optax.tree.full_like(params, jnp.log(self.initial_variance)))

    def loss(self, step: Step) -> jax.Array:
        return cross_entropy(sample_logits(step.net, step.params, step.batch, step.key), step.batch.y).mean()

    def export_model(self, net: Network, params: Gaussian, state: Tree) -> tuple[Network, Gaussian, None]:
        return net, params, None

    def sample_predictions(self, net: Network, q: Gaussian, batch: Batch, key: jax.Array) -> jax.Array:
        """Return samples of the logits, (prediction_samples, n, classes)."""
        return jax.vmap(lambda k: sample_logits(net, q, batch, k))(
            jax.random.split(key, self.prediction_samples)
        )
