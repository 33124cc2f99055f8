"""The RKHS norm against NumPy's dense solver."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels.explicit_jacobian import FORMS, SUBSCRIPTS, assert_close, run_compiled, sample_normal

from fsbench.kernels.norm import ntk_penalty, rkhs_norm, squared_norm, whitener

# Outputs differ in scale, so that the tests fail if one ridge is shared between them.
ROWS = sample_normal(5, 3, 20) * np.array([[1], [3], [10]])
VALUES = sample_normal(5, 3, seed=1)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def compute_numpy_kernel(rows, form):
    return np.einsum(SUBSCRIPTS[form], rows, rows)


def compute_expected_norm(kernel, values, form, ridge):
    def solve_quadratic_form(matrix, vector):
        return vector @ np.linalg.solve(matrix + ridge * np.diag(matrix).mean() * np.eye(len(matrix)), vector)

    if form == "full":
        return solve_quadratic_form(kernel.reshape(values.size, -1), values.ravel())
    if form == "trace":
        kernel = [kernel / values.shape[1]] * values.shape[1]
    return sum(map(solve_quadratic_form, map(np.diag, kernel) if form == "diagonal" else kernel, values.T))


@pytest.mark.parametrize("form", FORMS)
def test_norm_under_vmap_over_the_ridge(form):
    kernel, ridges = compute_numpy_kernel(ROWS, form), np.array([0, 1e-4, 0.3])
    norms = run_compiled(jax.vmap(partial(rkhs_norm, kernel, VALUES, form)), ridges)
    assert_close(norms, np.array([compute_expected_norm(kernel, VALUES, form, ridge) for ridge in ridges]))


@pytest.mark.parametrize("form", FORMS)
def test_a_large_absolute_ridge_gives_the_l2_norm(form):
    norm = partial(rkhs_norm, compute_numpy_kernel(ROWS, form), VALUES, form)
    actual = run_compiled(lambda ridge: norm(absolute_ridge=ridge), 1e12)
    assert_close(1e12 * actual, np.square(VALUES).sum(), 1e-7)
    with pytest.raises(ValueError, match="absolute_ridge must be at least 0"):
        norm(absolute_ridge=np.float32(-1))


@pytest.mark.parametrize("form", FORMS)
def test_masked_points_are_ignored(form):
    @jax.jit
    def compute_norm(kernel, mask):
        return squared_norm(whitener(kernel, form, 0.3, mask), VALUES, form)

    mask = np.array([True, False, True, True, False])
    kernel = compute_numpy_kernel(np.where(mask[:, None, None], ROWS, np.nan), form)
    assert_close(
        compute_norm(kernel, mask),
        compute_expected_norm(compute_numpy_kernel(ROWS[mask], form), VALUES[mask], form, 0.3),
    )
    assert compute_norm(kernel, np.zeros(5, bool)) == 0


@pytest.mark.parametrize("form", FORMS)
def test_invalid_kernel_gives_a_non_finite_norm(form):
    kernel = compute_numpy_kernel(ROWS, form)
    is_first_entry = np.arange(kernel.size).reshape(kernel.shape) == 0
    invalid_kernels = np.stack(
        [
            -kernel,
            0 * kernel,
            np.where(is_first_entry, np.inf, kernel),
            np.where(is_first_entry, np.nan, kernel),
        ]
    )
    assert not np.isfinite(
        run_compiled(jax.vmap(lambda kernel: rkhs_norm(kernel, VALUES, form)), invalid_kernels)
    ).any()


@pytest.mark.parametrize("form", ["per_class", "diagonal"])
def test_an_output_with_a_zero_jacobian_is_left_out(form):
    masked_rows = np.concatenate([ROWS, 0 * ROWS[:, :1]], axis=1)
    masked_values = np.concatenate([VALUES, np.full_like(VALUES[:, :1], -1000)], axis=1)
    expected = rkhs_norm(compute_numpy_kernel(ROWS, form), VALUES, form)
    assert rkhs_norm(compute_numpy_kernel(masked_rows, form), masked_values, form) == pytest.approx(expected)


def test_the_ridge_handles_repeated_points_in_float32():
    kernel, values = compute_numpy_kernel(ROWS[[0, 0, 1]], "per_class"), VALUES[[0, 0, 1]]
    norm = run_compiled(rkhs_norm, kernel.astype(np.float32), values.astype(np.float32))
    assert norm.dtype == jnp.float32
    assert_close(norm, compute_expected_norm(kernel, values, "per_class", 1e-4), 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_whitener_inverts_the_kernel_and_squared_norm_does_not(form):
    def find_inversions(function, *args):
        jaxpr = jax.make_jaxpr(partial(function, outputs=form))(*args)
        return set(re.findall("cholesky|solve|rsqrt", str(jaxpr)))

    kernel = compute_numpy_kernel(ROWS, form)
    expected = {"rsqrt"} if form == "diagonal" else {"cholesky", "solve"}
    assert find_inversions(partial(whitener, ridge=0.1), kernel) == expected
    assert find_inversions(squared_norm, np.ones_like(kernel), VALUES) == set()


def test_penalty_has_no_gradient_through_the_kernel():
    """f = x u v has the kernel x xᵀ (u² + v²), and with one point the penalty (u v)² / (u² + v²)."""
    model = nn.Sequential([nn.Dense(1, use_bias=False), nn.Dense(1, use_bias=False)])

    def compute_penalty(u, v):
        params = {f"layers_{i}": {"kernel": jnp.full((1, 1), weight)} for i, weight in enumerate((u, v))}
        return ntk_penalty(model, {"params": params}, np.array([[7.0]]), ridge=0)

    value, gradient = run_compiled(jax.value_and_grad(compute_penalty, (0, 1)), 3.0, 4.0)
    assert_close(np.array([value, *gradient]), np.array([144, 96, 72]) / 25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: whitener(np.eye(3), "per_class", 0.1), r"shape \(O, n, n\) for outputs='per_class'"),
        (lambda: whitener(np.ones((2, 3)), "trace", 0.1), r"shape \(n, n\) for outputs='trace'"),
        (lambda: whitener(np.eye(3), "traced", 0.1), "outputs must be one of"),
        (lambda: whitener(np.eye(3), "trace", -1), "ridge must be at least 0"),
        (lambda: whitener(np.eye(3), "trace", 0.1, np.ones(2, bool)), "mask must have shape"),
        (lambda: squared_norm(np.ones((3, 5)), VALUES.T, "diagonal"), "values must have shape"),
        (lambda: squared_norm(np.ones((3, 5)), VALUES[:, :1], "diagonal"), "values must have shape"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
