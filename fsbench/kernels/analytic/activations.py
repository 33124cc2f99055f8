"""Gaussian expectations of the nonlinearities φ, in closed form.

For zero-mean Gaussians (u, u′) with deviations σ, σ′ and covariance Σ, the *slope* is Σ̇ = E[φ′(u) φ′(u′)], and
E[φ(u) φ(u′)] is the next covariance. Each covariance is written in terms of the slope, which is the costly part.
The formulas are from Cho and Saul (2009) for ReLU, Williams (1997) for erf, and Tsuchida et al. (2021) for GELU.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .layers import Activation, Erf, Relu

# arccos(c) / √(1 − c) is smooth on [0, 1], where this polynomial is within 1e-12 of it. On CPU, XLA
# vectorizes a polynomial but not its own arccos, which would take most of the kernel's time.
_ARCCOS_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(lambda c: np.arccos(c) / np.sqrt(1 - c), deg=14, domain=(0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
# An error ε in a cosine near ±1 is an error √(2ε) in the angle. Cosines within this tolerance are set to ±1,
# so that equal patches have the angle 0 regardless of rounding in their sums.
_COSINE_TOLERANCE = 1e-14
#: Below this, arcsin is its Taylor series, since the polynomial's error is absolute.
_SMALL_SINE = 1e-3


class Scale(NamedTuple):
    """The deviation σ of an activation's input, and the factor that normalizes Σ to a cosine or sine."""

    deviation: jax.Array
    normalizer: jax.Array


def compute_scale(layer: Activation, variance: jax.Array) -> Scale:
    variance = jnp.maximum(variance, 0)
    offset = 0 if isinstance(layer, Relu) else 0.5 if isinstance(layer, Erf) else 1
    return Scale(jnp.sqrt(variance), jnp.where(variance + offset > 0, 1 / jnp.sqrt(variance + offset), 0))


def compute_slope(layer: Activation, covariance: jax.Array, left: Scale, right: Scale) -> jax.Array:
    normalizer = left.normalizer * right.normalizer
    if isinstance(layer, Relu):
        # (π − θ) / 2π, with cos θ = Σ / σσ′.
        angle = _compute_arccos(_round_cosine(covariance * normalizer)) * (0.5 / math.pi)
        return jnp.where(covariance < 0, angle, 0.5 - angle)
    if isinstance(layer, Erf):
        return (2 / math.pi) / jnp.sqrt(_compute_determinant(covariance, left, right, 0.5))
    determinant = _compute_determinant(covariance, left, right, 1)
    factor = 1 + 1 / determinant + (1 - (left.deviation * right.deviation) ** 2) * normalizer**2
    angle = _compute_arcsin(covariance * normalizer)
    return 0.25 + (angle + factor * covariance / jnp.sqrt(determinant)) * (0.5 / math.pi)


def compute_covariance(
    layer: Activation, covariance: jax.Array, slope: jax.Array, left: Scale, right: Scale
) -> jax.Array:
    normalizer, deviations = left.normalizer * right.normalizer, left.deviation * right.deviation
    if isinstance(layer, Relu):
        magnitude = _round_cosine(covariance * normalizer)
        return deviations * jnp.sqrt((1 - magnitude) * (1 + magnitude)) * (0.5 / math.pi) + slope * covariance
    if isinstance(layer, Erf):
        return (2 / math.pi) * _compute_arcsin(covariance * normalizer)
    determinant, square = _compute_determinant(covariance, left, right, 1), covariance**2
    remainder = deviations**2 - square * (1 + 1 / determinant)
    return slope * covariance + remainder / jnp.sqrt(determinant) * (0.5 / math.pi)


def _round_cosine(cosine: jax.Array) -> jax.Array:
    """|cosine|, or 1 where it is within rounding of 1 or above."""
    return jnp.where(jnp.abs(cosine) > 1 - _COSINE_TOLERANCE, 1, jnp.abs(cosine))


def _compute_determinant(covariance: jax.Array, left: Scale, right: Scale, offset: float) -> jax.Array:
    """(σ² + offset)(σ′² + offset) − Σ². Its lower bound keeps the entries outside the image finite."""
    return jnp.maximum(
        (left.deviation**2 + offset) * (right.deviation**2 + offset) - covariance**2, offset**2
    )


def _compute_arccos(magnitude: jax.Array) -> jax.Array:
    """arccos on [0, 1]. Estrin's scheme has shorter dependency chains than Horner's."""
    terms, power = _ARCCOS_COEFFICIENTS.tolist(), magnitude
    while len(terms) > 1:
        pairs = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    return jnp.sqrt(1 - magnitude) * terms[0]


def _compute_arcsin(sine: jax.Array) -> jax.Array:
    angle = math.pi / 2 - _compute_arccos(jnp.minimum(jnp.abs(sine), 1))
    return jnp.where(jnp.abs(sine) < _SMALL_SINE, sine + sine**3 / 6, jnp.where(sine < 0, -angle, angle))
