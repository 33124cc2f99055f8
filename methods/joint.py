from typing import NamedTuple

import numpy as np

from fsbench import Stage, StoredBatch, Tree

from .common import ContinualOnly


class JointState(NamedTuple):
    examples: StoredBatch

    @property
    def stored_examples(self) -> int:
        return len(self.examples.y)


class Joint(ContinualOnly):
    """Joint training on all stages so far: an upper bound, which is never ranked.

    Each stage continues from the previous weights, and trains for the task's epochs on the examples of all stages
    so far, each on its own head. With S stages of equal size, it takes (S + 1) / 2 times the task's steps.
    """

    display_name = "Joint"
    full_name = "Joint training on all stages so far"
    equation = r"\mathcal{L} = \ell(D_1 \cup \dots \cup D_t)"
    neutral = None
    exceeds_budget = True

    def learn(self, stage: Stage, params: Tree, state: JointState | None) -> tuple[Tree, JointState]:
        columns = stage.data.x, stage.data.y.astype(np.int32), np.full(stage.size, stage.index, np.int32)
        parts = [state.examples, columns] if state else [columns]
        examples = StoredBatch(*map(np.concatenate, zip(*parts, strict=True)))  # type: ignore[arg-type]
        # The examples stay out of the state that `fit` receives, which every call to the device copies.
        return stage.fit(params, None, source=examples)[0], JointState(examples)
