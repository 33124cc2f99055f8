import math
from dataclasses import dataclass

import jax

from fsbench import (
    Batch,
    KernelForm,
    LogRange,
    Memory,
    Network,
    Step,
    Task,
    Tree,
    setting,
    squared_norm,
    tangent_kernel,
    whitener,
)

from .common import MAX_KERNEL_ENTRY_COUNT, describe_excess
from .function_norm import FunctionNorm

_MAX_FULL_KERNEL_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class Ntk(FunctionNorm):
    """The RKHS norm of the function, or of its change, under the empirical NTK.

    With u = f − f_anchor on the context set C, the penalty is strength · uᵀ (Θ(C, C) + rI)⁻¹ u, a sum over points
    and outputs, for r = ridge · mean(diag Θ) + absolute_ridge. With r = 0 these are Equations 13 and 14, and with
    r far above Θ it is an L2 norm. No gradient passes through Θ. A supervised task computes Θ at every
    step (Algorithm 1), and a continual task at the end of each stage. The paper sums the loss over the batch
    while fsbench averages it, so the paper's ζ is strength × batch size. In a supervised task the default
    `absolute_ridge` is 1, as in the authors' code.
    """

    strength: float = setting(0.1, at_least=0, search=LogRange(1e-3, 1e3))
    kernel: KernelForm = "per_class"
    #: Added to the kernel's diagonal, as a fraction of the diagonal's mean.
    ridge: float = setting(1e-4, at_least=0)
    #: Added to the diagonal as it is. It bounds the penalty of a network whose kernel vanishes, which otherwise
    #: acts like weight decay and can leave every unit inactive.
    absolute_ridge: float = setting(0.0, at_least=0, search=LogRange(1e-2, 1e4))

    display_name = "NTK"
    full_name = "RKHS norm under the neural tangent kernel"
    equation = r"\mathcal{L} = \ell + \lambda \, u^\top (\Theta(C, C) + r I)^{-1} u, \quad u = f(C) - f^*(C)"
    citation = (
        "Chen et al., A Neural Tangent Kernel Perspective on Function-Space Regularization in Neural Networks"
    )

    @classmethod
    def defaults(cls, task: Task) -> dict[str, float]:
        return super().defaults(task) | ({"strength": 1.0} if task.continual else {"absolute_ridge": 1.0})

    def declines(self, task: Task) -> str | None:
        max_point_count = task.stages * task.memory_size if task.continual else task.batch_size
        point_count = min(self.context_size, max_point_count)
        row_count = point_count * task.classes
        if self.kernel == "full" and row_count > _MAX_FULL_KERNEL_ROWS:
            return (
                f"method.kernel=full with method.context_size={self.context_size} gives a kernel with {row_count} rows "
                f"(context points × classes), but the maximum is {_MAX_FULL_KERNEL_ROWS}"
            )
        # A continual task stores the kernels of enough context sets to cover its memory twice, or of just one.
        set_count = (
            math.ceil(2 * max_point_count / point_count)
            if task.continual and point_count < max_point_count
            else 1
        )
        entry_counts = {"full": row_count**2, "per_class": row_count * point_count, "trace": point_count**2}
        return super().declines(task) or describe_excess(
            f"the number of kernel entries for method.context_size={self.context_size} and method.kernel={self.kernel}",
            set_count * entry_counts.get(self.kernel, row_count),
            MAX_KERNEL_ENTRY_COUNT,
        )

    def penalty(self, step: Step) -> jax.Array:
        if step.state is None:
            factor = self._compute_whitener(step.net, step.params, self.get_batch_context(step))
        else:
            factor = step.state.norm_data[step.state.memory.get_context_index(step.count)]
        return self.strength * squared_norm(factor, self.compute_logit_change(step), self.kernel)

    def precompute_norm(self, net: Network, params: Tree, memory: Memory) -> jax.Array:
        """Return the kernel's whitener for each context set of `memory`, stacked on the first axis."""

        def compute_context_whitener(indices: jax.Array) -> jax.Array:
            return self._compute_whitener(net, params, memory.examples.take(indices), memory.mask)

        return jax.lax.map(compute_context_whitener, memory.contexts)

    def _compute_whitener(
        self, net: Network, params: Tree, points: Batch, mask: jax.Array | None = None
    ) -> jax.Array:
        params = jax.lax.stop_gradient(params)
        kernel = tangent_kernel(net.frozen(params), params, points, self.kernel)
        # The `trace` form is the sum of the outputs' kernels, so it takes the sum of their ridges.
        absolute_ridge = self.absolute_ridge * (net.task.classes if self.kernel == "trace" else 1)
        return whitener(kernel, self.kernel, self.ridge, mask, absolute_ridge=absolute_ridge)
