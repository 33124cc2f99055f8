"""Choosing the next trial. It is a pure function of the trials so far, so a search can be replayed."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from ..utils.formatting import Values
from .space import SearchRegion

# All lengths are fractions of a declared range. `benchmarks/tuner` measures their effect.
_DESIGN_MARGIN = 0.07
#: Half the side of the box around the best trial, at the first and the last adaptive trial.
_FIRST_RADIUS, _LAST_RADIUS = 0.35, 0.25
#: Closer trials than this would only repeat each other's noise.
_MIN_DISTANCE = 0.08
#: The surrogate's length scale, and its noise variance relative to that of the transformed scores.
_LENGTH_SCALE, _NOISE = 0.2, 0.3
_CANDIDATE_COUNT = 128


def propose_startup_trials(region: SearchRegion, defaults: Values, trial_count: int) -> list[Values]:
    """Return the defaults, then a Latin hypercube: each range is covered evenly, from one end to the other."""
    dimension = len(region.space)
    count = min(trial_count, max(2 * dimension + 2, round(0.3 * trial_count))) - 1
    steps = np.r_[1 / (count + 1), _get_irrational_steps(dimension)[:-1]]
    orders = (np.arange(1, count + 1)[:, None] * steps % 1).argsort(axis=0).argsort(axis=0)
    positions = np.linspace(_DESIGN_MARGIN, 1 - _DESIGN_MARGIN, count)[orders]
    proposals = [{name: defaults[name] for name in region.space}, *map(region.get_values, positions)]
    return [values for index, values in enumerate(proposals) if values not in proposals[:index]]


def propose_trial(
    region: SearchRegion, tried: Sequence[Values], scores: np.ndarray, progress: float
) -> Values | None:
    """Return the untried values with the highest expected improvement, or None if there are no untried ones.

    `scores` are those of `tried`, higher being better. The candidates lie in a box around the best trial, which
    shrinks as `progress` goes from 0 to 1.
    """
    positions = np.array([region.get_position(values) for values in tried])
    indices = np.arange(_CANDIDATE_COUNT)[:, None] + len(tried) * _CANDIDATE_COUNT
    unit = indices * _get_irrational_steps(len(region.space)) % 1
    anywhere = region.limits[0] + unit * (region.limits[1] - region.limits[0])
    radius = _FIRST_RADIUS + progress * (_LAST_RADIUS - _FIRST_RADIUS)
    nearby = np.clip(positions[scores.argmax()] + radius * (2 * unit - 1), *region.limits)
    for points in (np.where(region.is_choice, anywhere, nearby), anywhere):
        if candidates := [values for values in map(region.get_values, points) if values not in tried]:
            points = np.array([region.get_position(values) for values in candidates])
            distances = np.abs(points[:, None] - positions).max(axis=2).min(axis=1)
            improvements = _compute_expected_improvement(positions, _transform_scores(scores), points)
            return candidates[
                np.where(distances >= min(_MIN_DISTANCE, distances.max() / 2), improvements, -1).argmax()
            ]
    return None


def _get_irrational_steps(dimension: int) -> np.ndarray:
    """Their multiples, modulo 1, fill the unit cube evenly: they are the square roots of primes."""
    primes = [n for n in range(2, 20 * dimension) if all(n % d for d in range(2, n))]
    return np.r_[(5**0.5 - 1) / 2, np.sqrt([prime for prime in primes if prime != 5])][:dimension]


def _transform_scores(scores: np.ndarray) -> np.ndarray:
    """Standardize 1 / (gap to the best + half the median gap), which resolves good trials and flattens a cliff."""
    gaps = scores.max() - scores
    if not gaps.any():
        return gaps
    values = 1 / (gaps / np.median(gaps[gaps > 0]) + 0.5)
    return (values - values.mean()) / values.std()


def _compute_expected_improvement(
    positions: np.ndarray, values: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Under a Gaussian process with a Matérn-5/2 kernel, over the best posterior mean among the trials."""

    def compute_matern(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        distance = np.sqrt(5) * np.linalg.norm(a[:, None] - b, axis=-1) / _LENGTH_SCALE
        return (1 + distance + distance**2 / 3) * np.exp(-distance)

    cross = compute_matern(positions, np.r_[positions, candidates])
    weights = np.linalg.solve(cross[:, : len(positions)] + _NOISE * np.eye(len(positions)), cross)
    means, deviations = values @ weights, np.sqrt(np.maximum(1 - (weights * cross).sum(axis=0), 1e-12))
    z = (means - means[: len(positions)].max()) / deviations
    return (deviations * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)))[len(positions) :]
