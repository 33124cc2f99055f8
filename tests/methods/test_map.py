"""`map` against its closed-form gradient."""

from fsbench_methods.map import WeightDecay
from harness import evaluate_penalty, flatten_tree, init_first_stage
from numpy.testing import assert_allclose
from toys import Blobs


def test_weight_decay_gradient_is_strength_times_weights():
    stage, params, state = init_first_stage(WeightDecay(strength=0.3), Blobs())
    assert_allclose(
        flatten_tree(evaluate_penalty(stage, params, state)[1]), 0.3 * flatten_tree(params), rtol=1e-6
    )
