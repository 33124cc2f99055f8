"""The empirical kernel against stored values from neural-tangents."""

import numpy as np
import pytest
from kernels.explicit_jacobian import FORMS, assert_close, run_compiled
from make_empirical_reference import NETWORKS, REFERENCE, make_variables_and_inputs

from fsbench.kernels.empirical.kernel import empirical_ntk


@pytest.mark.parametrize("network", NETWORKS)
def test_agrees_with_neural_tangents(network):
    def compute_kernels(variables, x):
        return {form: empirical_ntk(NETWORKS[network], variables, x, form) for form in FORMS}

    with np.load(REFERENCE) as stored:
        expected = {form: stored[f"{network}/{form}"] for form in FORMS}
    assert_close(run_compiled(compute_kernels, *make_variables_and_inputs(network)), expected, 1e-5)
