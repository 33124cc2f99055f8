"""Properties of the empirical kernel for generated parameters, inputs and memory limits, in float64."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from kernels.explicit_jacobian import FORMS, assert_close, run_compiled, sample_normal, sample_uniform_like

from fsbench.kernels.empirical.kernel import empirical_ntk

SEEDED = settings(derandomize=True, database=None, deadline=None)
MODEL = nn.Sequential([nn.Conv(4, (3,)), nn.relu, lambda x: x.reshape(len(x), -1), nn.Dense(3)])
# A fixed shape, so that each form compiles once. Hypothesis also generates zero and duplicate examples.
INPUT_SHAPE = (5, 6, 2)
INPUTS = arrays(np.float64, INPUT_SHAPE, elements=st.floats(-10, 10))
VARIABLE_SHAPES = jax.eval_shape(lambda: MODEL.init(jax.random.key(0), np.zeros(INPUT_SHAPE)))


@pytest.mark.parametrize("form", ["per_class", "full", "trace"])
@settings(SEEDED, max_examples=25)
@given(x=INPUTS, seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_kernel_is_symmetric_and_positive_semidefinite(form, x, seed):
    with jax.enable_x64():
        kernel = np.asarray(empirical_ntk(MODEL, sample_uniform_like(VARIABLE_SHAPES, seed), x, form))
    matrices = kernel.reshape(np.prod(kernel.shape[:2]), -1) if form == "full" else kernel
    assert_close(matrices.mT, matrices)
    assert np.linalg.eigvalsh(matrices).min() >= -1e-11 * matrices.max()


@pytest.mark.parametrize("form", FORMS)
@settings(SEEDED, max_examples=2)
# Each value compiles a new program. The kernel fits in one block only above this range.
@given(max_bytes=st.integers(20_000, 40_000))
def test_kernel_is_independent_of_max_bytes(form, max_bytes):
    variables, x = sample_uniform_like(VARIABLE_SHAPES), sample_normal(*INPUT_SHAPE)
    with jax.enable_x64():
        actual = run_compiled(partial(empirical_ntk, MODEL, outputs=form, max_bytes=max_bytes), variables, x)
        assert_close(actual, empirical_ntk(MODEL, variables, x, form))
