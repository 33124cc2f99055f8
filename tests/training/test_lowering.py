"""Every built-in method's step lowers for CUDA, alone and batched. That needs no GPU."""

import jax
import numpy as np
import pytest
from fsbench_tasks.mnist import SmallMnist
from toys import Blobs, HeadedBlobs

from fsbench import Data
from fsbench.plugins.registry import Registry, build_method
from fsbench.training import loop, run_batching
from fsbench.training.checkpoints import Checkpoints
from fsbench.training.experiment import build_first_stage
from fsbench.training.fit import Fit
from fsbench.training.run_batching import train_stacked_steps
from fsbench.training.splits import load_tuning_split
from fsbench.training.trainer import Run

pytestmark = pytest.mark.slow


class BlankMnist(SmallMnist):
    def training_data(self):
        return Data(np.full((40, 28, 28, 1), 255, np.uint8), np.arange(40) % 10)


class LoweringRun(Run):
    """Lowers each `fit` for CUDA instead of taking its steps."""

    def fit(self, stage, params, state, *data):
        fit = Fit(self, stage, params, state, *data)
        arguments = self.method, stage.net, fit.plan, fit.carry, np.zeros(fit.row_shape, np.int32)
        traced = loop.train_steps.jitted.trace(
            *arguments, np.int32(0), np.int32(1), raw_inputs=fit.raw_inputs
        )
        self.programs = [traced.lower(lowering_platforms=("cuda",)).as_text()]
        if not self.method.overrides("learn"):
            method, net, plan, carry, rows = jax.eval_shape(run_batching._stack_trees, [arguments] * 2)
            plan = plan._replace(source=fit.plan.source, step_count=np.int32(1), point_interval=np.int32(1))
            traced = train_stacked_steps.trace(method, net, plan, carry, rows, np.int32(0), np.int32(1))
            self.programs.append(traced.lower(lowering_platforms=("cuda",)).as_text())
        return params, state


CASES = [(plugin.name, None) for plugin in Registry().load_all("method") if plugin.name != "kernel_ntk"]


@pytest.mark.parametrize(
    ("name", "task"), [*CASES, ("ntk", BlankMnist(size=20))], ids=lambda value: str(value)[:12]
)
def test_a_step_lowers_for_cuda(name, task, emulate_accelerator):
    emulate_accelerator()
    plugin = Registry().load("method", name)
    task = task or (
        Blobs() if build_method(plugin, HeadedBlobs(), {}).declines(HeadedBlobs()) else HeadedBlobs()
    )
    method = build_method(plugin, task, {})
    run = LoweringRun(method, 0, Checkpoints())
    stage, params = build_first_stage(method, task, load_tuning_split(task), 0, run)
    params, state = method.start(stage, params)
    if name == "fromp":  # Its first stage has no penalty to lower.
        state = method.end_stage(stage, params, state)
    method.learn(stage, params, state)
    assert all("lapack" not in program and "callback" not in program for program in run.programs)
    assert ("convolution" in run.programs[0]) == isinstance(task, BlankMnist)
