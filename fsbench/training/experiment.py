"""One run: a method trains on a task's stages under one seed, and is evaluated after each."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import jax
import numpy as np

from ..interface import metrics
from ..interface.conditioning import CONDITIONING_SIZE
from ..interface.memory import count_stored_examples
from ..interface.method import Method
from ..interface.model import get_model
from ..interface.network import Tree, init_network
from ..interface.stage import Stage
from ..interface.task import Data, Task
from ..kernels.backend import get_backend
from ..records.schema import Measurements, StageSummary, StorageCost, TrainingSummary
from ..utils.errors import DivergenceError
from ..utils.rng import make_key, make_rng, seed_global_generators
from .checkpoints import Checkpoints
from .curves import CurveRecorder
from .evaluation import ScoredData, evaluate_stages
from .fit import Fit
from .pretrained import load_pretrained
from .run_batching import Resumable, get_max_run_count, interleave, run_to_completion, split_into_groups
from .saved_outputs import OutputSaver
from .splits import Split, get_stage_data, select_training_subset
from .trainer import Run


def train_and_evaluate(*arguments: Any, **options: Any) -> Measurements:
    """Return the measurements of one run, or raise `DivergenceError`. The arguments are those of `start_run`."""
    return run_to_completion(start_run(*arguments, **options))


def start_run(
    method: Method,
    task: Task,
    split: Split,
    seed: int,
    checkpoints: Checkpoints | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
    recorder: CurveRecorder | None = None,
    make_run: Callable[..., Run] = Run,
    saver: OutputSaver | None = None,
) -> Resumable[Measurements]:
    """The run as a generator, which `interleave` can batch with others. It has curves if `recorder` is given."""
    checkpoints = checkpoints or Checkpoints()
    if not split.is_collection:
        return (
            yield from _run_problem(
                method, task, split, seed, checkpoints, report_progress, recorder, make_run, saver
            )
        )

    def run_member(index: int, name: str) -> Resumable[Measurements]:
        member = Split({"": split.problems[name]}, split.scored_on, split.pretrained)
        member_seed = int(make_rng(seed, "problem", index).integers(2**63))
        try:
            compute = functools.partial(
                _run_problem,
                method,
                task,
                member,
                member_seed,
                recorder=None if index else recorder,
                make_run=make_run,
                saver=saver and saver.select_problem(index),
            )
            result = yield from checkpoints.load_or_compute(index, compute)
        except DivergenceError as error:
            raise DivergenceError(f"{name}: {error}") from error
        if recorder and result.curves and not recorder.points:
            # The first problem was loaded from a checkpoint.
            for point in result.curves.list_points():
                recorder.write_point(point)
        report_progress((index + 1) / len(split.problems))
        return result

    members = [run_member(index, name) for index, name in enumerate(split.problems)]
    results: list[Measurements] = []
    for group in split_into_groups(members, get_batched_run_count(method, task, split)):
        results += yield from interleave(group)
    return Measurements(
        metrics={name: fmean(r.metrics[name] for r in results) for name in results[0].metrics},
        problems={str(n): r.metrics[task.metric] for n, r in zip(split.problems, results, strict=True)},
        scored=[sum(r.scored) for r in results if r.scored],
        training=TrainingSummary(steps=sum(r.training.steps for r in results if r.training)),
        stored=results[0].stored,
        over_budget=any(r.over_budget for r in results),
        curves=results[0].curves,
        timing=jax.tree.map(lambda *seconds: sum(seconds), *(r.timing for r in results)),
    )


def get_batched_run_count(method: Method, task: Task, split: Split) -> int:
    """Return how many runs of `task`, or problems of a collection, train as one batch."""
    if not _is_batchable(method, task):
        return 1
    examples = split.first_problem.train
    x = get_stage_data(task, examples, 0, 0).x[:1]
    return get_max_run_count(get_model(task, x.shape[1:], x.dtype).parameter_count, examples.x.nbytes)


def _is_batchable(method: Method, task: Task) -> bool:
    """A method's own `learn` calls `Stage.fit` from ordinary Python, which cannot be suspended."""
    return get_backend().batches_runs and not task.data_parallel and not method.overrides("learn")


