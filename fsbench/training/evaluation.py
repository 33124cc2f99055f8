"""Evaluation on held-out examples. Each is predicted exactly once, without its label."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ..interface.likelihoods import estimate_noise
from ..interface.method import Method
from ..interface.network import Batch, Network, Tree, prepare_inputs
from ..interface.stage import CHUNK_SIZE, Stage, iterate_chunks
from ..interface.task import Data, Task
from ..kernels.backend import Program
from ..utils.errors import DivergenceError
from ..utils.rng import make_key
from .input_validation import require_same_scale
from .splits import get_stage_data

_MAX_CACHED_BYTES = 2**28
#: Stored inputs with zero labels, the key for `predict`, and a mask that is False on padding.
Chunk = tuple[Batch, jax.Array, np.ndarray]


class Predictor(NamedTuple):
    """A method with everything that its `predict` receives besides the examples."""

    method: Method
    net: Network
    params: Tree
    state: Tree

    def split_inputs(
        self, x: np.ndarray, stage_index: int, get_key: Callable[[int], jax.Array]
    ) -> list[Chunk]:
        """Move stored inputs to the device. `get_key` gives the key of each chunk's index."""
        task, chunks = self.net.task, []
        # `predict` receives no labels, and the stage index only if the task or the method requires it.
        visible_stage = stage_index if task.multi_head or self.method.needs_stage else 0
        for index, (rows, mask) in enumerate(iterate_chunks(len(x), task.micro_batch_size or CHUNK_SIZE)):
            labels = np.zeros(len(rows), task.likelihood.target_dtype)
            batch = Batch(x[rows], labels, np.full(len(rows), visible_stage, np.int32))  # type: ignore[arg-type]
            chunks.append((jax.device_put(batch), get_key(index), mask))
        return chunks

    def compute_outputs(self, chunks: list[Chunk]) -> np.ndarray:
        """Return the outputs of `predict` in float64, (n, classes)."""
        predict = predict_compiled if self.method.traced_prediction else type(self.method).predict
        parts = [
            (predict(*self, batch._replace(x=prepare_inputs(self.net.model, batch.x)), key), mask)
            for batch, key, mask in chunks
        ]
        outputs = np.concatenate([np.asarray(part, np.float64)[mask] for part, mask in parts])
        if outputs.shape != (expected := (sum(int(mask.sum()) for _, mask in parts), self.net.task.classes)):
            raise TypeError(f"predict returned shape {outputs.shape}, expected {expected}")
        return outputs


def get_prediction_keys(seed: int, stage_index: int) -> Callable[[int], jax.Array]:
    return lambda index: make_key(seed, "method_predictions", stage_index, index)


class ScoredData:
    """Held-out examples. It keeps each stage's view of them, since a stage is scored again after every later one."""

    def __init__(self, data: Data) -> None:
        self._data, self._cached_bytes = data, 0
        self._chunks: dict[int, tuple[Data, list[Chunk]]] = {}

    def get_chunks(self, predictor: Predictor, seed: int, stage_index: int) -> tuple[Data, list[Chunk]]:
        """Return the examples of stage `stage_index`, and the same on the device, without labels."""
        if stage_index in self._chunks:
            return self._chunks[stage_index]
        data = get_stage_data(predictor.net.task, self._data, stage_index, seed)
        chunks = predictor.split_inputs(data.x, stage_index, get_prediction_keys(seed, stage_index))
        # Only the labels and the dtype of `data` are needed again.
        result = Data(data.x[:0].copy(), data.y), chunks
        if self._cached_bytes + data.x.nbytes <= _MAX_CACHED_BYTES:
            self._chunks[stage_index], self._cached_bytes = result, self._cached_bytes + data.x.nbytes
        return result


class StageEvaluation(NamedTuple):
    predictor: Predictor
    predictions: np.ndarray
    targets: np.ndarray
    metrics: dict[str, float]
    #: In regression, the standard deviation that the NLL assumes.
    noise: float | None


def evaluate_stages(
    method: Method, stage: Stage, params: Tree, state: Tree, scored: ScoredData
) -> Iterator[StageEvaluation]:
    """Evaluate on every stage trained so far."""
    task = stage.task
    for stage_index in range(stage.index + 1):
        if stage_index == 0 or task.multi_head:
            # Training in `adapt` must not leave its running statistics behind.
            original_net = stage.net
            adapted = method.adapt(stage, params, state, stage_index)
            predictor, stage.net = Predictor(method, stage.net, *adapted), original_net
        data, chunks = scored.get_chunks(predictor, stage.run.seed, stage_index)
        # The split was validated under seed 0, and a `view` may return another dtype under this one.
        require_same_scale(task, {"the training data": stage.data.x.dtype, "the scored data": data.x.dtype})
        yield evaluate_chunks(predictor, stage, chunks, data.y)


def evaluate_chunks(
    predictor: Predictor, stage: Stage, chunks: list[Chunk], targets: np.ndarray
) -> StageEvaluation:
    def predict_finite(chunks: list[Chunk]) -> np.ndarray:
        if not np.isfinite(outputs := predictor.compute_outputs(chunks)).all():
            raise DivergenceError(f"predictions are not finite after stage {stage.index + 1}")
        return outputs

    @functools.cache
    def compute_noise() -> float:
        # Residuals on training data are too small, so they serve only where the task holds nothing out.
        x, y = stage.validation or stage.data
        chunks = predictor.split_inputs(x, 0, lambda index: make_key(stage.run.seed, "noise", index))
        return estimate_noise(predict_finite(chunks), y, stage.target_scale)

    task = stage.task
    predictions = task.likelihood.convert_outputs(predict_finite(chunks), stage.target_scale)
    scores = task.likelihood.compute_metrics(predictions, targets, compute_noise)
    scores = _add_extra_metrics(task, scores, predictions, targets)
    return StageEvaluation(
        predictor, predictions, targets, scores, compute_noise() if task.is_regression else None
    )


def _add_extra_metrics(
    task: Task, scores: dict[str, float], predictions: np.ndarray, targets: np.ndarray
) -> dict[str, float]:
    extra = {name: float(value) for name, value in task.extra_metrics(predictions, targets).items()}
    if task.metric not in scores | extra or not np.isfinite(list(extra.values())).all():
        raise ValueError(f"extra_metrics must be finite and include metric={task.metric!r}, got {extra}")
    return scores | extra


@Program
def predict_compiled(
    method: Method, net: Network, params: Tree, state: Tree, batch: Batch, key: jax.Array
) -> jax.Array:
    return method.predict(net, params, state, batch, key)
