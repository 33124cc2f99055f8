"""The geometry of a convolution. NHWC and HWIO name the channels-last layouts for any number of spatial axes."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .program import Operation


@dataclass(frozen=True)
class Window:
    """The sliding window of a `conv_general_dilated`. Every tuple has one entry per spatial axis."""

    layout: lax.ConvDimensionNumbers
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    dilation: tuple[int, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    groups: int

    @staticmethod
    def supports_operation(operation: Operation) -> bool:
        return operation.name == "conv_general_dilated" and operation.params["batch_group_count"] == 1

    @classmethod
    def from_operation(cls, operation: Operation) -> Self:
        params = operation.params
        layout = params["dimension_numbers"]
        return cls(
            layout,
            shape=tuple(operation.inputs[1].shape[axis] for axis in layout.rhs_spec[2:]),
            strides=params["window_strides"],
            padding=params["padding"],
            input_dilation=params["lhs_dilation"],
            dilation=params["rhs_dilation"],
            groups=params["feature_group_count"],
            input_shape=tuple(operation.inputs[0].shape[axis] for axis in layout.lhs_spec[2:]),
            output_shape=tuple(operation.outputs[0].shape[axis] for axis in layout.out_spec[2:]),
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether all strides and dilations are 1 and there is one feature group."""
        return {self.groups, *self.strides, *self.input_dilation, *self.dilation} == {1}

    def input_to_nhwc(self, array: jax.Array) -> jax.Array:
        batch, channel, *spatial = self.layout.lhs_spec
        return array.transpose(batch, *spatial, channel)

    def output_to_nhwc(self, array: jax.Array) -> jax.Array:
        batch, channel, *spatial = self.layout.out_spec
        return array.transpose(batch, *spatial, channel)

    def filter_to_hwio(self, array: jax.Array) -> jax.Array:
        outputs, inputs, *spatial = self.layout.rhs_spec
        return array.transpose(*spatial, inputs, outputs)

    def input_from_nhwc(self, array: jax.Array) -> jax.Array:
        batch, channel, *spatial = self.layout.lhs_spec
        return jnp.moveaxis(array, tuple(range(array.ndim)), (batch, *spatial, channel))

    def pad_images(self, images: jax.Array) -> jax.Array:
        """Insert the zeros of padding and input dilation into `images` (batch, *input, channels)."""
        for axis in range(len(self.shape)):
            images = self._pad_axis(images, axis, [1 + axis])
        return images

    def extract_patches(self, images: jax.Array) -> jax.Array:
        """(batch, *input, channels) → (batch, *output, filter positions × channels), in the filter's order."""
        patches = self.pad_images(images)
        for axis in reversed(range(len(self.shape))):
            patches = jnp.concatenate(self._slice_per_filter_index(patches, axis, [1 + axis]), axis=-1)
        return patches

    def sum_pixel_products(self, pixel_products: jax.Array, left: int, right: int) -> jax.Array:
        """Inner products of all pairs of patches, from those of all pairs of pixels.

        The two pixels' coordinates start at the axes `left` and `right`, and become output positions.
        """
        products = pixel_products
        for axis in range(len(self.shape)):
            array_axes = [left + axis, right + axis]
            padded_products = self._pad_axis(products, axis, array_axes)
            products = reduce(jnp.add, self._slice_per_filter_index(padded_products, axis, array_axes))
        return products

    def _pad_axis(self, array: jax.Array, axis: int, array_axes: list[int]) -> jax.Array:
        axis_padding = (*self.padding[axis], self.input_dilation[axis] - 1)
        padding_config = [axis_padding if index in array_axes else (0, 0, 0) for index in range(array.ndim)]
        return lax.pad(array, np.zeros((), array.dtype), padding_config)

    def _slice_per_filter_index(self, padded: jax.Array, axis: int, array_axes: list[int]) -> list[jax.Array]:
        """For each filter index along spatial `axis`, the strided slice along all `array_axes` that it multiplies."""
        is_sliced = np.isin(np.arange(padded.ndim), array_axes)
        span = (self.output_shape[axis] - 1) * self.strides[axis] + 1
        strides = np.where(is_sliced, self.strides[axis], 1).tolist()
        starts = (index * self.dilation[axis] for index in range(self.shape[axis]))
        bounds = ((is_sliced * start, np.where(is_sliced, start + span, padded.shape)) for start in starts)
        return [lax.slice(padded, lower.tolist(), upper.tolist(), strides) for lower, upper in bounds]
