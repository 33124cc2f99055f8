"""`kernel_ntk` against dense kernel ridge regression, and its calibration."""

import jax
import numpy as np
import pytest
from fsbench_methods.kernel_ntk import KernelNtk, fit_inverse_temperature
from harness import (
    init_first_stage,
)
from toys import Blobs

from fsbench import Batch, analytic


def test_kernel_ntk_is_equation_10_with_probabilities_calibrated_on_validation_data():
    method, task = KernelNtk(strength=0.01, bias_variance=0.5), Blobs()
    dense = analytic.Dense(bias_variance=0.5)
    layers = [analytic.Flatten(), dense, analytic.Relu(), dense, analytic.Relu(), dense]
    stage, params, state = init_first_stage(method, task)
    _, state = method.learn(stage, params, state)
    (x, y), (x_validation, y_validation) = stage.data, stage.validation
    kernel = analytic.analytic_ntk(layers, x) + 0.01 * len(x) * np.eye(len(x))
    scores = analytic.analytic_ntk(layers, x_validation, x) @ np.linalg.solve(kernel, np.eye(3)[y] - 1 / 3)
    logits = method.predict(stage.net, params, state, Batch(x_validation, y_validation, y_validation), None)
    np.testing.assert_allclose(logits, state.inverse_temperature * scores, rtol=1e-6)
    targets = np.eye(3)[y_validation] + 1 / (3 * len(y_validation))
    best, softer, sharper = (-(targets * jax.nn.log_softmax(f * logits)).sum() for f in (1, 0.9, 1.1))
    assert best < min(softer, sharper)
    assert state.stored_examples == len(x)


def test_kernel_ntk_inverse_temperature_is_finite_at_perfect_validation_accuracy():
    scores, labels = np.tile([1.0, 0.0], (99, 1)), np.zeros(99, int)
    assert jax.nn.sigmoid(fit_inverse_temperature(scores, labels)) == pytest.approx(99.5 / 100, abs=1e-5)


def test_kernel_ntk_computes_one_kernel_for_all_strengths():
    stages = [init_first_stage(KernelNtk(strength=strength), Blobs()) for strength in (1e-3, 1e-1)]
    weak, strong = (stage.run.method.learn(stage, params, state)[1] for stage, params, state in stages)
    assert weak.regression is strong.regression
