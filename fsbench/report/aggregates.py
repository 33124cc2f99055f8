"""Each method's mean rank and its probability of beating the reference, across tasks.

The probability, and the bootstrap that is stratified by task, follow rliable (Agarwal et al., 2021). Its percentile
intervals are too narrow for five or ten seeds, so `_resample_weights` and `_compute_interval` correct them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def estimate_mean_ranks(scores: Sequence[np.ndarray]) -> list[Estimate]:
    """Return each method's rank on a seed, averaged over seeds and then tasks. Tied scores share their ranks.

    `scores` has an array (methods, seeds) for each task, higher being better, with NaN for a missing seed. A rank is
    1 plus the methods that are better, so each pair is compared on all the seeds that it shares. It needs one.
    """
    rng, means = np.random.RandomState(0), []
    for index, task_scores in enumerate(scores):
        method_count, seed_count = task_scores.shape
        losses = _compare(task_scores[None], task_scores[:, None]).reshape(-1, seed_count)
        weights = _resample_weights(index, seed_count).T
        rates = (np.nan_to_num(losses) @ weights) / (np.isfinite(losses).astype(float) @ weights)
        # A method ties with itself, which adds the other half of the best rank.
        means.append(0.5 + rates.reshape(method_count, method_count, -1).sum(axis=1))
    counts = sum((~np.isnan(task_scores)).sum(axis=1) for task_scores in scores)
    samples = zip(np.mean(means, axis=0), np.asarray(counts), strict=True)
    return [_compute_interval(rng, values, count, 1, len(scores[0])) for values, count in samples]


def estimate_improvement(scores: Sequence[np.ndarray]) -> Estimate:
    """Return the probability that a run of a method beats a run of the reference, averaged over tasks.

    `scores` has an array (2, seeds) for each task: the method, then the reference. A tie counts half.
    """
    rng, means = np.random.RandomState(0), []
    for index, task_scores in enumerate(scores):
        weights = _resample_weights(index, task_scores.shape[1])
        own, other = (weights * ~np.isnan(row) for row in task_scores)
        wins = np.nan_to_num(_compare(task_scores[0][:, None], task_scores[1]))
        means.append(((own @ wins) * other).sum(axis=1) / own.sum(axis=1) / other.sum(axis=1))
    count = sum(int((~np.isnan(task_scores)).sum(axis=1).min()) for task_scores in scores)
    return _compute_interval(rng, np.mean(means, axis=0), count, 0, 1)


def _compare(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """1 where `first` is higher, 0 where it is lower, and ½ where the two differ only by rounding."""
    return np.where(np.isclose(first, second, rtol=1e-12, atol=0), 0.5, (1 + np.sign(first - second)) / 2)


@functools.lru_cache(maxsize=64)
def _resample_weights(task_index: int, seed_count: int) -> np.ndarray:
    """Return weights (1 + resamples, seeds) for a Bayesian bootstrap, after a first row of equal weights.

    Methods share them, since their runs are paired. With this concentration, the variance of a weighted mean is the
    unbiased s² / n.
    """
    rng = np.random.RandomState(1 + task_index)
    weights = rng.gamma(max(1 - 2 / seed_count, 0.1), size=(_RESAMPLE_COUNT, seed_count))
    return np.r_[np.ones((1, seed_count)), weights + 1e-100]


def _compute_interval(
    rng: np.random.RandomState, values: np.ndarray, count: int, low: float, high: float
) -> Estimate:
    """Mix one further run, at the worst and then the best possible value, into the `count` observed ones.

    For wins and losses this is the Clopper-Pearson interval. Without it, winning every run would give a zero width.
    """
    weights, resampled = rng.beta(1, count, _RESAMPLE_COUNT), values[1:]
    ends = (
        np.quantile(resampled + weights * (end - resampled), q) for end, q in ((low, 0.025), (high, 0.975))
    )
    return Estimate(float(values[0]), *map(float, ends))
