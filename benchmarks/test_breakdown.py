"""The time of a run by part, and how it scales. Each run is a new process, under the shipped settings."""

import json
import os
import shutil
from pathlib import Path

import pytest

CONTINUAL = ["none", "ewc", "si", "replay", "function_l2", "ntk", "fromp", "frcl", "vcl", "sfsvi"]
SUPERVISED = ["none", "map", "dropout", "function_l2", "ntk", "jacobian", "adversarial", "grad_l2"]
WITH_CONTEXT = {"replay", "function_l2", "ntk", "sfsvi", "jacobian", "adversarial"}
# The allowance for timing noise, so that an exactly linear cost passes.
NOISE_FACTOR = 1.5
METHODS_BY_TASK = {
    "split_mnist": CONTINUAL,
    "mnist_1000": [*SUPERVISED, "kernel_ntk"],
    "scop_astral_reduced": SUPERVISED,
    "reduced_cifar10": SUPERVISED,
}


@pytest.fixture
def measure_parts(run_command, tmp_path):
    """A function that runs breakdown.py on its arguments. Only compilations are cached between calls."""

    def run_breakdown(*arguments):
        shutil.rmtree(tmp_path / "results", ignore_errors=True)
        stdout = run_command(" ".join(map(str, arguments)), [Path(__file__).with_name("breakdown.py")])
        return json.loads(stdout.splitlines()[-1])

    return run_breakdown


def format_parts(parts):
    return f"{sum(parts.values()):.1f} s (" + ", ".join(f"{part} {s:.1f}" for part, s in parts.items()) + ")"


def sum_compute_seconds(parts):
    return parts["training"] + parts["evaluation"] + parts["boundaries"]


@pytest.mark.parametrize(
    ("task", "method"), [(task, name) for task in METHODS_BY_TASK for name in METHODS_BY_TASK[task]]
)
def test_cold_command_and_warm_api(measure_parts, benchmark, report_result, tmp_path, task, method):
    overrides = []
    if task.startswith("scop"):
        if not (paths := sorted(Path(os.environ.get("FSBENCH_DATA", "")).glob("scop/astral*"))):
            pytest.skip("needs an ASTRAL FASTA file as scop/astral* in FSBENCH_DATA")
        overrides = [f"task.fasta={Path(shutil.copy(paths[0], tmp_path)).name}"]
    cold = benchmark.pedantic(measure_parts, ["cli", method, task, 1, *overrides])
    warm = measure_parts("api", method, task, 1, *overrides)
    report_result(f"cold {format_parts(cold)}; warm {format_parts(warm)}")
    assert warm["compilation"] < cold["compilation"]


@pytest.mark.parametrize("method", CONTINUAL)
def test_ten_times_the_size_of_a_continual_run(measure_parts, benchmark, report_result, method):
    """The baseline is three stages of permuted digits."""
    scaled_arguments = {
        "seeds": ["short_permuted_digits", 10],
        "stages": ["long_permuted_digits", 1],
        "memory": ["short_permuted_digits", 1, "task.memory_size=400"],
    }
    if method in WITH_CONTEXT:
        scaled_arguments["context"] = [*scaled_arguments["memory"], "method.context_size=400"]
    baseline = benchmark.pedantic(measure_parts, ["cli", method, "short_permuted_digits", 1])
    scaled = {
        dimension: measure_parts("cli", method, *arguments)
        for dimension, arguments in scaled_arguments.items()
    }
    report_result(
        "; ".join(
            f"{dimension} {format_parts(parts)}"
            for dimension, parts in ({"baseline": baseline} | scaled).items()
        )
    )
    assert sum_compute_seconds(scaled["seeds"]) <= NOISE_FACTOR * 10 * sum_compute_seconds(baseline)


@pytest.mark.parametrize("method", [name for name in SUPERVISED if name in WITH_CONTEXT])
def test_ten_times_the_context_on_lenet(measure_parts, benchmark, report_result, method):
    """64 steps."""
    arguments = ["cli", method, "mnist_1000", 1, "task.epochs=8"]
    baseline, scaled = (
        benchmark.pedantic(measure_parts, arguments),
        measure_parts(*arguments, "method.context_size=100"),
    )
    report_result(f"baseline {format_parts(baseline)}; context {format_parts(scaled)}")
    # A kernel has an entry for each pair of points.
    assert scaled["training"] <= NOISE_FACTOR * (100 if method == "ntk" else 10) * baseline["training"]
