"""A probe: a run with only a few steps in each call of `Stage.fit`. It shows what a method and a task compute."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..interface.method import Method
from ..interface.network import Batch, Tree
from ..interface.stage import Stage
from ..interface.task import Task
from ..records.schema import Model
from ..utils.rng import preserve_global_generators
from . import loop
from .checkpoints import Checkpoints
from .evaluation import ScoredData, evaluate_stages
from .experiment import train_stages
from .run_batching import run_to_completion
from .splits import Split
from .trainer import TruncatedRun

STEPS_PER_FIT = 3


class Unregularized(Method):
    pass


class Fingerprint(Model):
    #: A hash of the compiled steps, the lengths of the calls of `Stage.fit`, and any exception.
    program: str
    #: Losses, penalties, checksums of the parameters and state after each stage, and the final metrics.
    values: list[float]

    def matches(self, other: "Fingerprint", tolerance: float) -> bool:
        same_program = (self.program, len(self.values)) == (other.program, len(other.values))
        return same_program and np.allclose(self.values, other.values, rtol=tolerance, atol=tolerance / 1000)


@dataclass
class ProbeRun(TruncatedRun):
    """A `Run` that shortens each `fit` to `STEPS_PER_FIT` steps of the same compiled program."""

    program: Any = field(default_factory=hashlib.sha256)

    def fit(
        self, stage: Stage, params: Tree, state: Tree, source: Batch | None, indices: np.ndarray, epochs: int
    ) -> tuple[Tree, Tree]:
        self.program.update(f"{len(indices)} examples, {epochs} epochs".encode())
        self.record_full_length(stage, indices, epochs)
        # An epoch of one batch is one step, so `stage.curves` holds every step's loss and penalty.
        return super().fit(stage, params, state, source, indices[: stage.task.batch_size], STEPS_PER_FIT)

    def call_steps(self, *arguments: Any, raw_inputs: bool) -> Any:
        # The text holds every constant that Python code put in the step, whichever step it affects.
        self.program.update(
            loop.train_steps.jitted.lower(*arguments, raw_inputs=raw_inputs).as_text().encode()
        )
        return super().call_steps(*arguments, raw_inputs=raw_inputs)


@preserve_global_generators()
def compute_fingerprint(method: Method, task: Task, split: Split) -> Fingerprint:
    """Probe every stage of the first problem of `split` under seed 0. An exception is part of the result."""
    run = ProbeRun(method, 0, Checkpoints())
    values: list[float] = []

    def record_stage(stage: Stage, params: Tree, state: Tree) -> None:
        values.extend(
            [*np.concatenate([np.zeros((0, 2)), *stage.curves]).flat, *_compute_checksums((params, state))]
        )

    try:
        stage, params, state = run_to_completion(train_stages(run, task, split, record_stage))
        for result in evaluate_stages(method, stage, params, state, ScoredData(split.first_problem.scored)):
            # Unlike accuracy, NLL is continuous, so rounding moves it little.
            values.append(result.metrics["nll"])
    except Exception as error:
        run.program.update(type(error).__name__.encode())
    return Fingerprint(
        program=run.program.hexdigest(), values=[v if math.isfinite(v) else -1 for v in values]
    )


def _compute_checksums(tree: Tree) -> list[float]:
    """For each numeric leaf, a sum of positive terms that depends on the sign and the position of every entry."""
    checksums = []
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array | np.ndarray | np.number | float | int) and np.can_cast(
            np.asarray(leaf).dtype, float
        ):
            x = np.ravel(leaf).astype(np.float64)
            checksums.append(float(np.sum((x + 2 * np.abs(x)) * np.linspace(1, 2, x.size))))
    return checksums
