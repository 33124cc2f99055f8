"""Properties of the analytic kernel for generated inputs and block sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from kernels.explicit_jacobian import assert_close

from fsbench.kernels.analytic import AvgPool, Conv, Dense, Flatten, Relu, analytic_ntk, mlp

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)
NETWORKS = {"mlp": mlp(), "pooled_convnet": (Conv(3), Relu(), AvgPool(2), Flatten(), Dense())}
# 5 to 8 images are one block of the same default shape, which compiles once. Integer pixels give exact
# duplicates, but no nearly parallel inputs, whose angle amplifies rounding errors.
IMAGES = arrays(np.float64, st.integers(5, 8).map(lambda n: (n, 4, 4, 1)), elements=st.integers(-4, 4))


@pytest.mark.parametrize("network", NETWORKS)
@SEEDED
@given(x=IMAGES)
def test_kernel_is_symmetric_and_positive_semidefinite(network, x):
    # With x2=None the kernel would be symmetric by construction.
    kernel = analytic_ntk(NETWORKS[network], x, x)
    assert_close(kernel.T, kernel, 1e-10)
    assert np.linalg.eigvalsh(kernel).min() >= -1e-10 * kernel.max()


@pytest.mark.parametrize("network", NETWORKS)
@SEEDED
@given(x=IMAGES, block_size=st.integers(1, 3), passes_x2=st.booleans())
def test_kernel_is_independent_of_block_size(network, x, block_size, passes_x2):
    actual = analytic_ntk(NETWORKS[network], x, x if passes_x2 else None, block_size=block_size)
    assert_close(actual, analytic_ntk(NETWORKS[network], x, x), 1e-10)
