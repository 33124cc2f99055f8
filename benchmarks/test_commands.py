"""Whole commands, each in a new process. They need MNIST."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

PEAK_MEMORY_SCRIPT = """
import atexit
from fsbench import cli
from fsbench.training import profiling

atexit.register(lambda: print(profiling.get_peak_memory_bytes()))
cli.main()
"""


def test_help_takes_0_4_s(run_command, benchmark, report_result):
    benchmark.pedantic(run_command, ["--help"], rounds=5)
    report_result(f"{benchmark.stats['median']:.2f} s")
    assert benchmark.stats["median"] <= 0.4


@pytest.mark.parametrize("seeds", [1, 3])
def test_ntk_on_split_mnist_takes_8_s_a_seed(run_command, benchmark, report_result, seeds):
    benchmark.pedantic(run_command, [f"run --method ntk --task split_mnist --seeds {seeds}"])
    report_result(f"{benchmark.stats['min'] / seeds:.1f} s a seed")
    assert benchmark.stats["min"] <= 8 * seeds


@pytest.mark.parametrize("task", ["split_digits", "split_mnist"])
def test_a_cached_command_takes_2_s(run_command, benchmark, report_result, task):
    benchmark.pedantic(
        run_command, [f"run --method ntk --task {task} --set task.epochs=1"], warmup_rounds=1, rounds=3
    )
    report_result(f"{benchmark.stats['median']:.2f} s")
    assert benchmark.stats["median"] <= 2


def test_all_methods_on_a_csv_of_1000_rows_take_5_minutes(run_command, benchmark, report_result, tmp_path):
    rng = np.random.default_rng(0)
    table = (
        pd.DataFrame(rng.normal(size=(1000, 12)).round(3))
        .add_prefix("x")
        .assign(site=rng.choice([*"abcd"], 1000))
    )
    table["outcome"] = table["x0"] * table["x1"] + (table["site"] == "a") + rng.normal(size=1000) > 0
    table.to_csv(tmp_path / "patients.csv", index=False)
    lines = [f"{command} --method all --task file:patients.csv" for command in ("tune", "run")]
    benchmark.pedantic(lambda: list(map(run_command, lines)))
    report_result(f"{benchmark.stats['min']:.0f} s")
    assert benchmark.stats["min"] <= 300


def test_permuted_mnist_stays_under_1_5_gb_for_any_stage_count(
    run_command, benchmark, report_result, tmp_path
):
    shutil.copy(Path(__file__).with_name("resized_tasks.py"), tmp_path)

    def measure_peak_bytes(task):
        shutil.rmtree(tmp_path / "compiled", ignore_errors=True)
        line = f"run --method ntk --plugin resized_tasks.py --set task.epochs=1 --task {task}"
        return int(run_command(line, ("-c", PEAK_MEMORY_SCRIPT)).split()[-1])

    bytes_10_stages, bytes_30_stages = (
        benchmark.pedantic(measure_peak_bytes, ["permuted_mnist"]),
        measure_peak_bytes("long_permuted_mnist"),
    )
    report_result(f"{bytes_10_stages / 1e9:.2f} GB for 10 stages, {bytes_30_stages / 1e9:.2f} GB for 30")
    assert bytes_10_stages < 1.5e9
    # The 20 further coresets and their kernels' factors are 25 MB; a stage's data would be 47 MB each.
    assert bytes_30_stages - bytes_10_stages < 0.25e9
