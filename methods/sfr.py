from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fsbench import Batch, LogRange, Memory, Network, Stage, Step, Task, Tree, setting, tangent_kernel

from .common import MAX_KERNEL_ENTRY_COUNT, ContinualOnly, describe_excess

#: Relative to the kernel's mean diagonal, since the kernel is computed in float32. The source's is absolute.
_RIDGE = 1e-5


class SfrState(NamedTuple):
    memory: Memory
    #: For each stage, f* on its M points, (stages, M, classes), and K⁻¹BK⁻¹ / M, (stages, classes, M, M).
    logits: jax.Array
    precisions: jax.Array
    finished_stage_count: jax.Array


@dataclass(frozen=True, kw_only=True)
class Sfr(ContinualOnly):
    """Sparse function-space representation: a quadratic on stored inputs that summarizes all of a stage's data.

    The penalty is (strength / 2M) Σₛ Σ_c uᵀ K⁻¹BK⁻¹ u + (weight_decay / 2) ‖θ‖², for u = f_c − f*_c on the M stored
    points Z of past stage s. K is the NTK of output c on Z, and B = Σᵢ pᵢ(1 − pᵢ) kᵢkᵢᵀ over the stage's examples,
    where kᵢ is the NTK between Z and xᵢ. All are fixed at the end of stage s. A class that the stage lacks gets the
    identity. With `stages_per_step=one`, each step takes one past stage in turn, times their number, so that the
    cost does not grow; the source takes `all`.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-4, 1e1))
    #: Adam moves a weight that has no other gradient by a full step, so only a decay below its ε of 1e-8 is harmless.
    weight_decay: float = setting(1e-5, at_least=0, search=LogRange(1e-11, 1e-3))
    stages_per_step: Literal["one", "all"] = "one"

    display_name = "SFR"
    full_name = "Sparse function-space representation"
    equation = (
        r"\mathcal{L} = \ell + \frac{\lambda}{2M} \sum_s \sum_c u^\top "
        r"K^{-1} B K^{-1} u + \frac{\delta}{2} \|\theta\|^2"
    )
    citation = (
        "Scannell et al. 2024, Function-space Parameterization of Neural Networks for Sequential Learning"
    )
    neutral: ClassVar[dict[str, Any]] = {"strength": 0.0, "weight_decay": 0.0}
    anchored = False

    def declines(self, task: Task) -> str | None:
        entry_count = task.stages * task.classes * task.memory_size**2
        return super().declines(task) or describe_excess(
            "stages × classes × task.memory_size²", entry_count, MAX_KERNEL_ENTRY_COUNT
        )

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, SfrState]:
        task, size = stage.task, stage.task.memory_size
        logits = np.zeros((task.stages, size, task.classes), np.float32)
        precisions = np.zeros((task.stages, task.classes, size, size), np.float32)
        return params, SfrState(Memory.empty(stage), *jax.device_put((logits, precisions, np.int32(0))))

    def penalty(self, step: Step) -> jax.Array:
        state, task = step.state, step.net.task
        stages, weight = jnp.arange(task.stages - 1), jnp.int32(1)
        if self.stages_per_step == "one":
            weight = jnp.maximum(state.finished_stage_count, 1)
            stages = (step.count % weight)[None]
        by_stage = jax.vmap(lambda stage: state.memory.get_stage_examples(stage, task))(stages)
        logits = step.logits_on(jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), by_stage))
        change = logits.reshape(len(stages), task.memory_size, -1) - state.logits[stages]
        norm = jnp.einsum("sic,scij,sjc->", change, state.precisions[stages], change, precision="highest")
        return (
            self.strength * weight * norm + self.weight_decay * optax.tree.norm(step.params, squared=True)
        ) / 2

    def end_stage(self, stage: Stage, params: Tree, state: SfrState) -> SfrState:
        points = stage.take(stage.coreset())
        logits, precisions, size = np.array(state.logits), np.array(state.precisions), len(points.y)
        logits[stage.index, :size], kernel = _compute_logits_and_kernel(stage.net, params, points)
        precisions[stage.index, :, :size, :size] = _compute_precision(stage, params, points, kernel) / size
        arrays = jax.device_put((logits, precisions, np.int32(stage.index + 1)))
        return SfrState(state.memory.add(stage), *arrays)


def _compute_precision(stage: Stage, params: Tree, points: Batch, kernel: jax.Array) -> np.ndarray:
    """Return K⁻¹BK⁻¹ for each class, (classes, M, M). The sum and the solves need float64."""
    identity, regularized = np.eye(len(points.y)), np.array(kernel, np.float64)
    regularized += _RIDGE * np.einsum("cii->c", regularized)[:, None, None] / len(identity) * identity
    curvature = np.zeros_like(regularized)
    for batch, mask in stage.batches():
        columns = np.asarray(_compute_weighted_columns(stage.net, params, points, batch, mask), np.float64)
        curvature += columns @ columns.mT
    inverse = np.linalg.pinv(regularized, hermitian=True)
    is_in_stage = np.isin(np.arange(stage.task.classes), stage.data.y)
    return np.where(is_in_stage[:, None, None], inverse @ curvature @ inverse, identity)


@jax.jit
def _compute_logits_and_kernel(net: Network, params: Tree, points: Batch) -> tuple[jax.Array, jax.Array]:
    return net(params, points), tangent_kernel(net.frozen(params), params, points)


@jax.jit
def _compute_weighted_columns(
    net: Network, params: Tree, points: Batch, batch: Batch, mask: jax.Array
) -> jax.Array:
    """Return √(pᵢ(1 − pᵢ)) kᵢ for each class and example, (classes, M, n)."""
    p = jax.nn.softmax(net(params, batch))
    weights = mask * jnp.sqrt(p * (1 - p)).T
    return tangent_kernel(net.frozen(params), params, points, x2=batch) * weights[:, None]
