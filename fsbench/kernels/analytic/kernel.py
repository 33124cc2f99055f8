"""The NTK and the NNGP kernel of an infinitely wide network, computed in blocks of example pairs."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from .layers import Conv, Flatten, Layer, check_count, check_network
from .positions import count_band_entries, get_band_radius, get_padding
from .recursion import BlockInputs, compute_block, convert_to_columns, prepare_rows

_BLOCK_ENTRIES = 2**18  # 2 MB for each array of a block, approximately one core's share of the cache.
_MIN_WIDTH = 8  # The width is the innermost axis, and must fill the vector registers.
_MAX_WIDTH = 256  # Wider blocks compute more entries of a symmetric kernel twice.
_ALLOCATOR_THRESHOLD = 31 * 2**20  # Just below the maximum of glibc's dynamic mmap threshold.
_THREAD_COUNT = 4  # One block is too small for XLA to parallelize over all cores.


def analytic_ntk(
    layers: Sequence[Layer], x1: ArrayLike, x2: ArrayLike | None = None, *, block_size: int | None = None
) -> np.ndarray:
    """Θ[i, j] = ⟨∂f(x1[i])/∂θ, ∂f(x2[j])/∂θ⟩ for any one output f of the infinitely wide network `layers`.

    Computes in float64 regardless of `jax_enable_x64`: float32 loses half its significant digits in the angle
    between nearly equal patches, which are common in images. Call it outside `jax.jit`.

    Args:
        layers: The network, such as `mlp()`, `convnet()` or `lenet()`.
        x1: (n1, features) or (n1, height, width, channels).
        x2: n2 examples of the same shape. None means x1, and halves the computation by symmetry.
        block_size: Examples along each side of a block, or None for a shape that fits the CPU cache.
            It affects time and memory, and the result only by rounding.

    Returns:
        A float64 NumPy array (n1, n2).
    """
    return _compute_kernel(tuple(layers), True, x1, x2, block_size)


def analytic_nngp(
    layers: Sequence[Layer], x1: ArrayLike, x2: ArrayLike | None = None, *, block_size: int | None = None
) -> np.ndarray:
    """K[i, j] = E[f(x1[i]) f(x2[j])] over the initial parameters. Arguments and result are as for `analytic_ntk`."""
    return _compute_kernel(tuple(layers), False, x1, x2, block_size)


def _compute_kernel(
    layers: tuple[Layer, ...], is_ntk: bool, x1: ArrayLike, x2: ArrayLike | None, block_size: int | None
) -> np.ndarray:
    inputs1 = _validate_inputs(x1, "x1")
    inputs2 = inputs1 if x2 is None else _validate_inputs(x2, "x2")
    if inputs1.shape[1:] != inputs2.shape[1:]:
        raise ValueError(f"x2.shape[1:] must be {inputs1.shape[1:]} as for x1, got {inputs2.shape[1:]}")
    check_network(layers, inputs1.shape[1:])
    if inputs1.ndim == 2 or layers[0] == Flatten():
        inputs1, inputs2 = (x.reshape(len(x), 1, 1, -1) for x in (inputs1, inputs2))
    if isinstance(first := layers[0], Conv):
        # Padding the images once is cheaper than padding the band of every pair.
        padding = [(0, 0), get_padding(first), get_padding(first), (0, 0)]
        inputs1, inputs2 = np.pad(inputs1, padding), np.pad(inputs2, padding)
        layers = (dataclasses.replace(first, padding="VALID"), *layers[1:])
    height, width = _choose_block_shape(layers, inputs1.shape[1:3], len(inputs2), block_size)
    return _assemble_kernel(layers, is_ntk, inputs1, None if x2 is None else inputs2, height, width)


def _assemble_kernel(
    layers: tuple[Layer, ...], is_ntk: bool, x1: np.ndarray, x2: np.ndarray | None, height: int, width: int
) -> np.ndarray:
    """Fill the kernel one column of blocks at a time. If x2 is None, mirror the lower triangle."""
    symmetric = x2 is None
    x2 = x1 if x2 is None else x2
    kernel = np.empty((len(x1), len(x2)))
    # Freeing this raises glibc's thresholds, below which it reuses memory instead of faulting in new pages.
    np.empty(_ALLOCATOR_THRESHOLD, np.uint8)

    def fill_block(columns: BlockInputs, left: int, top: int) -> None:
        target = kernel[top : top + height, left : left + width]
        with jax.enable_x64(True):  # The setting is thread-local.
            block = compute_block(layers, is_ntk, rows[top], columns)[: target.shape[0], : target.shape[1]]
        if not np.isfinite(block).all():
            raise FloatingPointError("kernel overflows float64; reduce x1, x2 or the layers' variances")
        target[:] = block
        if symmetric and top >= left + width:
            kernel[left : left + width, top : top + height] = block.T

    with jax.enable_x64(True), ThreadPoolExecutor(_THREAD_COUNT) as pool:
        rows = {top: _prepare_block(layers, x1, top, height) for top in range(0, len(x1), height)}
        for left in range(0, len(x2), width):
            inputs = rows[left] if symmetric and height == width else _prepare_block(layers, x2, left, width)
            tops = range(left if symmetric else 0, len(x1), height)
            list(pool.map(partial(fill_block, convert_to_columns(layers, inputs), left), tops))
            if symmetric:
                diagonal_block = kernel[left : left + width, left : left + width]
                diagonal_block[:] = (diagonal_block + diagonal_block.T) / 2
    return kernel


def _validate_inputs(x: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(x)
    if array.ndim < 2 or array.size == 0:
        raise ValueError(f"{name} must be a non-empty batch of examples, got shape {array.shape}")
    if np.iscomplexobj(array) or not np.isfinite(array).all():
        raise ValueError(f"{name} must be real and finite, got complex, NaN or infinite entries")
    return array


def _prepare_block(layers: tuple[Layer, ...], x: np.ndarray, start: int, size: int) -> BlockInputs:
    """`prepare_rows` of x[start : start + size], zero-padded so that all blocks share one compiled program."""
    examples = x[start : start + size]
    padded = np.zeros((size, *x.shape[1:]))
    padded[: len(examples)] = examples
    return prepare_rows(layers, padded)


def _choose_block_shape(
    layers: tuple[Layer, ...], image_shape: tuple[int, ...], column_count: int, block_size: int | None
) -> tuple[int, int]:
    """The height and width of a block. The height divides the width, so blocks tile the diagonal."""
    if block_size is not None:
        check_count("block_size", block_size, minimum=1)
        return block_size, block_size
    max_pairs = _BLOCK_ENTRIES // count_band_entries(image_shape, get_band_radius(layers))
    width = _floor_pow2(min(max(math.isqrt(max_pairs), _MIN_WIDTH), _MAX_WIDTH, 2 * column_count - 1))
    return _floor_pow2(min(max_pairs // width, width)), width


def _floor_pow2(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)
