"""`kernel_regression` against scikit-learn, gradient descent and simulated ensembles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from fsbench import kernel_regression

RNG = np.random.default_rng(0)
X, X_TEST, Y = RNG.normal(size=(7, 2)), RNG.normal(size=(4, 2)), RNG.normal(size=(7, 3))
KERNEL = 2.0 * RBF(1.5)
TRAIN, TEST, TEST_TEST = KERNEL(X), KERNEL(X_TEST, X), KERNEL(X_TEST)
#: The Jacobians of a linear model with three outputs and 30 parameters.
ROWS, TEST_ROWS = RNG.normal(size=(7, 3, 30)), RNG.normal(size=(4, 3, 30))


@pytest.mark.parametrize(
    "options", [{"absolute_ridge": 0.1}, {"ridge": 0.05}, {"ridge": 0.05, "time": 1e9}], ids=str
)
def test_matches_a_gaussian_process(options):
    process = GaussianProcessRegressor(KERNEL, alpha=0.1, optimizer=None).fit(X, Y[:, 0])
    mean, covariance = process.predict(X_TEST, return_cov=True)
    posterior = kernel_regression(TRAIN, TEST, Y[:, 0], test_test_kernel=TEST_TEST, **options)
    for actual, expected in zip(posterior, (mean, np.diag(covariance), covariance), strict=True):
        assert_allclose(actual, expected, atol=1e-10)
    from_diagonal = kernel_regression(TRAIN, TEST, Y, test_test_kernel=np.diag(TEST_TEST), **options)
    assert_allclose(from_diagonal.variance, np.tile(np.diag(covariance)[:, None], 3), atol=1e-10)


def test_each_output_of_a_per_class_kernel_is_a_regression_of_its_own():
    kernels = [
        np.einsum("iok,jok->oij", *rows) for rows in ((ROWS, ROWS), (TEST_ROWS, ROWS), (TEST_ROWS,) * 2)
    ]
    posterior = kernel_regression(*kernels[:2], Y, 0.1, test_test_kernel=kernels[2])
    for output, (train, test, test_test) in enumerate(zip(*kernels, strict=True)):
        expected = kernel_regression(train, test, Y[:, output], 0.1, test_test_kernel=test_test)
        actual = posterior.mean[:, output], posterior.variance[:, output], posterior.covariance[output]
        assert_allclose(np.concatenate(actual, axis=None), np.concatenate(expected, axis=None))


def test_finite_time_matches_gradient_descent_and_its_ensemble():
    """A linear model's prediction is linear in its initial weights, so their covariance propagates exactly."""
    rows, test_rows, step_size = ROWS.reshape(21, 30), TEST_ROWS.reshape(12, 30), 2e-4
    prior = RNG.normal(size=(30, 30))
    # Column 0 is the mean of the weights, and the others are a factor of their covariance.
    weights, targets, expected = np.c_[np.zeros(30), prior], np.c_[Y.ravel(), np.zeros((21, 30))], []
    for step in range(5001):
        expected += [test_rows @ weights] * (step in (0, 500, 5000))
        weights = weights - step_size * rows.T @ (rows @ weights - targets) / 21

    def compute_kernels(factor):
        pairs = (ROWS, ROWS), (TEST_ROWS, ROWS), (TEST_ROWS, TEST_ROWS)
        return [np.einsum("iok,jpk->iojp", left @ factor, right @ factor) for left, right in pairs]

    (train, test, _), nngp = compute_kernels(np.eye(30)), compute_kernels(prior)
    posterior = kernel_regression(train, test, Y, time=[0, 0.1, 1], test_test_kernel=nngp[2], nngp=nngp[:2])
    for index, values in enumerate(expected):
        covariance = values[:, 1:] @ values[:, 1:].T
        assert_allclose(posterior.mean[index].ravel(), values[:, 0], atol=1e-3)
        assert_allclose(posterior.covariance[index].reshape(12, 12), covariance, atol=1e-3 * covariance.max())
        assert_allclose(posterior.variance[index].ravel(), np.diag(covariance), rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_kernel_gives_the_minimum_norm_solution(dtype):
    train, test = (x.astype(dtype) @ X.astype(dtype).T for x in (X, X_TEST))
    assert_allclose(kernel_regression(train, test, Y), X_TEST @ np.linalg.pinv(X) @ Y, atol=1e-5)


def test_the_arguments_are_not_modified():
    train = TRAIN.copy()
    kernel_regression(train, TEST, Y, 1.0)
    assert (train == TRAIN).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"test_kernel": TEST.T}, r"test_kernel must have shape \(7, 7\)"),
        ({"test_kernel": TEST[0]}, r"test_kernel must have shape \(m, 7\)"),
        ({"targets": Y[:5]}, r"train_kernel must have shape \(5, 5\)"),
        ({"targets": Y * np.nan}, "targets must be non-empty, real and finite"),
        ({"train_kernel": np.diag(TRAIN)}, "2 to 4 axes"),
        ({"train_kernel": np.triu(TRAIN)}, "symmetric"),
        ({"train_kernel": TRAIN - np.eye(7)}, "positive semi-definite"),
        ({"train_kernel": TRAIN - np.eye(7), "ridge": 1e-3}, "positive semi-definite"),
        ({"ridge": -1}, "ridge must be finite and at least 0"),
        ({"time": [1, -1]}, "time must be at least 0"),
        ({"test_test_kernel": np.ones(3)}, r"\(4, 4\) or \(4,\)"),
        ({"nngp": (TRAIN, TEST)}, "requires test_test_kernel"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(ValueError, match=message):
        kernel_regression(**{"train_kernel": TRAIN, "test_kernel": TEST, "targets": Y} | overrides)
