"""Covariances between the positions of two images, and the linear layers' effect on them.

With pooling, the recursion needs covariances between different positions of two images, but only between
nearby ones: `Flatten` reads equal positions, a convolution preserves the offset between two positions, and pooling
by k needs offsets up to k(r + 1) − 1 to give offsets up to r. So covariances are stored as a *band*,

    band[r + dy, r + dx, y, x, ...] = Cov(u[y, x], u′[y + dy, x + dx]),   |dy|, |dx| ≤ r,

which for LeNet has 7² · 28² entries instead of 28⁴. Entries whose second position is outside the image are
finite but meaningless. Global pooling needs all pairs, so its radius is None, and the first two axes are the
second position itself. A vector is a 1 × 1 image. Examples are on the last axes, so that every spatial
operation adds long contiguous memory ranges.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .layers import AvgPool, Conv, GlobalAvgPool, Layer

Band = jax.Array
Radius = int | None


def get_band_radius(layers: Sequence[Layer]) -> Radius:
    """The largest offset between positions that `layers` need in their input."""
    if any(isinstance(layer, GlobalAvgPool) for layer in layers):
        return None
    return math.prod(layer.window for layer in layers if isinstance(layer, AvgPool)) - 1


def count_band_entries(image_shape: Sequence[int], radius: Radius) -> int:
    return math.prod(image_shape) * (math.prod(image_shape) if radius is None else (2 * radius + 1) ** 2)


def index_by_second_position(image: jax.Array, radius: Radius) -> jax.Array:
    """The values of `image` (height, width, ...) at a band's second positions, or 0 outside the image."""
    if radius is None:
        return image[:, :, None, None]
    padded = jnp.pad(image, [(radius, radius)] * 2 + [(0, 0)] * (image.ndim - 2))
    ys, xs = (np.arange(2 * radius + 1)[:, None] + np.arange(length) for length in image.shape[:2])
    return padded[ys[:, None, :, None], xs[None, :, None, :]]


def get_equal_positions(band: Band, radius: Radius) -> jax.Array:
    return jnp.einsum("yxyx...->yx...", band) if radius is None else band[radius, radius]


def convolve_band(band: Band, layer: Conv, direction: int, radius: Radius) -> Band:
    """Vertically (`direction` 0) or horizontally, the mean over a < window with both positions shifted by a."""
    axes = [direction + 2] if radius is not None else [direction, direction + 2]
    if layer.padding == "SAME":
        if radius is not None:
            length = band.shape[direction + 2]
            shifted = np.arange(-radius, radius + 1)[:, None] + np.arange(length)
            other_axes = [axis for axis in range(band.ndim) if axis not in (direction, direction + 2)]
            band = band * np.expand_dims((shifted >= 0) & (shifted < length), other_axes)
        band = jnp.pad(band, [get_padding(layer) if axis in axes else (0, 0) for axis in range(band.ndim)])
    output_length = band.shape[direction + 2] - layer.window + 1
    return _average([_slice_axes(band, axes, a, output_length) for a in range(layer.window)])


def get_padding(layer: Conv) -> tuple[int, int]:
    return ((layer.window - 1) // 2, layer.window // 2) if layer.padding == "SAME" else (0, 0)


def pool_band(band: Band, window: int, radius: Radius) -> Band:
    """In each direction, out[d, p] = mean over a, b < k of band[kd + b − a, kp + a], for window k."""
    for direction in (0, 1):
        length = band.shape[direction + 2] // window
        phases = [_slice_axes(band, [direction + 2], a, length, step=window) for a in range(window)]
        if radius is not None:
            count = band.shape[direction] - window + 1
            phases = [
                _slice_axes(phase, [direction], window - 1 - a, count) for a, phase in enumerate(phases)
            ]
        band = _average(phases)
        count = band.shape[direction] // window
        band = _average([_slice_axes(band, [direction], b, count, step=window) for b in range(window)])
    return band


def average_band(band: Band) -> Band:
    """The mean of all entries: those of equal positions for `Flatten`, and all pairs for `GlobalAvgPool`."""
    rows = band.reshape(math.prod(band.shape[:4]), -1)
    # XLA's CPU backend runs a product faster than a reduction over leading axes.
    means = jnp.matmul(jnp.full(len(rows), 1 / len(rows), band.dtype), rows, precision="highest")
    return (means if len(rows) > 1 else rows).reshape(1, 1, 1, 1, *band.shape[4:])


def _average(arrays: list[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _slice_axes(array: jax.Array, axes: list[int], start: int, count: int, step: int = 1) -> jax.Array:
    for axis in axes:
        array = lax.slice_in_dim(array, start, start + (count - 1) * step + 1, step, axis)
    return array
