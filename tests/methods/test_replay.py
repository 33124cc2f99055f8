"""`replay` against a directly computed cross-entropy."""

import numpy as np
import pytest
from fsbench_methods.replay import Replay
from harness import (
    evaluate_penalty,
)
from method_helpers import end_two_stages
from scipy.special import log_softmax
from toys import HeadedBlobs


def test_replay_is_cross_entropy_on_stored_examples_each_on_its_own_head():
    stage, _, params, state = end_two_stages(Replay(strength=2.0, context_size=40), HeadedBlobs())
    x, y, heads = state.examples.take(slice(12))
    logits = stage.task.network().apply({"params": params}, x).reshape(12, 3, 3)[np.arange(12), heads]
    expected = -2 * log_softmax(logits, axis=1)[np.arange(12), y].mean()
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(expected, rel=1e-5)
