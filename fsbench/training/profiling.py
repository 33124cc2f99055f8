"""The cost of training, in time per step and in memory."""

import dataclasses
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from ..interface.method import Method
from ..interface.network import Tree
from ..interface.stage import Stage
from ..interface.task import Task
from ..utils.errors import InputError
from .experiment import build_first_stage
from .splits import Split

_MAX_TIMED_EXAMPLE_COUNT = 100_000_000


def get_peak_memory_bytes() -> int:
    """Return the peak memory use of the device or, on a CPU, of this process."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes.
    # On Linux, ru_maxrss starts from the parent's peak.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])


class _FitInterrupt(BaseException):
    """Its arguments are the parameters and the state that `fit` was called with."""


@dataclasses.dataclass
class _InterruptingTrainer:
    seed: int

    def fit(self, stage: Stage, params: Tree, state: Tree, *arguments: Any, **options: Any) -> NoReturn:
        raise _FitInterrupt(params, state)


def make_step_timer(method: Method, task: Task, split: Split, step_count: int) -> Callable[[], float]:
    """Return a function that runs `step_count` steps of the training loop and returns the seconds per step.

    Its first call compiles. A continual task is timed at its middle stage, which has the average memory size.
    """
    if (example_count := step_count * task.batch_size) > _MAX_TIMED_EXAMPLE_COUNT:
        raise InputError(
            f"steps × task.batch_size must be at most {_MAX_TIMED_EXAMPLE_COUNT}, got {example_count}"
        )
    stage, params = build_first_stage(method, dataclasses.replace(task, epochs=1), split, seed=0)
    params, state = method.start(stage, params)
    for index in range(task.stages // 2):
        stage = dataclasses.replace(stage, index=index)
        params, state = method.learn(stage, params, state)
        state = method.end_stage(stage, params, state)
    try:
        # `learn` can prepare the state for training, as `si` starts its path integral there.
        method.learn(dataclasses.replace(stage, run=_InterruptingTrainer(stage.run.seed)), params, state)
    except _FitInterrupt as interrupt:
        params, state = interrupt.args
    indices = np.arange(step_count * min(task.batch_size, stage.size)) % stage.size

    def time_steps() -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(stage.fit(params, state, indices=indices))
        return (time.perf_counter() - start_time) / step_count

    return time_steps
