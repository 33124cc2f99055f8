"""Fixtures for timing. Compared functions are called alternately, so that a change in load affects both equally."""

import functools
import os
import subprocess
import sys
import time

import pytest

from fsbench.execution.options import Selection
from fsbench.execution.pairs import build_pairs
from fsbench.plugins.registry import Registry
from fsbench.training.splits import load_final_split

RESULT_LINES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session")
def build_run():
    """`build_run(method, task, *overrides)` returns the method under its default settings, the task and its data."""
    get_cached_split = functools.cache(load_final_split)

    def build_arguments(method, task, *overrides):
        (pair,), _ = build_pairs(Registry(), Selection(methods=method, tasks=task, settings=overrides))
        return pair.build_method({}), pair.task, get_cached_split(pair.task)

    return build_arguments


@pytest.fixture
def run_command(tmp_path):
    """A function that runs a command line, with an empty directory and compilation cache, and returns its stdout."""
    cache_variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def run_process(line, program=("-m", "fsbench")):
        arguments = [sys.executable, *program, *line.split()]
        return subprocess.run(
            arguments, cwd=tmp_path, env=os.environ | cache_variables, capture_output=True, check=True
        ).stdout

    return run_process


@pytest.fixture
def report_result(benchmark, request):
    """`report_result(text)` adds a line to the terminal summary and to the benchmark's saved data."""

    def add_line(text):
        benchmark.extra_info["summary"] = text
        request.config.stash.setdefault(RESULT_LINES, []).append(f"{request.node.name}: {text}")

    return add_line


@pytest.fixture
def measure_ratio(benchmark, report_result):
    """`measure_ratio(candidate, reference, rounds)` returns the ratio of their minimum times, after compiling."""

    def compare_times(candidate, reference, rounds):
        seconds = []

        def time_reference():
            start_time = time.perf_counter()
            reference()
            seconds.append(time.perf_counter() - start_time)

        candidate(), reference()
        benchmark.pedantic(candidate, setup=time_reference, rounds=rounds)
        min_seconds = benchmark.stats["min"]
        report_result(f"{min_seconds:.3f} s against {min(seconds):.3f} s, {min_seconds / min(seconds):.2f}×")
        return min_seconds / min(seconds)

    return compare_times


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("measurements")
    for line in config.stash.get(RESULT_LINES, []):
        terminalreporter.line(line)
