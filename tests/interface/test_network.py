"""Batch normalization with statistics from the conditioning set."""

import flax.linen as nn
import jax
import numpy as np
from fsbench_methods.none import Plain
from harness import flatten_tree, init_first_stage
from toys import Blobs

from fsbench import Batch, tangent_kernel


class BatchNormBlobs(Blobs):
    def network(self):
        return nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=False), nn.relu, nn.Dense(3)])


def test_with_batch_norm_neither_output_nor_kernel_entry_depends_on_the_batch():
    stage, params, _ = init_first_stage(Plain(), BatchNormBlobs())
    one, other = stage.take(np.array([0, 1, 2, 3])), stage.take(np.array([0, 1, 50, 60]))
    np.testing.assert_allclose(stage.net(params, one)[:2], stage.net(params, other)[:2], rtol=1e-6)
    kernel = jax.jit(lambda batch: tangent_kernel(stage.net.frozen(params), params, batch))
    np.testing.assert_allclose(kernel(one)[:, :2, :2], kernel(other)[:, :2, :2], rtol=1e-5)


def test_batch_norm_gradient_matches_flax_on_the_conditioning_set():
    stage, params, _ = init_first_stage(Plain(), BatchNormBlobs())
    x, labels = stage.net.conditioning, np.zeros(20, int)
    reference = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=False), nn.relu, nn.Dense(3)])

    def compute_flax_variance(params):
        return reference.apply({"params": params, **stage.net.state}, x, mutable=True)[0].var()

    gradient = jax.grad(lambda params: stage.net(params, Batch(x, labels, labels)).var())(params)
    np.testing.assert_allclose(
        flatten_tree(gradient), flatten_tree(jax.grad(compute_flax_variance)(params)), atol=1e-5
    )
