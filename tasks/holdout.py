"""A fixed test set for data that comes without one."""

import hashlib

import numpy as np
from pandas import factorize

TEST_FRACTION = 0.2


def group_equal_rows(x: np.ndarray) -> np.ndarray:
    """Return a number for each example of `x` (n, ...), counted in order of first occurrence. Equal ones share it."""
    # Adding zero makes −0.0 equal to 0.0.
    digests = [hashlib.blake2b((row + row.dtype.type(0)).tobytes(), digest_size=16).digest() for row in x]
    return factorize(np.array(digests, object))[0]


def select_test_rows(groups: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Return a mask (n,) of about a fifth of each class, or of all rows, that splits no group.

    A group has the class of its first row. Every class keeps at least one group for training.
    """
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    strata = np.zeros(len(sizes), int) if labels is None else labels[first_rows]
    remaining = np.round(TEST_FRACTION * np.bincount(strata, sizes))
    is_test = np.zeros(len(sizes), bool)
    # RandomState is stable across NumPy versions. The seed differs from that of the validation split.
    for group in np.random.RandomState(1).permutation(len(sizes)):
        if sizes[group] <= remaining[strata[group]]:
            remaining[strata[group]] -= sizes[group]
            is_test[group] = True
    return is_test[groups]
