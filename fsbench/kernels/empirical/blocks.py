"""Split the Jacobian into blocks of examples and outputs that fit in memory. Results differ only by rounding."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations, product
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..forms import Axes
from .contractions import choose_strategy, is_compact, materialize_gradients
from .jacobian import Factors, Indices, Jacobian, Rows
from .program import walk_equations

DEFAULT_MAX_BYTES = 4 * 2**30
#: The larger side of a cross kernel is split into blocks of about this many entries, which are faster than one.
_CACHE_ENTRIES = 2**24

TermFn = Callable[[Rows, Rows], jax.Array]


class Block(NamedTuple):
    """How many examples and outputs are differentiated at once."""

    example_count: int
    output_count: int


def choose_block(
    jacobian: Jacobian, axes: Axes, weighted: bool, max_bytes: float, other: Jacobian | None = None
) -> Block:
    """The largest block whose estimated working memory is within `max_bytes`, or else the smallest block.

    For a cross kernel, `other` is the side with fewer examples, which is split into blocks of at most that size.
    """
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive, got {max_bytes}")
    forward, backward = estimate_entries_per_example(jacobian)
    max_count = jacobian.example_count
    if other:
        max_count = max(other.example_count, _CACHE_ENTRIES // (jacobian.output_count * backward))
    for block in _generate_blocks(*jacobian.shape, axes, max_count):
        is_paired = axes.pairs_examples and block.example_count < jacobian.example_count
        is_paired |= axes.pairs_outputs and block.output_count < jacobian.output_count
        other_count = block.example_count if is_paired else None
        if other:
            other_count = _fit_block(other, block).example_count
        strategies = [
            choose_strategy(layer, *block, axes, weighted, other_count) for layer in jacobian.layers.values()
        ]
        # XLA overlaps the computation of adjacent layers.
        entries = sum(sorted(strategy.peak_entries for strategy in strategies)[-3:])
        entries += (block.example_count + (other_count or 0)) * (forward + block.output_count * backward)
        if entries * jacobian.dtype.itemsize <= max_bytes:
            break
    return block


def assemble_kernel(jacobian: Jacobian, block: Block, axes: Axes, term_fn: TermFn) -> jax.Array:
    """The kernel in the form `axes`. `term_fn` maps two blocks of Jacobian rows to their product (O, n, P, m)."""
    if block == jacobian.shape:
        rows = _compute_block(jacobian, block, np.zeros(2, int))
        return axes.arrange_term(term_fn(rows, rows))
    starts = _list_starts(jacobian, block)
    candidates = combinations(starts, 2) if axes.pairs_examples else ()
    pairs = [(left, right) for left, right in candidates if axes.pairs_outputs or left[1] == right[1]]

    def add_diagonal(kernel: jax.Array, start: jax.Array) -> jax.Array:
        rows = _compute_block(jacobian, block, start)
        return _add_term(kernel, axes, axes.arrange_term(term_fn(rows, rows)), start, start)

    def add_mirrored(kernel: jax.Array, pair: jax.Array) -> jax.Array:
        left, right = pair
        term = axes.arrange_term(
            term_fn(*(_compute_block(jacobian, block, start) for start in (left, right)))
        )
        return _add_term(
            _add_term(kernel, axes, term, left, right), axes, axes.transpose_block(term), right, left
        )

    kernel = jnp.zeros(axes.get_shape(*jacobian.shape), jacobian.dtype)
    return _fold(add_mirrored, _fold(add_diagonal, kernel, starts), pairs)


def assemble_cross_kernel(
    left: Jacobian, right: Jacobian, block: Block, axes: Axes, term_fn: TermFn
) -> jax.Array:
    """The kernel between two sets of examples. Each block of the smaller set is differentiated once."""
    is_swapped = left.example_count > right.example_count
    outer, inner = (right, left) if is_swapped else (left, right)
    outer_block = _fit_block(outer, block)
    outer_starts, inner_starts = _list_starts(outer, outer_block), _list_starts(inner, block)
    # A form that lacks the column's example or output axis takes the row's index on it.
    is_paired = np.array([axes.pairs_examples, axes.pairs_outputs])

    def compute_rows(jacobian: Jacobian, block: Block, start: Indices) -> Rows:
        """Compact gradients are materialized here, so that the outer block's are not recomputed for each inner one."""
        return [
            materialize_gradients(jacobian.layers[i], rows)
            if isinstance(rows, Factors) and is_compact(jacobian.layers[i])
            else rows
            for i, rows in enumerate(_compute_block(jacobian, block, start))
        ]

    def add_row(kernel: jax.Array, outer_start: Indices) -> jax.Array:
        outer_rows = compute_rows(outer, outer_block, outer_start)

        def add_block(kernel: jax.Array, offset: Indices) -> jax.Array:
            inner_start = offset + outer_start * ~is_paired
            sides = [outer_rows, compute_rows(inner, block, inner_start)]
            order = slice(None, None, -1 if is_swapped else 1)
            term = axes.arrange_term(term_fn(*sides[order]))
            return _add_term(kernel, axes, term, *(outer_start, inner_start)[order])

        return _fold(add_block, kernel, np.unique(inner_starts * is_paired, axis=0))

    return _fold(
        add_row, jnp.zeros(axes.get_shape(*left.shape, right.example_count), left.dtype), outer_starts
    )


