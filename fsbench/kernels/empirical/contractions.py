"""Products of one parameter array's Jacobian with itself, each by the exact algorithm of lowest cost.

A term of the kernel is (O, n, P, m): O outputs of n examples on the left against P outputs of m examples on
the right. A form that pairs each output or example only with itself has P = 1 or m = 1.
Einsum letters: outputs o, p; examples i, j; groups b; positions t, s; fan-in d; fan-out c (see `layers.py`).
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import winograd
from ..forms import Axes
from . import cpu
from .jacobian import Factors, ParamJacobian
from .layers import Convolution, Layer

# Above this many entries, gradients are computed one output at a time, so that the operands stay in the cache.
MAX_JOINT_ENTRIES = 2**20
_MAX_COMPACT_RATIO = 2


class Strategy(NamedTuple):
    """The algorithm for a layer's term, and the maximum number of array entries that it stores at once."""

    pairwise: bool
    per_output: bool
    peak_entries: int


def choose_strategy(
    layer: Layer, n: int, output_count: int, axes: Axes, weighted: bool, m: int | None = None
) -> Strategy:
    """Contract positions pairwise or materialize gradients, whichever has fewer multiplications.

    The term pairs `n` examples with `m` others, or with themselves if `m` is None.
    """
    groups, positions, fan_in, fan_out = layer.sizes
    example_pairs = n * ((m or n) if axes.pairs_examples else 1)
    n += m or 0
    output_pairs = output_count * (output_count if axes.pairs_outputs else 1)
    rows = n * groups * positions * (fan_in + output_count * fan_out)
    if weighted and positions == 1:
        return Strategy(True, False, rows + example_pairs * groups * (fan_in + (1 + output_pairs) * fan_out))
    cost_per_pair = _estimate_input_cost(layer) + output_pairs * positions**2 * (fan_out + 1)
    gradient_cost = (n * output_count * positions + example_pairs * output_pairs) * fan_in * fan_out
    if positions == 1 or (example_pairs * cost_per_pair < gradient_cost and not weighted):
        return Strategy(True, False, rows + example_pairs * groups * positions**2 * (output_pairs + 4))
    gradient_size = n * groups * fan_in * fan_out
    joint_size = output_count * max(gradient_size, n * groups * positions * fan_out)
    per_output = not axes.pairs_outputs and joint_size > MAX_JOINT_ENTRIES
    expansion = 5 if not weighted and cpu.get_winograd_window(layer, cpu.WINOGRAD_GRADIENT_CHANNELS) else 2
    return Strategy(False, per_output, rows + expansion * gradient_size * (1 if per_output else output_count))


def is_compact(layer: Layer) -> bool:
    """Whether the layer's gradients take little more memory than its cotangents, as in an early convolution."""
    return layer.sizes.positions > 1 and layer.sizes.fan_in <= _MAX_COMPACT_RATIO * layer.sizes.positions


def materialize_gradients(layer: Layer, factors: Factors) -> jax.Array:
    """Each example's gradient as (O, n, size), with the entries ordered as (B, C, D)."""
    gradients = jax.vmap(_make_gradient_fn(layer, factors.inputs))(factors.cotangents)
    return gradients.swapaxes(1, 2).reshape(*factors.cotangents.shape[:2], -1)


def compute_kernel_term(
    layer: Layer | None, left: ParamJacobian, right: ParamJacobian, weight: jax.Array | None, axes: Axes
) -> jax.Array:
    """J_left diag(weight) J_rightᵀ for one parameter array, as (O, n, P, m)."""
    if not (isinstance(left, Factors) and isinstance(right, Factors)):
        if layer is not None and weight is not None:
            weight = layer.to_matrix(weight).mT
        return _contract_gradients(jnp.asarray(left)[:, None], jnp.asarray(right)[:, None], weight, axes)
    assert layer is not None
    output_count, example_count = left.cotangents.shape[:2]
    other_count = None if right is left else len(right.inputs)
    strategy = choose_strategy(layer, example_count, output_count, axes, weight is not None, other_count)
    if not strategy.pairwise:
        return _contract_materialized(layer, left, right, weight, axes, strategy.per_output)
    if weight is None:
        return _contract_pairwise(layer, left, right, axes)
    return _contract_weighted_single_position(layer, left, right, weight, axes)


