"""What the checks of methods and of tasks share: short runs on validation data, and the reporting of failures."""

import functools
import math
import re
import tempfile
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..interface.method import Method
from ..interface.network import Batch, Tree
from ..interface.stage import Stage
from ..interface.task import Task
from ..records.schema import Measurements
from ..training.checkpoints import Checkpoints
from ..training.experiment import train_and_evaluate
from ..training.splits import Split, load_tuning_split
from ..training.trainer import TruncatedRun
from ..utils.errors import DivergenceError, InputError, format_exception
from ..utils.rng import preserve_global_generators

MIN_EPOCHS = 2
#: The steps of a stage in a short run, and in the longer one that confirms a lack of effect, as during a warm-up.
SHORT_STEP_COUNT, LONG_STEP_COUNT = 20, 2000


class CheckError(Exception):
    """A failed check. Each argument is a message about one mistake, addressed to the plugin's author."""


class NotApplicableError(Exception):
    """The check does not apply to this plugin."""


@dataclass(frozen=True)
class CheckResult:
    subject: str
    check: str
    #: None if it passed.
    failure: str | None


@dataclass
class Checker:
    """Runs the checks of one plugin, and reports each cause of failure once."""

    _causes: set[str] = field(default_factory=set)

    def run(
        self, subject: str, title: str, check: Callable[..., Any], *arguments: Any
    ) -> Generator[CheckResult, None, bool]:
        """Yield the results of `check(*arguments)`, and return False if it failed."""
        try:
            with preserve_global_generators():
                check(*arguments)
        except NotApplicableError:
            return True
        except CheckError as error:
            messages = error.args
        except Exception as error:
            is_expected = isinstance(error, InputError | DivergenceError)
            messages = (str(error) if is_expected else format_exception(error),)
        else:
            yield CheckResult(subject, title, None)
            return True
        for message in messages:
            # One mistake gives other shapes and values on each task. Digits in a name or a line number are kept.
            if (cause := re.sub(r"(?<![\w.])(?<!line )\d[\d.e+-]*", "", message)) not in self._causes:
                self._causes.add(cause)
                yield CheckResult(subject, title, message)
        return False


@dataclass
class ShortRun(TruncatedRun):
    """Ends a stage after `MIN_EPOCHS` epochs or `min_step_count` steps, whichever is later."""

    min_step_count: int = SHORT_STEP_COUNT

    def fit(
        self, stage: Stage, params: Tree, state: Tree, source: Batch | None, indices: np.ndarray, epochs: int
    ) -> tuple[Tree, Tree]:
        steps_per_epoch = self.record_full_length(stage, indices, epochs)
        # Any other number of epochs is a setting of the method, whose effect must show.
        if epochs == stage.task.epochs:
            epochs = max(MIN_EPOCHS, min(epochs, math.ceil(self.min_step_count / steps_per_epoch)))
        return super().fit(stage, params, state, source, indices, epochs)


load_split = functools.cache(load_tuning_split)


def run_briefly(
    method: Method, task: Task, step_count: int = SHORT_STEP_COUNT, checkpoints: Checkpoints | None = None
) -> Measurements:
    """Train in a `ShortRun`, on the first problem if the task has several."""
    split = load_split(task)
    first = Split({"": split.first_problem}, split.scored_on, split.pretrained)
    make_run = functools.partial(ShortRun, min_step_count=step_count)
    return train_and_evaluate(method, task, first, 0, checkpoints, make_run=make_run)


_run_once = functools.cache(run_briefly)


def run_cached(method: Method, task: Task, step_count: int = SHORT_STEP_COUNT) -> Measurements:
    return _run_once(method, task, step_count if task.epochs > MIN_EPOCHS else SHORT_STEP_COUNT)


def clear_caches() -> None:
    """They are keyed by class, and what a class reads may have changed since an earlier check."""
    load_split.cache_clear()
    _run_once.cache_clear()


def check_resumed_result(compute: Callable[[Checkpoints], float], quantity: str, generators: str) -> None:
    """Call `compute` twice. The first call saves each `fit`, and the second restores it."""
    with tempfile.TemporaryDirectory() as directory:
        saving, restoring = Checkpoints(Path(directory)), Checkpoints(Path(directory))
        try:
            expected, resumed = compute(saving), compute(restoring)
        except Exception as error:
            raise CheckError(
                f"saving and restoring the parameters, state and optimizer state raises {format_exception(error)}"
            ) from error
    failures = [f"its checkpoint is rejected: {reason}" for reason in restoring.restore_errors]
    if not np.isclose(resumed, expected, rtol=1e-5, atol=0):
        failures.append(f"the {quantity} is {resumed:.7g} after resuming, expected {expected:.7g}")
    if failures:
        raise CheckError(
            f"{failures[0]}. A resumed run calls the hooks again, and they must return the same values: "
            f"draw random numbers from {generators}, and keep no state in global variables"
        )
