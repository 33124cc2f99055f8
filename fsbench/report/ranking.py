"""Rank ranges from pairwise significance tests."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .statistics import Row, build_score_matrix, run_paired_tests

SIGNIFICANCE_LEVEL = 0.05
RANK_RULE = (
    "Each method is ranked once, with its tuned settings. A rank is the range of places that the seeds leave open, so "
    "2–4 is a tie. Every pair of methods gets a two-sided t test, paired by seed and Holm-corrected at "
    f"{SIGNIFICANCE_LEVEL:.0%} over the task's pairs. A method with one run, or with a diverged or failed run, has no "
    "rank. Ranges are widened to follow the order of the means, so one erratic row widens those above it. "
    "A highlight marks rank 1: a method that is significantly better than every other."
)


class Rank(NamedTuple):
    best: int
    worst: int

    def __str__(self) -> str:
        return str(self.best) if self.best == self.worst else f"{self.best}–{self.worst}"


def adjust_p_values(p: np.ndarray) -> np.ndarray:
    """Apply Holm's method: multiply the k-th smallest of m by m − k + 1, take the running maximum, cap at 1."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)


class Lead(NamedTuple):
    """The paired difference between the row of rank 1 and the next, with its Holm-corrected p-value."""

    leader: Row
    runner_up: Row
    margin: float
    p: float


class Ranking(NamedTuple):
    ranks: dict[Row, Rank]
    lead: Lead | None = None
    #: The rows that no other beats significantly. The first row is always one.
    tied: Sequence[Row] = ()


def rank_rows(rows: Sequence[Row], metric: str) -> Ranking:
    """Rank the eligible ones of `rows`, which are sorted best first, by `RANK_RULE`."""
    eligible = [row for row in rows if row.is_complete and len(row.runs) > 1]
    if len(eligible) < 2:
        return Ranking({})
    scores = eligible[0].latest.protocol.get_sign(metric) * build_score_matrix(eligible, metric)
    ranks, margin, p, is_tied = rank_scores(scores)
    lead = Lead(eligible[0], eligible[1], margin, p) if ranks[0] == (1, 1) else None
    return Ranking(dict(zip(eligible, ranks, strict=True)), lead, list(itertools.compress(eligible, is_tied)))


def rank_scores(scores: np.ndarray) -> tuple[list[Rank], float, float, np.ndarray]:
    """Return the ranks of `scores` (rows by decreasing mean, seeds), the first two rows' difference and p-value,
    and a mask of the rows that no other beats significantly.

    A pair with fewer than two common seeds is a tie. So is one whose common seeds contradict the order of the rows.
    """
    count = len(scores)
    tests = [run_paired_tests(scores[i], scores[i + 1 :]) for i in range(count - 1)]
    differences, p = (np.concatenate(part) for part in zip(*tests, strict=True))
    p[~np.isnan(p)] = adjust_p_values(p[~np.isnan(p)])
    is_better = np.zeros((count, count), bool)
    is_better[np.triu_indices(count, 1)] = (p <= SIGNIFICANCE_LEVEL) & (differences > 0)
    # Widening keeps the ranges valid, and makes both of their ends follow the order of the rows.
    best = np.minimum.accumulate(1 + is_better.sum(axis=0)[::-1])[::-1]
    worst = np.maximum.accumulate(count - is_better.sum(axis=1))
    return (
        list(map(Rank, best.tolist(), worst.tolist())),
        float(differences[0]),
        float(p[0]),
        is_better.sum(axis=0) == 0,
    )
