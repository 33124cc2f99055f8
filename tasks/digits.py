"""Tasks on the 1,797 8×8 digits that come with scikit-learn (Alpaydin and Kaynak). They need no download."""

from dataclasses import dataclass
from importlib import metadata

import flax.linen as nn
import numpy as np

from fsbench import Data, Task, setting

from .networks import MAX_WIDTH, Mlp
from .scenarios import PermutedPixels, SplitClasses

_TEST_SIZE = 360


def _load_digits(index_range: slice) -> Data:
    # Read the file behind `load_digits` directly, because importing scikit-learn takes longer than a run.
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), delimiter=",")
    x, y = rows[:, :-1], rows[:, -1]
    # RandomState, unlike Generator, produces the same sequence in every NumPy version.
    order = np.random.RandomState(0).permutation(len(y))
    return Data((x / 16).astype(np.float32), y.astype(np.int32)).take(order[index_range])


@dataclass(frozen=True, kw_only=True)
class DigitsData(Task):
    """The digits that come with scikit-learn.

    The data is scikit-learn's 1,797 images of 8×8 pixels (Alpaydin and Kaynak), and needs no download. The test set is
    a fixed random 20% of them.
    """

    epochs: int = 20
    batch_size: int = 32

    bundled = True

    def training_data(self) -> Data:
        return _load_digits(slice(_TEST_SIZE, None))

    def test_data(self) -> Data:
        return _load_digits(slice(_TEST_SIZE))


@dataclass(frozen=True, kw_only=True)
class Digits(DigitsData):
    """Ten 8×8 digits, 2×100 MLP."""

    width: int = setting(100, at_least=1, at_most=MAX_WIDTH)

    classes = 10

    def network(self) -> nn.Module:
        return Mlp((self.width, self.width), self.classes)


@dataclass(frozen=True, kw_only=True)
class SplitDigits(DigitsData, SplitClasses):
    """Five pairs of 8×8 digits, one head each, 2×100 MLP."""

    memory_size: int = 10


@dataclass(frozen=True, kw_only=True)
class PermutedDigits(DigitsData, PermutedPixels):
    """Five pixel permutations of the 8×8 digits, one head, 2×100 MLP."""

    epochs: int = 10

    stages = 5
