"""The engine's code hash changes with exactly the modules that can change a result."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import fsbench
from fsbench.records import provenance
from fsbench.records.provenance import compute_engine_hash

PACKAGE_DIRECTORY = Path(fsbench.__file__).parent
#: It only times training steps, and no run imports it.
PROFILING_MODULE = Path("training/profiling.py")
#: The function is cached by `root`, and these tests edit the files under one root.
compute_uncached_hash = compute_engine_hash.__wrapped__


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "fsbench", ignore=shutil.ignore_patterns("__pycache__")
    )


def find_hashed_modules(root, pattern):
    """Edit each module that matches `pattern`. Return whether that changes the hash, by relative path."""
    original_hash, is_hashed = compute_uncached_hash(root), {}
    for path in root.glob(pattern):
        source = path.read_bytes()
        path.write_bytes(source + b"\nADDED_CONSTANT = 1\n")
        is_hashed[path.relative_to(root)] = compute_uncached_hash(root) != original_hash
        path.write_bytes(source)
    assert is_hashed, f"no module matches {pattern}"
    return is_hashed


def test_the_default_root_is_the_whole_package_wherever_it_is_installed(root):
    assert compute_engine_hash(root) == compute_engine_hash()


@pytest.mark.parametrize(
    "pattern",
    [
        "training/**/*.py",
        "interface/**/*.py",
        "kernels/**/*.py",
        "tuning/**/*.py",
        "utils/rng.py",
        "execution/runner.py",
    ],
)
def test_editing_a_module_that_computes_results_changes_the_hash(root, pattern):
    is_hashed = find_hashed_modules(root, pattern)
    assert {path for path in is_hashed if not is_hashed[path]} <= {PROFILING_MODULE}


@pytest.mark.parametrize("pattern", ["report/**/*.py", "cli.py"])
def test_editing_a_module_that_presents_results_keeps_the_hash(root, pattern):
    assert not any(find_hashed_modules(root, pattern).values())


def test_adding_a_module_changes_the_hash(root):
    (root / "training" / "added.py").write_text("ADDED_CONSTANT = 1\n")
    assert compute_engine_hash(root) != compute_engine_hash()


@pytest.mark.parametrize(("visible", "is_reported"), [("0", True), ("", False)])
def test_a_gpu_that_jax_cannot_use_is_reported(visible, is_reported, tmp_path, monkeypatch):
    cpu = provenance.get_device().model_copy(update={"platform": "cpu"})
    monkeypatch.setattr(provenance, "get_device", lambda: cpu)
    monkeypatch.setattr(provenance, "_NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(
        provenance, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": None}))
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ("cuda12" in provenance.format_device()) == is_reported
