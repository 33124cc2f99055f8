"""Run times, separated by the device and batching that they were measured with."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ..records.schema import RunRecord
from ..utils.formatting import format_values
from .statistics import Row, group_by

_TIME_NOISE = 1.25


class Environment(NamedTuple):
    """The conditions of a time measurement. Times are comparable only if all fields are equal."""

    platform: str
    kind: str
    options: str
    runs_per_batch: int

    @classmethod
    def from_run(cls, run: RunRecord) -> "Environment":
        options = dict(sorted(run.device.model_dump().items()))
        return cls(options.pop("platform"), options.pop("kind"), format_values(options), run.batched)

    @property
    def clock(self) -> str:
        return "processor time" if self.platform == "cpu" else "elapsed time"

    def get_seconds(self, run: RunRecord) -> float:
        # Other processes on a shared CPU increase the elapsed time far more than the processor time.
        return run.cpu_seconds if self.platform == "cpu" else run.seconds

    def __str__(self) -> str:
        batching = f", {self.runs_per_batch} runs at once" * (self.runs_per_batch > 1)
        return f"{self.platform.upper()} ({self.kind}){batching}"


MedianTimes = dict[Environment, float]


class Timing(NamedTuple):
    environment: Environment
    seconds: float
    #: `seconds` divided by the reference row's time in `environment`, or None if it has none there.
    ratio: float | None


def compute_median_times(runs: list[RunRecord]) -> MedianTimes:
    """Return the median time of one row's finished `runs` (oldest first) by environment, most used first.

    The median discounts the first seed's compilation. A rerun in one environment does not affect the others.
    """
    runs = [run for run in runs if not run.shared_device]
    rows = sorted(map(Row, group_by(runs, Environment.from_run)), key=lambda row: -len(row.finished))
    finished = {Environment.from_run(row.latest): row.finished for row in rows if row.finished}
    return {env: median(map(env.get_seconds, env_runs)) for env, env_runs in finished.items()}


def select_main_environment(row_times: Sequence[MedianTimes], reference: MedianTimes) -> Environment | None:
    """Return the environment in which most rows ran. Ties go to one in which the reference ran."""
    row_counts = Counter(env for times in row_times for env in times)
    return max(row_counts, key=lambda env: (row_counts[env], env in reference), default=None)


def select_timing(times: MedianTimes, reference: MedianTimes, main: Environment | None) -> Timing | None:
    """Return a row's time in the `main` environment, else in one shared with the reference, else in any."""
    if not times:
        return None
    env = max(times, key=lambda env: (env == main, env in reference))
    return Timing(env, times[env], times[env] / reference[env] if reference.get(env) else None)


def round_time_ratio(ratio: float) -> float:
    """Round to the precision of times that were not measured in turns, which vary by up to a quarter."""
    if 1 / _TIME_NOISE <= ratio <= _TIME_NOISE:
        return 1.0
    return round(2 * ratio) / 2 if 1 < ratio < 3 else float(f"{ratio:.1g}")
