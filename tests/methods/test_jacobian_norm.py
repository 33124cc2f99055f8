"""`jacobian` against the closed form for a linear network."""

import pytest
from fsbench_methods.jacobian import JacobianNorm
from harness import evaluate_penalty, init_first_stage
from method_helpers import get_weights
from toys import LinearBlobs


def test_jacobian_norm_of_a_linear_function_is_its_frobenius_norm():
    stage, params, state = init_first_stage(JacobianNorm(strength=2.0), LinearBlobs())
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(
        2 * (get_weights(params) ** 2).sum(), rel=1e-5
    )
