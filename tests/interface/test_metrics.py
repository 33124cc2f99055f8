import itertools
import math

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from fsbench import InputError, metrics


def parse_ranking(order):
    """Return labels and scores from text such as "P N PN": highest score first, and tied within a word."""
    pairs = [(letter == "P", -rank) for rank, word in enumerate(order.split()) for letter in word]
    return np.array(pairs).T


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("P P N N", 1),
        ("N N P P", 0),
        # Positives above each of the three negatives: 1, 2, 2, of 3 × 3.
        ("P N P N N P", 5 / 9),
        # 1 + ½, then 2, of 2 × 2.
        ("P PN N", 3.5 / 4),
        ("PPNNN", 1 / 2),
        # One positive is above all 50, one above the last 40, and one below all 50.
        ("P " + "N " * 10 + "P " + "N " * 40 + "P " + "N " * 50, (50 + 40) / (50 * 3)),
        ("N " * 49 + "P " + "N " * 51, 1 / 50),
        ("N " * 50 + "P " + "N " * 50, 0),
        # The tie straddles the 50th negative: the curve rises from (48, 0) to (52, 1), and is at ½ by 50.
        ("N " * 48 + "PNNNN", (2 * 0.5 / 2) / 50),
        ("P" * 7 + "N" * 1000, 25 / 1000),
    ],
    ids=lambda value: "" if isinstance(value, str) else f"{value:.3f}",
)
def test_auroc50_by_hand(order, expected):
    assert metrics.auroc50(*parse_ranking(order)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("P P N N", 1),
        ("N P N", 0),
        # The first two of four negatives have 1 and 2 of the 3 positives above them.
        ("P N P N P N N", 3 / 6),
        # One and a half of three negatives: heights ½ and 1.
        ("P N P N N", (0.5 + 0.5 * 1) / 1.5),
        ("PPNNN", 1 / 4),
    ],
)
def test_auroc_fpr50_by_hand(order, expected):
    assert metrics.auroc_fpr50(*parse_ranking(order)) == pytest.approx(expected)


def compute_reference_auc(labels, scores, rate):
    """Return the mean true-positive rate up to the false-positive `rate`, without McClish's correction."""
    corrected = roc_auc_score(labels, scores, max_fpr=rate)
    return corrected if rate == 1 else rate / 2 + (2 * corrected - 1) * (1 - rate / 2)


@pytest.mark.parametrize(("negatives", "digits"), list(itertools.product((7, 50, 51, 901), (0, 1, 12))))
def test_both_areas_match_scikit_learn(negatives, digits):
    rng = np.random.default_rng(negatives)
    labels = rng.permutation(np.arange(negatives + 23) < 23)
    scores = np.round(rng.normal(labels * 1.5), digits)
    first_50 = compute_reference_auc(labels, scores, min(1, 50 / negatives))
    assert metrics.auroc50(labels, scores) == pytest.approx(first_50)
    assert metrics.auroc_fpr50(labels, scores) == pytest.approx(compute_reference_auc(labels, scores, 0.5))


def test_auroc50_takes_lists_and_infinite_scores():
    assert metrics.auroc50([1, 0, 1, 0], [math.inf, 1, -math.inf, -math.inf]) == 2.5 / 4


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [
        ([1, 1], [0, 1], "both 0 and 1"),
        ([0, 0], [0, 1], "both 0 and 1"),
        ([-1, 1], [0, 1], "both 0 and 1"),
        ([], [], "both 0 and 1"),
        ([0, 1], [0, math.nan], "NaN"),
        ([0, 1], [[0, 1], [1, 0]], "must have shape"),
    ],
)
def test_an_undefined_curve_is_rejected(labels, scores, cause):
    with pytest.raises(InputError, match=cause):
        metrics.auroc50(labels, scores)


def test_accuracy_nll_and_calibration_by_hand():
    log_probs, labels = np.log([[0.9, 0.1], [0.1, 0.9], [0.3, 0.7], [0.55, 0.45]]), np.array([0, 0, 1, 0])
    assert metrics.accuracy(log_probs, labels) == 0.75
    assert metrics.nll(log_probs, labels) == pytest.approx(-math.log(0.9 * 0.1 * 0.7 * 0.55) / 4)
    # Three bins: two examples at 0.9 of which one is correct, and one correct at each of 0.7 and 0.55.
    assert metrics.calibration_error(log_probs, labels) == pytest.approx((2 * 0.4 + 0.3 + 0.45) / 4)


def test_full_confidence_falls_in_the_last_bin():
    assert metrics.calibration_error(np.array([[0.0, -800.0]] * 4), np.array([0, 0, 0, 1])) == 0.25


def test_accuracy_and_nll_match_scikit_learn():
    rng = np.random.default_rng(0)
    log_probs, labels = log_softmax(rng.normal(size=(200, 5)), axis=1), rng.integers(5, size=200)
    assert metrics.accuracy(log_probs, labels) == accuracy_score(labels, log_probs.argmax(axis=1))
    assert metrics.nll(log_probs, labels) == pytest.approx(log_loss(labels, np.exp(log_probs)))


def test_forgetting_and_backward_transfer_by_hand():
    matrix = [[0.8, None, None], [0.9, 0.7, None], [0.6, 0.75, 1.0]]
    assert metrics.forgetting(matrix) == pytest.approx(((0.9 - 0.6) + (0.7 - 0.75)) / 2)
    assert metrics.backward_transfer(matrix) == pytest.approx(((0.6 - 0.8) + (0.75 - 0.7)) / 2)
