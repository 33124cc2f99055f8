"""Linen and NNX models as people write them, each with the task that trains it."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from fsbench import Data, Task

LENGTH, WIDTH, CLASSES, VOCABULARY = 4, 3, 2, 7


def flatten(x):
    return x.reshape(len(x), -1)


class TrainFlag(nn.Module):
    @nn.compact
    def __call__(self, x, train: bool = True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(nn.Dense(5)(flatten(x)))
        return nn.Dense(CLASSES)(nn.tanh(x))


class TrainingField(nn.Module):
    training: bool = False

    def setup(self):
        self.conv, self.norm, self.head = nn.Conv(4, (3,)), nn.BatchNorm(momentum=0.8), nn.Dense(CLASSES)

    def __call__(self, x):
        return self.head(nn.tanh(self.norm(self.conv(x), use_running_average=not self.training)).mean(axis=1))


class DeterministicFlag(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        return nn.Dense(CLASSES)(nn.Dropout(0.3)(nn.tanh(nn.Dense(5)(flatten(x))), deterministic))


class NoiseStream(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        x = nn.tanh(nn.Dense(5)(flatten(x)))
        self.sow("activations", "hidden", x)
        return nn.Dense(CLASSES)(x + training * jax.random.normal(self.make_rng("noise"), x.shape))


class FrozenBackbone(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True, name="norm")(nn.Dense(5, name="backbone")(flatten(x)))
        return nn.Dense(CLASSES)(nn.tanh(nn.Dense(4)(jax.lax.stop_gradient(x))))


class MaskedNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = x[..., :1] > -0.5
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x), mask=mask)
        return nn.Dense(CLASSES)((nn.tanh(x) * mask).mean(axis=1))


class NormBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))), None


class ScannedNorm(nn.Module):
    is_tied: bool = False

    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        x, block = nn.Dense(4)(flatten(x)), nn.remat(NormBlock)
        if self.is_tied:
            shared = block()
            return nn.Dense(CLASSES)(shared(shared(x, None)[0], None)[0])
        return nn.Dense(CLASSES)(nn.scan(block, length=2, **stacked)()(x, None)[0])


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 4)(tokens)
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(num_heads=2)(x))
        return nn.DenseGeneral(CLASSES, axis=(1, 2))(x)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CLASSES)(nn.RNN(nn.OptimizedLSTMCell(3))(x)[:, -1])


class Wrapped(nn.Module):
    @nn.compact
    def __call__(self, x):
        partitioned = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.tanh(nn.WeightNorm(nn.Dense(5))(flatten(x)))
        return JittedDense(CLASSES)(nn.tanh(nn.Dense(4, kernel_init=partitioned)(x)))


JittedDense = nn.jit(nn.Dense)


class RawParameters(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(
            flatten(x) @ self.param("first", nn.initializers.lecun_normal(), (LENGTH * WIDTH, 5))
        )
        return hidden @ self.param("last", nn.initializers.lecun_normal(), (5, CLASSES))


class NnxMlp(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(LENGTH * WIDTH, 5, rngs=rngs), nnx.Linear(5, CLASSES, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](nnx.tanh(self.layers[0](flatten(x))))


class NnxNorm(nnx.Module):
    def __init__(self, rngs, rate=0.0):
        self.conv, self.head = nnx.Conv(WIDTH, 4, (3,), rngs=rngs), nnx.Linear(4, CLASSES, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.tanh(self.norm(self.conv(x)))).mean(axis=1))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(VOCABULARY, 4, rngs=rngs), nnx.Linear(4, CLASSES, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.attention(self.embed(tokens)).mean(axis=1))


class NnxRecurrent(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.GRUCell(WIDTH, 3, rngs=rngs))
        self.head = nnx.Linear(3, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x, initial_carry=jnp.zeros((len(x), 3)))[:, -1])


@dataclass(frozen=True)
class ZooTask(Task):
    """Sequences whose class shows in their mean. Each epoch is one step."""

    epochs: int = 3
    batch_size: int = 20

    classes, learning_rate, memory_size = CLASSES, 0.1, 4
    #: Whether training draws random numbers, so that no plain loop repeats it.
    is_random: ClassVar[bool] = False
    has_tokens: ClassVar[bool] = False

    def sample_data(self, count, seed):
        rng, y = np.random.RandomState(seed), np.arange(count) % CLASSES
        if self.has_tokens:
            return Data(rng.randint(VOCABULARY - 2, size=(count, LENGTH)) + 2 * y[:, None], y)
        return Data((rng.normal(size=(count, LENGTH, WIDTH)) + y[:, None, None]).astype(np.float32), y)

    def training_data(self):
        # 20 remain beside the validation data: one batch, and the whole conditioning set.
        return self.sample_data(20 if self.continual else 22, 0)

    def test_data(self):
        return self.sample_data(10, 1)

    def optimizer(self, learning_rate, steps):
        return optax.sgd(learning_rate, momentum=0.5)


def freeze_first_layer(task, learning_rate, steps):
    labels = {"layers_1": "frozen", "layers_3": "trained", "layers_5": "trained"}
    return optax.multi_transform({"trained": optax.sgd(learning_rate), "frozen": optax.set_to_zero()}, labels)


def get_backbone_weights(task):
    rng = np.random.RandomState(0)
    statistics = {"mean": rng.normal(size=5), "var": rng.uniform(1, 2, size=5)}
    return {
        "backbone": {"kernel": rng.normal(size=(LENGTH * WIDTH, 5)) / 3},
        "batch_stats": {"norm": statistics},
    }


def define_task(build_network, **members):
    return {"network": lambda task: build_network(), **members}


_DEFINITIONS = {
    "train_flag": define_task(TrainFlag),
    "training_field": define_task(TrainingField),
    "deterministic_flag": define_task(DeterministicFlag, is_random=True),
    "sequential_dropout": define_task(
        lambda: nn.Sequential([flatten, nn.Dense(5), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(CLASSES)]),
        is_random=True,
    ),
    "noise_stream": define_task(NoiseStream, is_random=True),
    "frozen_backbone": define_task(FrozenBackbone, pretrained=get_backbone_weights),
    "frozen_by_optimizer": define_task(
        lambda: nn.Sequential([flatten, nn.Dense(5), nn.tanh, nn.Dense(4), nn.tanh, nn.Dense(CLASSES)]),
        optimizer=freeze_first_layer,
    ),
    "masked_norm": define_task(MaskedNorm),
    "scanned_norm": define_task(ScannedNorm),
    "tied_norm": define_task(lambda: ScannedNorm(is_tied=True)),
    "transformer": define_task(Transformer, has_tokens=True),
    "recurrent": define_task(Recurrent),
    "wrapped": define_task(Wrapped),
    "raw_parameters": define_task(RawParameters),
    "bridged": define_task(lambda: nnx.bridge.to_linen(NnxNorm, rate=0.3), is_random=True),
    "nnx_mlp": define_task(lambda: NnxMlp(nnx.Rngs(0))),
    "nnx_norm": define_task(lambda: NnxNorm(nnx.Rngs(0))),
    "nnx_dropout": define_task(lambda: NnxNorm(nnx.Rngs(0), rate=0.3), is_random=True),
    "nnx_transformer": define_task(lambda: NnxTransformer(nnx.Rngs(0)), has_tokens=True),
    "nnx_recurrent": define_task(lambda: NnxRecurrent(nnx.Rngs(0))),
}
TASKS = {name: type(name, (ZooTask,), members)() for name, members in _DEFINITIONS.items()}
CONTINUAL_TASKS = {name: type(name, (type(task),), {"stages": 2})() for name, task in TASKS.items()}
