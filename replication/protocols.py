"""The protocols of two other continual-learning suites, for comparing our baselines with their figures."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from fsbench_tasks.mnist import PermutedMnist, SplitMnist


class _TorchMlp(nn.Module):
    """Two hidden layers. Weights and biases start as in PyTorch, uniform in ±1 / √inputs."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for index, features in enumerate((self.width, self.width, self.outputs)):

            def sample_uniform(key, shape, dtype, bound=x.shape[1] ** -0.5):
                return jax.random.uniform(key, shape, dtype, -bound, bound)

            x = nn.Dense(features, kernel_init=sample_uniform, bias_init=sample_uniform)(
                nn.relu(x) if index else x
            )
        return x


@dataclass(frozen=True, kw_only=True)
class HsuTask(SplitMnist):
    """Split MNIST as in Hsu et al. 2018, with a head for each stage."""

    epochs: int = 4
    width: int = 400
    memory_size: int = 220

    def network(self):
        return _TorchMlp(self.width, self.classes * (self.stages if self.multi_head else 1))

    def prepare(self, x):
        return (jnp.pad(super().prepare(x), ((0, 0), (2, 2), (2, 2), (0, 0))) - 0.1) / 0.2752


class HsuDomain(HsuTask):
    """The same with two outputs that all stages share."""

    multi_head = False


class HsuClass(HsuDomain):
    """The same with ten outputs."""

    classes = 10
    class_incremental = True


@dataclass(frozen=True, kw_only=True)
class AvalanchePermuted(PermutedMnist):
    """The permuted MNIST of A-GEM in Avalanche's continual-learning-baselines."""

    epochs: int = 1
    batch_size: int = 10
    width: int = 256
    memory_size: int = 250

    stages = 17
    learning_rate = 0.1

    def network(self):
        return _TorchMlp(self.width, self.classes)

    def prepare(self, x):
        return (super().prepare(x) - 0.1307) / 0.3081

    def optimizer(self, learning_rate, steps):
        return optax.sgd(learning_rate)
