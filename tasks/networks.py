"""The MLP, a small CNN and LeNet: Flax Linen modules that map a batch of float inputs to logits."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fsbench import get_backend

MAX_WIDTH = 16_384


class Mlp(nn.Module):
    """A ReLU network with hidden layers of the given `widths`: (n, ...) → (n, outputs)."""

    widths: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


class SmallCnn(nn.Module):
    """Three 3×3 convolutions of stride 2 and a hidden dense layer: (n, height, width, channels) → (n, outputs)."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (self.width // 4, self.width // 2, self.width):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return Mlp((self.width,), self.outputs)(x)


class LeNet(nn.Module):
    """The paper's LeNet (Appendix 4.1): (n, 28, 28, 1) → (n, outputs).

    Three 5×5 convolutions of 6, 16 and 120 filters, each followed by ReLU and 2×2 average pooling, then a
    dense layer of 84. The paper specifies no padding, so this follows LeNet-5: only the first convolution
    is padded, and the feature maps have sizes 28 → 14 → 10 → 5 → 1. Pooling the final 1×1 map is the identity.
    Without `padded`, the inputs are 32×32.

    `tiled` computes the same function by pooling windows. That trains faster, but the layer-wise NTK computation
    cannot recognize the convolutions. An accelerator uses its own library's convolutions either way.
    """

    outputs: int = 10
    tiled: bool = False
    padded: bool = True
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        side = 28 if self.padded else 32
        if x.ndim != 4 or x.shape[1:3] != (side, side):
            raise ValueError(f"LeNet requires x of shape (n, {side}, {side}, channels), got {x.shape}")
        conv = partial(nn.Conv, kernel_size=(5, 5), kernel_init=self.kernel_init)
        convolve, pool = (_convolve_tiles, _pool_tiles) if self.tiled else (_convolve_im2col, _average_pool)
        convolve_last: Any = _convolve_im2col
        if not get_backend().reformulates_convolutions:
            convolve, convolve_last, pool = jax.lax.conv_general_dilated, None, _average_pool  # type: ignore[assignment]
        for features, padding in ((6, "SAME" if self.padded else "VALID"), (16, "VALID")):
            x = pool(nn.relu(conv(features, padding=padding, conv_general_dilated=convolve)(x)))
        x = nn.relu(conv(120, padding="VALID", conv_general_dilated=convolve_last)(x))
        x = nn.relu(nn.Dense(84, kernel_init=self.kernel_init)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs, kernel_init=self.kernel_init)(x)


def _convolve_im2col(
    images: jax.Array, filters: jax.Array, strides: Any, padding: str, *, precision: Any, **_: Any
) -> jax.Array:
    """Compute an undilated, ungrouped, stride-1 convolution as one matrix product of patches and filters (im2col).

    On CPU, XLA's native convolution and its gradients are slow at LeNet's small channel counts.
    """
    window = filters.shape[:2]
    pad_widths = jax.lax.padtype_to_pads(images.shape[1:3], window, strides, padding)
    patches = jnp.pad(images, [(0, 0), *pad_widths, (0, 0)])
    for axis, filter_size in ((2, window[1]), (1, window[0])):
        output_size = patches.shape[axis] - filter_size + 1
        shifted = [
            jax.lax.slice_in_dim(patches, offset, offset + output_size, axis=axis)
            for offset in range(filter_size)
        ]
        patches = jnp.concatenate(shifted, axis=-1)
    return jnp.matmul(patches, filters.reshape(-1, filters.shape[-1]), precision=precision)


def _convolve_tiles(
    images: jax.Array, filters: jax.Array, strides: Any, padding: str, *, precision: Any, **_: Any
) -> jax.Array:
    """Compute a 5×5 convolution by 2×2 pooling windows: (n, height / 2, width / 2, 4, features).

    One 6×6 patch gives the four outputs of a window, so the patches take a third of im2col's memory, and the
    product is four times as wide.
    """
    padded = jnp.pad(
        images, [(0, 0), *jax.lax.padtype_to_pads(images.shape[1:3], (5, 5), strides, padding), (0, 0)]
    )
    n, height, width, channels = padded.shape
    blocks = padded.reshape(n, height // 2, 2, width // 2, -1).swapaxes(2, 3)
    blocks = blocks.reshape(n, height // 2, width // 2, -1)
    rows, columns = height // 2 - 2, width // 2 - 2
    patches = jnp.concatenate(
        [blocks[:, y : y + rows, x : x + columns] for y, x in np.ndindex(3, 3)], axis=-1
    )
    shifted = [jnp.pad(filters, [(y, 1 - y), (x, 1 - x), (0, 0), (0, 0)]) for y, x in np.ndindex(2, 2)]
    matrix = jnp.stack(shifted, axis=3).reshape(3, 2, 3, 2, channels, -1).swapaxes(1, 2)
    products = jnp.matmul(
        patches.reshape(-1, 36 * channels), matrix.reshape(36 * channels, -1), precision=precision
    )
    return products.reshape(n, rows, columns, 4, -1)


def _pool_tiles(x: jax.Array) -> jax.Array:
    """Average the windows of `_convolve_tiles`, by a matrix product, which is faster than XLA's reduction."""
    features = x.shape[-1]
    weights = np.tile(np.eye(features, dtype=x.dtype) / 4, (4, 1))
    return jnp.matmul(x.reshape(-1, 4 * features), weights, precision="highest").reshape(
        *x.shape[:3], features
    )


def _average_pool(x: jax.Array) -> jax.Array:
    """Apply 2×2 average pooling."""
    n, height, width, channels = x.shape
    return x.reshape(n, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))
