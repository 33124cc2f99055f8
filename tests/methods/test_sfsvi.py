"""`sfsvi` against a closed form and a dense Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.sfsvi import Sfsvi, compute_logit_moments
from harness import evaluate_penalty, flatten_tree, init_first_stage, perturb_params
from method_helpers import end_two_stages, get_weights
from numpy.testing import assert_allclose
from toys import HeadedBlobs, LinearRolledBlobs


def test_sfsvi_is_the_mean_diagonal_kl_between_linearized_networks():
    stage, _, old, state = end_two_stages(Sfsvi(strength=2.0, context_size=40), LinearRolledBlobs())
    new, x = perturb_params(old, 0.2, seed=2), np.float64(state.memory.examples.x[:12])
    (m, v), (m_old, v_old) = ((x @ get_weights(q.mean), x**2 @ get_weights(q.variance)) for q in (new, old))
    expected = 2 * ((np.log(v_old / v) + (v + (m - m_old) ** 2) / v_old - 1) / 2).sum(axis=1).mean()
    assert evaluate_penalty(stage, new, state)[0] == pytest.approx(expected, rel=1e-4)


def test_sfsvi_differentiates_the_variance_through_the_jacobian():
    stage, q, _ = init_first_stage(Sfsvi(), HeadedBlobs())
    points = stage.take(np.arange(5))

    def compute_reference(q):
        jacobian = jax.jacobian(lambda p: stage.net(p, points))(q.mean)
        leaf_variances = jax.tree.map(lambda j, v: (j**2 * v).reshape(5, 3, -1).sum(-1), jacobian, q.variance)
        return jnp.log(sum(jax.tree.leaves(leaf_variances))).sum()

    gradient = jax.jit(jax.grad(lambda q: compute_logit_moments(stage.net, q, points).log_variance.sum()))(q)
    assert flatten_tree(gradient.mean).any()
    assert_allclose(flatten_tree(gradient), flatten_tree(jax.jit(jax.grad(compute_reference))(q)), atol=1e-4)
