"""The state of a run, and its training when it is not batched with others."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..interface.method import Method
from ..interface.network import Batch, Tree
from ..interface.stage import Stage
from ..utils.deadline import check_deadline
from . import loop
from .checkpoints import Checkpoints
from .curves import CurveRecorder
from .fit import Fit
from .sharding import replicate_tree


@dataclass
class Run:
    """The state that the stages of a run share. It implements `Trainer`."""

    method: Method
    seed: int
    checkpoints: Checkpoints
    #: Called with the completed fraction of the run.
    report_progress: Callable[[float], None] = lambda fraction: None
    #: Training arrays are padded to this length, so that stages of different sizes share one compilation.
    padded_size: int = 0
    #: The size of the network's own parameters.
    network_bytes: int = 0
    step_count: int = 0
    training_seconds: float = 0.0
    #: If None, `fit` records no points.
    recorder: CurveRecorder | None = None

    def fit(
        self, stage: Stage, params: Tree, state: Tree, source: Batch | None, indices: np.ndarray, epochs: int
    ) -> tuple[Tree, Tree]:
        self.train(fit := Fit(self, stage, params, state, source, indices, epochs))
        return fit.finish()

    def train(self, fit: Fit) -> None:
        plan = fit.plan._replace(source=jax.device_put(fit.plan.source))
        plan, fit.carry = replicate_tree(fit.stage.task, (plan, fit.carry))
        while not fit.is_finished:
            steps = fit.take_rows(stop := fit.get_next_stop()), np.int32(fit.completed), np.int32(stop)
            arguments = self.method, fit.stage.net, plan, fit.carry, *steps
            carry, terms = self.call_steps(*arguments, raw_inputs=fit.raw_inputs)
            fit.record_steps(stop, np.asarray(terms), carry)
            check_deadline()

    def read_clock(self) -> float:
        """Return the seconds on a clock that stops while curves are recorded."""
        return time.perf_counter() - (self.recorder.seconds if self.recorder else 0.0)

    def get_schedule_length(self, step_count: int) -> int:
        return step_count

    def call_steps(self, *arguments: Any, raw_inputs: bool) -> Any:
        return loop.train_steps(*arguments, raw_inputs=raw_inputs)


@dataclass
class TruncatedRun(Run):
    """The base of a run that shortens each `fit`, but builds its schedule for the full length.

    A schedule of a static length may reject a short one, and would need another compilation.
    """

    _full_step_count: int = 0

    def record_full_length(self, stage: Stage, indices: np.ndarray, epochs: int) -> int:
        """Record the step count of the full `fit`, and return its steps per epoch."""
        steps_per_epoch = math.ceil(len(indices) / min(stage.task.batch_size, stage.size))
        self._full_step_count = epochs * steps_per_epoch
        return steps_per_epoch

    def get_schedule_length(self, step_count: int) -> int:
        return self._full_step_count
