"""Base classes and helper functions shared by several methods."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from fsbench import Batch, Method, Step, Task, Tree, inspect_model, setting

MAX_CONTEXT_SIZE = 4096
#: For all the kernel matrices that a method holds at once: 1 GB in float32.
MAX_KERNEL_ENTRY_COUNT = 250_000_000
#: For a penalty that makes one backward pass through the network for each context point and class.
MAX_BACKWARD_PASS_COUNT = 20_000


class ContinualOnly(Method):
    """A method that regularizes towards earlier stages, and therefore declines single-stage tasks."""

    def declines(self, task: Task) -> str | None:
        if task.continual:
            return None
        return f"it requires a continual task, but task.stages is {task.stages}"


class SupervisedOnly(Method):
    """A method that its source defines only for single-stage (supervised) tasks."""

    def declines(self, task: Task) -> str | None:
        if task.continual:
            return f"it requires a supervised task with one stage, but task.stages is {task.stages}"
        return None


class InputGradientMethod(SupervisedOnly):
    """A supervised method that differentiates the network with respect to its inputs."""

    def declines(self, task: Task) -> str | None:
        if not task.continual and not (model := inspect_model(task)).has_input_gradient:
            cause = (
                "which pass through stop_gradient"
                if model.has_float_inputs
                else f"whose dtype is {model.inputs.dtype}"
            )
            return f"it differentiates with respect to the inputs, {cause}"
        return super().declines(task)


@dataclass(frozen=True, kw_only=True)
class WithContext(Method):
    """A method that evaluates its penalty on a context set of `context_size` examples per step.

    By default, `context_size` is 10 in a supervised task, and 40 in a continual one.
    """

    context_size: int = setting(10, at_least=1, at_most=MAX_CONTEXT_SIZE)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, float]:
        return super().defaults(task) | ({"context_size": 40} if task.continual else {})

    def declines(self, task: Task) -> str | None:
        max_context_size = min(task.micro_batch_size or task.batch_size, task.batch_size)
        if not task.continual and self.context_size > max_context_size:
            return (
                f"method.context_size is {self.context_size}, but must be at most {max_context_size}, "
                "the number of examples per batch or micro-batch"
            )
        return super().declines(task)

    def get_batch_context(self, step: Step) -> Batch:
        """Return the first `context_size` examples of the batch: a random subset, since batches are shuffled."""
        return step.batch.take(slice(self.context_size))


def describe_excess(product: str, value: int, maximum: int) -> str | None:
    """Return a reason for `declines` if `value`, that of the `product` of settings, is above `maximum`."""
    return f"{product} must be at most {maximum}, got {value}" if value > maximum else None


def compute_weighted_distance(weights: Tree, params: Tree, anchor: Tree) -> jax.Array:
    """Return Σᵢ wᵢ (θᵢ − aᵢ)² over all leaves, for w = `weights`, θ = `params` and a = `anchor`."""
    terms = jax.tree.map(lambda w, p, a: w * (p - a) ** 2, weights, params, anchor)
    return jnp.asarray(optax.tree.sum(terms))


def compute_squared_norms(rows: jax.Array) -> jax.Array:
    """Return ‖row‖² for each index of the first axis, (n, ...) → (n,)."""
    return jnp.square(rows).reshape(len(rows), -1).sum(axis=1)


def compute_smooth_norms(rows: jax.Array) -> jax.Array:
    """Return √(‖row‖² + 10⁻⁶), (n,). The exact norm is not differentiable at zero, where every stage starts."""
    return jnp.sqrt(compute_squared_norms(rows) + 1e-6)
