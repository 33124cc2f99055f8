"""The closed-form kernels of an infinitely wide network, and the layers that describe such a network."""

from .kernel import analytic_nngp, analytic_ntk
from .layers import AvgPool, Conv, Dense, Erf, Flatten, Gelu, GlobalAvgPool, Layer, Relu, convnet, lenet, mlp

__all__ = [
    "AvgPool",
    "Conv",
    "Dense",
    "Erf",
    "Flatten",
    "Gelu",
    "GlobalAvgPool",
    "Layer",
    "Relu",
    "analytic_nngp",
    "analytic_ntk",
    "convnet",
    "lenet",
    "mlp",
]
