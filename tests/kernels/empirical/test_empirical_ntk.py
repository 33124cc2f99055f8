"""Every algorithm for the empirical kernel against the explicit Jacobian product, in float64."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels.explicit_jacobian import (
    FORMS,
    assert_close,
    compute_jacobian,
    compute_kernel,
    convert_to_function,
    flatten_tree,
    run_compiled,
    sample_normal,
    sample_uniform_like,
)

from fsbench.kernels import backend
from fsbench.kernels.empirical import blocks, cpu
from fsbench.kernels.empirical.contractions import choose_strategy
from fsbench.kernels.empirical.jacobian import Jacobian
from fsbench.kernels.empirical.kernel import empirical_ntk, squared_gradients, tangent_kernel
from fsbench.kernels.forms import get_axes


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def make_module(body):
    """A Flax module whose `__call__` is `body(self, x)`."""
    return type(body.__name__, (nn.Module,), {"__call__": nn.compact(body)})()


def apply_head(x):
    return nn.Dense(3)(jnp.tanh(x).reshape(len(x), -1))


def assert_matches_reference(fn, params, x, forms=("per_class",), weighted=(), check_squares=False):
    weights = sample_uniform_like(params, seed=1)
    cases = [(form, False) for form in forms] + [(form, True) for form in weighted]

    def compute_both(params, weights, x):
        rows = compute_jacobian(fn, params, x)
        actual = [
            tangent_kernel(fn, params, x, form, weights=weights if is_weighted else None)
            for form, is_weighted in cases
        ]
        expected = [
            compute_kernel(rows, form, weights if is_weighted else None) for form, is_weighted in cases
        ]
        if check_squares:
            actual.append(flatten_tree(squared_gradients(fn, params, x)))
            expected.append(jnp.square(rows).sum((0, 1)))
        return actual, expected

    assert_close(*run_compiled(compute_both, params, weights, x))


def count_strategies(fn, params, x, form="per_class"):
    """Count the parameter arrays that are contracted pairwise, have materialized gradients, or have no layer."""
    jacobian = Jacobian(fn, params, x)
    pairwise = sum(
        choose_strategy(layer, *jacobian.shape, get_axes(form), False).pairwise
        for layer in jacobian.layers.values()
    )
    return pairwise, len(jacobian.layers) - pairwise, len(jacobian.params) - len(jacobian.layers)


@make_module
def all_strategies(self, x):
    x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(16, (2,), 2, use_bias=False)(x)))
    x = jnp.tanh(nn.Conv(16, (3,), use_bias=False)(x[:, :3] + x[:, -3:]) / 8)
    return apply_head(x)


@make_module
def mlp(self, x):
    return apply_head(nn.Dense(5)(x))


@pytest.mark.parametrize("form", FORMS)
def test_forms_with_and_without_weights(form):
    x = sample_normal(4, 24, 2)
    fn, params = convert_to_function(all_strategies, x)
    assert count_strategies(fn, params, x, form) == (2, 1, 3)
    assert_matches_reference(fn, params, x, [form], [form], check_squares=form == "diagonal")


@make_module
def called_twice(self, x):
    layer = nn.Dense(4)
    return apply_head(layer(jnp.tanh(layer(x))))


@make_module
def used_outside_its_layer(self, x):
    layer = nn.Dense(4)
    return apply_head(layer(x) * jnp.sin(layer.variables["params"]["kernel"]).sum())


@make_module
def tied_embedding(self, x):
    embedding = nn.Embed(5, 4)
    return embedding.attend(jnp.tanh(nn.Dense(4)(embedding((abs(x) * 3).astype(int) % 5).mean((1, 2)))))


@make_module
def attention(self, x):
    return apply_head(nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)))


@make_module
def scanned(self, x):
    def step(self, carry, _):
        return jnp.tanh(nn.Dense(4)(carry)), None

    block = nn.scan(
        type(make_module(step)), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )
    return apply_head(block()(x, None)[0])


@make_module
def rematerialized(self, x):
    return apply_head(nn.jit(nn.Dense)(4)(jnp.tanh(nn.remat(nn.Dense)(4)(x))))


@make_module
def one_jitted_function_twice(self, x):
    layer = jax.jit(lambda x, weight: jnp.tanh(x @ weight))
    first, second = (self.param(name, nn.initializers.ones, (4, 4)) for name in "ab")
    return apply_head(layer(layer(x, first), second))


class SquaredDense(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", self.kernel_init, (x.shape[-1], self.features)) ** 2


@make_module
def subclassed_dense(self, x):
    return apply_head(SquaredDense(4)(x))


@make_module
def low_rank(self, x):
    down, up = (
        self.param("down", nn.initializers.ones, (4, 2)),
        self.param("up", nn.initializers.ones, (2, 4)),
    )
    return apply_head(x @ (down @ up))


@make_module
def custom_derivative(self, x):
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: jax.vjp(jnp.matmul, *saved)[1](2 * g))
    return apply_head(product(nn.Dense(4)(x), self.param("w", nn.initializers.ones, (4, 4))))


@make_module
def stopped_and_unused(self, x):
    nn.Dense(2)(x)
    weight = self.param("w", nn.initializers.ones, (4, 4))
    return apply_head(jax.lax.stop_gradient(nn.Dense(4)(x) @ weight) + x @ weight)


@make_module
def rearranged_and_batched(self, x):
    weight = self.param("w", nn.initializers.ones, (5, 3 * 4))
    return apply_head(jnp.einsum("tdc,ntd->ntc", weight.T.reshape(3, 4, 5), x))


@make_module
def weight_on_the_left(self, x):
    weight = self.param("w", nn.initializers.ones, (4, 5))
    return apply_head(jnp.moveaxis(jax.lax.dot_general(weight, x, (((0,), (2,)), ((), ()))), 1, 0))


@pytest.mark.parametrize(
    ("model", "layer_count"),
    [
        (called_twice, 1),
        (used_outside_its_layer, 1),
        (tied_embedding, 1),
        (attention, 5),
        (scanned, 1),
        (rematerialized, 3),
        (one_jitted_function_twice, 3),
        (subclassed_dense, 1),
        (low_rank, 2),
        (custom_derivative, 2),
        (stopped_and_unused, 2),
        (rearranged_and_batched, 2),
        (weight_on_the_left, 2),
    ],
    ids=lambda case: type(case).__name__ if isinstance(case, nn.Module) else "",
)
def test_unmodified_models(model, layer_count):
    x = sample_normal(2, 3, 4)
    fn, params = convert_to_function(model, x)
    assert sum(count_strategies(fn, params, x)[:2]) == layer_count
    checks_weight_layout = model in (rearranged_and_batched, weight_on_the_left, stopped_and_unused)
    assert_matches_reference(
        fn,
        params,
        x,
        weighted=["per_class"] if checks_weight_layout else [],
        check_squares=checks_weight_layout,
    )


def make_random_convolution(seed):
    """Random rank, layout, stride, padding, dilation and groups. The input scale's gradient tests the pullback."""
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 2, 2 if seed % 3 == 2 else 1

    def draw_per_axis(low, high):
        return rng.integers(low, high + 1, rank).tolist()

    spatial = "HW"[:rank]
    layout = tuple("".join(rng.permutation(list(axes + spatial))) for axes in ("NC", "OI", "NC"))
    sizes = dict(zip(spatial, draw_per_axis(6, 7), strict=True)) | {"N": 1 + seed // 4 % 2, "C": 2 * groups}
    filter_sizes = dict(zip(spatial, draw_per_axis(1, 3), strict=True)) | {"I": 2, "O": 3 * groups}
    strides = draw_per_axis(1, 3)
    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=strides,
        padding=list(zip(draw_per_axis(-1, 2), draw_per_axis(0, 2), strict=True)),
        # Coprime to the stride, or the filter could read inserted zeros only.
        lhs_dilation=[int(rng.choice([1, stride + 1])) for stride in strides],
        rhs_dilation=draw_per_axis(1, 2),
        dimension_numbers=layout,
        feature_group_count=groups,
    )

    def apply_to_image(params, image):
        features = jnp.sin(convolve(image * params["scale"], params["filter"])).ravel()
        return sample_normal(2, features.size) @ features

    shape = [sizes[axis] for axis in layout[0]]
    params = {
        "scale": sample_normal(*shape, seed=1),
        "filter": sample_normal(*(filter_sizes[axis] for axis in layout[1])),
    }
    return jax.vmap(apply_to_image, (None, 0)), params, sample_normal(2, *shape)


