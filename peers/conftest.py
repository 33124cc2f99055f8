"""Fixtures for comparisons with other libraries, which run in pinned environments of their own."""

from collections.abc import Callable

import pytest
from exchange import Arrays, call_peer

TIMINGS = pytest.StashKey[list[tuple[str, float, float]]]()


@pytest.fixture(scope="session")
def run_peer() -> Callable[..., Arrays]:
    """`run_peer(script, **arrays)` runs peers/`script` in a pinned environment: see `exchange.call_peer`."""
    return call_peer


@pytest.fixture(scope="session")
def report_timing(pytestconfig: pytest.Config) -> Callable[[str, float, float], float]:
    """`report_timing(case, fsbench_seconds, peer_seconds)` adds a summary row and returns the speed-up."""

    def add_timing(case: str, fsbench_seconds: float, peer_seconds: float) -> float:
        pytestconfig.stash.setdefault(TIMINGS, []).append((case, float(fsbench_seconds), float(peer_seconds)))
        return float(peer_seconds / fsbench_seconds)

    return add_timing


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    timings = config.stash.get(TIMINGS, [])
    if not timings:
        return
    width = max(len(case) for case, _, _ in timings)
    terminalreporter.section("timings")
    terminalreporter.line(f"{'':{width}}  {'fsbench':>13}  {'peer':>15}  {'speed-up':>8}")
    for case, fsbench_seconds, peer_seconds in timings:
        times = f"{fsbench_seconds * 1e3:10.2f} ms  {peer_seconds * 1e3:12.2f} ms"
        terminalreporter.line(f"{case:{width}}  {times}  {peer_seconds / fsbench_seconds:7.1f}×")
