"""`ewc` against the closed-form Fisher of a linear network."""

import pytest
from fsbench_methods.ewc import Ewc
from harness import evaluate_penalty, init_first_stage, perturb_params
from method_helpers import compute_linear_fisher, end_two_stages, get_weights
from numpy.testing import assert_allclose
from toys import LinearRolledBlobs


@pytest.mark.parametrize("kind", ["true", "empirical"])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_ewc_fisher_uses_per_example_gradients_at_any_batch_size(kind, batch_size):
    method = Ewc(fisher=kind)
    stage, params, state = init_first_stage(method, LinearRolledBlobs(batch_size=batch_size))
    fisher = method.end_stage(stage, params, state).fisher
    assert_allclose(fisher["kernel"], compute_linear_fisher(stage.data, params, kind), rtol=1e-4)


@pytest.mark.parametrize("anchors", ["separate", "online"])
def test_ewc_has_the_gradient_of_one_quadratic_for_each_stage(anchors):
    method = Ewc(strength=7.0, anchors=anchors)
    stage, first_params, second_params, state = end_two_stages(method, LinearRolledBlobs())
    current_params = perturb_params(second_params, seed=2)
    first_anchor = first_params if anchors == "separate" else second_params
    expected = compute_linear_fisher(init_first_stage(method, stage.task)[0].data, first_params) * (
        get_weights(current_params) - get_weights(first_anchor)
    )
    expected += compute_linear_fisher(stage.data, second_params) * (
        get_weights(current_params) - get_weights(second_params)
    )
    assert_allclose(evaluate_penalty(stage, current_params, state)[1]["kernel"], 7 * expected, atol=1e-5)
