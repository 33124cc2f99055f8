"""Select the algorithm for a convolution's derivatives on a CPU. All give the same result up to rounding.

On accelerators the vendor's library makes this choice. XLA's CPU backend has one algorithm, which multiplies
by the zeros of a strided convolution, underuses SIMD lanes with few channels, and inside a loop falls back to
scalar code unless the operands are channels-last.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from .. import winograd
from ..backend import get_backend
from .convolution import Window
from .layers import Convolution, Layer

# Below these channel counts, rearranging tiles costs more than the multiplications it saves.
WINOGRAD_GRADIENT_CHANNELS = 32
WINOGRAD_PULLBACK_CHANNELS = 128
# Transforming the filters saves time only if at least this many tiles reuse them.
WINOGRAD_PULLBACK_TILES = 32
# Below this many input channels, a transposed convolution leaves most SIMD lanes unused.
DIRECT_PULLBACK_CHANNELS = 16

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]
Operands = tuple[jax.Array, jax.Array]


def get_winograd_window(layer: Layer, min_channels: int) -> Window | None:
    """The layer's window if it has at least `min_channels` in and out and Winograd halves its multiplications."""
    if not (get_backend().reformulates_convolutions and isinstance(layer, Convolution)):
        return None
    window, size, dtype = layer.window, winograd.FILTER_SIZE, layer.output.aval.dtype
    is_supported = window.is_contiguous and window.shape == (size, size) and dtype.itemsize >= 4
    is_wide = min(layer.sizes.fan_in // size**2, layer.sizes.fan_out) >= min_channels
    cost = prod(winograd.count_tiles(window.output_shape)) * winograd.PATCH_SIZE**2
    return window if is_supported and is_wide and 2 * cost <= prod(window.output_shape) * size**2 else None


def make_fast_pullback(layer: Layer) -> Bilinear | None:
    """(output's cotangent, weight) → input's cotangent, or None where JAX's default rule is as fast."""
    if not (get_backend().reformulates_convolutions and isinstance(layer, Convolution)):
        return None
    window, dtype = layer.window, layer.output.aval.dtype
    if window.groups > 1 or layer.input.aval.dtype != dtype or dtype.itemsize < 4:
        return None
    channels = layer.sizes.fan_in // prod(window.shape)
    downsamples = 2 * prod(window.output_shape) <= prod(window.input_shape)
    if get_winograd_window(layer, WINOGRAD_PULLBACK_CHANNELS):
        transpose_fn = partial(_transpose_by_flipping, window, _convolve_tiled)
    elif window.is_contiguous and channels >= DIRECT_PULLBACK_CHANNELS and not downsamples:
        transpose_fn = partial(_transpose_by_flipping, window, None)
    else:
        transpose_fn = partial(_transpose_by_patches, window)

    def pull_back(cotangent: jax.Array, weight: jax.Array) -> jax.Array:
        images = transpose_fn(window.output_to_nhwc(cotangent), window.filter_to_hwio(weight))
        return window.input_from_nhwc(images)

    return pull_back


def _transpose_by_patches(window: Window, cotangents: jax.Array, filters: jax.Array) -> jax.Array:
    """One matrix product gives each patch's cotangent, and overlapping patches are summed."""
    images = jax.ShapeDtypeStruct((len(cotangents), *window.input_shape, filters.shape[-2]), filters.dtype)
    patches = cotangents @ filters.reshape(-1, filters.shape[-1]).T
    return jax.linear_transpose(window.extract_patches, images)(patches)[0]


def _transpose_by_flipping(
    window: Window, convolve: Bilinear | None, cotangents: jax.Array, filters: jax.Array
) -> jax.Array:
    """The transpose of a contiguous convolution is a convolution with spatially flipped filters."""
    spatial_axes = zip(window.shape, window.padding, strict=True)
    padding = [(size - 1 - low, size - 1 - high) for size, (low, high) in spatial_axes]
    flipped = jnp.flip(filters, range(len(window.shape))).mT
    if convolve is None:
        return _convolve_direct(cotangents, flipped, padding)
    padding_config = [(0, 0, 0), *((*ends, 0) for ends in padding), (0, 0, 0)]
    return convolve(lax.pad(cotangents, jnp.zeros((), cotangents.dtype), padding_config), flipped)


def _convolve_direct(
    images: jax.Array, filters: jax.Array, padding: str | Sequence[tuple[int, int]] = "VALID"
) -> jax.Array:
    last = images.ndim - 1
    channels_last = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *range(last - 1)), channels_last)
    return lax.conv_general_dilated(images, filters, [1] * (last - 1), padding, dimension_numbers=layout)


@jax.custom_jvp
@custom_vmap
def _convolve_tiled(padded: jax.Array, filters: jax.Array) -> jax.Array:
    output_shape = tuple(length - winograd.FILTER_SIZE + 1 for length in padded.shape[1:3])
    tile_count = len(padded) * prod(winograd.count_tiles(output_shape))
    convolve = winograd.convolve_padded if tile_count >= WINOGRAD_PULLBACK_TILES else _convolve_direct
    return convolve(padded, filters)


@_convolve_tiled.fun.def_vmap  # type: ignore[attr-defined]
def _fold_into_batch(
    size: int, batched: Sequence[bool], padded: jax.Array, filters: jax.Array
) -> tuple[jax.Array, bool]:
    """With the default rule, the mapped axes would precede the tile axis and cost a transpose at each step."""
    if batched[1]:
        return jax.vmap(_convolve_direct, in_axes=(0 if batched[0] else None, 0))(padded, filters), True
    images = _convolve_tiled(padded.reshape(-1, *padded.shape[2:]), filters)
    return images.reshape(size, -1, *images.shape[1:]), True


@_convolve_tiled.defjvp
def _compute_direct_jvp(primals: Operands, tangents: Operands) -> tuple[jax.Array, jax.Array]:
    """`custom_vmap` has no reverse-mode rule."""
    return jax.jvp(_convolve_direct, primals, tangents)
