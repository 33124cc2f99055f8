"""100 MNIST images under the recipe of Chen et al.'s code (hudsonchen/FS-REG), which differs from their paper's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
import optax

from fsbench import Data

from .mnist import MnistData
from .networks import LeNet

_SIZE = 100
_PIXEL_MEAN, _PIXEL_DEVIATION = 0.1307, 0.3081
#: Haiku truncates a normal of variance 1 / fan-in at two deviations, and does not restore the variance as Flax does.
_HAIKU_INITIALIZER = nn.initializers.variance_scaling(0.87962566**2, "fan_in", "truncated_normal")


@dataclass(frozen=True, kw_only=True)
class AuthorsMnist(MnistData):
    """100 MNIST images at 32×32, unpadded LeNet, SGD at a constant 0.01: the recipe of the paper's code.

    The images are not stratified, and gradients are not clipped. The authors use one subset for all seeds. Here each
    seed draws its own, so that a result does not depend on one subset and none contains a validation image.
    """

    epochs: int = 200
    batch_size: int = 100

    classes = 10
    learning_rate = 0.01
    learning_rates = None
    method_defaults: ClassVar[Mapping[str, Any]] = {"layers": "dense"}

    def network(self) -> nn.Module:
        return self.kernel_network().clone(tiled=True)

    def kernel_network(self) -> nn.Module:
        return LeNet(self.classes, padded=False, kernel_init=_HAIKU_INITIALIZER)

    def subset(self, data: Data, rng: np.random.Generator) -> Data:
        return data.take(rng.choice(len(data.y), min(_SIZE, len(data.y)), replace=False))

    def prepare(self, x: jax.Array) -> jax.Array:
        """Resize bilinearly and standardize, as torchvision does except for its rounding to uint8."""
        images = jax.image.resize(super().prepare(x), (len(x), 32, 32, 1), "bilinear")
        return (images - _PIXEL_MEAN) / _PIXEL_DEVIATION

    def optimizer(self, learning_rate: float, steps: jax.Array) -> optax.GradientTransformation:
        return optax.sgd(learning_rate, momentum=0.9)
