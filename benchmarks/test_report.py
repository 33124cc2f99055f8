"""Time and size of the leaderboard."""

import subprocess
import sys

import pytest
from report.synthetic import make_suite

from fsbench.records.storage import compute_digest
from fsbench.report.site import write_leaderboard

# Runs in a new process, so that the measured time includes the imports.
BUILD_SCRIPT = """
import sys
from pathlib import Path
from fsbench.records import read_runs
from fsbench.report.site import write_leaderboard
write_leaderboard(read_runs([Path(sys.argv[1])]), Path(sys.argv[2]))
"""


@pytest.mark.parametrize(("task_count", "seed_count"), [(10, 100), (25, 40)])
def test_ten_thousand_records_build_in_fifteen_seconds(benchmark, tmp_path, task_count, seed_count):
    records = make_suite(task_count, seed_count)
    assert len(records) == 10_000
    (tmp_path / "runs").mkdir()
    for record in records:
        name = f"{record.method}-seed{record.seed}-{compute_digest(record.key)}.json"
        (tmp_path / "runs" / name).write_text(record.model_dump_json(indent=1))

    command = [sys.executable, "-c", BUILD_SCRIPT, tmp_path, tmp_path / "site"]
    benchmark.pedantic(subprocess.check_call, (command,), rounds=1)
    assert benchmark.stats["min"] < 15


def test_a_published_leaderboard_fits_in_three_megabytes(benchmark, tmp_path):
    benchmark.pedantic(write_leaderboard, (make_suite(task_count=12, seed_count=10), tmp_path), rounds=1)
    byte_count = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    benchmark.extra_info["bytes"] = byte_count
    print(f"{byte_count / 1e6:.2f} MB")
    assert byte_count < 3e6
