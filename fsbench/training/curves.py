"""The training curves of a run: loss, penalty, diagnostics and validation score at up to 100 points."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from ..interface.method import Method
from ..interface.stage import CHUNK_SIZE, Stage
from ..interface.task import Data, Task
from ..records.schema import CurvePoint, Curves
from ..utils.rng import make_key, preserve_global_generators
from .evaluation import Chunk, Predictor, evaluate_chunks
from .loop import Carry, get_stop_interval
from .splits import get_stage_data

T = TypeVar("T")

MAX_POINT_COUNT = 100
#: Examples scored for each example trained on. On LeNet, scoring one costs 0.5 to 0.7 of training on one.
SCORED_FRACTION = 0.04


@dataclass
class CurveRecorder:
    """Collects the points of one run from its calls of `Stage.fit`."""

    #: Called with each point as soon as training reaches it.
    write_point: Callable[[CurvePoint], None] = lambda point: None
    #: Examples that the run does not train on.
    validation: Data | None = None
    points: list[CurvePoint] = field(default_factory=list)
    #: The elapsed and the processor time spent on curves, which a run's times exclude.
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def set_validation(self, method: Method, data: Data | None) -> None:
        """Select up to `CHUNK_SIZE` examples of `data`, the same for every method and seed."""
        # Such a method's predictions during `fit` may be finite, and yet not those that it is scored by.
        predicts_after_fit = method.overrides("adapt") or all(map(method.overrides, ("predict", "end_stage")))
        self.validation = None if predicts_after_fit else data
        if self.validation and (count := len(self.validation.y)) > CHUNK_SIZE:
            self.validation = self.validation.take(np.random.default_rng(0).permutation(count)[:CHUNK_SIZE])

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - start_time
        self.cpu_seconds += time.process_time() - cpu_start_time

    def build_curves(self) -> Curves | None:
        """Return the points so far. Several calls of `fit` in a stage give too many, and some are dropped."""
        points = self.points
        with self.measure_time():
            if len(points) > MAX_POINT_COUNT:
                scored = _select_evenly([p for p in points if p.validation is not None], MAX_POINT_COUNT // 2)
                kept = {p.step: p for p in scored + _select_evenly(points, MAX_POINT_COUNT - len(scored))}
                points = [kept[step] for step in sorted(kept)]
            return Curves.from_points(points) if points else None


class FitCurve:
    """The points of one call of `Stage.fit`.

    `terms` has a row for each step: loss, penalty, the diagnostics in `names`, and the validation score. A
    checkpoint stores it, so a resumed run has the same points.
    """

    def __init__(
        self, recorder: CurveRecorder, method: Method, stage: Stage, terms: np.ndarray, names: list[str]
    ) -> None:
        self.recorder, self.method, self.stage, self.terms, self.names = recorder, method, stage, terms, names
        self.first_step = recorder.points[-1].step if recorder.points else 0
        interval = get_point_interval(stage.task, len(terms))
        self.pending_steps = deque([*range(interval, len(terms), interval), len(terms)])
        self.scored_steps = self._select_scored_steps()
        self.previous_step = 0
        self._validation: tuple[list[Chunk], np.ndarray] | None = None

    def add_points(self, completed: int, carry: Carry | None = None) -> None:
        """Add the points up to step `completed`, and score `carry` if that step has a validation point."""
        if not self.pending_steps or completed < self.pending_steps[0]:
            return
        with self.recorder.measure_time():
            if carry is not None and completed in self.scored_steps:
                self.terms[completed - 1, -1] = self._compute_score(carry)
            while self.pending_steps and self.pending_steps[0] <= completed:
                self._add_point(self.pending_steps.popleft())

    def truncate(self, finite_count: int) -> None:
        """End the curve of a `fit` that diverged after `finite_count` steps."""
        self.add_points(finite_count)
        if finite_count > self.previous_step:
            self._add_point(finite_count)

    def _add_point(self, step: int) -> None:
        losses, penalties, *others = self.terms[self.previous_step : step].T.tolist()
        loss, penalty = _round_value(sum(losses) / len(losses)), _round_value(sum(penalties) / len(losses))
        *values, score = [_round_value(column[-1]) for column in others]
        diagnostics = dict(zip(self.names, values, strict=True))
        point = CurvePoint(self.first_step + step, self.stage.index, loss, penalty, score, diagnostics)
        self.previous_step = step
        self.recorder.points.append(point)
        self.recorder.write_point(point)

    def _select_scored_steps(self) -> list[int]:
        """Return as many steps as `SCORED_FRACTION` allows, and at least the last one of a stage's first `fit`."""
        if self.recorder.validation is None:
            return []
        stage, step_count, points = self.stage, len(self.terms), self.recorder.points
        chunk_size = stage.task.micro_batch_size or CHUNK_SIZE
        padded_count = math.ceil(len(self.recorder.validation.y) / chunk_size) * chunk_size
        trained_count = step_count * min(stage.task.batch_size, stage.size)
        count = int(SCORED_FRACTION * trained_count / padded_count)
        is_first_fit = not points or points[-1].stage != stage.index
        # The host has the parameters only between calls to the device.
        interval = get_stop_interval(stage.net)
        steps = [step for step in self.pending_steps if step % interval == 0 or step == step_count]
        return _select_evenly(steps, max(count, int(is_first_fit)))

    @preserve_global_generators()
    def _compute_score(self, carry: Carry) -> float:
        """Return the task's ranked metric on the validation examples, or NaN if it cannot be computed."""
        stage, seed = self.stage, self.stage.run.seed
        net = replace(stage.net, state=stage.net.state | carry.model_state)
        # An untraced `predict` could modify the containers that training continues with.
        predictor = Predictor(self.method, net, *jax.tree.map(lambda leaf: leaf, (carry.params, carry.state)))
        assert self.recorder.validation is not None
        try:
            if self._validation is None:
                x, y = get_stage_data(stage.task, self.recorder.validation, stage.index, seed)
                self._validation = (
                    predictor.split_inputs(x, stage.index, partial(make_key, seed, "curves")),
                    y,
                )
            return evaluate_chunks(predictor, stage, *self._validation).metrics[stage.task.metric]
        except Exception:
            return math.nan


def get_point_interval(task: Task, step_count: int) -> int:
    """Return the steps between points. It is a power of 2, so that points coincide with ends of device calls."""
    point_count = max(1, MAX_POINT_COUNT // task.stages)
    return 1 << (math.ceil(step_count / point_count) - 1).bit_length()


def _select_evenly(items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` evenly spaced items, ending with the last."""
    count = min(count, len(items))
    return [items[len(items) * (index + 1) // count - 1] for index in range(count)]


def _round_value(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
