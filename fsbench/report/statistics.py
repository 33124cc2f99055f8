"""Grouping of run records into comparable rows, and the statistics of those rows."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import stdtr, stdtrit

from ..records.schema import RunRecord
from .supersession import get_protocol_key, is_tuned, select_current_runs

T = TypeVar("T")

#: Differences below this fraction of the largest score are treated as rounding error.
_RELATIVE_TOLERANCE = 1e-12


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean and the half-width of its 95% Student t interval, which is None for one value."""
    mean, n = fmean(values), len(values)
    if n == 1:
        return mean, None
    variance = math.fsum((value - mean) ** 2 for value in values) / (n - 1)
    return mean, float(stdtrit(n - 1, 0.975)) * math.sqrt(variance / n)


@dataclass(frozen=True, eq=False)
class Row:
    """The runs of one method version with one set of settings, under one protocol."""

    #: The distinct records of the current code, oldest first.
    records: list[RunRecord]

    @property
    def latest(self) -> RunRecord:
        return self.records[-1]

    @cached_property
    def source_run(self) -> RunRecord:
        """The most recently tuned record, else the newest: a rerun with explicit settings leaves a row tuned."""
        return max(reversed(self.records), key=lambda run: (is_tuned(run), run.tuning_time))

    @cached_property
    def runs(self) -> list[RunRecord]:
        """One record for each seed, in order: the published one, else one that diverged or finished, else any."""
        ordered = sorted(
            self.records, key=lambda r: (r.is_published, r.status == "diverged", r.status == "ok")
        )
        by_seed = {run.seed: run for run in ordered}
        return [by_seed[seed] for seed in sorted(by_seed)]

    @cached_property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == "ok"]

    @property
    def is_complete(self) -> bool:
        """Whether no run diverged or failed."""
        return len(self.finished) == len(self.runs)

    @property
    def repeated_count(self) -> int:
        """The number of records excluded because their seed was rerun on another device or libraries."""
        return len(self.records) - len(self.runs)

    def get_values_by_seed(self, metric: str) -> dict[int, float]:
        return {run.seed: run.metrics[metric] for run in self.finished if metric in run.metrics}

    def get_values(self, metric: str) -> list[float]:
        return list(self.get_values_by_seed(metric).values())


class Difference(NamedTuple):
    """A paired difference over the `n` seeds that both rows finished. `half_width` and `p` need n > 1."""

    mean: float
    half_width: float | None
    p: float | None
    n: int


def paired_difference(row_a: Row, row_b: Row, metric: str) -> Difference | None:
    """Return `row_a` − `row_b`, paired by seed, with an unadjusted 95% interval; None if no seed is shared."""
    a, b = build_score_matrix([row_a, row_b], metric)
    if not (differences := (a - b)[~np.isnan(a - b)].tolist()):
        return None
    _, (p,) = run_paired_tests(a, b[None])
    return Difference(
        *compute_mean_interval(differences), None if np.isnan(p) else float(p), len(differences)
    )


def build_score_matrix(rows: Sequence[Row], metric: str) -> np.ndarray:
    """Return `metric` with shape (rows, seeds), with NaN where a row has no finished run for a seed."""
    scores = [row.get_values_by_seed(metric) for row in rows]
    seeds = sorted(set().union(*scores))
    return np.array([[by_seed.get(seed, np.nan) for seed in seeds] for by_seed in scores], float)


def run_paired_tests(scores: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return mean differences and two-sided p-values of `scores` (seeds,) against `others` (rows, seeds).

    The test is Student's paired t test, and p is NaN with fewer than two common seeds. If all n differences
    are equal, which occurs by chance on a small test set, the t statistic is undefined and the exact sign
    test is used: p = 2^(1 − n), or 1 if they are zero.
    """
    differences = scores - others
    n = np.sum(~np.isnan(differences), axis=1)
    tolerance = _RELATIVE_TOLERANCE * np.nanmax(np.abs(scores))
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(differences, axis=1) / n
        std = np.sqrt(np.nansum((differences - mean[:, None]) ** 2, axis=1) / (n - 1))
        t_test_p = 2 * stdtr(n - 1, -np.abs(mean) * np.sqrt(n) / std)
    sign_test_p = np.where(np.abs(mean) > tolerance, 2.0 ** (1 - n), 1.0)
    return mean, np.where(n < 2, np.nan, np.where(std > tolerance, t_test_p, sign_test_p))


def protocols(records: Iterable[RunRecord]) -> list[list[Row]]:
    """Return each protocol's rows, best first. The order of `records` and duplicates have no effect."""
    return group_into_tables(select_current_runs(records)[0])


def group_into_tables(current_runs: list[RunRecord]) -> list[list[Row]]:
    tables = []
    for runs in group_by(current_runs, get_protocol_key):
        rows = map(Row, group_by(runs, lambda run: [run.method, run.method_version, run.settings.method]))
        tables.append(sorted(rows, key=_get_sort_key))
    return sorted(tables, key=lambda rows: (rows[0].latest.task, len(rows[0].latest.protocol.changed)))


def group_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Group `items` by a JSON-serializable `key`. Groups are sorted by that JSON; items keep their order."""
    groups, encode = defaultdict(list), json.JSONEncoder(sort_keys=True).encode
    for item in items:
        groups[encode(key(item))].append(item)
    return [groups[encoded_key] for encoded_key in sorted(groups)]


def _get_sort_key(row: Row) -> tuple[bool, float]:
    protocol = row.latest.protocol
    scores = [protocol.get_sign(protocol.metric) * value for value in row.get_values(protocol.metric)]
    # A mean that omits diverged seeds is optimistic, so incomplete rows sort after complete ones.
    return not row.is_complete, -fmean(scores or [-math.inf])