@pytest.mark.parametrize("seed", range(8))
def test_random_convolution_with_each_strategy(seed, monkeypatch):
    assert_matches_reference(*make_random_convolution(seed), forms=[], weighted=["per_class"])
    # A negative cost forces the pairwise strategy, computed from pixel products.
    monkeypatch.setattr("fsbench.kernels.empirical.contractions._estimate_pixel_cost", lambda layer: -(10**9))
    assert count_strategies(*make_random_convolution(seed)) == (1, 0, 1)
    assert_matches_reference(*make_random_convolution(seed), forms=[FORMS[seed % 4]])


@make_module
def winograd_model(self, x):
    x = x * self.param("scale", nn.initializers.ones, x.shape[1:])
    return apply_head(nn.Conv(3, (3, 3), padding=((1, 1), (3, 0)), use_bias=False)(x) / 4)


@pytest.fixture
def force_winograd(monkeypatch):
    for name in ("WINOGRAD_GRADIENT_CHANNELS", "WINOGRAD_PULLBACK_CHANNELS", "WINOGRAD_PULLBACK_TILES"):
        monkeypatch.setattr(cpu, name, 1)
    monkeypatch.setattr(cpu, "get_backend", lambda: backend.CPU)
    monkeypatch.setattr("fsbench.kernels.empirical.contractions.MAX_JOINT_ENTRIES", 0)


