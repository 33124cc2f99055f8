"""One stage of a run, as a method sees it: its data, and the means to train on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import jax
import numpy as np

from ..utils.rng import make_rng
from .likelihoods import TargetScale
from .network import Batch, Network, Tree, prepare_inputs
from .task import Data, Task

#: The batch size outside training: small enough for a ResNet's activations.
CHUNK_SIZE = 500


def iterate_chunks(count: int, size: int = CHUNK_SIZE) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices (size,) that cover range(count) once, each with a mask (size,) that is False on padding."""
    for start in range(0, count, size):
        indices = np.arange(start, start + size)
        yield np.minimum(indices, count - 1), indices < count


def to_batch(net: Network, data: Data, stage: int) -> Batch:
    targets, stages = data.y.astype(net.task.likelihood.target_dtype), np.full(len(data.y), stage, np.int32)
    return jax.device_put(Batch(prepare_inputs(net.model, data.x), targets, stages))  # type: ignore[arg-type]


class Trainer(Protocol):
    """The part of a run that its stages share. The training layer implements it."""

    seed: int

    def fit(
        self,
        stage: "Stage",
        params: Tree,
        state: Tree,
        source: Batch | None,
        indices: np.ndarray,
        epochs: int,
    ) -> tuple[Tree, Tree]: ...


@dataclass
class Stage:
    """The current stage. It holds no test data and no data of other stages."""

    #: In evaluation mode. `fit` replaces it by one with the running statistics that training has reached.
    net: Network
    index: int
    #: This stage's training examples, as stored, except that regression targets are standardized.
    data: Data
    #: Examples that are not trained on, for calibration. Supervised tasks only.
    validation: Data | None
    run: Trainer
    #: For each call of `fit`, each epoch's mean loss and penalty, (epochs, 2).
    curves: list[np.ndarray] = field(default_factory=list)
    #: What standardized the targets of `data` and `validation`.
    target_scale: TargetScale = field(default_factory=TargetScale)

    @property
    def task(self) -> Task:
        return self.net.task

    @property
    def size(self) -> int:
        return len(self.data.y)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The method's random stream for this stage."""
        return make_rng(self.run.seed, "method", self.index)

    def coreset(self) -> np.ndarray:
        """`task.memory_size` random indices, or all of a smaller stage, the same for every method under one seed."""
        rng = make_rng(self.run.seed, "coreset", self.index)
        return rng.choice(self.size, min(self.size, self.task.memory_size), replace=False)

    def take(self, indices: np.ndarray) -> Batch:
        """The examples at `indices`, prepared and on the device."""
        return to_batch(self.net, self.data.take(indices), self.index)

    def batches(self, indices: np.ndarray | None = None) -> Iterator[tuple[Batch, np.ndarray]]:
        """All examples, or those at `indices`, in batches of one shape, each with a mask that excludes padding."""
        indices = np.arange(self.size) if indices is None else indices
        for rows, mask in iterate_chunks(len(indices)):
            yield self.take(indices[rows]), mask

    def map(self, function: Callable[[Batch], jax.Array]) -> np.ndarray:
        """`function` of every example, computed batch by batch: (size, ...)."""
        return np.concatenate([np.asarray(function(batch))[mask] for batch, mask in self.batches()])

    def fit(
        self,
        params: Tree,
        state: Tree,
        *,
        indices: np.ndarray | None = None,
        source: Batch | None = None,
        epochs: int | None = None,
    ) -> tuple[Tree, Tree]:
        """Minimize the method's loss plus penalty with a new optimizer state; return parameters and state.

        It trains on the stage's data, or on the examples in `source`, restricted to `indices` if given. The inputs
        of `source` are prepared already, unless it is a `StoredBatch`.
        Every batch is full: the last batch of an epoch wraps around to that epoch's first examples.
        """
        if indices is None:
            indices = np.arange(self.size if source is None else len(source.y))
        return self.run.fit(self, params, state, source, indices, epochs or self.task.epochs)
