"""Whole commands against release 0.2.0, with nothing cached. FSBENCH_RELEASE_PYTHON names a Python that has it."""

import os
import subprocess
import sys
import tempfile
import time

import pytest

METHODS = "none,map,dropout,function_l2,ntk,kernel_ntk,ewc,si,vcl,fromp,frcl,replay,sfsvi,jacobian,grad_l2,adversarial"
# Below four trials there are no reruns, so both releases make the same number of runs.
LEADERBOARD = ["tune --trials 2 --method {methods} --task {task}", "run --method {methods} --task {task}"]


def measure_seconds(python, lines):
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"XDG_CACHE_HOME": f"{directory}/cache"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        start_time = time.perf_counter()
        for line in lines:
            command = [python, "-m", "fsbench", *line.split()]
            subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)
        return time.perf_counter() - start_time


@pytest.mark.parametrize(
    ("lines", "min_speedup"),
    [
        pytest.param(["run --method ntk --task mnist_300"], 1.5, id="cold-ntk"),
        pytest.param(["run --method sfsvi --task split_mnist"], 1.5, id="cold-sfsvi"),
        pytest.param(["run --method vcl --task split_mnist"], 1.5, id="cold-vcl"),
        *(
            pytest.param(
                [line.format(methods=METHODS, task=task) for line in LEADERBOARD], 2, id=f"leaderboard-{task}"
            )
            for task in ("mnist_300", "split_mnist")
        ),
    ],
)
def test_faster_than_the_release(lines, min_speedup, benchmark, report_result):
    if not (release_python := os.environ.get("FSBENCH_RELEASE_PYTHON")):
        pytest.skip("needs FSBENCH_RELEASE_PYTHON, which `tox -e bench` sets")
    release_seconds = measure_seconds(release_python, lines)
    seconds = benchmark.pedantic(measure_seconds, [sys.executable, lines])
    report_result(f"{seconds:.1f} s against {release_seconds:.1f} s, {release_seconds / seconds:.2f}× faster")
    assert release_seconds / seconds >= min_speedup