def sum_squared_gradients(layer: Layer | None, param_rows: ParamJacobian, parameter: jax.Array) -> jax.Array:
    """Σ_o Σ_i J[o, i]², shaped like `parameter`."""
    if not isinstance(param_rows, Factors):
        return jnp.square(param_rows).sum((0, 1)).reshape(parameter.shape)
    assert layer is not None
    groups, positions, fan_in, fan_out = layer.sizes
    if positions == 1:
        inputs, cotangents = (jnp.square(rows).sum(0) for rows in _get_rows(layer, param_rows))
        squares = jnp.einsum("bitd,bitc->bdc", inputs, cotangents)
    else:
        gradient_fn = _make_gradient_fn(layer, param_rows.inputs)
        total, _ = lax.scan(
            lambda total, cotangents: (total + jnp.square(gradient_fn(cotangents)).sum(1), None),
            jnp.zeros((groups, fan_out * fan_in), param_rows.inputs.dtype),
            param_rows.cotangents,
        )
        squares = total.reshape(groups, fan_out, fan_in).mT
    # `to_matrix` only permutes entries, so its transpose is its inverse.
    return jax.linear_transpose(layer.to_matrix, parameter.astype(squares.dtype))(squares)[0]


def _contract_rows(left: jax.Array, right: jax.Array, axes: Axes) -> jax.Array:
    """Rows (O, B, n, T, K) and (P, B, m, S, K) → (O, B, n, T, P, m, S), as one batched matrix product."""
    output_count, groups, n, positions, length = left.shape
    if axes.pairs_outputs:
        left, right, batch = left.swapaxes(0, 1), right.swapaxes(0, 1), groups
    else:
        batch = output_count * groups * (1 if axes.pairs_examples else n)
    # With any other shape, XLA transposes an operand first.
    first, second = (rows.reshape(batch, -1, length) for rows in (left, right))
    products = lax.dot_general(first, second, dimension_numbers=(((2,), (2,)), ((0,), (0,))))
    if axes.pairs_outputs:
        return products.reshape(groups, output_count, n, positions, *right.shape[1:4]).swapaxes(0, 1)
    return products.reshape(output_count, groups, n, positions, 1, -1, positions)


def _contract_gradients(left: jax.Array, right: jax.Array, weight: jax.Array | None, axes: Axes) -> jax.Array:
    """The kernel term of materialized gradients (O, B, n, K)."""
    if weight is not None:
        left = left * weight.reshape(left.shape[1], 1, -1)
    return _contract_rows(left[:, :, :, None], right[:, :, :, None], axes).sum((1, 3, 6))


def _get_input_rows(layer: Layer, inputs: jax.Array) -> jax.Array:
    """The layer's inputs as (B, n, T, D)."""
    return jax.vmap(layer.to_input_rows, out_axes=1)(inputs)


def _get_output_rows(layer: Layer, cotangents: jax.Array) -> jax.Array:
    """The layer's cotangents for one output of the network, as (B, n, T, C)."""
    return jax.vmap(layer.to_output_rows, out_axes=1)(cotangents)


def _get_rows(layer: Layer, factors: Factors) -> tuple[jax.Array, jax.Array]:
    """The layer's inputs as (1, B, n, T, D), and its cotangents as (O, B, n, T, C)."""
    cotangents = jax.vmap(lambda cotangents: _get_output_rows(layer, cotangents))(factors.cotangents)
    return _get_input_rows(layer, factors.inputs)[None], cotangents


