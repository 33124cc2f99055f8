"""Base classes that turn a ten-class data set into a continual or small-data task."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fsbench import Data, InputError, Task, setting, stratified

from .networks import MAX_WIDTH, Mlp


@dataclass(frozen=True, kw_only=True)
class Continual(Task):
    """A sequence of stages, learned by a ReLU network with two hidden layers.

    The network has two hidden ReLU layers, and each stage starts a new Adam optimizer. When a stage ends, its data is
    gone, except for the examples that a method stores.
    """

    epochs: int = 10
    memory_size: int = setting(40, at_least=1, at_most=5000)
    width: int = setting(100, at_least=1, at_most=MAX_WIDTH)

    def network(self) -> nn.Module:
        return Mlp((self.width, self.width), self.classes * (self.stages if self.multi_head else 1))


class SplitClasses(Continual):
    """Two classes in each stage.

    Stage s has classes 2s and 2s + 1, relabelled 0 and 1 if a head has two outputs.
    """

    stages = 5
    classes = 2
    multi_head = True

    def view(self, data: Data, stage: int, rng: np.random.Generator) -> Data:
        x, y = data.take(np.flatnonzero(data.y // 2 == stage))
        return Data(x, y % 2 if self.multi_head or self.classes == 2 else y)


class PermutedPixels(Continual):
    """A permutation in each stage.

    Every stage, including the first, has its own pixel permutation, drawn per seed. All stages share one head.
    """

    classes = 10

    def view(self, data: Data, stage: int, rng: np.random.Generator) -> Data:
        flat_images = data.x.reshape(len(data.x), -1)
        return Data(flat_images.take(rng.permutation(flat_images.shape[1]), axis=1), data.y)


@dataclass(frozen=True, kw_only=True)
class SmallData(Task):
    """A few training images (Chen et al., Appendix 4.1).

    Each seed draws its own `size` training images, stratified by class. The paper trains with SGD and momentum 0.9,
    and scales the learning rate by 0.3 every 10 epochs. On 100 images that is every 10 steps, too few to fit them.
    Here training from scratch lasts 30 epochs or 600 steps, whichever is longer, and the learning rate decays after
    each third of it.

    Without batch norm, gradients are also clipped to norm 1, which the paper does not do. Otherwise the best
    learning rates leave every ReLU inactive under some seeds, and a method's mean depends on which rates the
    search happened to sample.
    """

    size: int = setting(1000, at_least=10, at_most=100_000_000)

    classes = 10
    learning_rate = 0.03
    max_gradient_norm: ClassVar[float | None] = 1.0
    #: The number of images in the data set's training pool.
    pool_size: ClassVar[int]

    def __post_init__(self) -> None:
        if self.size > self.pool_size:
            raise InputError(
                f"task.size is {self.size}, but must be at most the training pool's {self.pool_size} images"
            )

    @classmethod
    def defaults(cls, named: dict[str, Any]) -> dict[str, Any]:
        steps_per_epoch = math.ceil(int(named["size"]) / cls.batch_size)
        return {"epochs": max(30, math.ceil(cls.min_step_count / steps_per_epoch))}

    @property
    def trains_on_validation(self) -> bool:
        return self.size > 0.9 * self.pool_size

    def subset(self, data: Data, rng: np.random.Generator) -> Data:
        return data.take(stratified(data.y, rng.permutation(len(data.y)), self.size))

    def optimizer(self, learning_rate: float, steps: jax.Array) -> optax.GradientTransformation:
        return optax.sgd(lambda count: learning_rate * jnp.power(0.3, 3 * count // steps), momentum=0.9)
