"""ResNet-18."""

from typing import Any

import flax.linen as nn
import jax

from fsbench import get_backend, winograd_convolve

#: A training step keeps several megabytes of activations for each example.
MAX_RESNET_BATCH_SIZE = 4096


class ResNet18(nn.Module):
    """ResNet-18 in its CIFAR form (a 3×3 stem, no max pooling): (n, height, width, channels) → (n, outputs).

    With `imagenet_stem`, it begins as in the original, with a 7×7 convolution of stride 2 and max pooling. `width` is
    the number of channels of the first blocks.

    By default batch norm reads its statistics from `batch_stats`, so examples do not interact. The tasks set
    `use_running_average=False`, for which fsbench takes them from a fixed conditioning set (Appendix 3.2).

    `tiled` computes the same function with Winograd convolutions. That trains faster on a CPU, but the layer-wise
    NTK computation cannot recognize them. It has no effect on an accelerator, whose library selects the algorithm.
    """

    outputs: int = 10
    tiled: bool = False
    use_running_average: bool = True
    width: int = 64
    imagenet_stem: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel_size, stride = (7, 2) if self.imagenet_stem else (3, 1)
        x = nn.relu(_apply_conv_batch_norm(self, x, self.width, kernel_size, stride))
        if self.imagenet_stem:
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        tiled = self.tiled and get_backend().reformulates_convolutions
        for factor, stride in ((1, 1), (2, 2), (4, 2), (8, 2)):
            x = ResidualBlock(factor * self.width, stride, tiled, self.use_running_average)(x)
            x = ResidualBlock(factor * self.width, 1, tiled, self.use_running_average)(x)
        return nn.Dense(self.outputs)(x.mean(axis=(1, 2)))


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut, which is a 1×1 convolution where the shape changes."""

    features: int
    stride: int
    tiled: bool = False
    use_running_average: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        residual = nn.relu(_apply_conv_batch_norm(self, x, self.features, 3, self.stride, self.tiled))
        residual = _apply_conv_batch_norm(self, residual, self.features, 3, 1, self.tiled)
        if x.shape != residual.shape:
            x = _apply_conv_batch_norm(self, x, self.features, kernel_size=1, stride=self.stride)
        return nn.relu(x + residual)


def _apply_conv_batch_norm(
    parent: ResNet18 | ResidualBlock,
    x: jax.Array,
    features: int,
    kernel_size: int,
    stride: int,
    tiled: bool = False,
) -> jax.Array:
    convolve = _convolve_winograd if tiled and stride == 1 else None
    # Explicit padding: at stride 2, "SAME" pads one side only, unlike the published ResNet.
    conv = nn.Conv(
        features,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,
        use_bias=False,
        conv_general_dilated=convolve,
    )
    return nn.BatchNorm(parent.use_running_average, use_fast_variance=False)(conv(x))


def _convolve_winograd(images: jax.Array, filters: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return winograd_convolve(images, filters)
