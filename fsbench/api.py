"""The commands for Python. They return pandas DataFrames, and raise `InputError` for invalid input."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import pandas as pd

from .execution.options import (
    ExecutionOptions,
    Options,
    RunRequest,
    Selection,
    SweepRequest,
    TuneRequest,
    parse_overrides,
    parse_plugins,
)
from .records.schema import RunRecord
from .utils.formatting import prefix_names

if TYPE_CHECKING:
    from .workflows.saved_models import SavedModel

F = TypeVar("F", bound=Callable[..., Any])
#: Names of plugins, or subclasses of `Method` or `Task`.
Names = str | type | Iterable[str | type]
Paths = str | Path | Iterable[str | Path]


def _declare_keywords(options_type: type[Options]) -> Callable[[F], F]:
    """Replace `**options` in a function's signature by the optional keywords of `options_type`, for `help`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        keywords = [
            inspect.Parameter(field.alias, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for field in options_type.model_fields.values()
            if field.alias and not field.is_required()
        ]
        parameters = [*signature.parameters.values()][:-1] + keywords
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate


@_declare_keywords(RunRequest)
def run(methods: Names, tasks: Names, **options: Any) -> pd.DataFrame:
    """`fsbench run`: one row for each run, with a column for each metric and each `method.KEY`.

    `settings` are those of `--set`, as in `{"method.strength": 0.1}`. A run that diverges or fails is a row
    with that `status`.
    """
    from .workflows.session import BenchmarkSession

    request = RunRequest.build({"methods": methods, "tasks": tasks} | options)
    return _tabulate_runs(BenchmarkSession(request).run())


@_declare_keywords(TuneRequest)
def tune(methods: Names, tasks: Names, **options: Any) -> pd.DataFrame:
    """`fsbench tune`: one row for each trial, with its validation metrics and whether it is the `winner`.

    `winner_by_score` and `winner_by_nll` mark both selections. A finalist has `reruns.METRIC`, the mean on its
    further seeds, which is NaN if one of them did not finish.
    """
    from .workflows.session import BenchmarkSession

    request = TuneRequest.build({"methods": methods, "tasks": tasks} | options)
    rows = []
    for tuning in BenchmarkSession(request).tune(request):
        winners = {"winner": tuning.winner} | {
            f"winner_by_{r}": s.winner for r, s in tuning.selections.items()
        }
        rows += [
            {"method": tuning.method, "task": tuning.task, "trial": number}
            | {name: trial.settings | tuning.pinned == winner for name, winner in winners.items()}
            | trial.model_dump(exclude={"settings", "reruns"})
            | {"reruns": len(trial.reruns)}
            | {
                f"reruns.{name}": fmean(rerun.metrics.get(name, math.nan) for rerun in trial.reruns)
                for name in trial.metrics
                if trial.reruns
            }
            | prefix_names(trial.settings | tuning.pinned, "method.")
            for number, trial in enumerate(tuning.trials, 1)
        ]
    return pd.DataFrame(rows)


@_declare_keywords(RunRequest)
def list_pairs(methods: Names, tasks: Names, **options: Any) -> list[dict[str, Any]]:
    """Return the code, versions and settings that `run` would use for each method and task, as JSON data."""
    from .workflows.inspection import describe_pairs

    return describe_pairs(RunRequest.build({"methods": methods, "tasks": tasks} | options))


@_declare_keywords(Selection)
def measure_step_cost(methods: Names, tasks: Names, *, steps: int = 0, **options: Any) -> pd.DataFrame:
    """One row for each method and task, with `ms_per_step` under the default settings, `peak_mb` and `device`.

    The time is the best of three timings of `steps` steps, after one that compiles. `peak_mb` is the peak of the
    device, or on a CPU of the process, so far: measure each method in a new process to compare it.
    """
    from .workflows.inspection import time_pairs

    return pd.DataFrame(time_pairs(RunRequest.build({"methods": methods, "tasks": tasks} | options), steps))


def leaderboard(
    folders: Paths = (),
    *,
    out: str | Path | None = None,
    published: bool = False,
    methods: Names = (),
    tasks: Names = (),
    highlight: Names = (),
) -> pd.DataFrame:
    """`fsbench leaderboard`: writes the site if `out` is given, and returns the runs in it, as `run` does."""
    from .report.statistics import protocols
    from .workflows.leaderboard import build_leaderboard

    names = _list_names("method", methods), _list_names("task", tasks), _list_names("method", highlight)
    records, focus = build_leaderboard(
        _to_paths(folders), published, None if out is None else Path(out), *names
    )
    runs = (run for rows in protocols(records) for row in rows for run in row.runs)
    return _tabulate_runs(filter(focus.includes, runs))


@_declare_keywords(SweepRequest)
def sweep(methods: Names, tasks: Names, grid: Mapping[str, Iterable[Any]], **options: Any) -> pd.DataFrame:
    """`fsbench sweep`: one row for each run, as `run` returns them. `grid` is as in `{"method.strength": [0.1, 1]}`."""
    from .workflows.sweep import execute_sweep

    points, _ = execute_sweep(
        SweepRequest.build({"methods": methods, "tasks": tasks, "grid": grid} | options)
    )
    return _tabulate_runs(run for point in points for run in point.runs)


