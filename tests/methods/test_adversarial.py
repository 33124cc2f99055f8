"""`adversarial` against a closed form and a first-order approximation."""

import jax
import numpy as np
import pytest
from fsbench_methods.adversarial import Adversarial
from harness import evaluate_penalty, init_first_stage
from method_helpers import get_weights
from numpy.testing import assert_allclose
from toys import Blobs, LinearBlobs


def test_adversarial_norm_of_a_linear_function_is_radius_times_its_frobenius_norm():
    stage, params, state = init_first_stage(Adversarial(radius=0.5), LinearBlobs())
    value, gradient = evaluate_penalty(stage, params, state)
    assert value == pytest.approx(0.5**2 * (get_weights(params) ** 2).sum(), rel=1e-4)
    assert_allclose(gradient["kernel"], 2 * 0.5**2 * get_weights(params), atol=1e-5)


def test_adversarial_takes_the_maximum_over_points_per_class():
    stage, params, state = init_first_stage(Adversarial(radius=1e-2, context_size=6), Blobs())
    x = stage.take(np.arange(6)).x
    jacobians = jax.vmap(jax.jacobian(lambda row: stage.task.network().apply({"params": params}, row)))(x)
    expected = 1e-4 * (jacobians**2).sum(axis=2).max(axis=0).sum()
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(float(expected), rel=0.02)
