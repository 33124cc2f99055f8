"""`frcl`'s KL terms, predictions and inducing point selection, against dense references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods import frcl
from numpy.testing import assert_allclose, assert_array_equal


def compute_dense_kl(mean, covariance, prior):
    """Return KL(N(mean, covariance) ‖ N(0, prior))."""
    solved = np.linalg.solve(prior, covariance + np.outer(mean, mean))
    return (np.trace(solved) - len(mean) + np.linalg.slogdet(prior)[1] - np.linalg.slogdet(covariance)[1]) / 2


@pytest.fixture
def posterior():
    with jax.enable_x64():
        rng = np.random.default_rng(0)
        yield frcl.FrclParams(None, jnp.array(rng.normal(size=(5, 2))), jnp.array(rng.normal(size=(5, 2, 5))))


def compute_covariances(q):
    return [np.tril(q.factor[:, c]) @ np.tril(q.factor[:, c]).T for c in range(2)]


def test_frcl_inducing_posterior_equals_weight_posterior_for_invertible_features(posterior):
    rng = np.random.default_rng(1)
    phi, new = jnp.array(rng.normal(size=(5, 5))), rng.normal(size=(7, 5))
    inducing_posterior = frcl.compute_inducing_posterior(phi, posterior, 0.0)
    expected = sum(
        compute_dense_kl(m, s, np.eye(5))
        for m, s in zip(posterior.mean.T, compute_covariances(posterior), strict=True)
    )
    assert frcl.compute_weight_kl(posterior) == pytest.approx(expected)
    assert frcl.compute_inducing_kl(phi, inducing_posterior) == pytest.approx(expected)
    mean, variance = frcl.predict_moments(jnp.array(new), phi, inducing_posterior)
    assert_allclose(mean, new @ posterior.mean, rtol=1e-6)
    assert_allclose(variance.T, [np.diag(new @ s @ new.T) for s in compute_covariances(posterior)], rtol=1e-6)


@pytest.mark.parametrize("point_count", [3, 8])
def test_frcl_closed_form_gradient_matches_finite_difference_of_dense_kl(posterior, point_count):
    old_phi, new_phi = np.random.default_rng(1).normal(size=(2, point_count, 5))
    inducing_posterior = frcl.compute_inducing_posterior(old_phi, posterior, 0.01)

    def compute_reference_kl(phi):
        prior = phi @ phi.T + inducing_posterior.jitter * np.eye(point_count)
        return sum(
            compute_dense_kl(m, s, prior)
            for m, s in zip(inducing_posterior.mean.T, inducing_posterior.covariance, strict=True)
        )

    value, gradient = jax.jit(jax.value_and_grad(frcl.compute_inducing_kl))(new_phi, inducing_posterior)
    direction = 1e-6 * np.random.default_rng(2).normal(size=new_phi.shape)
    assert value == pytest.approx(compute_reference_kl(new_phi))
    upper, lower = compute_reference_kl(new_phi + direction), compute_reference_kl(new_phi - direction)
    central_difference = (upper - lower) / 2
    assert (gradient * direction).sum() == pytest.approx(central_difference, rel=1e-5)


@pytest.mark.parametrize("point_count", [3, 12])
def test_frcl_trace_selection_accepts_the_same_swaps_as_a_dense_search(point_count):
    phi = np.random.default_rng(0).lognormal(size=(200, 6))
    jitter = 0.01 * (phi**2).sum(axis=1).mean()

    def compute_residual_trace(indices):
        cross = phi[indices] @ phi.T
        solved = np.linalg.solve(cross[:, indices] + jitter * np.eye(point_count), cross)
        return (phi**2).sum() - (cross * solved).sum()

    # Every example is proposed for every position, so the proposals include examples that are already selected.
    swaps = np.array([(position, example) for example in range(200) for position in range(point_count)])
    expected = initial_indices = np.arange(point_count)
    for position, candidate in swaps:
        swapped = np.where(np.arange(point_count) == position, candidate, expected)
        if candidate not in expected and compute_residual_trace(swapped) < compute_residual_trace(expected):
            expected = swapped
    assert_array_equal(frcl.minimize_residual_trace(phi, initial_indices, 0.01, swaps), expected)
    assert compute_residual_trace(expected) < 0.7 * compute_residual_trace(initial_indices)
