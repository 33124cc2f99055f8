"""The tasks' networks have the published parameter counts, and match Flax's built-in layers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_tasks.networks import LeNet, Mlp
from fsbench_tasks.resnet import ResidualBlock, ResNet18

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("network", "example_shape", "parameter_count"),
    [
        (Mlp((256, 256), 10), (28, 28, 1), 785 * 256 + 257 * 256 + 257 * 10),
        (LeNet(), (28, 28, 1), 61_706),
        (ResNet18(), (32, 32, 3), 11_173_962),
    ],
    ids=["mlp", "lenet", "resnet18"],
)
def test_output_shape_and_parameter_count(network, example_shape, parameter_count):
    logits, variables = jax.eval_shape(network.init_with_output, KEY, jnp.zeros((2, *example_shape)))
    assert logits.shape == (2, 10)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameter_count


class ReferenceLeNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features, padding, pool_size in ((6, "SAME", 2), (16, "VALID", 2), (120, "VALID", 1)):
            x = nn.relu(nn.Conv(features, (5, 5), padding=padding)(x))
            x = nn.avg_pool(x, (pool_size, pool_size), strides=(pool_size, pool_size))
        x = nn.relu(nn.Dense(84)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


@pytest.mark.parametrize("tiled", [False, True])
def test_lenet_equals_flax_convolution_and_pooling(tiled):
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        x = rng.normal(size=(3, 28, 28, 1))
        shapes = jax.eval_shape(ReferenceLeNet().init, KEY, x)
        variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
        logits, expected = (
            jax.jit(network.apply)(variables, x) for network in (LeNet(tiled=tiled), ReferenceLeNet())
        )
        np.testing.assert_allclose(logits, expected, rtol=1e-9)


def test_lenet_rejects_other_image_sizes():
    with pytest.raises(ValueError, match="28, 28"):
        LeNet().init(KEY, jnp.zeros((2, 32, 32, 3)))


@pytest.mark.parametrize(("shape", "stride"), [((5, 32, 32, 2), 1), ((3, 9, 6, 4), 2), ((1, 48, 48, 1), 1)])
def test_tiled_block_has_the_outputs_and_gradients_of_flax_convolution(shape, stride):
    with jax.enable_x64(True):
        x = np.random.default_rng(0).normal(size=shape)
        variables = jax.tree.map(np.float64, jax.jit(ResidualBlock(4, stride).init)(KEY, x))

        def compute_value_and_gradients(tiled):
            block = ResidualBlock(4, stride, tiled)
            return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(block.apply(*a)).sum(), (0, 1)))(
                variables, x
            )

        assert_close = partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-10)
        jax.tree.map(assert_close, compute_value_and_gradients(True), compute_value_and_gradients(False))


def test_examples_do_not_interact_in_a_residual_block():
    block, x = ResidualBlock(4, stride=2), np.random.default_rng(0).normal(size=(3, 6, 6, 2))
    variables, apply = jax.jit(block.init)(KEY, x), jax.jit(block.apply)
    np.testing.assert_allclose(apply(variables, x[:1]), apply(variables, x)[:1], atol=1e-5)
