"""The built wheel and the example plugin package, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_its_data_and_finds_an_installed_plugin_package(tmp_path):
    source_directory, install_directory = tmp_path / "source_directory", tmp_path / "installed"
    for name in ("fsbench", "methods", "tasks", "studies", "leaderboard", "examples"):
        shutil.copytree(ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    offline_options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--quiet"]
    packages = [source_directory, source_directory / "examples" / "fsbench-confidence"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline_options, "--target", install_directory, *packages],
        check=True,
    )
    assert not {"methods", "tasks"} & {path.name for path in install_directory.iterdir()}
    for source, target in (
        ("fsbench", "fsbench"),
        ("methods", "fsbench_methods"),
        ("leaderboard/runs", "fsbench_published/runs"),
    ):
        files = [
            path.relative_to(source_directory / source) for path in (source_directory / source).rglob("*.*")
        ]
        assert files and [file for file in files if not (install_directory / target / file).exists()] == []
    for name in ("probes.json", "catalog.json", "studies/norm.png"):
        assert (install_directory / "fsbench_published" / name).exists()

    script = "import fsbench.cli as cli, sys; assert 'installed' in cli.__file__; cli.main()"
    line = "run --method confidence,none --task turning_moons,digits --json"
    environment = os.environ | {"PYTHONPATH": str(install_directory)}
    result = subprocess.run(
        [sys.executable, "-c", script, *line.split()], cwd=tmp_path, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    runs = {(run["method"], run["task"]): run for run in json.loads(result.stdout)}
    assert runs["confidence", "turning_moons"]["metrics"]["accuracy"] > 0.7
    assert runs["none", "digits"]["settings_source"] == "shipped tuning"
