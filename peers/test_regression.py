"""`kernel_regression` against neural-tangents' `gradient_descent_mse_ensemble`."""

import numpy as np
import pytest

from fsbench import analytic_nngp, analytic_ntk, kernel_regression
from fsbench.kernels.analytic import Dense, Erf

RNG = np.random.default_rng(0)
X, Y, X_TEST = (RNG.normal(size=shape) for shape in ((30, 5), (30, 3), (8, 5)))
LAYERS, RIDGE, TIMES = (Dense(), Erf(), Dense()), 1e-3, [1.0, 100.0, 1e4]


@pytest.fixture(scope="module")
def peer_predictions(run_peer):
    return run_peer("nt_regression.py", x=X, y=Y, x_test=X_TEST, ridge=RIDGE, times=TIMES)


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
@pytest.mark.parametrize(("label", "time"), [("finite", TIMES), ("infinite", None)])
def test_mean_and_covariance_agree(kernel, label, time, peer_predictions):
    nngp, ntk = ((fn(LAYERS, X), fn(LAYERS, X_TEST, X)) for fn in (analytic_nngp, analytic_ntk))
    kernels, options = (ntk, {"nngp": nngp}) if kernel == "ntk" else (nngp, {})
    prior = analytic_nngp(LAYERS, X_TEST)
    posterior = kernel_regression(*kernels, Y, RIDGE, time=time, test_test_kernel=prior, **options)
    for name in ("mean", "covariance"):
        np.testing.assert_allclose(
            getattr(posterior, name), peer_predictions[f"{kernel}_{label}_{name}"], rtol=1e-5
        )
