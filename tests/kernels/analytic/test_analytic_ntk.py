"""The analytic NTK against closed forms, stored neural-tangents values and wide finite networks."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsbench.kernels import analytic
from fsbench.kernels.analytic import AvgPool, Conv, Dense, Flatten, Relu, analytic_ntk, lenet, mlp

# Written by peers/write_analytic_reference.py.
with np.load(Path(__file__).with_name("analytic_reference.npz")) as archive:
    REFERENCE = dict(archive)

DENSE_NO_BIAS = Dense(weight_variance=1, bias_variance=0)
POOLED_CONVNET = (Conv(3), Relu(), AvgPool(2), Flatten(), Dense())


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("index", range(len(REFERENCE["names"])), ids=REFERENCE["names"].tolist())
def test_matches_neural_tangents(index):
    case = json.loads(REFERENCE["cases"].item())[index]
    layers = [getattr(analytic, kind)(**settings) for kind, settings in case["layers"]]
    kernel_fn = getattr(analytic, f"analytic_{case['kernel']}")
    kernel = kernel_fn(layers, REFERENCE[f"x1_{index}"], REFERENCE[f"x2_{index}"], block_size=2)
    np.testing.assert_allclose(kernel, REFERENCE[f"result_{index}"], rtol=1e-6)


@pytest.mark.parametrize(
    ("layer", "function"),
    [(analytic.Erf(), jax.scipy.special.erf), (analytic.Gelu(), lambda u: u * jax.scipy.special.ndtr(u))],
    ids=["erf", "gelu"],
)
@pytest.mark.parametrize("scale", [1e-7, 1.0])
def test_smooth_activations_match_gaussian_quadrature(layer, function, scale):
    x = scale * np.array([[1.0, 0.5], [-1.2, 0.1], [0.3, -0.7]])
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    inputs = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2) @ x.T / np.sqrt(2)
    weights = np.outer(weights, weights).reshape(-1, 1) / (2 * np.pi)
    with jax.enable_x64():
        values, slopes = map(np.asarray, jax.jit(lambda u: jax.jvp(function, (u,), (1 + 0 * u,)))(inputs))
    nngp, layers = values.T @ (weights * values), [DENSE_NO_BIAS, layer, DENSE_NO_BIAS]
    np.testing.assert_allclose(analytic.analytic_nngp(layers, x), nngp, rtol=1e-8)
    expected = nngp + slopes.T @ (weights * slopes) * (x @ x.T / 2)
    np.testing.assert_allclose(analytic_ntk(layers, x), expected, rtol=1e-8)


def test_global_pooling_equals_pooling_with_a_window_of_the_whole_image():
    x, layers = sample_normal(3, 4, 4, 2), [Conv(3), Relu(), Conv(2), Relu()]
    expected = analytic_ntk([*layers, AvgPool(4), Flatten(), Dense()], x, block_size=3)
    actual = analytic_ntk([*layers, analytic.GlobalAvgPool(), Dense()], x, block_size=3)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_linear_network():
    x = sample_normal(4, 3)
    layers = [Dense(weight_variance=3, bias_variance=0.5), Dense(weight_variance=2, bias_variance=0.25)]
    first = 3 * x @ x.T / 3 + 0.5
    np.testing.assert_allclose(analytic_ntk(layers, x), 2 * first + (2 * first + 0.25), rtol=1e-12)


def test_one_hidden_layer_gives_the_arc_cosine_kernel_at_every_angle():
    angles = np.linspace(0, np.pi, 181)
    circle = np.sqrt(2) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    expected = (np.sin(angles) + 2 * (np.pi - angles) * np.cos(angles)) / (2 * np.pi)
    kernel = analytic_ntk([DENSE_NO_BIAS, Relu(), DENSE_NO_BIAS], circle[:1], circle)
    np.testing.assert_allclose(kernel[0], expected, rtol=0, atol=1e-11)


def test_float32_duplicates_get_the_exact_diagonal():
    x = np.tile(sample_normal(1, 50).astype(np.float32), (3, 1))
    hidden = Dense(weight_variance=2, bias_variance=0)
    kernel = analytic_ntk([hidden, Relu(), hidden, Relu(), hidden], x)
    assert kernel.dtype == np.float64
    np.testing.assert_allclose(kernel, 3 * 2 * np.mean(x[0].astype(np.float64) ** 2), rtol=1e-12)
    assert jnp.zeros(1).dtype == jnp.float32, "float64 must remain disabled for the caller"


def test_zero_inputs_without_bias_give_zero():
    assert not analytic_ntk([DENSE_NO_BIAS, Relu(), DENSE_NO_BIAS], np.zeros((2, 2))).any()


def test_is_the_limit_of_a_wide_network():
    x, width = jnp.asarray(sample_normal(3, 4, 4, 1)), 20_000

    def apply_network(params, image):
        filters, filter_bias, weights, bias = params
        hidden = jax.lax.conv_general_dilated(
            image[None], filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        hidden = jax.nn.relu((2 / 9) ** 0.5 * hidden + 0.1 * filter_bias)
        pooled = hidden.reshape(2, 2, 2, 2, width).mean(axis=(1, 3)).ravel()
        return (2 / pooled.size) ** 0.5 * pooled @ weights + 0.1 * bias

    rng = np.random.default_rng(1)
    params = [rng.normal(size=shape) for shape in [(3, 3, 1, width), (width,), (4 * width,), ()]]
    gradients = jax.jit(jax.vmap(jax.grad(apply_network), (None, 0)))(params, x)
    jacobian = np.concatenate([np.reshape(gradient, (3, -1)) for gradient in gradients], axis=1)
    np.testing.assert_allclose(
        analytic_ntk(POOLED_CONVNET, x, block_size=3), jacobian @ jacobian.T, atol=0.03
    )


@pytest.mark.parametrize("block_size", [1, 3])
def test_symmetric_and_blocked_kernels_match_the_single_block_kernel(block_size):
    x = sample_normal(7, 4, 4, 1)
    expected = analytic_ntk(POOLED_CONVNET, x, x)
    symmetric = analytic_ntk(POOLED_CONVNET, x, block_size=block_size)
    np.testing.assert_array_equal(symmetric, symmetric.T)
    np.testing.assert_allclose(symmetric, expected, rtol=1e-10)
    np.testing.assert_allclose(
        analytic_ntk(POOLED_CONVNET, x[:2], x, block_size=block_size), expected[:2], rtol=1e-10
    )


def test_rectangular_blocks_match_square_blocks(monkeypatch):
    x = sample_normal(19, 4, 4, 1)
    expected = analytic_ntk(POOLED_CONVNET, x, x, block_size=3)
    monkeypatch.setattr("fsbench.kernels.analytic.kernel._BLOCK_ENTRIES", 1)
    np.testing.assert_allclose(analytic_ntk(POOLED_CONVNET, x), expected, rtol=1e-10)
    np.testing.assert_allclose(analytic_ntk(POOLED_CONVNET, x[:5], x), expected[:5], rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analytic_ntk([], sample_normal(2, 3)), "no parameters"),
        (lambda: analytic_ntk([Dense(), Relu], sample_normal(2, 3)), "must be a Dense"),
        (lambda: analytic_ntk([Relu(), Dense()], sample_normal(2, 3)), "must follow"),
        (
            lambda: analytic_ntk([Conv(3), Flatten(), Relu(), Dense()], sample_normal(2, 4, 4, 1)),
            "must follow",
        ),
        (lambda: analytic_ntk([Conv(3)], sample_normal(2, 4, 4, 1)), "must output vectors"),
        (lambda: analytic_ntk(POOLED_CONVNET, sample_normal(2, 3)), "requires image inputs"),
        (lambda: analytic_ntk(POOLED_CONVNET, sample_normal(2, 4, 4)), "height, width, channels"),
        (lambda: analytic_ntk(lenet(), sample_normal(2, 8, 8, 1)), "window larger"),
        (
            lambda: analytic_ntk(mlp(), sample_normal(2, 3), sample_normal(2, 4)),
            r"x2.shape\[1:\] must be \(3,\)",
        ),
        (lambda: analytic_ntk(mlp(), sample_normal(3)), "batch of examples"),
        (lambda: analytic_ntk(mlp(), sample_normal(0, 3)), "non-empty"),
        (lambda: analytic_ntk(mlp(), [[np.nan]]), "finite"),
        (lambda: analytic_ntk(mlp(), sample_normal(2, 3), block_size=0), "block_size"),
        (lambda: analytic_ntk(mlp(), sample_normal(2, 3), block_size=2.5), "block_size"),
        (
            lambda: analytic_ntk([analytic.GlobalAvgPool(), Dense()], sample_normal(2, 3)),
            "requires image inputs",
        ),
        (lambda: Conv(0), "window"),
        (lambda: Conv(3, "CIRCULAR"), "padding"),
        (lambda: Dense(bias_variance=-1), "bias_variance"),
        (lambda: mlp(-1), "depth"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_overflow_raises():
    with pytest.raises(FloatingPointError, match="overflows float64"):
        analytic_ntk([DENSE_NO_BIAS, Relu(), DENSE_NO_BIAS], np.full((2, 2), 1e200))
