"""The `Probe` of a record: a run that is too short for training to amplify rounding errors.

Probes are compared across releases, so a change to what this module computes invalidates every stored one.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..interface.method import Method
from ..interface.network import Batch, Tree
from ..interface.stage import CHUNK_SIZE, Stage
from ..interface.task import Data, Task
from ..records.schema import Probe
from ..utils.errors import DivergenceError
from ..utils.rng import make_rng
from .checkpoints import Checkpoints
from .evaluation import ScoredData, evaluate_stages
from .experiment import build_first_stage
from .splits import Split, get_stage_data, select_training_subset
from .trainer import Run

_SEED = 0
_STEPS_PER_FIT = 3
_PERTURBATION = 0.25
#: The third stage is the first whose penalty combines several past stages.
_STAGE_COUNT = 3


class _ShortRun(Run):
    def fit(
        self, stage: Stage, params: Tree, state: Tree, source: Batch | None, indices: np.ndarray, epochs: int
    ) -> tuple[Tree, Tree]:
        # An epoch of one batch is one step, so `stage.curves` holds every step's loss and penalty.
        batch_indices = indices[_select_evenly(len(indices), stage.task.batch_size)]
        params = _perturb_params(params, make_rng(self.seed, "probe", stage.index, len(stage.curves)))
        return super().fit(stage, params, state, source, batch_indices, _STEPS_PER_FIT)


def _perturb_params(params: Tree, rng: np.random.Generator) -> Tree:
    """Multiply each parameter by a random factor near 1, which preserves zeros and signs.

    A continual stage starts at its anchor, where the penalty's gradient is only rounding error, and Adam
    normalizes that to a full step. Away from the anchor, the penalty and its gradient are well-conditioned.
    """

    def perturb_leaf(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        factors = 1 + _PERTURBATION * (2 * rng.random(leaf.shape, np.float32) - 1)
        return jax.device_put((np.asarray(leaf) * factors).astype(leaf.dtype))

    return jax.tree.map(perturb_leaf, params)


def compute_probe(method: Method, task: Task, split: Split) -> Probe:
    """Take a few steps in each `fit` of the first stages of the first problem, then evaluate.

    Each stage is cut to a sample, since `end_stage` may process every example. Its arrays are still padded to
    the length of the training set, so the probe calls the programs that a full run has compiled.
    """
    run, problem = _ShortRun(method, _SEED, Checkpoints()), split.first_problem
    train = select_training_subset(task, problem, _SEED)
    first_stage, params = build_first_stage(method, task, split, _SEED, run)
    sample_size = max(CHUNK_SIZE, task.batch_size, 2 * task.memory_size)
    stages, state, nll = [], None, None
    try:
        for index in range(min(task.stages, _STAGE_COUNT)):
            data = get_stage_data(task, train, index, _SEED) if index else first_stage.data
            stage = replace(first_stage, index=index, data=_sample_data(data, sample_size), curves=[])
            stages.append(stage)
            if index == 0:
                params, state = method.start(stage, params)
            params, state = method.learn(stage, params, state)
            state = method.end_stage(stage, params, state)
        scored = ScoredData(_sample_data(problem.scored, CHUNK_SIZE))
        nll = [result.metrics["nll"] for result in evaluate_stages(method, stage, params, state, scored)]
    except DivergenceError:
        pass
    curves = [curve for stage in stages for curve in stage.curves]
    return Probe(
        seed=_SEED,
        losses=[_round_values(curve[:, 0]) for curve in curves],
        penalties=[_round_values(curve[:, 1]) for curve in curves],
        nll=nll and _round_values(nll),
    )


def _select_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices of range(count), which cover data that is sorted by class."""
    size = min(count, max_count)
    return np.arange(size) * count // size


def _sample_data(data: Data, max_count: int) -> Data:
    return data.take(_select_evenly(len(data.y), max_count))


def _round_values(values: Iterable[float]) -> list[float]:
    """Keep the 7 significant digits of float32."""
    return [float(f"{value:.7g}") for value in values]
