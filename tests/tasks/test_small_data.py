"""The optimizer of the small-data tasks."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.none import Plain
from fsbench_tasks.cifar import SmallCifar10
from fsbench_tasks.digits import Digits
from fsbench_tasks.mnist import SmallMnist
from sklearn.datasets import load_digits

from fsbench import Data
from fsbench.training.optimizer import OptimizerBuilder


@pytest.mark.parametrize(
    ("task", "norm", "clipped_norm"),
    [(SmallMnist(), 50, 1), (SmallMnist(), 0.5, 0.5), (SmallCifar10(), 50, 50)],
)
def test_updates_follow_the_schedule_and_only_lenet_is_clipped(task, norm, clipped_norm):
    direction = np.array([0.6, -0.8])
    optimizer = OptimizerBuilder().build(Plain(learning_rate=0.1), SimpleNamespace(task=task), jnp.int32(6))

    def apply_update(state, _):
        return optimizer.update(jnp.asarray(norm * direction), state)[::-1]

    _, updates = jax.lax.scan(apply_update, optimizer.init(jnp.zeros(2)), length=6)
    rates, momenta = 0.1 * np.repeat([1, 0.3, 0.09], 2), np.cumsum(0.9 ** np.arange(6))
    np.testing.assert_allclose(updates, -np.outer(rates * momenta, clipped_norm * direction), rtol=1e-5)


@pytest.mark.parametrize("size", [10, 37, 100])
def test_small_subsets_are_stratified_and_drawn_per_seed(size):
    pool = Data(np.arange(1000), np.random.default_rng(size).integers(10, size=1000))
    first, second = (SmallMnist(size=size).subset(pool, np.random.default_rng(seed)) for seed in (0, 1))
    assert len(set(first.x)) == size
    assert np.ptp(np.bincount(first.y, minlength=10)) <= 1
    assert set(first.x) != set(second.x)


def test_the_digits_data_partitions_scikit_learns():
    examples = [
        (*(16 * x), y)
        for data in (Digits().training_data(), Digits().test_data())
        for x, y in zip(*data, strict=True)
    ]
    assert sorted(examples) == sorted((*x, y) for x, y in zip(*load_digits(return_X_y=True), strict=True))
