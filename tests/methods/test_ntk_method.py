"""`ntk` against closed forms and a dense reference."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest
from fsbench_methods.ntk import Ntk
from harness import (
    compute_dense_jacobian,
    evaluate_penalty,
    flatten_tree,
    init_first_stage,
    perturb_params,
)
from method_helpers import end_two_stages, get_weights
from numpy.testing import assert_allclose
from toys import Blobs, HeadedBlobs, LinearBlobs


def compute_dense_norm(jacobian, values, form, ridge):
    """Return uᵀK⁻¹u for the kernel `form`, from the Jacobian (n, O, P) and the values u (n, O)."""
    full = np.einsum("iap,jbp->iajb", jacobian, jacobian)
    per_class = np.einsum("iaja->aij", full)
    blocks = {
        "per_class": zip(per_class, values.T, strict=True),
        "diagonal": ((np.diag(np.diag(k)), u) for k, u in zip(per_class, values.T, strict=True)),
        "trace": ((per_class.mean(axis=0), u) for u in values.T),
        "full": [(full.reshape(values.size, -1), values.ravel())],
    }[form]
    return sum(u @ np.linalg.solve(k + ridge * np.diag(k).mean() * np.eye(len(k)), u) for k, u in blocks)


def test_ntk_norm_of_a_linear_function_is_its_weight_norm_once_the_context_spans_the_inputs():
    stage, params, state = init_first_stage(Ntk(strength=0.5, context_size=4, ridge=0.0), LinearBlobs())
    value, gradient = evaluate_penalty(stage, params, state)
    assert value == pytest.approx(0.5 * (get_weights(params) ** 2).sum(), rel=1e-3)
    assert_allclose(gradient["kernel"], get_weights(params), atol=1e-3)


def test_the_authors_penalty_solves_with_the_kernel_plus_the_identity():
    """Their code divides by m² for m context points, so its `reg` of 100 is a strength of 1 at m = 10."""
    stage, params, state = init_first_stage(Ntk(strength=1.0, ridge=0.0, absolute_ridge=1.0), Blobs())
    points = stage.take(np.arange(10))
    jacobian = compute_dense_jacobian(lambda p: stage.net(p, points), params)
    outputs = zip(jacobian.swapaxes(0, 1), np.transpose(stage.net(params, points)), strict=True)
    expected = 100 * sum(f @ np.linalg.solve(j @ j.T + np.eye(10), f) for j, f in outputs) / 10**2
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(float(expected), rel=1e-4)


def test_supervised_ntk_passes_no_gradient_through_the_kernel():
    stage, params, state = init_first_stage(Ntk(strength=1.0, context_size=5, ridge=0.01), Blobs())
    points = stage.take(np.arange(5))
    jacobian, values = (
        compute_dense_jacobian(lambda p: stage.net(p, points), params),
        stage.net(params, points),
    )
    expected = 0
    for j, f in zip(jacobian.swapaxes(0, 1), np.transpose(values), strict=True):
        expected += 2 * j.T @ np.linalg.solve(j @ j.T + 0.01 * (j**2).sum() / 5 * np.eye(5), f)
    assert_allclose(flatten_tree(evaluate_penalty(stage, params, state)[1]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("form", "context_size"),
    [("per_class", 5), ("per_class", 15), ("diagonal", 15), ("trace", 15), ("full", 15)],
)
def test_continual_ntk_matches_equation_14_with_previous_stage_kernel_and_per_point_head(form, context_size):
    method = Ntk(strength=3.0, kernel=form, context_size=context_size, ridge=0.01)
    stage, _, anchor, state = end_two_stages(method, HeadedBlobs())
    x, _, heads = state.memory.examples.take(state.memory.context(1)[:12])
    assert set(heads.tolist()) == {0, 1}

    def f(params):
        return stage.task.network().apply({"params": params}, x).reshape(-1, 3, 3)[np.arange(len(x)), heads]

    current_params = perturb_params(anchor, seed=2)
    expected = 3 * compute_dense_norm(
        compute_dense_jacobian(f, anchor), np.float64(f(current_params) - f(anchor)), form, 0.01
    )
    assert evaluate_penalty(stage, current_params, state, count=1)[0] == pytest.approx(expected, rel=1e-3)


def test_a_context_size_above_the_batch_size_is_declined():
    assert "must be at most 16" in dataclasses.replace(Ntk(), context_size=17).declines(Blobs())


def test_the_penalty_of_a_relu_network_is_weight_decay_along_its_jacobian():
    """Without biases, J θ = L f for L layers, so fᵀΘ⁻¹f = ‖Pθ‖² / L² for the projection P onto the rows of J."""

    class HomogeneousBlobs(Blobs):
        def network(self):
            return nn.Sequential([nn.Dense(8, use_bias=False), nn.relu, nn.Dense(3, use_bias=False)])

    stage, params, state = init_first_stage(
        Ntk(strength=1.0, kernel="full", context_size=3, ridge=0.0), HomogeneousBlobs()
    )
    rows = compute_dense_jacobian(lambda p: stage.net(p, stage.take(np.arange(3))), params).reshape(9, -1)
    projected = np.linalg.pinv(rows) @ rows @ flatten_tree(params)
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(
        float(projected @ projected) / 4, rel=1e-3
    )
