"""The host's state during one call of `Stage.fit`: it shuffles, detects divergence and saves checkpoints."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..interface.network import Batch, StoredBatch, Tree
from ..interface.stage import Stage
from ..utils.deadline import is_past_deadline
from ..utils.errors import DivergenceError
from ..utils.rng import make_key, make_rng
from . import loop
from .curves import FitCurve, get_point_interval
from .optimizer import select_builder


class Fit:
    """A trainer takes the steps of `take_rows`, and passes their results to `record_steps`, until `is_finished`.

    `run` is the `trainer.Run` that it belongs to.
    """

    def __init__(
        self,
        run: Any,
        stage: Stage,
        params: Tree,
        state: Tree,
        source: Batch | None,
        indices: np.ndarray,
        epochs: int,
    ) -> None:
        self.run, self.stage, self.epochs = run, stage, epochs
        self.raw_inputs = source is None or isinstance(source, StoredBatch)
        self._start_time, fit_id = run.read_clock(), (stage.index, len(stage.curves))
        method, net, batch_size = run.method, stage.net, min(stage.task.batch_size, stage.size)
        self.step_count = epochs * math.ceil(len(indices) / batch_size)
        #: Its `source` is on the host, unless the method passed one.
        self.plan = plan = loop.Plan(
            _pad_data(stage, run.padded_size) if source is None else Batch(*source),
            np.int32(len(indices)),
            np.int32(self.step_count),
            make_key(run.seed, "method_steps", *fit_id),
            make_key(run.seed, "augment", *fit_id),
            select_builder(method, net.model, params, run.get_schedule_length(self.step_count)),
            np.int32(get_point_interval(stage.task, self.step_count)),
        )
        carry = loop.init_carry(method, net, params, state, plan.optimizer, plan.step_count)
        self._inputs = method, net, plan, params, state, indices
        infer_carry = partial(loop.infer_carry, method, net, plan, batch_size, self.raw_inputs)
        self.carry, self._terms, self.completed = run.checkpoints.restore(
            self._inputs, carry, self.step_count, infer_carry
        )
        names = loop.list_diagnostic_names(method, net, plan, self.carry, batch_size, self.raw_inputs)
        if not self.completed:
            self._terms = np.full((self.step_count, len(names) + 3), np.nan)
        self._curve = run.recorder and FitCurve(run.recorder, method, stage, self._terms, names)
        if self._curve:
            self._curve.add_points(self.completed)
        batches = _shuffle_batches(run.seed, fit_id, indices, batch_size, epochs)
        self._batches = itertools.islice(batches, self.completed, None)
        self.row_shape = loop.get_steps_per_call(net, run.padded_size), batch_size
        #: What `finish` raises.
        self.error: Exception | None = None

    @property
    def is_finished(self) -> bool:
        return self.completed == self.step_count or self.error is not None

    def get_next_stop(self) -> int:
        """Return the step after which the next call returns: at the latest, where the curve scores the parameters."""
        scored_steps = self._curve.scored_steps if self._curve else []
        return min(
            self.completed + self.row_shape[0],
            self.step_count,
            *(s for s in scored_steps if s > self.completed),
        )

    def take_rows(self, stop: int) -> np.ndarray:
        """Return the example indices of the steps up to `stop`, padded to the shape that all calls share."""
        rows = np.zeros(self.row_shape, np.int32)
        rows[: stop - self.completed] = list(itertools.islice(self._batches, stop - self.completed))
        return rows

    def record_steps(self, stop: int, terms: np.ndarray, carry: loop.Carry) -> None:
        """Record the steps up to `stop`, whose losses, penalties and diagnostics are the first rows of `terms`."""
        run, stage = self.run, self.stage
        self._terms[self.completed : stop, :-1] = terms = terms[: stop - self.completed]
        if not np.isfinite(terms[:, :2]).all():
            row, term = np.argwhere(~np.isfinite(terms[:, :2]))[0]
            if self._curve:
                self._curve.truncate(self.completed + int(row))
            position = f"step {self.completed + row + 1} of stage {stage.index + 1}"
            self.error = DivergenceError(f"the {('loss', 'penalty')[term]} is not finite at {position}")
            return
        self.completed, self.carry = stop, carry
        if self._curve:
            self._curve.add_points(stop, self.carry)
        seconds = run.read_clock() - self._start_time
        run.checkpoints.save_if_due(self._inputs, self.carry, self._terms, stop, seconds, is_past_deadline())
        if not stage.curves:
            run.report_progress((stage.index + stop / self.step_count) / stage.task.stages)

    def finish(self) -> tuple[Tree, Tree]:
        """Return the trained parameters and the method's state."""
        if self.error:
            raise self.error
        stage = self.stage
        stage.curves.append(self._terms[:, :2].reshape(self.epochs, -1, 2).mean(axis=1))
        self.run.step_count += self.step_count
        self.run.training_seconds += self.run.read_clock() - self._start_time
        stage.net = replace(stage.net, state=stage.net.state | self.carry.model_state)
        return self.carry.params, self.carry.state


def _pad_data(stage: Stage, padded_size: int) -> Batch:
    length = max(padded_size, stage.size)
    x = np.zeros((length, *stage.data.x.shape[1:]), stage.data.x.dtype)
    y = np.zeros(length, stage.task.likelihood.target_dtype)
    x[: stage.size], y[: stage.size] = stage.data
    return Batch(x, y, np.full(length, stage.index, np.int32))  # type: ignore[arg-type]


def _shuffle_batches(
    seed: int, fit_id: tuple[int, int], indices: np.ndarray, batch_size: int, epochs: int
) -> Iterator[np.ndarray]:
    for epoch in range(epochs):
        order = make_rng(seed, "order", *fit_id, epoch).permutation(indices)
        yield from np.resize(order, (math.ceil(len(order) / batch_size), batch_size))
