"""Tiny tasks. The file is also loaded with `--plugin`."""

from dataclasses import dataclass

import flax.linen as nn
import numpy as np

from fsbench import Data, Task


def _sample_points(count, classes, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % classes
    centers = np.random.default_rng(0).normal(size=(classes, 4))
    return Data((centers[labels] + rng.normal(size=(count, 4))).astype(np.float32), labels)


@dataclass(frozen=True)
class Blobs(Task):
    """Three Gaussian clusters in four dimensions."""

    epochs: int = 3
    batch_size: int = 16

    classes = 3
    learning_rate = 0.01

    def network(self):
        return nn.Sequential(
            [nn.Dense(8), nn.tanh, nn.Dense(self.classes * (self.stages if self.multi_head else 1))]
        )

    def training_data(self):
        return _sample_points(100, self.classes, 1)

    def test_data(self):
        return _sample_points(601, self.classes, 2)


class LinearBlobs(Blobs):
    """f = xW, for which the penalties have closed forms."""

    def network(self):
        return nn.Dense(self.classes, use_bias=False)


class ManyBlobs(Blobs):
    """Three independent problems for tuning, and three for final runs."""

    def problems(self, final):
        indices = range(3, 6) if final else range(3)
        return {str(n): (_sample_points(90, 3, 10 + n), _sample_points(100 + n, 3, 20 + n)) for n in indices}


class RolledBlobs(Blobs):
    """Three stages, each with its own cyclic shift of the coordinates and its own size."""

    stages = 3
    memory_size = 6

    def view(self, data, stage, rng):
        return Data(np.roll(data.x, stage, axis=1)[stage:], data.y[stage:])


class HeadedBlobs(RolledBlobs):
    multi_head = True


class LinearRolledBlobs(LinearBlobs, RolledBlobs):
    pass
