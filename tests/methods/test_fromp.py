"""`fromp` against a dense reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.fromp import Fromp
from harness import evaluate_penalty, init_first_stage, perturb_params
from method_helpers import compute_linear_fisher, end_two_stages, get_weights
from numpy.testing import assert_allclose
from scipy.special import softmax
from toys import LinearRolledBlobs, RolledBlobs


def test_fromp_matches_the_dense_dnn2gp_penalty_summed_over_past_stages():
    method = Fromp(strength=4.0, prior_precision=0.5, jitter=1e-3)
    stage, first_params, anchor, state = end_two_stages(method, LinearRolledBlobs())
    previous_stage = init_first_stage(method, stage.task)[0]
    curvature = previous_stage.size * compute_linear_fisher(previous_stage.data, first_params)
    curvature += stage.size * compute_linear_fisher(stage.data, anchor)
    current_params, expected = perturb_params(anchor, seed=2), 0
    for x in np.asarray(state.memory.examples.x[:12], np.float64).reshape(2, 6, 4):
        p = softmax(x @ get_weights(anchor), axis=1)
        jacobians = np.einsum("nc,nck,nj->cnjk", p, np.eye(3) - p[:, None], x).reshape(3, 6, -1)
        for g, d in zip(jacobians, (softmax(x @ get_weights(current_params), axis=1) - p).T, strict=True):
            kernel = g / (curvature.ravel() + 0.5) @ g.T + 1e-3 * np.eye(6)
            expected += 4 / 2 * d @ np.linalg.solve(kernel, d)
    assert evaluate_penalty(stage, current_params, state)[0] == pytest.approx(expected, rel=1e-3)


def test_fromp_stores_most_uncertain_points_per_class_and_clips_the_gradient():
    method = Fromp(clip=2.0)
    stage, params, state = init_first_stage(method, LinearRolledBlobs())
    stored_inputs = method.end_stage(stage, params, state).memory.examples.x[:6]
    p = softmax(stage.data.x @ get_weights(params), axis=1)
    by_uncertainty = np.argsort(-(p * (1 - p)).sum(axis=1))
    expected = np.concatenate(
        [by_uncertainty[stage.data.y[by_uncertainty] == label][:2] for label in range(3)]
    )
    assert sorted(stored_inputs[:, 0].tolist()) == sorted(stage.data.x[expected, 0].tolist())
    assert_allclose(method.transform_gradient([jnp.array([3.0, 4.0])])[0], [1.2, 1.6], rtol=1e-6)
    assert_allclose(method.transform_gradient([jnp.array([0.3, 0.4])])[0], [0.3, 0.4], rtol=1e-6)


def test_thirty_stages_take_five_shapes_of_state_and_padding_adds_no_penalty():
    class LongBlobs(RolledBlobs):
        stages = 30

    stage, params, state = init_first_stage(method := Fromp(), LongBlobs())
    states = [state]
    for index in range(29):
        states.append(method.end_stage(dataclasses.replace(stage, index=index), params, states[-1]))
    assert len({jax.tree.structure(state) for state in states}) == 5
    padded, moved = states[2], perturb_params(params)
    expected = float(evaluate_penalty(stage, moved, padded._replace(priors=padded.priors[:2]))[0])
    assert len(padded.priors) == 8 and evaluate_penalty(stage, moved, padded)[0] == pytest.approx(
        expected, rel=1e-4
    )
