import flax.linen as nn
import numpy as np
from sklearn.datasets import make_moons

from fsbench import Data, Task


class TurningMoons(Task):
    """Two half-moons, turned by a random angle in each of three stages."""

    classes, stages, multi_head, learning_rate = 2, 3, True, 0.01

    def network(self) -> nn.Module:
        return nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(self.stages * self.classes)])

    def training_data(self) -> Data:
        return Data(*make_moons(1000, noise=0.1, random_state=0))

    def test_data(self) -> Data:
        return Data(*make_moons(500, noise=0.1, random_state=1))

    def view(self, data: Data, stage: int, rng: np.random.Generator) -> Data:
        angle = rng.uniform(0, 2 * np.pi)
        return Data(
            data.x @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]), data.y
        )
