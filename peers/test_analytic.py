"""fsbench's analytic kernels against neural-tangents' stax: the same values, at least twice as fast."""

import numpy as np
import pytest
from analytic_cases import VALUE_CASES, Case, make_images, serialize_cases
from exchange import measure_min_seconds

from fsbench import analytic
from fsbench.kernels.analytic import Conv, Dense, Erf, Flatten, Gelu, GlobalAvgPool, Relu, convnet, lenet, mlp

# neural-tangents is timed in float32, its faster precision, at its fastest batch size. fsbench uses float64.
SPEED_CASES = {
    "MLP": Case(mlp(), make_images(2048).astype(np.float32), batch_sizes=(0, 512), repeats=10),
    "MLP's NNGP": Case(mlp(), make_images(2048).astype(np.float32), batch_sizes=(0, 512), kernel="nngp"),
    "Erf and GELU": Case(
        (Flatten(), Dense(), Erf(), Dense(), Gelu(), Dense()),
        make_images(2048).astype(np.float32),
        batch_sizes=(0, 512),
    ),
    "global pooling": Case(
        (Conv(3), Relu(), Conv(3), Relu(), GlobalAvgPool(), Dense()),
        make_images(16, (16, 16, 3)).astype(np.float32),
        batch_sizes=(0, 2, 4),
        repeats=2,
    ),
    "convnet": Case(convnet(), make_images(128).astype(np.float32), batch_sizes=(0, 16, 32)),
    "LeNet": Case(lenet(), make_images(4).astype(np.float32), batch_sizes=(0, 1), repeats=2),
}


def compute_kernel(case):
    return getattr(analytic, f"analytic_{case.kernel}")(case.layers, case.x1, case.x2)


def run_peer_cases(run_peer, cases):
    outputs = run_peer("analytic_peer.py", **serialize_cases(list(cases.values())))
    return {name: outputs[f"result_{index}"] for index, name in enumerate(cases)}


@pytest.fixture(scope="module")
def peer_kernels(run_peer):
    return run_peer_cases(run_peer, VALUE_CASES)


@pytest.fixture(scope="module")
def peer_seconds(run_peer):
    return run_peer_cases(run_peer, SPEED_CASES)


@pytest.mark.parametrize("name", VALUE_CASES)
def test_every_entry_agrees(name, peer_kernels):
    np.testing.assert_allclose(compute_kernel(VALUE_CASES[name]), peer_kernels[name], rtol=1e-5)


@pytest.mark.parametrize("name", SPEED_CASES)
def test_twice_as_fast(name, peer_seconds, report_timing):
    case = SPEED_CASES[name]
    seconds = measure_min_seconds(lambda: compute_kernel(case), case.repeats)
    assert report_timing(f"analytic, {name}, {len(case.x1)} inputs", seconds, peer_seconds[name]) >= 2
