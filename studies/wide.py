"""Finite-width layers in the NTK parameterization, whose infinite-width limit `fsbench.analytic` computes."""

import math
from typing import Any

import flax.linen as nn
import jax

from fsbench import analytic

_ANALYTIC_DENSE = analytic.Dense()


def apply_scaled_layer(layer_class: Any, features: int, x: jax.Array, **options: Any) -> jax.Array:
    """Apply √(σ_w² / fan-in) · Wx + σ_b · b, with W and b initialized to standard normal values.

    `layer_class` is `nn.Dense` or `nn.Conv`, and receives `options`.
    """
    fan_in = x.shape[-1] * math.prod(options.get("kernel_size", ()))
    bias_scale, standard_normal = math.sqrt(_ANALYTIC_DENSE.bias_variance), nn.initializers.normal(1.0)
    layer = layer_class(features, kernel_init=standard_normal, bias_init=standard_normal, **options)
    return bias_scale * layer(x * math.sqrt(_ANALYTIC_DENSE.weight_variance / fan_in) / bias_scale)