def _make_gradient_fn(layer: Layer, inputs: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The map from one output's cotangents to the transposed gradients (B, n, C × D)."""
    rows = _get_input_rows(layer, inputs)
    return lambda cotangents: (_get_output_rows(layer, cotangents).mT @ rows).reshape(*rows.shape[:2], -1)


def _make_fast_gradient_fn(layer: Layer, inputs: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Like `_make_gradient_fn`, but uses Winograd's algorithm where faster, which permutes the entries."""
    window = cpu.get_winograd_window(layer, cpu.WINOGRAD_GRADIENT_CHANNELS)
    if window is None or layer.sizes.positions != prod(window.output_shape):
        return _make_gradient_fn(layer, inputs)
    images = jax.vmap(window.input_to_nhwc)(inputs)[:, 0]
    gradient_fn = winograd.make_filter_gradient_fn(window.pad_images(images))
    return lambda cotangents: gradient_fn(jax.vmap(window.output_to_nhwc)(cotangents)[:, 0])


def _contract_materialized(
    layer: Layer, left: Factors, right: Factors, weight: jax.Array | None, axes: Axes, per_output: bool
) -> jax.Array:
    """Materialize each example's gradient Σ_t a_t ⊗ g_t, then take inner products."""
    sides = [left] if right is left else [left, right]
    make_fn = _make_fast_gradient_fn if weight is None else _make_gradient_fn
    gradient_fns = [make_fn(layer, side.inputs) for side in sides]
    matrix = None if weight is None else layer.to_matrix(weight).mT

    def contract(cotangents: list[jax.Array]) -> jax.Array:
        gradients = [fn(side)[None] for fn, side in zip(gradient_fns, cotangents, strict=True)]
        return _contract_gradients(gradients[0], gradients[-1], matrix, axes)[0]

    if per_output:
        return lax.map(jax.checkpoint(contract, prevent_cse=False), [side.cotangents for side in sides])
    gradients = [jax.vmap(fn)(side.cotangents) for fn, side in zip(gradient_fns, sides, strict=True)]
    return _contract_gradients(gradients[0], gradients[-1], matrix, axes)


def _contract_pairwise(layer: Layer, left: Factors, right: Factors, axes: Axes) -> jax.Array:
    """Σ_b Σ_t Σ_s (a_it · a_js) (g_oit · g_pjs)."""
    left_inputs, left_cotangents = _get_rows(layer, left)
    right_inputs, right_cotangents = _get_rows(layer, right)
    if isinstance(layer, Convolution) and _estimate_pixel_cost(layer) == _estimate_input_cost(layer):
        inputs = _contract_patches(layer, left.inputs, right.inputs, axes)
    else:
        inputs = _contract_rows(left_inputs, right_inputs, axes)
    cotangents = _contract_rows(left_cotangents, right_cotangents, axes)
    if layer.sizes.positions == 1 or axes.pairs_outputs:
        return (inputs * cotangents).sum(6).sum((1, 3))
    # As a broadcast product, XLA's CPU backend would fuse the input products in, and recompute them per output.
    return jnp.einsum("bitjs,obitjs->oij", inputs[0, :, :, :, 0], cotangents[:, :, :, :, 0])[:, :, None]


def _estimate_input_cost(layer: Layer) -> int:
    row_cost = layer.sizes.positions**2 * layer.sizes.fan_in
    return min(row_cost, _estimate_pixel_cost(layer)) if isinstance(layer, Convolution) else row_cost


def _estimate_pixel_cost(layer: Convolution) -> int:
    channels = layer.sizes.fan_in // prod(layer.window.shape)
    pixels = prod(layer.input.shape) // (layer.sizes.groups * channels)
    return pixels**2 * (channels + sum(layer.window.shape))


def _contract_patches(layer: Convolution, left: jax.Array, right: jax.Array, axes: Axes) -> jax.Array:
    """The inner products of input rows without materializing patches, which repeat every pixel."""
    window, (groups, positions, _, _) = layer.window, layer.sizes
    images = [jax.vmap(window.input_to_nhwc)(inputs) for inputs in (left, right)]
    n, *pixels, channels = images[0].shape
    rows = [jnp.moveaxis(side.reshape(len(side), -1, groups, channels // groups), 2, 0) for side in images]
    products = _contract_rows(rows[0][None], rows[1][None], axes)
    products = products.reshape(groups, n, *pixels, -1, *pixels)
    products = window.sum_pixel_products(products, left=3, right=4 + len(pixels))
    return products.reshape(1, groups, n, positions, 1, -1, positions)


def _contract_weighted_single_position(
    layer: Layer, left: Factors, right: Factors, weight: jax.Array, axes: Axes
) -> jax.Array:
    """Σ_b Σ_c ((a_i ⊙ a_j) W)_c g_oic g_pjc: the product with W is shared by all outputs."""
    left_inputs, left_cotangents = _get_rows(layer, left)
    right_inputs, right_cotangents = _get_rows(layer, right)
    _, groups, n, _, fan_out = left_cotangents.shape
    paired_inputs = right_inputs[0].swapaxes(1, 2) if axes.pairs_examples else right_inputs[0]
    inputs = (left_inputs[0] * paired_inputs).reshape(groups, -1, layer.sizes.fan_in)
    scales = (inputs @ layer.to_matrix(weight)).reshape(groups, n, -1, fan_out)
    if not axes.pairs_examples:
        # As a broadcast product, its gradient is a sum that XLA's CPU backend runs very slowly.
        return jnp.einsum("bitc,obitc->oit", scales, left_cotangents * right_cotangents)[..., None]
    if axes.pairs_outputs:
        return jnp.einsum("bijc,obitc,pbjtc->oipj", scales, left_cotangents, right_cotangents)
    return (scales * left_cotangents * right_cotangents.swapaxes(2, 3)).sum(4).sum(1)[:, :, None]
