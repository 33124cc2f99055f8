"""`function_l2` against closed forms for a linear network."""

import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.function_l2 import FunctionL2
from harness import evaluate_penalty, init_first_stage, perturb_params
from method_helpers import end_two_stages, get_weights
from toys import LinearBlobs, LinearRolledBlobs

from fsbench import Batch


def test_function_l2_squares_the_mean_norm():
    stage, _, state = init_first_stage(FunctionL2(strength=0.5), LinearBlobs())
    batch = Batch(jnp.array([[1.0, 0, 0, 0], [0, 3.0, 0, 0]]), jnp.zeros(2, int), jnp.zeros(2, int))
    # For f = a·x and inputs of norm 1 and 3, the squared mean norm is 4a²; the mean squared norm would be 5a².
    assert evaluate_penalty(stage, {"kernel": 2 * jnp.eye(4, 3)}, state, batch)[0] == pytest.approx(
        0.5 * 4 * 2**2
    )


def test_function_l2_measures_change_since_previous_stage_on_all_coresets():
    stage, _, anchor, state = end_two_stages(FunctionL2(strength=2.0, context_size=40), LinearRolledBlobs())
    current_params = perturb_params(anchor, seed=2)
    change = state.memory.examples.x[:12] @ (get_weights(current_params) - get_weights(anchor))
    expected = 2 * np.sqrt((change**2).sum(axis=1) + 1e-6).mean() ** 2
    assert evaluate_penalty(stage, current_params, state)[0] == pytest.approx(expected, rel=1e-4)
