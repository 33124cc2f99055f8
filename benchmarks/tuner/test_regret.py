"""The tuner's regret against other searches, replayed on the stored grids."""

import pytest
from replay import measure_regrets


@pytest.fixture(scope="module")
def regrets():
    return measure_regrets(100, ["fsbench", "0.2.0", "Random", "TPE"]).mean()


@pytest.mark.parametrize("search", ["0.2.0", "Random", "TPE"])
def test_at_most_half_the_regret(regrets, search, benchmark, report_result):
    ratio = benchmark.pedantic(lambda: regrets["fsbench"] / regrets[search])
    report_result(f"{regrets['fsbench']:.2f} points against {regrets[search]:.2f}, {ratio:.2f}×")
    assert ratio <= 0.5
