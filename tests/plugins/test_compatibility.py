"""The plugins in the manual of release 0.2.0 still run. The copies in `manual_0_2_0/` are never edited."""

import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

MANUAL_DIRECTORY = Path(__file__).with_name("manual_0_2_0")


@pytest.fixture(autouse=True)
def copy_plugins(tmp_path):
    shutil.copytree(MANUAL_DIRECTORY, tmp_path, dirs_exist_ok=True)


def assert_penalized_run(fsbench, options):
    result = fsbench(f"run {options} --set task.epochs=1 --json")
    assert result.exit_code == 0, result.stderr
    (record,) = result.json
    assert record["training"]["stages"][-1]["last_penalty"] != 0
    return record


def test_the_templates_run(fsbench):
    plugins = "--plugin template_method.py --plugin template_task.py"
    assert_penalized_run(fsbench, f"{plugins} --method template_method --task template_task")


def test_the_method_with_a_memory_runs(fsbench):
    record = assert_penalized_run(fsbench, "--plugin distil.py --method distil --task split_digits")
    assert record["stored"]["examples"] == 5 * record["settings"]["task"]["memory_size"]


def test_the_tutorials_script_and_suite_run(fsbench):
    runs = runpy.run_path("tutorial_script.py")["runs"]
    assert list(runs["method"]) == ["none"] * 3 + ["smoothing"] * 3
    assert runs["accuracy"].min() > 0.5
    assert "smoothing on digits" in fsbench("suite smoothing.toml --dry-run").stdout


def test_the_example_package_runs_through_its_entry_points(fsbench, monkeypatch):
    package_directory = Path("fsbench-confidence").resolve()
    groups = tomllib.loads((package_directory / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items()]
    metadata_directory = package_directory / "fsbench_confidence-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(package_directory)
    assert_penalized_run(fsbench, "--method confidence --task turning_moons")
