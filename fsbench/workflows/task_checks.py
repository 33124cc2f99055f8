"""What every task must do."""

from collections.abc import Generator

import numpy as np

from ..plugins.registry import Plugin, build_task
from ..records.schema import Measurements
from ..training.checkpoints import Checkpoints
from ..training.experiment import build_first_stage
from ..training.probe import ProbeRun, Unregularized
from ..training.splits import load_final_split, load_tuning_split
from ..utils.rng import seed_global_generators
from .check_runs import (
    LONG_STEP_COUNT,
    SHORT_STEP_COUNT,
    Checker,
    CheckError,
    CheckResult,
    check_resumed_result,
    load_split,
    run_cached,
)


def check_task(plugin: Plugin) -> Generator[CheckResult, None, bool]:
    """Yield the results, and return whether the task trains, so that methods can be checked on it."""
    checker, name = Checker(), plugin.name
    yield from checker.run(name, "loads the same data twice", _check_data_is_deterministic, plugin)
    yield from checker.run(name, "keeps test data out of training", _check_test_data_is_disjoint, plugin)
    yield from checker.run(name, "keeps examples apart", _check_examples_are_independent, plugin)
    if not (yield from check_task_trains(plugin, checker)):
        return False
    yield from checker.run(name, "has a loss that falls", _check_loss_decreases, plugin)
    yield from checker.run(name, "resumes from a checkpoint", _check_task_resumes, plugin)
    return True


def check_task_trains(plugin: Plugin, checker: Checker) -> Generator[CheckResult, None, bool]:
    return checker.run(plugin.name, "trains without a regularizer", _run_unregularized, plugin)


def _run_unregularized(plugin: Plugin, step_count: int = SHORT_STEP_COUNT) -> Measurements:
    task = build_task(plugin, {})
    return run_cached(Unregularized(learning_rate=task.learning_rate), task, step_count)


def _check_data_is_deterministic(plugin: Plugin) -> None:
    task = build_task(plugin, {})
    if load_split(task).checksum != load_tuning_split(task).checksum:
        raise CheckError("the data differs from call to call; give its random generator a fixed seed")


def _check_test_data_is_disjoint(plugin: Plugin) -> None:
    task = build_task(plugin, {})
    for problem in load_final_split(task).problems.values():
        train, test = problem.train.x, problem.scored.x
        if train.dtype != test.dtype and train.dtype.kind in "biuf":
            train, test = train.astype(np.float32), test.astype(np.float32)
        trained = {row.tobytes() for row in train}
        if (shared := sum(row.tobytes() in trained for row in test)) > len(test) / 10:
            raise CheckError(f"{shared} of the {len(test)} test inputs are also in the training data")


def _check_examples_are_independent(plugin: Plugin) -> None:
    task = build_task(plugin, {})
    stage, params = build_first_stage(Unregularized(), task, load_split(task), seed=0)
    batches = (stage.take(np.array(rows) % stage.size) for rows in ([0, 1, 2], [0, 3, 4]))
    one, other = (stage.net(params, batch)[0] for batch in batches)
    if not np.allclose(one, other, rtol=1e-3, atol=1e-5):
        raise CheckError("an example's logits depend on the rest of its batch; they must be independent")


def _check_loss_decreases(plugin: Plugin) -> None:
    for step_count in (SHORT_STEP_COUNT, LONG_STEP_COUNT):
        training = _run_unregularized(plugin, step_count).training
        stage = training.stages[0] if training and training.stages else None
        if stage is None or stage.last_loss < stage.first_loss:
            return
        losses = f"{stage.first_loss:.3g} to {stage.last_loss:.3g}"
    raise CheckError(
        f"the loss does not fall ({losses}); check the scale of the inputs, and the task's learning_rate"
    )


def _check_task_resumes(plugin: Plugin) -> None:
    task = build_task(plugin, {})
    method = Unregularized(learning_rate=task.learning_rate)

    def compute_loss_after_steps(checkpoints: Checkpoints) -> float:
        seed_global_generators(0)
        stage, params = build_first_stage(method, task, load_split(task), 0, ProbeRun(method, 0, checkpoints))
        params, _ = stage.fit(params, None)
        batch = stage.take(np.arange(3) % stage.size)
        return float(task.likelihood.compute_losses(stage.net(params, batch), batch.y).mean())

    check_resumed_result(compute_loss_after_steps, "training loss", "the `rng` or `key` argument")
