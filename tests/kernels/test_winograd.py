"""`winograd_convolve` against JAX's direct convolution."""

import jax
import numpy as np
import pytest
from kernels.explicit_jacobian import assert_close, run_compiled, sample_normal

from fsbench.kernels.winograd import winograd_convolve


def test_matches_direct_convolution_with_partial_tiles_and_chunks():
    images, filters = sample_normal(11, 10, 13, 2), sample_normal(3, 3, 2, 4, seed=1)
    layout = ("NHWC", "HWIO", "NHWC")
    with jax.enable_x64():
        expected = jax.lax.conv_general_dilated(images, filters, (1, 1), "SAME", dimension_numbers=layout)
        assert_close(run_compiled(winograd_convolve, images, filters), expected)


@pytest.mark.parametrize(
    ("images", "filters", "message"),
    [
        (np.ones((4, 4, 2)), np.ones((3, 3, 2, 1)), "images must be"),
        (np.ones((0, 4, 4, 2)), np.ones((3, 3, 2, 1)), "images must be non-empty"),
        (np.ones((1, 4, 4, 2), int), np.ones((3, 3, 2, 1)), "images must be .* got int"),
        (np.ones((1, 4, 4, 2)), np.ones((1, 9, 2, 1)), r"filters must be floats \(3, 3, 2, C\)"),
        (np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 1), int), "filters must be .* got int"),
    ],
)
def test_invalid_arguments_raise(images, filters, message):
    with pytest.raises(ValueError, match=message):
        winograd_convolve(images, filters)