@pytest.mark.usefixtures("force_winograd")
def test_winograd_with_partial_tiles():
    x = sample_normal(2, 7, 6, 2)
    fn, params = convert_to_function(winograd_model, x)
    assert any(cpu.get_winograd_window(layer, 1) for layer in Jacobian(fn, params, x).layers.values())
    assert_matches_reference(fn, params, x, ["per_class", "full"])


@pytest.mark.parametrize("choices", [backend.CPU, backend.ACCELERATOR], ids=["cpu", "accelerator"])
def test_wide_convolution_on_any_backend(choices, monkeypatch):
    monkeypatch.setattr(cpu, "get_backend", lambda: choices)
    x = sample_normal(2, 4, 3, cpu.DIRECT_PULLBACK_CHANNELS)
    assert_matches_reference(*convert_to_function(winograd_model, x), x)


@pytest.mark.usefixtures("force_winograd")
@pytest.mark.parametrize(
    ("model", "shape", "form", "weighted"),
    [(mlp, (3, 4), "diagonal", True), (winograd_model, (2, 4, 3, 2), "per_class", False)],
)
def test_gradient_of_the_kernel(model, shape, form, weighted):
    x = sample_normal(*shape)
    fn, params = convert_to_function(model, x)

    def actual_loss(params, weights):
        return jnp.square(tangent_kernel(fn, params, x, form, weights=weights)).sum()

    def expected_loss(params, weights):
        return jnp.square(compute_kernel(compute_jacobian(fn, params, x), form, weights)).sum()

    arguments = params, sample_uniform_like(params, seed=1) if weighted else None
    gradients = run_compiled(
        lambda *args: [jax.grad(loss, (0, 1))(*args) for loss in (actual_loss, expected_loss)], *arguments
    )
    assert_close(*map(flatten_tree, gradients))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block", [(5, 2), (2, 2)], ids=str)
def test_uneven_blocks_match_the_reference(form, block, monkeypatch):
    monkeypatch.setattr("fsbench.kernels.empirical.kernel.choose_block", lambda *_: blocks.Block(*block))
    x = sample_normal(5, 24, 2) if block == (2, 2) and form == "full" else sample_normal(5, 4)
    fn, params = convert_to_function(all_strategies if x.ndim == 3 else mlp, x)
    assert_matches_reference(
        fn, params, x, [form], ["per_class"] if form == "per_class" else [], check_squares=form == "diagonal"
    )


def test_compiled_memory_is_bounded_by_max_bytes():
    x = sample_normal(400, 64, 2)
    fn, params = convert_to_function(all_strategies, x)
    max_bytes = 4e6
    block = blocks.choose_block(Jacobian(fn, params, x), get_axes("trace"), False, max_bytes)
    assert 1 < block.example_count < len(x)
    kernel = jax.jit(partial(tangent_kernel, fn, outputs="trace", max_bytes=max_bytes))
    memory = kernel.lower(params, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < max_bytes + 2 * memory.output_size_in_bytes


class Examples(NamedTuple):
    images: jax.Array
    heads: jax.Array
    keys: jax.Array


def test_pytree_inputs_and_closed_over_tracers():
    def compute_both(params, x, temperature):
        def fn(params, x):
            noise = jax.vmap(lambda key: jax.random.normal(key, (5,)))(x.keys)
            logits = jnp.tanh(x.images @ params["body"] + noise)
            return jnp.einsum("nd,ndo->no", logits, params["heads"][x.heads]) / temperature

        expected = compute_kernel(compute_jacobian(fn, params, x), "per_class")
        return tangent_kernel(fn, params, x, max_bytes=1), expected

    x = Examples(sample_normal(3, 4), np.array([1, 0, 1]), jax.random.split(jax.random.key(0), 3))
    assert_close(
        *run_compiled(compute_both, {"body": sample_normal(4, 5), "heads": sample_normal(2, 5, 3)}, x, 2.0)
    )


@pytest.mark.usefixtures("force_winograd")
def test_vmap_over_parameters_and_lax_map_over_inputs():
    x = sample_normal(2, 2, 4, 3, 2)
    fn, params = convert_to_function(winograd_model, x[0])
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), params, sample_uniform_like(params, seed=1))

    def map_kernel(kernel, stacked, x):
        return jax.lax.map(lambda x: jax.vmap(kernel, (0, None))(stacked, x), x)

    def compute_expected(params, x):
        return compute_kernel(compute_jacobian(fn, params, x), "per_class")

    assert_close(
        *(
            run_compiled(partial(map_kernel, kernel), stacked, x)
            for kernel in (partial(tangent_kernel, fn), compute_expected)
        )
    )


