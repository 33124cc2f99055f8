"""Tasks that differ from built-in ones only in their size."""

from dataclasses import dataclass

import numpy as np
from fsbench_tasks.cifar import SmallCifar10
from fsbench_tasks.digits import PermutedDigits
from fsbench_tasks.mnist import PermutedMnist


class LongPermutedMnist(PermutedMnist):
    stages = 30


class ShortPermutedDigits(PermutedDigits):
    stages = 3


class LongPermutedDigits(PermutedDigits):
    stages = 30


@dataclass(frozen=True, kw_only=True)
class ReducedCifar10(SmallCifar10):
    """One step of ResNet-18, and 500 test images. A whole run takes a CPU an hour or more."""

    size: int = 256
    epochs: int = 1

    pattern, listed = None, ()

    @classmethod
    def defaults(cls, named):
        return {}

    def test_data(self):
        return super().test_data().take(np.arange(500))
