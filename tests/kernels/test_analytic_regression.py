"""Kernel ridge regression against direct solves."""

import numpy as np
import pytest

from fsbench.kernels import analytic_regression
from fsbench.kernels.analytic import analytic_ntk, mlp
from fsbench.kernels.analytic_regression import KernelRidge

LAYERS = mlp()
X, QUERIES, Y = (np.random.default_rng(0).normal(size=(30, 13))[:, part] for part in np.s_[:5, 5:10, 10:])


@pytest.mark.parametrize("ridge", [0, 1e-6, 0.1, 100])
def test_exact_regression_is_equation_10(ridge):
    regression = KernelRidge(LAYERS, X, Y, max_landmarks=len(X))
    weights = np.linalg.solve(analytic_ntk(LAYERS, X) + ridge * len(X) * np.eye(len(X)), Y)
    assert regression.exact
    np.testing.assert_allclose(regression.predict(QUERIES, ridge), analytic_ntk(LAYERS, QUERIES, X) @ weights)


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_nystrom_fits_every_example_within_the_landmarks_span(ridge, monkeypatch):
    monkeypatch.setattr(analytic_regression, "_CHUNK_SIZE", 4)
    regression = KernelRidge(LAYERS, X, Y, max_landmarks=17)
    landmarks = regression.landmarks
    cross_kernel = analytic_ntk(LAYERS, X, landmarks)
    weights = np.linalg.solve(
        cross_kernel.T @ cross_kernel + ridge * len(X) * analytic_ntk(LAYERS, landmarks), cross_kernel.T @ Y
    )
    assert not regression.exact
    assert len(landmarks) == 17
    expected = analytic_ntk(LAYERS, QUERIES, landmarks) @ weights
    np.testing.assert_allclose(regression.predict(QUERIES, ridge), expected)


def test_seed_determines_the_landmarks():
    first, same, other = (KernelRidge(LAYERS, X, Y, max_landmarks=17, seed=s).landmarks for s in (0, 0, 1))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("max_landmarks", [30, 29])
def test_duplicates_without_a_ridge_get_their_mean_target(max_landmarks):
    regression = KernelRidge(LAYERS, np.tile(X[:15], (2, 1)), Y, max_landmarks=max_landmarks)
    np.testing.assert_allclose(regression.predict(X[:15], 0), (Y[:15] + Y[15:]) / 2)


def test_kernels_are_computed_once_per_distinct_input(monkeypatch):
    regression = KernelRidge(LAYERS, X, Y)
    calls = []
    monkeypatch.setattr(analytic_regression, "analytic_ntk", lambda *a: calls.append(a) or analytic_ntk(*a))
    queries = QUERIES.copy()
    original_predictions = regression.predict(queries, 0.1)
    regression.predict(queries.copy(), 1.0)
    assert len(calls) == 1
    queries[0] += 1
    assert not np.allclose(regression.predict(queries, 0.1), original_predictions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KernelRidge(LAYERS, X, Y[:, 0]), "outputs"),
        (lambda: KernelRidge(LAYERS, X, Y[1:]), "outputs"),
        (lambda: KernelRidge(LAYERS, X, Y * np.nan), "finite"),
        (lambda: KernelRidge(LAYERS, X, Y, max_landmarks=0), "max_landmarks"),
        (lambda: KernelRidge(LAYERS, X, Y).predict(X, -1), "ridge"),
        (lambda: KernelRidge(LAYERS, X, Y).predict(X, np.nan), "ridge"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
