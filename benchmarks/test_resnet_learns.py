"""Each gradient-trained method lowers its loss on real CIFAR-10 images, in a run short enough for a CPU.

It is a sanity check: six steps on 32 images of `cifar10_1000`, at context 2 and a low learning rate.
"""

import numpy as np
import pytest

from fsbench.training.experiment import build_first_stage

WITH_CONTEXT = ["ntk", "function_l2", "jacobian", "adversarial"]


@pytest.mark.parametrize("name", ["none", "map", "dropout", "grad_l2", *WITH_CONTEXT])
def test_the_loss_decreases(build_run, benchmark, report_result, name):
    overrides = [
        "task.batch_size=32",
        "method.learning_rate=0.003",
        *["method.context_size=2"] * (name in WITH_CONTEXT),
    ]
    method, task, split = build_run(name, "cifar10_1000", *overrides)
    stage, params = build_first_stage(method, task, split, seed=0)
    benchmark.pedantic(stage.fit, method.start(stage, params), {"indices": np.arange(32), "epochs": 6})
    first, *_, last = stage.curves[0][:, 0]
    report_result(f"loss {first:.2f} to {last:.2f}")
    assert last < first