def _fit_block(jacobian: Jacobian, block: Block) -> Block:
    """The block that splits the examples into as many parts as `block` does, with the least padding."""
    part_count = -(-jacobian.example_count // block.example_count)
    return block._replace(example_count=-(-jacobian.example_count // part_count))


def _list_starts(jacobian: Jacobian, block: Block) -> np.ndarray:
    """The first example and output of each block, (blocks, 2)."""
    ranges = (range(0, count, size) for count, size in zip(jacobian.shape, block, strict=True))
    return np.array(list(product(*ranges)), np.int32)


def _compute_block(jacobian: Jacobian, block: Block, start: Indices) -> Rows:
    return jacobian.compute_rows(*(start[axis] + np.arange(size) for axis, size in enumerate(block)))


def _add_term(kernel: jax.Array, axes: Axes, term: jax.Array, left: Indices, right: Indices) -> jax.Array:
    start_by_axis = {"i": left[0], "o": left[1], "j": right[0], "p": right[1]}
    offsets = []
    for axis, letter in enumerate(axes.subscripts):
        start, size, length = start_by_axis[letter], term.shape[axis], kernel.shape[axis]
        offsets.append(jnp.minimum(start, length - size))
        if length % size:
            # The last block ends in padding, so it is shifted back. A padded kernel would need a copy of the result.
            shift = start - offsets[-1]
            indices = lax.broadcasted_iota(jnp.int32, term.shape, axis)
            term = jnp.where(indices >= shift, jnp.roll(term, shift, axis), 0)
    return lax.dynamic_update_slice(kernel, lax.dynamic_slice(kernel, offsets, term.shape) + term, offsets)


def _fold(step: Callable[[jax.Array, Any], jax.Array], kernel: jax.Array, items: Any) -> jax.Array:
    """Apply `kernel = step(kernel, item)` for each row of the integer array `items`."""
    items = np.array(items, np.int32)
    if len(items) < 2:
        return reduce(step, items, kernel)
    # Without the checkpoint, differentiating the kernel would store the intermediate values of every block.
    checkpointed = jax.checkpoint(step, prevent_cse=False)
    return lax.scan(lambda kernel, item: (checkpointed(kernel, item), None), kernel, items)[0]


def sum_over_blocks(
    jacobian: Jacobian, block: Block, term_fn: Callable[[Rows], list[jax.Array]]
) -> list[jax.Array]:
    """Sum `term_fn`, which returns one array shaped like each parameter, over all blocks of Jacobian rows."""

    def add_term(totals: list[jax.Array], indices: tuple[Indices, Indices]) -> tuple[list[jax.Array], None]:
        return jax.tree.map(jnp.add, totals, term_fn(jacobian.compute_rows(*indices))), None

    if block == jacobian.shape:
        return term_fn(jacobian.compute_rows(np.arange(block.example_count), np.arange(block.output_count)))
    totals = [jnp.zeros(parameter.shape, jacobian.dtype) for parameter in jacobian.params]
    outputs = np.arange(0, jacobian.output_count, block.output_count)[:, None] + np.arange(block.output_count)
    # Padding would count an example twice, so a shorter last block is processed by a separate scan.
    split_index = jacobian.example_count - jacobian.example_count % block.example_count
    full_blocks, remainder = np.split(np.arange(jacobian.example_count), [split_index])
    for examples in (full_blocks.reshape(-1, block.example_count), remainder[None]):
        if examples.size:
            indices = np.repeat(examples, len(outputs), axis=0), np.tile(outputs, (len(examples), 1))
            totals, _ = lax.scan(jax.checkpoint(add_term, prevent_cse=False), totals, indices)
    return totals


def _generate_blocks(example_count: int, output_count: int, axes: Axes, max_count: int) -> Iterator[Block]:
    """Blocks by decreasing size. Paired examples are split last, since each pair of blocks recomputes its rows."""
    example_count = next(size for size in _list_split_sizes(example_count) if size <= max_count)
    if axes.pairs_examples:
        yield from (Block(example_count, size) for size in _list_split_sizes(output_count))
        yield from (Block(size, 1) for size in _list_split_sizes(example_count))
    else:
        yield from (Block(size, output_count) for size in _list_split_sizes(example_count))
        # Two examples rather than one: XLA's CPU sums are many times slower with an axis of length 1.
        yield from (Block(min(example_count, 2), size) for size in _list_split_sizes(output_count))
        yield Block(1, 1)


def _list_split_sizes(total: int) -> list[int]:
    return sorted({-(-total // parts) for parts in range(1, total + 1)}, reverse=True)


def estimate_entries_per_example(jacobian: Jacobian) -> tuple[int, int]:
    """Estimated array entries stored for an example's forward pass, and for each of its backward passes."""
    program, layers = jacobian.program, jacobian.layers
    sizes = [
        repeats * prod(getattr(variable.aval, "shape", ()))
        for operation in program.find_dependents(program.data)
        for equation, repeats in walk_equations(operation.equation)
        for variable in equation.outvars
    ]
    stored = sum(
        prod(layers[i].output.shape) if i in layers else 3 * parameter.size
        for i, parameter in enumerate(jacobian.params)
    )
    patches = max((prod(layer.sizes[:3]) for layer in layers.values()), default=0)
    # Fusion removes most intermediate values, and a cotangent is stored only during its layer's backward step.
    return sum(sizes) // 2, stored + patches + 8 * max(sizes, default=0)
