"""Descriptions of infinitely wide layers and networks, for `analytic_ntk` and `analytic_nngp`.

Layers have no width argument. They use the NTK parameterization of Jacot et al. (2018): an affine layer computes
√(weight_variance / fan_in) · W a + √bias_variance · b, with W and b standard normal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args


@dataclass(frozen=True, kw_only=True)
class Affine:
    """Base class of `Dense` and `Conv`. `weight_variance=2` preserves the activation scale across ReLU layers."""

    weight_variance: float = 2.0
    bias_variance: float = 0.01

    def __post_init__(self) -> None:
        if not (0 < self.weight_variance < math.inf and 0 <= self.bias_variance < math.inf):
            raise ValueError(f"weight_variance must be > 0, bias_variance ≥ 0 and both finite, got {self}")


@dataclass(frozen=True)
class Dense(Affine):
    """A dense layer. On an image it acts on the channels at each position."""


@dataclass(frozen=True)
class Conv(Affine):
    """A `window` × `window` convolution with stride 1. "SAME" pads with zeros."""

    window: int
    padding: Literal["SAME", "VALID"] = "SAME"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window, minimum=1)
        if self.padding not in ("SAME", "VALID"):
            raise ValueError(f"padding must be 'SAME' or 'VALID', got {self.padding!r}")


@dataclass(frozen=True)
class Activation:
    """Base class of the nonlinearities. The input must be Gaussian: a `Dense` or `Conv` output, optionally pooled."""


@dataclass(frozen=True)
class Relu(Activation):
    """max(0, u)."""


@dataclass(frozen=True)
class Erf(Activation):
    """The error function erf(u)."""


@dataclass(frozen=True)
class Gelu(Activation):
    """u Φ(u), for the normal distribution function Φ. This is the exact form, not the tanh approximation."""


@dataclass(frozen=True)
class AvgPool:
    """The mean of disjoint `window` × `window` squares. Remainder rows and columns are dropped."""

    window: int = 2

    def __post_init__(self) -> None:
        check_count("window", self.window, minimum=1)


@dataclass(frozen=True)
class GlobalAvgPool:
    """The mean over all positions, which makes each example a vector of channels."""


@dataclass(frozen=True)
class Flatten:
    """Reshapes each example into a vector."""


Layer = Dense | Conv | Relu | Erf | Gelu | AvgPool | GlobalAvgPool | Flatten


def mlp(depth: int = 2) -> tuple[Layer, ...]:
    """The infinite-width limit of an MLP with `depth` hidden ReLU layers."""
    check_count("depth", depth, minimum=0)
    return (Flatten(), *(Dense(), Relu()) * depth, Dense())


def convnet(depth: int = 2, window: int = 5) -> tuple[Layer, ...]:
    """The infinite-width limit of `depth` unpadded convolutions with ReLU and no pooling, then a dense output layer."""
    check_count("depth", depth, minimum=1)
    return (*(Conv(window, "VALID"), Relu()) * depth, Flatten(), Dense())


def lenet(padded: bool = True) -> tuple[Layer, ...]:
    """The infinite-width limit of `fsbench_tasks.networks.LeNet`, for 28 × 28 images, or 32 × 32 if not `padded`."""
    return (
        *(Conv(5, "SAME" if padded else "VALID"), Relu(), AvgPool(2)),
        *(Conv(5, "VALID"), Relu(), AvgPool(2)),
        *(Conv(5, "VALID"), Relu(), Flatten()),
        *(Dense(), Relu(), Dense()),
    )


def check_network(layers: Sequence[Layer], example_shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `layers` map an input of `example_shape` to a vector, with a closed-form NTK."""
    if not any(isinstance(layer, Dense | Conv) for layer in layers):
        raise ValueError(f"layers must include a Dense or Conv layer, got {layers}, which has no parameters")
    if len(example_shape) not in (1, 3) and layers[0] != Flatten():
        raise ValueError(
            f"x1.shape[1:] must be (features,) or (height, width, channels), got {example_shape}, "
            "unless the first layer is Flatten()"
        )
    image_shape = example_shape[:-1]
    is_gaussian = False
    for index, layer in enumerate(layers):
        name = f"layers[{index}] = {layer!r}"
        if not isinstance(layer, Layer):
            raise ValueError(
                f"{name} must be a {', '.join(cls.__name__ for cls in get_args(Layer))} instance"
            )
        if isinstance(layer, Activation) and not is_gaussian:
            raise ValueError(f"{name} must follow a Dense or Conv layer, with at most pooling in between")
        if isinstance(layer, Conv | AvgPool | GlobalAvgPool) and not image_shape:
            raise ValueError(f"{name} requires image inputs, got vectors")
        if isinstance(layer, Conv | AvgPool):
            if min(_get_output_length(layer, length) for length in image_shape) < 1:
                raise ValueError(f"{name} has a window larger than its input shape {image_shape}")
            image_shape = tuple(_get_output_length(layer, length) for length in image_shape)
        if isinstance(layer, Flatten | GlobalAvgPool):
            image_shape = ()
        is_gaussian = isinstance(layer, Dense | Conv) or (
            is_gaussian and isinstance(layer, AvgPool | GlobalAvgPool)
        )
    if image_shape:
        raise ValueError(
            f"layers must output vectors, got spatial shape {image_shape}; add Flatten() or GlobalAvgPool()"
        )


def _get_output_length(layer: Conv | AvgPool, length: int) -> int:
    if isinstance(layer, AvgPool):
        return length // layer.window
    return length if layer.padding == "SAME" else length - layer.window + 1


def check_count(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
