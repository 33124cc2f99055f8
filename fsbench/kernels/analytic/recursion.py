"""The layer-by-layer recursion for the infinite-width kernels (Arora et al., 2019), on one block of example pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .activations import Scale, compute_covariance, compute_scale, compute_slope
from .layers import Activation, Affine, AvgPool, Conv, Flatten, GlobalAvgPool, Layer
from .positions import (
    Band,
    Radius,
    average_band,
    convolve_band,
    get_band_radius,
    get_equal_positions,
    index_by_second_position,
    pool_band,
)

#: The covariance Σ, and then the NTK Θ once it differs from Σ and is requested.
Bands = tuple[Band, ...]


class BlockInputs(NamedTuple):
    """A block's rows or columns: images (height, width, channels, n), and (height, width, n, 1) for each activation."""

    images: jax.Array
    scales: list[Scale]


@partial(jax.jit, static_argnums=0)
def prepare_rows(layers: tuple[Layer, ...], x: jax.Array) -> BlockInputs:
    """Run the recursion on each image of x (n, height, width, channels) with itself, to get its scales."""
    images = jnp.moveaxis(x, 0, -1).astype(jnp.float64)
    scales = []

    def record_scales(layer: Activation, covariance: Band, radius: Radius) -> tuple[Scale, Scale]:
        scales.append(compute_scale(layer, get_equal_positions(covariance, radius)))
        return scales[-1], jax.tree.map(partial(index_by_second_position, radius=radius), scales[-1])

    input_band = (images * index_by_second_position(images, get_band_radius(layers))).mean(axis=4)
    _propagate_bands(layers, input_band, record_scales, is_ntk=False)
    return BlockInputs(images, jax.tree.map(lambda scale: scale[..., None], scales))


@partial(jax.jit, static_argnums=0)
def convert_to_columns(layers: tuple[Layer, ...], examples: BlockInputs) -> BlockInputs:
    """Add the band's first two axes to every array, and move the example axis of the scales to the end."""
    radii = [get_band_radius(layers[i:]) for i, layer in enumerate(layers) if isinstance(layer, Activation)]
    scales = [
        Scale(*(index_by_second_position(array.mT, radius) for array in scale))
        for scale, radius in zip(examples.scales, radii, strict=True)
    ]
    return BlockInputs(index_by_second_position(examples.images, get_band_radius(layers)), scales)


def compute_block(
    layers: tuple[Layer, ...], is_ntk: bool, rows: BlockInputs, columns: BlockInputs
) -> np.ndarray:
    """The (n1, n2) NTK or NNGP kernel between `rows`, from `prepare_rows`, and `columns`, from `convert_to_columns`."""
    # For images, each operation is compiled separately. In one program, XLA fuses across layers, recomputes every
    # activation for each window that reads it, and runs several times slower. Vectors have no windows.
    compute = _compute_output_band_fused if rows.images.shape[:2] == (1, 1) else _compute_output_band
    return np.asarray(compute(layers, is_ntk, rows, columns))[0, 0, 0, 0]


def _compute_output_band(
    layers: tuple[Layer, ...], is_ntk: bool, rows: BlockInputs, columns: BlockInputs
) -> Band:
    scales = zip(rows.scales, columns.scales, strict=True)
    return _propagate_bands(
        layers, _compute_input_band(rows.images, columns.images), lambda *_: next(scales), is_ntk
    )


_compute_output_band_fused = jax.jit(_compute_output_band, static_argnums=(0, 1))


@jax.jit
def _compute_input_band(images: jax.Array, second_images: jax.Array) -> Band:
    channels = images.shape[2]
    if images.shape[:2] == (1, 1) or channels > 8:
        second_images = jnp.broadcast_to(
            second_images, (*second_images.shape[:2], *images.shape[:3], second_images.shape[-1])
        )
        return jnp.einsum("yxci,uvyxcj->uvyxij", images, second_images, precision="highest") / channels
    # XLA's CPU backend is slow on a batch of tiny matrix products.
    products = [images[:, :, c, :, None] * second_images[..., c, None, :] for c in range(channels)]
    return sum(products[1:], products[0]) / channels


def _propagate_bands(
    layers: Sequence[Layer],
    covariance: Band,
    get_scales: Callable[[Activation, Band, Radius], tuple[Scale, Scale]],
    is_ntk: bool,
) -> Band:
    """The band of the output's Θ or Σ, from the band of the input's Σ.

    `get_scales` is called at each activation in order. It returns the row and column scales, which broadcast against Σ.
    """
    bands: Bands = (covariance,)
    has_parameters = False
    for index, layer in enumerate(layers):
        radius = get_band_radius(layers[index:])
        if isinstance(layer, Activation):
            scales = get_scales(layer, bands[0], radius)
            bands = _apply_activation(layer, is_ntk, bands, _compute_slope(layer, bands[0], *scales), *scales)
            continue
        if isinstance(layer, Conv):
            bands = _convolve_vertically(layer, radius, bands)
        bands = _apply_linear(layer, radius, is_ntk and has_parameters, bands)
        has_parameters |= isinstance(layer, Affine)
    return bands[-1]


_compute_slope = jax.jit(compute_slope, static_argnums=0)


@partial(jax.jit, static_argnums=(0, 1))
def _apply_activation(
    layer: Activation, is_ntk: bool, bands: Bands, slope: Band, left: Scale, right: Scale
) -> Bands:
    """Set Σ ← E[φ(u) φ(u′)] and Θ ← Σ̇ Θ."""
    covariance = compute_covariance(layer, bands[0], slope, left, right)
    return (covariance, slope * bands[-1]) if is_ntk else (covariance,)


@partial(jax.jit, static_argnums=(0, 1))
def _convolve_vertically(layer: Conv, radius: Radius, bands: Bands) -> Bands:
    return tuple(convolve_band(band, layer, 0, radius) for band in bands)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_linear(layer: Layer, radius: Radius, has_ntk: bool, bands: Bands) -> Bands:
    """Average Σ and Θ over positions. A layer with parameters then sets Σ ← σ_w² Σ + σ_b², Θ ← σ_w² Θ + Σ.

    Of a convolution, this does the horizontal half. Without `has_ntk`, Θ is zero before the layer or not requested.
    """
    if isinstance(layer, Conv):
        bands = tuple(convolve_band(band, layer, 1, radius) for band in bands)
    elif isinstance(layer, AvgPool):
        bands = tuple(pool_band(band, layer.window, radius) for band in bands)
    elif isinstance(layer, Flatten | GlobalAvgPool):
        bands = tuple(map(average_band, bands))
    if not isinstance(layer, Affine):
        return bands
    covariance = layer.weight_variance * bands[0] + layer.bias_variance
    return (covariance, layer.weight_variance * bands[-1] + covariance) if has_ntk else (covariance,)
