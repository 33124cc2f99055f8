"""`x2=`, NNX models and other output shapes against the explicit Jacobian product, in float64."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from kernels.explicit_jacobian import (
    FORMS,
    SUBSCRIPTS,
    assert_close,
    compute_jacobian,
    compute_kernel,
    convert_to_function,
    flatten_tree,
    run_compiled,
    sample_normal,
    sample_uniform_like,
)

from fsbench import empirical_ntk, ntk_penalty, rkhs_norm, tangent_kernel
from fsbench.kernels.empirical import blocks

pytestmark = pytest.mark.slow

CONVNET = nn.Sequential(
    [
        *(nn.Conv(16, (2,), 2), nn.tanh, lambda x: x[:, :3] + x[:, -3:]),
        *(nn.Conv(16, (3,), use_bias=False), lambda x: jnp.tanh(x / 8).reshape(len(x), -1), nn.Dense(3)),
    ]
)
MLP = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(3)])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def assert_cross_kernel_matches(model, shape, counts, form, is_weighted=False):
    x, x2 = (sample_normal(count, *shape, seed=seed) for seed, count in enumerate(counts))
    fn, params = convert_to_function(model, x)
    weights = sample_uniform_like(params, seed=1) if is_weighted else None

    def compute_both(params):
        left = compute_jacobian(fn, params, x) * (flatten_tree(weights) if is_weighted else 1)
        expected = jnp.einsum(SUBSCRIPTS[form], left, compute_jacobian(fn, params, x2))
        return tangent_kernel(fn, params, x, form, x2=x2, weights=weights), expected

    assert_close(*run_compiled(compute_both, params))


@pytest.mark.parametrize(
    ("form", "counts", "is_weighted"),
    [
        ("per_class", (2, 5), False),
        ("full", (3, 1), False),
        ("trace", (4, 2), True),
        ("diagonal", (3, 3), False),
    ],
)
def test_cross_kernel_of_a_convolutional_network(form, counts, is_weighted):
    assert_cross_kernel_matches(CONVNET, (24, 2), counts, form, is_weighted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("counts", [(3, 5), (7, 1)], ids=str)
def test_uneven_blocks_of_a_cross_kernel(form, counts, monkeypatch):
    monkeypatch.setattr("fsbench.kernels.empirical.kernel.choose_block", lambda *_: blocks.Block(2, 2))
    assert_cross_kernel_matches(MLP, (4,), counts[:1] * 2 if form == "diagonal" else counts, form)


def test_a_cross_kernel_costs_the_block_that_is_asked_for():
    fn, params = convert_to_function(MLP, sample_normal(1, 4))

    def count_operations(column_count):
        kernel = jax.jit(lambda x, x2: tangent_kernel(fn, params, x, x2=x2))
        return kernel.lower(sample_normal(4, 4), sample_normal(column_count, 4)).cost_analysis()["flops"]

    assert count_operations(4000) <= 10.1 * count_operations(400)


def test_compiled_memory_of_a_cross_kernel_is_bounded_by_max_bytes():
    x, x2, max_bytes = sample_normal(600, 64, 2), sample_normal(60, 64, 2), 4e6
    fn, params = convert_to_function(CONVNET, x)
    kernel = jax.jit(partial(tangent_kernel, fn, outputs="trace", max_bytes=max_bytes))
    memory = kernel.lower(params, x, x2=x2).compile({"xla_backend_optimization_level": 0}).memory_analysis()
    assert memory.temp_size_in_bytes < max_bytes + 2 * memory.output_size_in_bytes


def test_an_interaction_within_x2_is_refused():
    model = nn.Sequential([nn.Dense(3), lambda y: y - y[0] / 2])
    variables = {"params": {"layers_0": {"kernel": sample_normal(2, 3), "bias": np.ones(3)}}}
    with pytest.raises(ValueError, match="examples interact"):
        empirical_ntk(model, variables, sample_normal(1, 2), x2=sample_normal(3, 2))


@pytest.mark.parametrize(
    ("x2", "form", "message"),
    [
        (np.ones((2, 5)), "per_class", r"x2 must be float64\[4\] like those of x, got float64\[5\]"),
        (np.ones((2, 4), np.uint8), "per_class", "got uint8"),
        (np.ones((0, 4)), "per_class", "x2 must contain at least one example"),
        (np.ones((2, 4)), "diagonal", "equal length, got 3 and 2"),
    ],
)
def test_invalid_second_inputs_raise(x2, form, message):
    with pytest.raises(ValueError, match=message):
        tangent_kernel(lambda weight, x: x @ weight, np.ones((4, 2)), np.ones((3, 4)), form, x2=x2)


@pytest.mark.parametrize(
    "arrange", [lambda y: y[:, 0], lambda y: y[:, :1].squeeze(), lambda y: y.reshape(len(y), 2, 3)]
)
def test_outputs_of_any_shape_are_flattened(arrange):
    model, x = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(6), arrange]), sample_normal(3, 2)
    fn, params = convert_to_function(model, x)
    rows = compute_jacobian(lambda params, x: fn(params, x).reshape(3, -1), params, x)
    assert_close(empirical_ntk(model, {"params": params}, x, "full"), compute_kernel(rows, "full"))
    expected = rkhs_norm(compute_kernel(rows, "per_class"), fn(params, x))
    assert_close(run_compiled(partial(ntk_penalty, model), {"params": params}, x), expected)


class NnxModel(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.hidden, self.head = (
            nnx.Linear(*shape, param_dtype=float, rngs=rngs) for shape in ((2, 5), (5, 3))
        )
        self.norm, self.dropout = nnx.BatchNorm(5, param_dtype=float, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.norm(self.hidden(x)))))


def compute_nnx_kernel(model, x):
    graph, params, others = nnx.split(model, nnx.Param, ...)
    rows = run_compiled(partial(compute_jacobian, lambda p, x: nnx.merge(graph, p, others)(x)), params, x)
    return compute_kernel(rows, "per_class")


@pytest.mark.filterwarnings("ignore:scatter inputs")  # NNX keeps running statistics in float32.
def test_an_nnx_model_is_refused_in_training_mode_and_exact_in_evaluation_mode():
    model, other, x = NnxModel(0), NnxModel(1), sample_normal(4, 2)
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        empirical_ntk(model, x)
    assert not model.norm.mean[...].any()
    model.eval(), other.eval()
    assert_close(empirical_ntk(model, x), compute_nnx_kernel(model, x))
    assert_close(empirical_ntk(model, nnx.state(other, nnx.Param), x), compute_nnx_kernel(other, x))
    assert_close(empirical_ntk(model, None, x), compute_nnx_kernel(model, x))
    with pytest.raises(ValueError, match="outputs='full'"):
        empirical_ntk(model, x, "full")


def test_the_penalty_of_an_nnx_model_has_the_gradient_of_equation_14():
    model, anchor, x = NnxModel(0), NnxModel(1), sample_normal(4, 2)
    model.eval(), anchor.eval()
    kernel, anchor_values = compute_nnx_kernel(anchor, x), anchor(x)
    actual = nnx.jit(nnx.grad(lambda model, anchor: ntk_penalty(model, x, anchor=anchor)))(model, anchor)
    expected = nnx.jit(nnx.grad(lambda model: rkhs_norm(kernel, model(x) - anchor_values)))(model)
    assert_close(flatten_tree(actual), flatten_tree(expected), 1e-8)


def test_an_anchor_is_variables_or_outputs_and_gets_no_gradient():
    x = sample_normal(4, 2)
    fn, params = convert_to_function(MLP, x)
    anchor = sample_uniform_like(params, seed=1)

    def compute_both(params, anchor):
        change = fn(params, x) - fn(anchor, x)
        kernels = [compute_kernel(compute_jacobian(fn, p, x), "per_class") for p in (anchor, params)]
        actual = [
            jax.value_and_grad(lambda a: ntk_penalty(MLP, {"params": params}, x, anchor=a))(value)
            for value in ({"params": anchor}, fn(anchor, x))
        ]
        return actual, [rkhs_norm(kernel, change) for kernel in kernels]

    actual, expected = run_compiled(compute_both, params, anchor)
    assert_close([value for value, _ in actual], expected, 1e-8)
    assert not flatten_tree([gradient for _, gradient in actual]).any()
    with pytest.raises(ValueError, match=r"anchor must have the outputs' shape \(4, 3\), got \(3,\)"):
        jax.eval_shape(lambda: ntk_penalty(MLP, {"params": params}, x, anchor=np.ones(3)))
