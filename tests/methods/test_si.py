"""`si` against closed forms for a quadratic loss."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from fsbench_methods.si import SynapticIntelligence
from harness import (
    flatten_tree,
    init_first_stage,
    perturb_params,
)
from method_helpers import get_weights
from numpy.testing import assert_allclose
from toys import LinearRolledBlobs


class SgdBlobs(LinearRolledBlobs):
    def optimizer(self, learning_rate, steps):
        return optax.sgd(learning_rate)


@dataclass(frozen=True)
class SiWithQuadraticLoss(SynapticIntelligence):
    def loss(self, step):
        return 3.0 / 2 * (step.params["kernel"] ** 2).sum()


def test_si_importance_on_a_quadratic_is_h_over_two_minus_eta_h():
    method = SiWithQuadraticLoss(learning_rate=0.2, damping=1e-12)
    stage, params, state = init_first_stage(method, SgdBlobs())
    params, state = method.learn(stage, params, state)
    state = method.end_stage(stage, params, state)
    assert_allclose(state.importance["kernel"], 3 / (2 - 0.2 * 3), rtol=1e-4)
    assert state.path_integral is None


def test_si_path_integral_is_unregularized_gradient_times_applied_update():
    method = SiWithQuadraticLoss(strength=5.0, learning_rate=0.01)
    stage, params, state = init_first_stage(method, LinearRolledBlobs(epochs=1, batch_size=100))
    state = state._replace(importance={"kernel": jnp.ones((4, 3))}, anchor=perturb_params(params, 1.0))
    after, state = method.learn(stage, params, state)
    expected = -3 * get_weights(params) * (get_weights(after) - get_weights(params))
    assert_allclose(state.path_integral["kernel"], expected, rtol=1e-3)
    assert expected.min() < 0
    scaled_state = state._replace(path_integral={"kernel": expected * 1e6})
    assert flatten_tree(method.end_stage(stage, after, scaled_state).importance).min() == 0
