"""The networks and inputs on which fsbench's analytic NTK is compared with neural-tangents'."""

import json
from dataclasses import asdict, dataclass, replace

import numpy as np
from exchange import Arrays

from fsbench.kernels.analytic import (
    AvgPool,
    Conv,
    Dense,
    Erf,
    Flatten,
    Gelu,
    GlobalAvgPool,
    Layer,
    Relu,
    convnet,
    lenet,
    mlp,
)


@dataclass(frozen=True)
class Case:
    """neural-tangents computes in the inputs' dtype. If `batch_sizes` is not empty, it times the kernel with each."""

    layers: tuple[Layer, ...]
    x1: np.ndarray
    x2: np.ndarray | None = None
    batch_sizes: tuple[int, ...] = ()
    repeats: int = 5
    #: "ntk" or "nngp".
    kernel: str = "ntk"


def make_images(count: int, shape: tuple[int, ...] = (28, 28, 1), seed: int = 0) -> np.ndarray:
    """Random images whose top third is zero. As in MNIST, the equal patches are the worst case for precision."""
    x = np.random.default_rng(seed).integers(0, 256, (count, *shape)) / 256
    x[:, : shape[0] // 3] = 0
    return x


def _make_value_case(
    layers: tuple[Layer, ...], shape: tuple[int, ...] = (28, 28, 1), offset: float = 0
) -> Case:
    """A case whose x2 contains a duplicate of x1[0], a zero input, and the negation of x1[1]."""
    a, b = make_images(2, shape) - offset
    return Case(layers, np.stack([a, b]), np.stack([a, 0 * a, -b]))


_NO_BIAS = {"weight_variance": 1.5, "bias_variance": 0.0}
VALUE_CASES = {
    "mlp": _make_value_case(mlp()),
    "convnet": _make_value_case(convnet()),
    "lenet": _make_value_case(lenet()),
    "deep_mlp_on_vectors": _make_value_case(mlp(6), (7,), offset=0.5),
    "no_bias": _make_value_case(
        (Conv(3, **_NO_BIAS), Relu(), AvgPool(2), Flatten(), Dense(**_NO_BIAS)), (9, 6, 2)
    ),
    "even_windows_and_leftover_rows": _make_value_case(
        (Conv(2), Relu(), AvgPool(3), Conv(4), AvgPool(2), Relu(), Flatten(), Dense()), (14, 13, 3), 0.5
    ),
    "global_pooling": _make_value_case(
        (AvgPool(2), Dense(), Relu(), Conv(3), Relu(), AvgPool(4), Flatten(), Dense()), (8, 8, 2), 0.5
    ),
    "erf_and_gelu": _make_value_case((Dense(), Erf(), Dense(), Gelu(), Dense()), (7,), offset=0.5),
    "global_average": _make_value_case(
        (Conv(3), Gelu(), AvgPool(2), Conv(2), Erf(), GlobalAvgPool(), Dense(), Relu(), Dense()),
        (7, 6, 2),
        0.5,
    ),
    "pooled_erf_and_gelu": _make_value_case(
        (Conv(3), Erf(), Conv(3), Gelu(), AvgPool(2), Flatten(), Dense()), (6, 4, 9), 0.5
    ),
}
VALUE_CASES |= {
    f"{name}_nngp": replace(VALUE_CASES[name], kernel="nngp") for name in ("mlp", "no_bias", "global_average")
}


def serialize_cases(cases: list[Case]) -> Arrays:
    """Serialize `cases` to the arrays that analytic_peer.py reads."""
    arrays, descriptions = {}, []
    for index, case in enumerate(cases):
        arrays[f"x1_{index}"] = case.x1
        if case.x2 is not None:
            arrays[f"x2_{index}"] = case.x2
        layers = [(type(layer).__name__, asdict(layer)) for layer in case.layers]
        descriptions.append(
            {"layers": layers} | {key: getattr(case, key) for key in ("batch_sizes", "repeats", "kernel")}
        )
    return {"cases": np.array(json.dumps(descriptions)), **arrays}
