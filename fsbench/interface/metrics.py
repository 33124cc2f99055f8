"""Metrics, as pure NumPy functions of predictions or of the stage-by-stage accuracy matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..utils.errors import InputError

#: Row i holds the accuracy on stages 0…i after learning stage i. Later entries are ignored.
Matrix = Sequence[Sequence[float | None]]


def accuracy(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """The fraction of rows of `log_probs` (n, classes) whose largest entry is at the label."""
    return float(np.mean(log_probs.argmax(axis=1) == labels))


def nll(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """The mean of −log p(label), in nats."""
    return float(-np.mean(log_probs[np.arange(len(labels)), labels]))


def calibration_error(log_probs: np.ndarray, labels: np.ndarray, bins: int = 15) -> float:
    """Expected calibration error: Σ_b (n_b / n) |accuracy_b − confidence_b| over equal bins (lo, hi]."""
    confidence = np.exp(log_probs.max(axis=1))
    correct = log_probs.argmax(axis=1) == labels
    bin_index = np.clip(np.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
    return float(np.abs(np.bincount(bin_index, weights=correct - confidence)).sum() / len(labels))


def rmse(predictions: np.ndarray, targets: np.ndarray) -> float:
    """The root mean squared difference of `predictions` (n,) and `targets` (n,)."""
    return float(np.sqrt(np.mean((predictions - targets) ** 2)))


def gaussian_nll(predictions: np.ndarray, targets: np.ndarray, deviation: float) -> float:
    """The mean of −log N(target; prediction, deviation²), in nats."""
    return float((rmse(predictions, targets) / deviation) ** 2 / 2 + np.log(np.sqrt(2 * np.pi) * deviation))


def auroc50(labels: ArrayLike, scores: ArrayLike) -> float:
    """The area under the ROC curve up to the first 50 false positives, scaled to [0, 1].

    With P positives and m = min(50, negatives), it is Σ_{i=1…m} tᵢ / (m P), where tᵢ counts the positives
    that score above the i-th highest negative. Ties count half: the curve crosses them in a straight
    line, which is cut where it reaches m. `labels` (n,) are 1 for positives and 0 for negatives. With N ≥ 50
    negatives, random or constant scores give about 25 / N.
    """
    false, true = _compute_roc_counts(labels, scores)
    return _compute_partial_auc(false, true, min(50, false[-1]))


def auroc_fpr50(labels: ArrayLike, scores: ArrayLike) -> float:
    """auROC50 as Chen et al. define it: the area up to a false-positive rate of 0.5, scaled to [0, 1].

    Random or constant scores give about 0.25.
    """
    false, true = _compute_roc_counts(labels, scores)
    return _compute_partial_auc(false, true, false[-1] / 2)


def _compute_roc_counts(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The counts of false and of true positives as the threshold falls past each distinct score, from 0."""
    labels, scores = np.asarray(labels), np.asarray(scores, np.float64)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise InputError(f"scores and labels must have shape (n,), got {scores.shape} and {labels.shape}")
    if set(labels.tolist()) != {0, 1}:
        raise InputError(f"labels must contain both 0 and 1 and no other value, got {np.unique(labels)[:5]}")
    if np.isnan(scores).any():
        raise InputError("scores must not contain NaN")
    rank = np.unique(-scores, return_inverse=True)[1] + 1
    return np.bincount(rank, labels == 0).cumsum(), np.bincount(rank, labels == 1).cumsum()


def _compute_partial_auc(false: np.ndarray, true: np.ndarray, limit: float) -> float:
    """The mean true-positive rate from 0 to `limit` false positives. A tie is a straight, sloping segment."""
    widths = np.diff(np.minimum(false, limit))
    rises = np.diff(true) * widths / np.maximum(np.diff(false), 1)
    return float(np.sum(widths * (true[:-1] + rises / 2)) / (limit * true[-1]))


def forgetting(matrix: Matrix) -> float:
    """Mean over all stages but the last of (best accuracy before the last stage − final accuracy)."""
    scores = np.array(matrix, dtype=float)
    return float(np.mean([scores[j:-1, j].max() - scores[-1, j] for j in range(len(scores) - 1)]))


def backward_transfer(matrix: Matrix) -> float:
    """Mean over all stages but the last of (final accuracy − accuracy just after learning it)."""
    scores = np.array(matrix, dtype=float)
    return float(np.mean((scores[-1] - scores.diagonal())[:-1]))
