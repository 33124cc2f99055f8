"""Tabulate validation scores over a grid of settings and seeds, for `replay.py`.

    python benchmarks/tuner/tabulate_grids.py [NAME ...]

It needs MNIST, takes about 45 minutes on one core, and skips the grids that exist. Both tasks are reduced so
that a run takes a fraction of a second: they are not leaderboard tasks.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fsbench_tasks.mnist import MnistData
from fsbench_tasks.networks import Mlp
from fsbench_tasks.scenarios import PermutedPixels, SmallData

from fsbench import Data
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.experiment import train_and_evaluate
from fsbench.training.splits import load_tuning_split
from fsbench.utils.errors import DivergenceError

GRID_DIRECTORY = Path(__file__).with_name("grids")
SEED_COUNT = 16


class HalvedMnist(MnistData):
    """The first 30,000 training images at 14×14 pixels, of which 3,000 are validation data."""

    def training_data(self):
        x, y = super().training_data().take(slice(30_000))
        return Data(x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).astype(np.uint8).reshape(-1, 196), y)

    def example_data(self):
        return Data(np.zeros((10, 196), np.uint8), np.arange(10))


@dataclass(frozen=True, kw_only=True)
class Supervised(SmallData, HalvedMnist):
    """The protocol of `mnist_300` on an MLP that is as deep as LeNet, in 300 steps of 32 images."""

    size: int = 300
    epochs: int = 30
    batch_size: int = 32

    pool_size = 30_000

    def network(self):
        return Mlp((48, 32, 32, 32), self.classes)


@dataclass(frozen=True, kw_only=True)
class Permuted(PermutedPixels, HalvedMnist):
    """Four permutations of 1,280 images each."""

    epochs: int = 4
    batch_size: int = 64

    stages = 4
    width = 40

    def subset(self, data, rng):
        return data.take(rng.choice(len(data.y), 1280, replace=False))


class Grid(NamedTuple):
    method: str
    task: object
    #: For each searched setting, the exponents of its first and last value, and the number of values.
    axes: dict
    pinned: dict | None = None

    def get_values(self):
        return {name: np.logspace(*axis) for name, axis in self.axes.items()}


SGD_RATES, ADAM_RATES = (-2.75, 0.5, 14), (-4.5, -1, 15)
GRIDS = {
    "map-supervised": Grid("map", Supervised(), {"strength": (-7, -1, 19), "learning_rate": SGD_RATES}),
    "ntk-supervised": Grid(
        "ntk", Supervised(), {"strength": (-4, 2, 19), "learning_rate": SGD_RATES}, {"absolute_ridge": 0.0}
    ),
    "ewc-permuted": Grid("ewc", Permuted(), {"strength": (-2, 7, 19), "learning_rate": ADAM_RATES}),
    "dropout-supervised": Grid(
        "dropout", Supervised(), {"strength": (-2.5, -0.1, 13), "learning_rate": SGD_RATES}
    ),
    "replay-permuted": Grid("replay", Permuted(), {"strength": (-3, 3, 13), "learning_rate": ADAM_RATES}),
    "si-permuted": Grid(
        "si", Permuted(), {"strength": (-3, 3, 10), "damping": (-4, 1, 6), "learning_rate": (-4, -1, 7)}
    ),
    "function_l2-supervised": Grid(
        "function_l2", Supervised(), {"strength": (-5, 2, 15), "learning_rate": SGD_RATES}
    ),
    # The sampler's constants were chosen on the grids above, before the ones below existed.
    "jacobian-supervised": Grid(
        "jacobian", Supervised(), {"strength": (-5, 1, 13), "learning_rate": (-2.5, 0, 11)}
    ),
    "function_l2-permuted": Grid(
        "function_l2", Permuted(), {"strength": (-4, 2, 13), "learning_rate": (-4, -1, 13)}
    ),
    "ntk-ridge-supervised": Grid(
        "ntk",
        Supervised(),
        {"strength": (-3, 2, 11), "absolute_ridge": (-2, 3, 6), "learning_rate": (-1.75, -0.25, 7)},
    ),
}


def tabulate_grid(grid):
    """Return the validation accuracy and NLL, (*axes, seeds, 2). Both are NaN for a run that diverged."""
    plugin, split, values = (
        Registry().load("method", grid.method),
        load_tuning_split(grid.task),
        grid.get_values(),
    )
    scores = np.full((*map(len, values.values()), SEED_COUNT, 2), np.nan, np.float32)
    for *indices, seed in np.ndindex(scores.shape[:-1]):
        settings = {name: axis[index] for (name, axis), index in zip(values.items(), indices, strict=True)}
        method = build_method(plugin, grid.task, settings | (grid.pinned or {}))
        try:
            metrics = train_and_evaluate(method, grid.task, split, seed).metrics
        except DivergenceError:
            continue
        scores[(*indices, seed)] = metrics["accuracy"], metrics["nll"]
    return scores


if __name__ == "__main__":
    for name in sys.argv[1:] or GRIDS:
        if not (path := GRID_DIRECTORY / f"{name}.npz").exists():
            np.savez_compressed(path, scores=tabulate_grid(GRIDS[name]))
            print(path, flush=True)