def test_linear_model_in_closed_form():
    x = np.array([[1.0, 2.0], [3.0, -1.0]])
    variables = {"params": {"kernel": np.ones((2, 3)), "bias": np.ones(3)}}
    assert_close(empirical_ntk(nn.Dense(3), variables, x, "trace"), 3 * np.array([[6.0, 2.0], [2.0, 11.0]]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 3e-2)])
def test_lower_precision_accumulates_in_float32(dtype, tolerance):
    x = sample_normal(3, 4)
    fn, params = convert_to_function(mlp, x)
    expected = run_compiled(partial(tangent_kernel, fn), params, x)
    with jax.enable_x64(False):
        rounded_params, rounded_x = jax.tree.map(lambda leaf: leaf.astype(dtype), (params, x))
        kernel = empirical_ntk(mlp, {"params": rounded_params}, rounded_x)
    assert kernel.dtype == jnp.float32
    assert_close(kernel, expected, tolerance)


def test_every_product_uses_the_highest_precision():
    x = sample_normal(4, 24, 2)
    fn, params = convert_to_function(all_strategies, x)
    lines = jax.jit(partial(tangent_kernel, fn)).lower(params, x).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


class ModelWithTrainMode(nn.Module):
    layer: nn.Module

    @nn.compact
    def __call__(self, x, train=True):
        return self.layer(nn.Dense(3)(x), not train)


@pytest.mark.parametrize("layer", [nn.BatchNorm(), nn.Dropout(0.5)], ids=["batch_norm", "dropout"])
def test_training_mode_raises_and_evaluation_mode_succeeds(layer):
    model, x = ModelWithTrainMode(layer), sample_normal(4, 2)
    variables = sample_uniform_like(
        jax.eval_shape(partial(model.init, train=False), jax.random.key(0), x), low=0.5
    )
    with pytest.raises(ValueError, match="evaluation mode"):
        empirical_ntk(model, variables, x)
    assert empirical_ntk(model, variables, x, apply_kwargs={"train": False}).shape == (3, 4, 4)


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda y: y - y.mean(0), "examples interact"),
        (lambda y: y / y.ravel().max(), "examples interact"),
        (lambda y: jax.nn.softmax(y @ y.T) @ y, "examples interact"),
        (lambda y: y.cumsum(0), "examples interact"),
        (lambda y: y[::-1], "examples interact"),
        (lambda y: jax.lax.cond(True, lambda y: y.sort(0), lambda y: y, y), "examples interact"),
        (lambda y: y + jax.random.normal(jax.random.key(0), y.shape), "random numbers"),
        (lambda y: y.sum(0), r"shape \(examples, ...\)"),
        (lambda y: y @ y.T, "examples interact"),
        (lambda y: (y, y), r"shape \(examples, ...\)"),
        (lambda y: jnp.tile(y, (2, 1)), r"shape \(examples, ...\)"),
        (lambda y: y > 0, "floating-point"),
    ],
)
def test_unsupported_functions_raise(mix, message):
    with pytest.raises(ValueError, match=message):
        tangent_kernel(lambda weight, x: mix(x @ weight), sample_normal(2, 3), sample_normal(4, 2))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"outputs": "perclass"}, "outputs must be one of 'per_class'"),
        ({"x": np.ones((0, 2))}, "x must contain at least one example"),
        ({"x": (np.ones((4, 2)), np.ones(3))}, "same leading axis"),
        ({"x": [[1.0, 2.0]]}, "same leading axis"),
        ({"params": {}}, "params must contain at least one non-empty array"),
        ({"params": {"w": np.ones((2, 3), int)}}, r"params\['w'\] must be real"),
        ({"weights": {"w": np.ones((3, 2))}}, "weights must have shapes"),
        ({"weights": np.ones((2, 3))}, "weights must have shapes"),
        ({"max_bytes": 0}, "max_bytes must be positive"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    arguments = {"params": {"w": np.ones((2, 3))}, "x": np.ones((4, 2))} | overrides
    with pytest.raises(ValueError, match=message):
        tangent_kernel(lambda params, x: x @ params["w"], **arguments)


def test_variables_without_params_key_raise():
    with pytest.raises(ValueError, match='key "params"'):
        empirical_ntk(nn.Dense(3), {"kernel": np.ones((2, 3))}, np.ones((4, 2)))
