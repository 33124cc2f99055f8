"""The tuner: the same number of runs for every method, compared on validation data alone."""

import itertools
import typing
from collections.abc import Iterator, Sequence
from statistics import fmean

from ..execution.options import TuneRequest
from ..execution.pairs import MethodTaskPair
from ..execution.runner import Job, execute_jobs, format_outcome
from ..execution.settings_resolution import ResolvedSettings, store_tuning
from ..interface.settings import describe_search_space, get_setting_values
from ..records import provenance
from ..records.schema import (
    Outcome,
    RunRecord,
    SelectionRule,
    Trial,
    TuningRecord,
    TuningSelection,
    get_timestamp,
)
from ..report.metric_formats import format_metric
from ..utils.console import log_message, show_progress
from ..utils.errors import InputError
from ..utils.formatting import Values, format_values
from .search import RERUN_SEED_COUNT, Criterion, rerun_finalists, run_trials
from .space import SearchRegion, build_region

#: Above every final seed, so that no reported run shares its random streams with a trial.
FIRST_TUNING_SEED = 1_000_000


def tune_pairs(pairs: list[MethodTaskPair], request: TuneRequest) -> list[TuningRecord]:
    """Tune each pair and store its record. If no trial of a pair finishes, its `winner` is None."""
    regions = list(map(_build_region, pairs))
    log_message(provenance.format_device())
    tunings = []
    with show_progress(f"tuning {len(pairs)} pairs") as report_progress:
        for pair, region in zip(pairs, regions, strict=True):
            tunings.append(_tune_pair(pair, region, request))
            report_progress(len(tunings) / len(pairs))
    return tunings


def count_trials(pair: MethodTaskPair, requested_count: int) -> int:
    """An empty search space needs one trial."""
    return requested_count if pair.search_space else 1


def is_search_successful(tuning: TuningRecord) -> bool:
    """Return True if there is a winner and no run crashed. Wide ranges are expected to diverge in places."""
    return tuning.winner is not None and not tuning.failure_count


def _build_region(pair: MethodTaskPair) -> SearchRegion:
    try:
        return build_region(pair.search_space, pair.build_method, pair.task)
    except InputError as error:
        raise InputError(f"the search space of {pair} is not valid: {error}") from error


def _tune_pair(pair: MethodTaskPair, region: SearchRegion, request: TuneRequest) -> TuningRecord:
    metric, trial_count, split = pair.task.metric, count_trials(pair, request.trial_count), pair.data.trials
    criterion = Criterion(metric, pair.protocol.get_sign(metric), request.seed_count)
    seeds = [FIRST_TUNING_SEED + seed for seed in request.seeds]
    rerun_seeds = [seeds[-1] + 1 + index for index in range(RERUN_SEED_COUNT)]
    trial_numbers = itertools.count(1)

    def execute(
        proposals: list[Values], seeds: list[int], labels: Iterator[str]
    ) -> Iterator[Sequence[RunRecord]]:
        candidates = [ResolvedSettings(pair.build_method(values), "trial") for values in proposals]
        directory = request.output_directory / "trials"
        jobs = [Job(pair, c, split, seed, directory, request.log) for c in candidates for seed in seeds]
        runs = execute_jobs(jobs, f"{pair}, tuning")
        for values, label in zip(proposals, labels, strict=False):
            records, are_new = zip(*(next(runs) for _ in seeds), strict=True)
            if any(are_new):
                outcome = _average_runs(records, metric)
                text = outcome.error or f"validation {format_metric(metric, outcome.metrics)}"
                log_message(f"{pair}, {label} ({format_values(values)}): {text}")
            yield records

    def evaluate(proposals: list[Values]) -> list[Trial]:
        results = execute(proposals, seeds, (f"trial {number}/{trial_count}" for number in trial_numbers))
        return [
            Trial(settings=values, **_average_runs(runs, metric).model_dump())
            for values, runs in zip(proposals, results, strict=True)
        ]

    def rerun(proposals: list[Values]) -> list[list[Outcome]]:
        results = execute(
            proposals, rerun_seeds, itertools.repeat(f"finalist on {len(rerun_seeds)} further seeds")
        )
        return [[_average_runs([run], metric) for run in runs] for runs in results]

    def select(rule: SelectionRule) -> TuningSelection:
        best = criterion.select_winner(trials, rule)
        return TuningSelection(
            winner=best.settings | pair.method_overrides if best.status == "ok" else None,
            validation=criterion.average_metrics(best),
            on_edge=region.list_edge_settings(best.settings) if best.status == "ok" else [],
        )

    trials = run_trials(region, get_setting_values(pair.build_method({})), trial_count, criterion, evaluate)
    trials = rerun_finalists(trials, trial_count, criterion, rerun)
    selections = {rule: select(rule) for rule in typing.get_args(SelectionRule)}
    rule = request.rule or "score"
    tuning = TuningRecord(
        **dict(pair.identity),
        **dict(selections[rule]),
        rule=rule,
        selections=selections,
        changed=pair.task_overrides,
        pinned=pair.method_overrides,
        space=describe_search_space(region.space),
        final_space=region.describe(),
        metric=metric,
        trial_budget=trial_count,
        seeds=seeds,
        rerun_seeds=rerun_seeds if any(trial.reruns for trial in trials) else [],
        folds=1 if pair.data.tuning.is_collection else len(split.problems),
        trials=trials,
        data_checksum=pair.data.tuning.checksum,
        libraries=pair.libraries,
        device=provenance.get_device(),
        created=get_timestamp(),
    )
    return tuning if tuning.winner is None else store_tuning(pair, tuning, request.output_directory)


def _average_runs(runs: Sequence[RunRecord], metric: str) -> Outcome:
    """The outcome has metrics only if all of `runs` finished."""
    seconds = round(sum(run.seconds for run in runs), 2)
    for run in runs:
        if run.status != "ok":
            return Outcome(status=run.status, seconds=seconds, error=format_outcome(run))
    means = {name: fmean(run.metrics[name] for run in runs) for name in (metric, "nll")}
    return Outcome.model_validate({"status": "ok", "seconds": seconds} | means)
