"""`fsbench sweep`: runs on a grid of one or two settings, with the others at their tuned values."""

import dataclasses
import itertools
from collections.abc import Iterator

from ..execution.dispatch import dispatch_requests
from ..execution.options import Selection, SweepRequest
from ..execution.pairs import MethodTaskPair, build_pairs
from ..execution.runner import Job, execute_jobs, format_outcome
from ..execution.settings_resolution import ResolvedSettings, resolve_settings
from ..interface.settings import get_setting_values
from ..records.schema import SweepPoint
from ..report.sweeps import write_sweep
from ..report.tables import Table
from ..tuning.tuner import FIRST_TUNING_SEED
from ..utils.console import log_message
from ..utils.deadline import enforce_timeout
from ..utils.errors import InputError
from ..utils.formatting import Values, format_values, prefix_names
from .session import WORKER_MODULE, BenchmarkSession, build_worker_request, list_overrides

#: Apart from the seeds of the search, on which its winner is optimistic.
FIRST_SWEEP_SEED = 2 * FIRST_TUNING_SEED


@dataclasses.dataclass(frozen=True)
class _Point:
    #: The pair without the grid's values, and with them.
    base: MethodTaskPair
    pair: MethodTaskPair
    #: The grid's values, typed and under the settings' declared names.
    values: Values


def execute_sweep(request: SweepRequest) -> tuple[list[SweepPoint], list[Table]]:
    """Run the grid, and write a table and a figure for each task into the `sweeps` directory."""
    session = BenchmarkSession(request)
    with enforce_timeout(request.timeout_minutes):
        points = list(_list_points(session, request))
        session.prepare(["trials", "sweeps"], lambda data: data.get_split(request.scored_on))
        pending = ((p.pair, p.pair.data.get_split(request.scored_on), request.seed_count) for p in points)
        if worker_count := session.count_workers(pending, len(points)):
            requests = [
                build_worker_request(
                    request, point.base, grid={name: [v] for name, v in point.values.items()}
                )
                for point in points
            ]
            results = dispatch_requests(WORKER_MODULE, requests, request, worker_count)
        else:
            results = run_points(session, request, points)
    return results, write_sweep(results, request.output_directory / "sweeps")


def run_points(
    session: BenchmarkSession, request: SweepRequest, points: list[_Point] | None = None
) -> list[SweepPoint]:
    """Their records go with the tuner's trials, which no leaderboard reads."""
    results, described = [], set()
    offset = FIRST_SWEEP_SEED if request.scored_on == "validation" else 0
    for point in points or _list_points(session, request):
        centre = resolve_settings(session.identify(point.base), request.output_directory)
        if str(point.base) not in described:
            described.add(str(point.base))
            log_message(f"{point.base}: {centre.explanation}")
        pair = session.identify(point.pair)
        settings = ResolvedSettings(pair.build_method(get_setting_values(centre.method)), "sweep")
        split, directory = pair.data.get_split(request.scored_on), request.output_directory / "trials"
        jobs = [Job(pair, settings, split, offset + seed, directory, request.log) for seed in request.seeds]
        runs = []
        for run, is_new in execute_jobs(jobs, str(pair)):
            runs.append(run)
            if is_new:
                log_message(f"{pair} ({format_values(point.values)}), seed {run.seed}: {format_outcome(run)}")
        fixed = _list_values(centre.method, point.base)
        is_centre = point.values.items() <= fixed.items()
        results.append(SweepPoint(values=point.values, runs=runs, is_centre=is_centre, source=centre.source))
    return results


def _list_values(method: object, pair: MethodTaskPair) -> Values:
    return prefix_names(get_setting_values(method), "method.") | prefix_names(
        get_setting_values(pair.task), "task."
    )


def _list_points(session: BenchmarkSession, request: SweepRequest) -> Iterator[_Point]:
    """Raise `InputError` for an invalid or declined point."""
    data_by_task = {pair.task: pair.data for pair in session.pairs}
    for base in session.pairs:
        seen = []
        for row in itertools.product(*request.grid.values()):
            fixed, varied = list_overrides(base), dict(zip(request.grid, row, strict=True))
            names = {"methods": base.method_plugin.name, "tasks": base.task_plugin.name}
            for name in varied:
                if name.lower() in map(str.lower, request.overrides):
                    raise InputError(f"{name} is given to both --set and --grid; give it once")
            (pair,), _ = build_pairs(session.registry, Selection.build(names | {"settings": fixed | varied}))
            pair = dataclasses.replace(pair, data=data_by_task.setdefault(pair.task, pair.data))
            typed = _list_values(pair.build_method({}), pair)
            values = dict(_find_setting(name, typed) for name in varied)
            if values in seen:
                raise InputError(f"--grid has {format_values(values)} twice; give each value once")
            seen.append(values)
            yield _Point(base, pair, values)


def _find_setting(key: str, values: Values) -> tuple[str, object]:
    """Return the item that `key` names: in any letter case, and in a combination also without its part."""
    kind, _, name = key.lower().partition(".")
    matches = [n for n in values if n.lower().startswith(kind) and n.lower().endswith(f".{name}")]
    match = min(matches, key=lambda n: (n != key, len(n)))
    return match, values[match]
