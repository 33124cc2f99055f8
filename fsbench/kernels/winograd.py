"""3×3 convolutions in 4×4 tiles with a quarter of the multiplications (Winograd's minimal filtering).

Along one axis, 4 outputs y of a 3-tap filter w over 6 inputs x satisfy, for any cotangent g,
g · y = Σ_k (E₄ g)_k (E₃ w)_k (E₆⁻ᵀ x)_k, where E_m evaluates a polynomial with m coefficients at six points.
The derivative in g gives the convolution, and the derivative in w the filter's gradient. Both are identities,
not approximations; in float32 their rounding error is about 1e-6.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FILTER_SIZE, TILE_SIZE, PATCH_SIZE = 3, 4, 6
# The sixth point is infinity. These points give a smaller rounding error than the usual 0, ±1, ±2.
_POINTS = np.array([0, 1, -1, 0.5, -2])
# Enough rows for a fast matrix product, and few enough that a chunk's transforms stay in the cache.
_TILES_PER_CHUNK = 128


def _make_evaluation_matrix(size: int) -> np.ndarray:
    matrix_1d = np.vstack([np.vander(_POINTS, size, increasing=True), np.eye(size)[-1]])
    return np.kron(matrix_1d, matrix_1d)


_FILTER_MATRIX, _OUTPUT_MATRIX = _make_evaluation_matrix(FILTER_SIZE), _make_evaluation_matrix(TILE_SIZE)
_INPUT_MATRIX = np.linalg.inv(_make_evaluation_matrix(PATCH_SIZE)).T


def count_tiles(output_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-length // TILE_SIZE) for length in output_shape)


def convolve_padded(padded: jax.Array, filters: jax.Array) -> jax.Array:
    """Images (n, H + 2, W + 2, I) and filters (3, 3, I, C) → (n, H, W, C)."""
    return _convolve_transformed(padded, _transform_filters(filters))


def winograd_convolve(images: jax.Array, filters: jax.Array) -> jax.Array:
    """Convolve `images` (n, H, W, I) with `filters` (3, 3, I, C) by Winograd's algorithm, giving (n, H, W, C).

    Equals `flax.linen.Conv` with stride 1, "SAME" padding and no bias, up to rounding, and trains faster on a CPU.
    Images are processed in cache-sized chunks, whose transforms the backward pass recomputes. `empirical_ntk` does
    not recognize this function as a convolution, so it uses the slower explicit Jacobian for `filters`.
    """
    if images.ndim != 4 or 0 in images.shape or not jnp.issubdtype(images.dtype, jnp.floating):
        raise ValueError(f"images must be non-empty floats (n, H, W, I), got {images.dtype} {images.shape}")
    if filters.shape[:-1] != (3, 3, images.shape[3]) or not jnp.issubdtype(filters.dtype, jnp.floating):
        raise ValueError(
            f"filters must be floats (3, 3, {images.shape[3]}, C), got {filters.dtype} {filters.shape}"
        )
    n, transformed = len(images), _transform_filters(filters)
    chunk_count = min(n, -(-n * prod(count_tiles(images.shape[1:3])) // _TILES_PER_CHUNK))
    chunk_size = -(-n // chunk_count)

    @partial(jax.checkpoint, prevent_cse=False)
    def convolve_chunk(chunk: jax.Array) -> jax.Array:
        return _convolve_transformed(jnp.pad(chunk, [(0, 0), (1, 1), (1, 1), (0, 0)]), transformed)

    padded = jnp.pad(images, [(0, chunk_count * chunk_size - n), (0, 0), (0, 0), (0, 0)])
    chunks = lax.map(convolve_chunk, padded.reshape(chunk_count, chunk_size, *images.shape[1:]))
    return chunks.reshape(-1, *chunks.shape[2:])[:n]


def _convolve_transformed(padded: jax.Array, transformed: jax.Array) -> jax.Array:
    n, height, width = len(padded), padded.shape[1] - FILTER_SIZE + 1, padded.shape[2] - FILTER_SIZE + 1
    rows, columns = count_tiles((height, width))
    products = _transform_inputs(padded).reshape(PATCH_SIZE**2, -1, padded.shape[-1]) @ transformed
    tiles = _apply_matrix(_OUTPUT_MATRIX.T, products).reshape(TILE_SIZE, TILE_SIZE, n, rows, columns, -1)
    images = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(n, rows * TILE_SIZE, columns * TILE_SIZE, -1)
    return images[:, :height, :width]


def make_filter_gradient_fn(padded: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """For images (n, H + 2, W + 2, I), the map from cotangents (n, H, W, C) to gradients (9, n, I × C)."""
    n = len(padded)
    inputs = _transform_inputs(padded).reshape(PATCH_SIZE**2 * n, -1, padded.shape[-1]).mT

    def compute_gradients(cotangents: jax.Array) -> jax.Array:
        rows, columns = count_tiles(cotangents.shape[1:3])
        tiles = _split_into_tiles(cotangents, rows, columns)
        outputs = _apply_matrix(_OUTPUT_MATRIX, tiles.reshape(TILE_SIZE**2, -1))
        products = inputs @ outputs.reshape(PATCH_SIZE**2 * n, rows * columns, -1)
        return _apply_matrix(_FILTER_MATRIX.T, products.reshape(PATCH_SIZE**2, n, -1))

    return compute_gradients


def _transform_inputs(padded: jax.Array) -> jax.Array:
    """(n, H + 2, W + 2, I) → (36, n, tile rows, tile columns, I)."""
    rows, columns = count_tiles(tuple(length - FILTER_SIZE + 1 for length in padded.shape[1:3]))
    # A 6×6 patch is a tile plus 2 rows and columns of the next. Strided slices would have a slow gradient.
    tiles = _split_into_tiles(padded, rows + 1, columns + 1)
    strips = jnp.concatenate([tiles[:, :, :, :-1], tiles[: FILTER_SIZE - 1, :, :, 1:]], axis=0)
    patches = jnp.concatenate([strips[:, :, :, :, :-1], strips[:, : FILTER_SIZE - 1, :, :, 1:]], axis=1)
    return _apply_matrix(_INPUT_MATRIX, patches.reshape(PATCH_SIZE**2, *patches.shape[2:]))


def _transform_filters(filters: jax.Array) -> jax.Array:
    """(3, 3, I, C) → (36, I, C)."""
    return _apply_matrix(_FILTER_MATRIX, filters.reshape(FILTER_SIZE**2, *filters.shape[2:]))


def _split_into_tiles(images: jax.Array, rows: int, columns: int) -> jax.Array:
    """(n, H, W, C) → (4, 4, n, rows, columns, C), zero-padded at the bottom and right."""
    n, height, width, _ = images.shape
    padding = [(0, 0), (0, rows * TILE_SIZE - height), (0, columns * TILE_SIZE - width), (0, 0)]
    padded = jnp.pad(images, padding)
    return padded.reshape(n, rows, TILE_SIZE, columns, TILE_SIZE, -1).transpose(2, 4, 0, 1, 3, 5)


def _apply_matrix(matrix: np.ndarray, array: jax.Array) -> jax.Array:
    """Apply `matrix` to the leading axis, as a single matrix product."""
    return (jnp.asarray(matrix, array.dtype) @ array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])
