"""`grad_l2` against the closed form for a linear network."""

import numpy as np
import pytest
from fsbench_methods.grad_l2 import GradientL2
from harness import evaluate_penalty, init_first_stage
from method_helpers import get_weights
from scipy.special import softmax
from toys import LinearBlobs


def test_grad_l2_uses_per_example_losses():
    stage, params, state = init_first_stage(GradientL2(strength=2.0), LinearBlobs())
    x, y = stage.data.take(np.arange(16))
    gradients = (softmax(x @ get_weights(params), axis=1) - np.eye(3)[y]) @ get_weights(params).T
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(
        2 * (gradients**2).sum(axis=1).mean(), rel=1e-5
    )
