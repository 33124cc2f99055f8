"""The squared RKHS norm fᵀK⁻¹f: factor the kernel once, then apply it as a small matrix product."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from .empirical.blocks import DEFAULT_MAX_BYTES
from .empirical.kernel import compute_model_kernel
from .empirical.models import resolve_inputs, split_model
from .forms import KernelForm, get_axes

DEFAULT_RIDGE = 1e-4


@jax.default_matmul_precision("highest")
def whitener(
    kernel: jax.Array,
    outputs: KernelForm,
    ridge: ArrayLike,
    mask: jax.Array | None = None,
    *,
    absolute_ridge: ArrayLike = 0.0,
) -> jax.Array:
    """W with WᵀW = (K + (ridge · mean(diag K) + absolute_ridge) · I)⁻¹, shaped like `kernel`, for `squared_norm`.

    W is the inverse of the Cholesky factor. For `per_class` and `diagonal` each output has its own mean.
    Points where `mask` (n,) is false are ignored, regardless of their kernel entries; if all are false,
    W is zero. So is an output whose kernel is zero while another's is not, as for a masked logit: no parameter
    affects it. A kernel that is not positive definite after the ridge gives a non-finite W.
    """
    example_count = _count_examples(kernel, outputs)
    for name, value in (("ridge", ridge), ("absolute_ridge", absolute_ridge)):
        if not isinstance(value, jax.core.Tracer) and not np.all(np.asarray(value) >= 0):
            raise ValueError(f"{name} must be at least 0, got {value}")
    valid = jnp.ones(example_count, bool) if mask is None else jnp.asarray(mask, bool)
    if valid.shape != (example_count,):
        raise ValueError(f"mask must have shape ({example_count},), one entry per point, got {valid.shape}")
    kernel = jnp.asarray(kernel, jnp.result_type(jnp.float32, kernel))
    if outputs in ("per_class", "diagonal"):
        diagonal = kernel if outputs == "diagonal" else jnp.diagonal(kernel, axis1=1, axis2=2)
        is_trainable = (valid & (diagonal != 0)).any(axis=1, keepdims=True)
        valid = valid & (is_trainable | ~is_trainable.any())
    ridges = ridge, absolute_ridge
    if outputs == "diagonal":
        diagonal = jnp.where(valid, kernel + _compute_jitter(kernel, valid, *ridges), 1)
        return jnp.where(valid, jax.lax.rsqrt(_replace_inf_with_nan(diagonal)), 0)
    if outputs == "full":
        valid = jnp.repeat(valid, kernel.shape[1])
        return _invert_cholesky(kernel.reshape(valid.size, valid.size), valid, *ridges).reshape(kernel.shape)
    return _invert_cholesky(kernel, valid, *ridges)


@jax.default_matmul_precision("highest")
def squared_norm(whitener: jax.Array, values: jax.Array, outputs: KernelForm) -> jax.Array:
    """Σ fᵀK⁻¹f over outputs, for `values` f of shape (n, O): a sum over points, not a mean.

    For `trace`, K is the mean kernel of an output, trace / O, so that penalty strengths are comparable across forms.
    Values at masked points are multiplied by zero, so they must be finite.
    """
    if values.ndim != 2 or whitener.shape != get_axes(outputs).get_shape(*values.shape):
        raise ValueError(
            f"values must have shape (n, O) matching the {outputs} whitener of shape {whitener.shape}, "
            f"got {values.shape}"
        )
    if outputs == "diagonal":
        return jnp.square(whitener * values.T).sum()
    if outputs == "trace":
        return jnp.square(whitener @ values).sum() * values.shape[1]
    subscripts = "oij,jo->oi" if outputs == "per_class" else "iojp,jp->io"
    return jnp.square(jnp.einsum(subscripts, whitener, values)).sum()


def rkhs_norm(
    kernel: jax.Array,
    values: jax.Array,
    outputs: KernelForm = "per_class",
    ridge: ArrayLike = DEFAULT_RIDGE,
    *,
    absolute_ridge: ArrayLike = 0.0,
) -> jax.Array:
    """The squared norm Σ fᵀ(K + (ridge · mean(diag K) + absolute_ridge) · I)⁻¹f of `values`, (n,) or (n, ...)."""
    values = jnp.reshape(values, (*jnp.shape(values)[:1], -1))
    # For `trace`, K is the trace divided by the number of outputs.
    scale = values.shape[-1] if outputs == "trace" else 1
    return squared_norm(
        whitener(kernel, outputs, ridge, absolute_ridge=scale * absolute_ridge), values, outputs
    )


def ntk_penalty(
    model: Any,
    variables: Any = None,
    x: Any = None,
    outputs: KernelForm = "per_class",
    ridge: ArrayLike = DEFAULT_RIDGE,
    *,
    anchor: Any = None,
    absolute_ridge: ArrayLike = 0.0,
    apply_kwargs: Mapping[str, Any] | None = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> jax.Array:
    """uᵀ Θ(x, x)⁻¹ u for u = f(x) − f_anchor(x), with no gradient through the kernel or the anchor.

    Without `anchor`, f_anchor is 0 (Equation 13). If `anchor` is other variables or another NNX module, it gives
    both f_anchor and Θ (Equation 14). If it is an array, it is f_anchor(x), and Θ is that of `variables`.
    The other arguments are those of `empirical_ntk` and `rkhs_norm`.
    """
    variables, x = resolve_inputs(model, variables, x)
    fn, params, fixed = split_model(model, variables, apply_kwargs)
    values = fn(fixed, params, x)
    if anchor is not None and not hasattr(anchor, "shape"):
        fn, params, fixed = split_model(model, anchor, apply_kwargs)
        anchor = fn(fixed, params, x)
    kernel = compute_model_kernel(fn, *jax.lax.stop_gradient((params, fixed, x)), outputs, None, max_bytes)
    if anchor is not None:
        if anchor.shape != values.shape:
            raise ValueError(f"anchor must have the outputs' shape {values.shape}, got {anchor.shape}")
        values = values - jax.lax.stop_gradient(anchor)
    values = values.reshape(_count_examples(kernel, outputs), -1)
    return rkhs_norm(jax.lax.stop_gradient(kernel), values, outputs, ridge, absolute_ridge=absolute_ridge)


def _count_examples(kernel: jax.Array, outputs: KernelForm) -> int:
    axes = get_axes(outputs)
    lengths = dict(zip(axes.subscripts, kernel.shape, strict=False))
    if kernel.shape != axes.get_shape(lengths.get("i", 0), lengths.get("o", 0)):
        expected = ", ".join("n" if letter in "ij" else "O" for letter in axes.subscripts)
        raise ValueError(f"kernel must have shape ({expected}) for outputs={outputs!r}, got {kernel.shape}")
    return lengths["i"]


def _compute_jitter(
    diagonal: jax.Array, valid: jax.Array, ridge: ArrayLike, absolute_ridge: ArrayLike
) -> jax.Array:
    total = jnp.where(valid, diagonal, 0).sum(-1, keepdims=True)
    count = jnp.maximum(valid.sum(-1, total.dtype, keepdims=True), 1)
    return jnp.asarray(ridge, total.dtype) * total / count + jnp.asarray(absolute_ridge, total.dtype)


def _replace_inf_with_nan(kernel: jax.Array) -> jax.Array:
    """An infinite kernel entry would otherwise invert to zero and give a finite, incorrect norm."""
    return jnp.where(jnp.isinf(kernel), jnp.nan, kernel)


def _invert_cholesky(kernel: jax.Array, valid: jax.Array, *ridges: ArrayLike) -> jax.Array:
    identity = jnp.eye(valid.shape[-1], dtype=kernel.dtype)
    jitter = _compute_jitter(jnp.diagonal(kernel, axis1=-2, axis2=-1), valid, *ridges)[..., None]
    # Masked points become independent with unit variance, which leaves the factor of the valid points unchanged.
    valid_columns = valid[..., None, :]
    regularized = jnp.where(valid_columns.mT & valid_columns, kernel + jitter * identity, identity)
    factor = jnp.linalg.cholesky(_replace_inf_with_nan(regularized))
    return solve_triangular(factor, jnp.broadcast_to(identity * valid_columns, kernel.shape), lower=True)
