"""`vcl` and its mean-field sampling, against closed forms for a linear network."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fsbench_methods.mean_field import Gaussian, sample_logits
from fsbench_methods.vcl import Vcl
from harness import (
    get_next_stage,
    init_first_stage,
    perturb_params,
)
from method_helpers import get_weights
from numpy.testing import assert_allclose
from toys import HeadedBlobs, LinearRolledBlobs


def test_local_reparameterization_has_the_moments_of_sampled_weights():
    stage, q, _ = init_first_stage(Vcl(), LinearRolledBlobs())
    q = Gaussian(q.mean, perturb_params({"kernel": jnp.zeros((4, 3))}, 0.5))
    batch = stage.take(np.zeros(40_000, int))
    samples = sample_logits(stage.net, q, batch, jax.random.key(0))
    assert_allclose(samples.mean(axis=0), batch.x[0] @ get_weights(q.mean), atol=0.06)
    assert_allclose(samples.var(axis=0), batch.x[0] ** 2 @ get_weights(q.variance), rtol=0.05)


@dataclass(frozen=True)
class VclRegression(Vcl):
    """VCL with the expected loss of the regression y = xW + N(0, 1), for targets y = 0."""

    def loss(self, step):
        x, q = step.batch.x, step.params
        return ((x @ q.mean["kernel"]) ** 2 + x**2 @ q.variance["kernel"]).sum(axis=1).mean() / 2


class AnnealedBlobs(LinearRolledBlobs):
    def view(self, data, stage, rng):
        return data.take(np.arange(stage * 30, stage * 30 + 30))

    def optimizer(self, learning_rate, steps):
        return optax.adam(lambda count: learning_rate * (1 - count / steps))


def test_vcl_reaches_the_exact_posterior_precision_after_each_stage():
    method = VclRegression(coreset=False, learning_rate=0.05, initial_variance=0.1)
    stage, q, state = init_first_stage(method, AnnealedBlobs(epochs=600, batch_size=30))
    precision = 1
    for _ in range(2):
        q, state = method.learn(stage, q, state)
        state = method.end_stage(stage, q, state)
        precision += (stage.data.x**2).sum(axis=0)[:, None]
        assert_allclose(get_weights(q.variance) * precision, 1, rtol=0.01)
        stage = get_next_stage(stage)


def test_vcl_holds_out_its_coreset_and_gives_new_heads_the_standard_prior():
    method = Vcl()
    stage, initial, state = init_first_stage(method, HeadedBlobs(batch_size=1, epochs=1))
    q, state = method.learn(stage, initial, state)
    assert stage.run.step_count == stage.size - 6
    state = method.end_stage(stage, q, state)
    for before, after, prior in zip(initial, q, state.prior, strict=True):
        before, after, prior = (get_weights(tree["layers_2"]) for tree in (before, after, prior))
        assert (after[:, 3:] == before[:, 3:]).all()
        assert (prior[:, 3:] == 0).all()
        assert (prior[:, :3] == after[:, :3]).all()
