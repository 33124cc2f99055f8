"""`dropout` against the moments of inverted dropout."""

import numpy as np
from fsbench_methods.dropout import Dropout
from harness import init_first_stage, make_step
from method_helpers import get_weights
from numpy.testing import assert_allclose
from toys import Blobs

from fsbench.training.objective import prepare_step


def test_dropout_has_the_mean_and_variance_of_inverted_dropout_on_hidden_units():
    method = Dropout(strength=0.25)
    stage, params, _ = init_first_stage(method, Blobs())
    batch = stage.take(np.zeros(40_000, int))
    samples = prepare_step(method, make_step(stage, params, None, batch)).logits
    hidden = stage.net.get_features(params, batch)
    assert_allclose(samples.mean(axis=0), stage.net(params, batch)[0], atol=0.01)
    assert_allclose(samples.var(axis=0), hidden[0] ** 2 @ get_weights(params["layers_2"]) ** 2 / 3, rtol=0.05)
