"""`fsbench new`."""

from pathlib import Path

import pytest


@pytest.mark.slow
def test_new_files_pass_the_checks_and_run_unedited(fsbench):
    for kind, name in (("method", "method"), ("task", "my_data")):
        assert fsbench(f"new {kind} {name}").exit_code == 0
        result = fsbench(f"check {name}.py")
        assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "All checks passed")
    (record,) = fsbench(
        "run --plugin method.py --plugin my_data.py --method method --task my_data --json"
    ).json
    assert record["metrics"]["accuracy"] > 0.7


def test_new_never_overwrites_and_rejects_invalid_names(fsbench):
    Path("mine.py").write_text("existing content")
    fsbench("new method mine").assert_input_error("already exists")
    fsbench("new method ntk").assert_input_error("already in use")
    fsbench("new method ../mine").assert_input_error("starting with a letter, got '../mine'")
    assert Path("mine.py").read_text() == "existing content"
