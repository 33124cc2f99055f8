"""The empirical neural tangent kernel Θ = J Jᵀ, where J = ∂f(x)/∂θ, exact and layer by layer."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp

from ..forms import KernelForm, get_axes
from .blocks import (
    DEFAULT_MAX_BYTES,
    assemble_cross_kernel,
    assemble_kernel,
    choose_block,
    estimate_entries_per_example,
    sum_over_blocks,
)
from .contractions import compute_kernel_term, sum_squared_gradients
from .independence import check_independence, refuse_interaction
from .jacobian import Jacobian, Rows, count_examples
from .models import ModelFunction, resolve_inputs, split_model
from .program import flatten_outputs


def empirical_ntk(
    model: Any,
    variables: Any = None,
    x: Any = None,
    outputs: KernelForm = "per_class",
    *,
    x2: Any = None,
    apply_kwargs: Mapping[str, Any] | None = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> jax.Array:
    """Θ[i, o, j, p] = Σ_θ ∂f_o(x_i)/∂θ · ∂f_p(x2_j)/∂θ over the parameters. Other variables are fixed.

    Args:
        model: A Flax Linen or NNX model from n examples, which do not interact, to an array (n,) or (n, ...).
            Its O outputs are the flattened entries of one example's result.
        variables: For Linen, the collections that `model.init` returns. For NNX, None or a state that replaces
            the model's own; `empirical_ntk(model, x)` works too.
        x: An array, or a pytree of arrays, with leading axis n.
        outputs: `per_class` (O, n, m) keeps p = o, `full` (n, O, m, O) keeps everything, `trace` (n, m) sums
            `per_class` over outputs, and `diagonal` (O, n) keeps p = o and j = i.
        x2: m examples like those of `x`. None means `x`, whose Jacobian is then computed once.
        apply_kwargs: Passed to the model's call, for instance `{"train": False}`.
        max_bytes: Target working memory, excluding the inputs and the result. It affects only rounding.
    """
    variables, x = resolve_inputs(model, variables, x)
    return compute_model_kernel(*split_model(model, variables, apply_kwargs), x, outputs, x2, max_bytes)


def compute_model_kernel(
    fn: ModelFunction, params: Any, fixed: Any, x: Any, outputs: KernelForm, x2: Any, max_bytes: float
) -> jax.Array:
    """`empirical_ntk` for the result of `split_model`."""
    try:
        hash((fn, outputs, max_bytes))
    except TypeError:
        return refuse_interaction(*_compute_model_kernel(fn, outputs, max_bytes, params, fixed, x, x2))
    # Compiled once per model, so that repeated calls outside `jit` are fast too.
    return refuse_interaction(*_compute_model_kernel_jit(fn, outputs, max_bytes, params, fixed, x, x2))


def tangent_kernel(
    fn: Callable[[Any, Any], jax.Array],
    params: Any,
    x: Any,
    outputs: KernelForm = "per_class",
    *,
    x2: Any = None,
    weights: Any = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> jax.Array:
    """J(x) diag(weights) J(x2)ᵀ for a pure `fn(params, x)`, with the shapes and forms of `empirical_ntk`.

    `fn` is called on batches of one, so all per-example data must be in `x`. `weights` is a
    pytree like `params`; without it, every weight is 1. The result is differentiable in all arrays.
    Call it under `jit`: in eager mode it is slower and needs more memory.
    """
    return refuse_interaction(*_compute_kernel(fn, params, x, x2, outputs, weights, max_bytes))


def _compute_kernel(
    fn: Callable[[Any, Any], jax.Array],
    params: Any,
    x: Any,
    x2: Any,
    outputs: KernelForm,
    weights: Any,
    max_bytes: float,
) -> tuple[jax.Array, jax.Array | None]:
    axes = get_axes(outputs)
    with jax.default_matmul_precision("highest"):
        jacobian = Jacobian(fn, params, x)
        weight_leaves = _flatten_weights(weights, params, jacobian)

        def compute_term(left: Rows, right: Rows) -> jax.Array:
            terms = (
                compute_kernel_term(jacobian.layers.get(i), left[i], right[i], weight_leaves[i], axes)
                for i, parameter in enumerate(jacobian.params)
                if parameter.size
            )
            return reduce(jnp.add, terms)

        if x2 is None:
            block = choose_block(jacobian, axes, weights is not None, max_bytes)
            kernel = assemble_kernel(jacobian, block, axes, compute_term)
        else:
            _validate_second_inputs(x, x2, outputs)
            sides = jacobian, jacobian.replace_inputs(x2)
            smaller, larger = sorted(sides, key=lambda side: side.example_count)
            block = choose_block(larger, axes, weights is not None, max_bytes, smaller)
            kernel = assemble_cross_kernel(*sides, block, axes, compute_term)
        return kernel, _check_inputs(fn, params, [x] if x2 is None else [x, x2], jacobian, max_bytes)


def squared_gradients(
    fn: Callable[[Any, Any], jax.Array], params: Any, x: Any, *, max_bytes: float = DEFAULT_MAX_BYTES
) -> Any:
    """Σ_n Σ_o (∂fn_o(x_n)/∂θ)², the diagonal of JᵀJ, as a pytree like `params`. `fn` is as in `tangent_kernel`."""
    with jax.default_matmul_precision("highest"):
        jacobian = Jacobian(fn, params, x)

        def compute_term(rows: Rows) -> list[jax.Array]:
            leaves = enumerate(jacobian.params)
            return [sum_squared_gradients(jacobian.layers.get(i), rows[i], leaf) for i, leaf in leaves]

        # A weighted diagonal materializes gradients for the same layers, so it needs the same memory.
        block = choose_block(jacobian, get_axes("diagonal"), True, max_bytes)
        is_independent = _check_inputs(fn, params, [x], jacobian, max_bytes)
        squares = refuse_interaction(sum_over_blocks(jacobian, block, compute_term), is_independent)
        return jax.tree.unflatten(jax.tree.structure(params), squares)


def _check_inputs(
    fn: Callable[[Any, Any], jax.Array], params: Any, batches: list[Any], jacobian: Jacobian, max_bytes: float
) -> jax.Array | None:
    """Check independence on as many examples of each batch as fit in `max_bytes`, and at least two."""
    example_bytes = sum(estimate_entries_per_example(jacobian)) * jacobian.dtype.itemsize
    max_count = max(2, int(min(max_bytes / max(2 * example_bytes, 1), 2**31)))
    batches = [jax.tree.map(lambda leaf: leaf[:max_count], batch) for batch in batches]
    return check_independence(flatten_outputs(fn), params, batches, jacobian.program)


def _validate_second_inputs(x: Any, x2: Any, outputs: KernelForm) -> None:
    counts = count_examples(x), count_examples(x2, "x2")
    if outputs == "diagonal" and counts[0] != counts[1]:
        raise ValueError(
            f"outputs='diagonal' requires x and x2 of equal length, got {counts[0]} and {counts[1]}"
        )
    expected, actual = (
        jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(leaf.shape[1:])}", inputs)
        for inputs in (x, x2)
    )
    if actual != expected:
        raise ValueError(f"the examples of x2 must be {expected} like those of x, got {actual}")


def _compute_model_kernel(
    fn: ModelFunction, outputs: KernelForm, max_bytes: float, params: Any, fixed: Any, x: Any, x2: Any
) -> tuple[jax.Array, jax.Array | None]:
    return _compute_kernel(partial(fn, fixed), params, x, x2, outputs, None, max_bytes)


_compute_model_kernel_jit = jax.jit(_compute_model_kernel, static_argnums=(0, 1, 2))


def _flatten_weights(weights: Any, params: Any, jacobian: Jacobian) -> list[jax.Array | None]:
    if weights is None:
        return [None] * len(jacobian.params)
    get_shapes = partial(jax.tree.map, jnp.shape)
    leaves, structure = jax.tree.flatten(weights)
    expected: Any = jax.tree.structure(params), get_shapes(jacobian.params)
    if (structure, [jnp.shape(leaf) for leaf in leaves]) != expected:
        raise ValueError(f"weights must have shapes {get_shapes(params)}, got {get_shapes(weights)}")
    return [jnp.asarray(leaf, jacobian.dtype) for leaf in leaves]