def _run_problem(
    method: Method,
    task: Task,
    split: Split,
    seed: int,
    checkpoints: Checkpoints,
    report_progress: Callable[[float], None] = lambda fraction: None,
    recorder: CurveRecorder | None = None,
    make_run: Callable[..., Run] = Run,
    saver: OutputSaver | None = None,
) -> Resumable[Measurements]:
    run = make_run(method, seed, checkpoints, report_progress, recorder=recorder)
    start_time, problem = run.read_clock(), split.first_problem
    if recorder:
        recorder.set_validation(method, problem.validation)
    rows: list[list[dict[str, float]]] = []
    summaries: list[StageSummary | None] = []
    evaluation_seconds, scored, allowed_step_count = 0.0, ScoredData(problem.scored), 0
    counts: list[int] = []

    def record_stage(stage: Stage, params: Tree, state: Tree) -> None:
        nonlocal evaluation_seconds, allowed_step_count
        summaries.append(_summarize_stage(stage))
        allowed_step_count += task.epochs * math.ceil(stage.size / task.batch_size)
        # Tuning selects by the last row alone, so it skips the others.
        if split.scored_on == "test" or stage.index == task.stages - 1:
            # `adapt` may train, and that time counts as training. Those steps are not part of the curves.
            run.recorder = None
            offset, step_count = time.perf_counter() - run.training_seconds, run.step_count
            results = list(evaluate_stages(method, stage, params, state, scored))
            rows.append([result.metrics for result in results])
            counts[:] = [len(result.targets) for result in results]
            # The steps of `adapt` are part of prediction: no later stage builds on them.
            allowed_step_count += run.step_count - step_count
            evaluation_seconds += time.perf_counter() - run.training_seconds - offset
            run.recorder = recorder
            if saver and stage.index == task.stages - 1:
                with recorder.measure_time() if recorder else contextlib.nullcontext():
                    saver.save(stage, results)

    _, params, state = yield from train_stages(run, task, split, record_stage)
    means, matrix = {name: fmean(scores[name] for scores in rows[-1]) for name in rows[-1][0]}, None
    if task.continual and len(rows) == task.stages:
        matrix = [[scores["accuracy"] for scores in row] + [None] * (task.stages - len(row)) for row in rows]
        means |= {
            "forgetting": metrics.forgetting(matrix),
            "backward_transfer": metrics.backward_transfer(matrix),
        }
    extra_bytes = max(0, _count_bytes((params, state)) - run.network_bytes)
    example_count = count_stored_examples(state)
    is_over_budget = run.step_count > allowed_step_count or (
        task.continual and example_count > task.stages * task.memory_size
    )
    return Measurements(
        metrics=means,
        over_budget=is_over_budget,
        scored=counts,
        training=TrainingSummary(steps=run.step_count, stages=summaries),
        stored=StorageCost(examples=example_count, bytes=extra_bytes),
        accuracy_matrix=matrix,
        curves=recorder.build_curves() if recorder else None,
        timing={
            "training": run.training_seconds + checkpoints.restored_seconds,
            "scoring": evaluation_seconds,
            "other": run.read_clock() - start_time - run.training_seconds - evaluation_seconds,
        },
    )


def train_stages(
    run: Run, task: Task, split: Split, record_stage: Callable[[Stage, Tree, Tree], None]
) -> Resumable[tuple[Stage, Tree, Tree]]:
    """Call the method's hooks for each stage of the first problem, and pass each result to `record_stage`."""
    seed_global_generators(run.seed)
    method, train = run.method, select_training_subset(task, split.first_problem, run.seed)
    stage, params = build_first_stage(method, task, split, run.seed, run)
    params, state = method.start(stage, params)
    for index in range(task.stages):
        if index:
            stage = Stage(
                stage.net, index, get_stage_data(task, train, index, run.seed), stage.validation, run
            )
        # A subclass of `Run` changes what `fit` does.
        if type(run) is Run and _is_batchable(method, task):
            yield [fit := Fit(run, stage, params, state, None, np.arange(stage.size), task.epochs)]
            params, state = fit.finish()
        else:
            params, state = method.learn(stage, params, state)
        state = jax.block_until_ready(method.end_stage(stage, params, state))
        record_stage(stage, params, state)
    return stage, params, state


def build_first_stage(
    method: Method, task: Task, split: Split, seed: int, run: Run | None = None
) -> tuple[Stage, Tree]:
    """Return stage 0 and the network's initial parameters. Neither depends on the method."""
    problem, run = split.first_problem, run or Run(method, seed, Checkpoints())
    train = select_training_subset(task, problem, seed)
    data = get_stage_data(task, train, 0, seed)
    conditioning = make_rng(seed, "conditioning").permutation(len(data.y))[:CONDITIONING_SIZE]
    net, params = init_network(task, make_key(seed, "initialization"), seed, data.x[conditioning])
    net, params = load_pretrained(net, params, split.pretrained)
    validation = problem.validation and get_stage_data(task, problem.validation, 0, seed)
    run.padded_size, run.network_bytes = len(train.y), _count_bytes(params)
    scale = task.likelihood.fit_scale(data.y)
    validation = validation and Data(validation.x, scale.standardize(validation.y))
    return Stage(net, 0, Data(data.x, scale.standardize(data.y)), validation, run, target_scale=scale), params


def _summarize_stage(stage: Stage) -> StageSummary | None:
    if not stage.curves:
        return None
    first, last = stage.curves[0][0], stage.curves[-1][-1]
    return StageSummary(first_loss=first[0], last_loss=last[0], last_penalty=last[1])


def _count_bytes(tree: Tree) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))