def load_model(
    out: str | Path,
    method: str | type,
    task: str | type,
    seed: int = 0,
    *,
    settings: Mapping[str, Any] | None = None,
    plugins: Paths = (),
    problem: str | None = None,
) -> "SavedModel":
    """Return the model that `--save weights` stored in `out`, as a function from raw inputs to predictions.

    If the method has several runs on the task under `seed`, it is the one that was run last, or the last with
    `settings`, as in `{"method.strength": 0.1}`. `problem` names one problem of a collection.
    """
    from .workflows.saved_models import load_saved_model

    return load_saved_model(
        Path(out), method, task, seed, parse_overrides(settings), _to_paths(plugins), problem
    )


def load_curves(directories: Paths = (), *, published: bool = False) -> pd.DataFrame:
    """One row for each point of the training curves of the runs that `leaderboard` returns.

    The columns are `method`, `task`, `seed`, `key`, `step`, `stage`, `loss`, `penalty`, `validation_METRIC` and
    `diagnostics.NAME`. A value that a point lacks is NaN.
    """
    from .report.statistics import protocols
    from .workflows.leaderboard import build_leaderboard

    records, _ = build_leaderboard(_to_paths(directories), published, None)
    runs = [run for rows in protocols(records) for row in rows for run in row.runs]
    points = [
        {"method": run.method, "task": run.task, "seed": run.seed, "key": run.key}
        | {"step": point.step, "stage": point.stage}
        | point.get_series(run.protocol.metric)
        for run in runs
        if run.curves
        for point in run.curves.list_points()
    ]
    index_columns = ["method", "task", "seed", "key", "step", "stage"]
    frame = pd.DataFrame(points, columns=None if points else [*index_columns, "loss", "penalty"])
    return frame.astype(dict.fromkeys(frame.columns.drop(index_columns), float))


@_declare_keywords(ExecutionOptions)
def run_suite(
    suite: str | Path, *, site: str | Path = "site", dry_run: bool = False, **options: Any
) -> pd.DataFrame:
    """`fsbench suite`: the runs, as `run` returns them, or for a dry run the plan."""
    from .workflows.suite import execute_suite, plan_suite
    from .workflows.suite_config import read_suite

    config, execution = read_suite(str(suite)), ExecutionOptions.build(options)
    if dry_run:
        return pd.DataFrame(plan_suite(config, execution).rows)
    return _tabulate_runs(execute_suite(config, execution, Path(site))[0])


def run_study(
    name: str, *, settings: Mapping[str, Any] | None = None, out: str | Path = "results"
) -> pd.DataFrame:
    """`fsbench study`: writes the data and the figure, and returns the summary."""
    from .workflows.study import configure_study, execute_study

    return execute_study(configure_study(name, parse_overrides(settings)), Path(out))


def check(
    file: str | Path | type | Iterable[str | Path | type], tasks: Names = (), plugins: Paths = ()
) -> pd.DataFrame:
    """`fsbench check` of plugin files or classes: one row for each check, whose `failure` is missing if it passed."""
    from .workflows.plugin_checks import check_class, check_file

    task_names, plugin_files = parse_plugins(tasks), _to_paths(plugins)
    return pd.DataFrame(
        result
        for item in parse_plugins(file, str | os.PathLike)
        for result in (
            check_class(item, task_names, plugin_files)
            if isinstance(item, type)
            else check_file(Path(item), task_names, plugin_files)
        )
    )


@_declare_keywords(Selection)
def verify(method: Names, task: Names, folders: Paths = (), **options: Any) -> pd.DataFrame:
    """`fsbench verify`: one row for each rerun, with its `Verdict`. Without `folders`, of published results."""
    from .workflows.verification import verify_results

    selection = Selection.build({"methods": method, "tasks": task} | options)
    return pd.DataFrame(verify_results(_to_paths(folders), selection).rows)


def _list_names(kind: Literal["method", "task"], items: Names) -> list[str]:
    def get_name(cls: type) -> str:
        from .plugins.registry import get_class_name  # Imports JAX, which names alone do not need.

        return get_class_name(kind, cls)

    return [item if isinstance(item, str) else get_name(item) for item in parse_plugins(items)]


def _to_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [*map(Path, paths)]


def _tabulate_runs(runs: Iterable[RunRecord]) -> pd.DataFrame:
    return pd.DataFrame(
        {"method": run.method, "task": run.task, "seed": run.seed, "status": run.status}
        | run.metrics
        | {"seconds": run.seconds, "settings_source": run.settings_source, "error": run.error}
        | {"caveat": run.protocol.caveat, "data_checksum": run.data_checksum, "key": run.key}
        | prefix_names(run.settings.method, "method.")
        | prefix_names(run.settings.task, "task.")
        for run in runs
    )
