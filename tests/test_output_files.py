"""No command overwrites a file that fsbench did not write, and a write error names the file."""

import errno
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from file_helpers import read_tree
from report.synthetic import make_runs

import fsbench as api
from fsbench import InputError, Study
from fsbench.records.storage import write_record
from fsbench.report.site import MANIFEST_NAME, require_site_writable, write_leaderboard
from fsbench.utils.errors import WriteError
from fsbench.utils.filesystem import write_text
from fsbench.utils.manifest import Manifest
from fsbench.workflows.study import ConfiguredStudy, execute_study, is_study_stored

PUBLISHED = Path(__file__).parents[1] / "leaderboard"
SUITE = 'plugins = ["toys.py"]\nmethods = ["none"]\ntasks = ["blobs"]\nseeds = 1\ntrials = 0\n'
EXPORT = "tune --plugin toys.py --method map --task blobs --export tuned"
EXPORTED_PATH = Path("tuned/blobs/map.json")


@dataclass(frozen=True, kw_only=True)
class Clock(Study):
    """Its data is the content of the file `reading`, so it differs between runs with equal settings."""

    label: str = ""

    def measure(self, output_directory):
        return pd.DataFrame({"value": [int(Path("reading").read_text())]})

    def draw(self, data, figure):
        figure.suptitle(str(1 // data["value"].item()))


def run_clock_study(value):
    Path("reading").write_text(str(value))
    execute_study(ConfiguredStudy("clock", Clock()), Path("results"))


def store_runs(*tasks, score=0.5):
    shutil.rmtree("results", ignore_errors=True)
    for run in (run for task in tasks for run in make_runs("none", [score], task=task)):
        write_record(Path(f"results/runs/{run.task}/none-seed0-{run.key}.json"), run)


def write_user_files(directory, names):
    for name in names:
        write_text(Path(directory, name), "mine")


def fill_disk_after(monkeypatch, write_count):
    """Make every file write after the first `write_count` fail."""
    remaining = iter(range(write_count))

    def fsync(descriptor):
        if next(remaining, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_site_is_refused_over_the_users_files(fsbench):
    store_runs("a")
    names = ["figures/a-cost.pdf", "index.html", "leaderboard.csv", "leaderboard.tex", "tasks/a.html"]
    write_user_files("site", [*names, "README.md"])
    before = read_tree(".")
    fsbench("leaderboard results").assert_input_error(f"overwrite {', '.join(names)} in site:", "0.2.0")
    with pytest.raises(InputError, match="refusing to overwrite"):
        api.leaderboard("results", out="site")
    assert read_tree(".") == before


def test_a_rebuild_replaces_and_removes_only_unedited_pages(fsbench):
    store_runs("kept", "dropped")
    assert fsbench("leaderboard results").exit_code == 0
    user_files = {"figures/dropped-cost.pdf": b"mine", "tasks/notes.html": b"mine"}
    write_user_files("site", [*user_files, "leaderboard.md"])
    store_runs("kept", score=0.75)
    before = read_tree("site")
    fsbench("leaderboard results").assert_input_error("overwrite leaderboard.md in site:")
    assert read_tree("site") == before

    Path("site/leaderboard.md").unlink()
    assert fsbench("leaderboard results").exit_code == fsbench("leaderboard results --out new").exit_code == 0
    assert read_tree("site") == read_tree("new") | user_files


def test_the_check_before_training_covers_every_file_of_a_site(tmp_path):
    runs = make_runs("none", [0.5], task="D:1_10", task_settings={"size": 10}, changed={"epochs": 1})
    for size in (20, 30):
        runs += make_runs("none", [0.5], task=f"D:1_{size}", task_settings={"size": size})
    write_leaderboard(runs, tmp_path)
    names = sorted(read_tree(tmp_path).keys() - {MANIFEST_NAME})
    assert "figures/d_1_n-size.pdf" in names
    write_user_files(tmp_path, ["tasks/other.html", "figures/d_1_10-mine.pdf", "figures/context-size.pdf"])
    require_site_writable({run.task for run in runs}, ["none"], tmp_path)
    write_user_files(tmp_path, names)
    with pytest.raises(InputError) as error:
        require_site_writable({run.task for run in runs}, ["none"], tmp_path)
    assert f"overwrite {', '.join(names)} in " in str(error.value)


@pytest.mark.parametrize("name", ["site/index.html", "site/tasks", "results/studies/theorem1.png"])
def test_a_suite_refuses_before_it_trains(fsbench, toys, name):
    Path("suite.toml").write_text(SUITE + 'studies = ["theorem1"]')
    write_user_files(".", [name])
    before = read_tree(".")
    fsbench("suite suite.toml").assert_input_error(f"overwrite {Path(name).name} in {Path(name).parent}:")
    assert read_tree(".") == before


def test_the_published_pages_and_studies_can_be_rebuilt_in_place():
    paths = [*PUBLISHED.glob("[il]*.*"), *PUBLISHED.glob("tasks/*"), *PUBLISHED.glob("figures/*")]
    Manifest(PUBLISHED / MANIFEST_NAME).require_replaceable(str(p.relative_to(PUBLISHED)) for p in paths)
    for path in PUBLISHED.glob("studies/[!.]*.*"):
        Manifest(path.with_name(f".{path.stem}.sha256")).require_replaceable([path.name])


@pytest.mark.parametrize("suffix", ["csv", "png", "pdf", "json"])
def test_a_study_replaces_its_own_files_and_refuses_edited_ones_before_it_measures(fsbench, suffix):
    run_clock_study(1)
    run_clock_study(2)
    assert Path("results/studies/clock.csv").read_text() == "value\n2\n"
    write_user_files("results/studies", [f"clock.{suffix}"])
    before = read_tree("results")
    with pytest.raises(InputError, match=f"overwrite clock.{suffix} in results/studies:"):
        run_clock_study("a value on which measure fails")
    assert read_tree("results") == before


def test_a_study_whose_figure_fails_keeps_its_data_and_no_outdated_figure(fsbench):
    run_clock_study(1)
    assert is_study_stored(ConfiguredStudy("clock", Clock()), Path("results"))
    with pytest.raises(ZeroDivisionError):
        run_clock_study(0)
    files = read_tree("results/studies")
    assert files.keys() == {"clock.csv", ".clock.sha256"} and files["clock.csv"] == b"value\n0\n"
    assert not is_study_stored(ConfiguredStudy("clock", Clock()), Path("results"))


def test_studies_whose_long_settings_differ_at_the_end_have_separate_files():
    studies = [ConfiguredStudy("clock", Clock(label="x" * 200 + end)) for end in "ab"]
    assert len({study.get_path(Path(), ".csv") for study in studies}) == 2


def test_an_export_is_never_replaced_by_another_search(fsbench, toys):
    assert fsbench(f"{EXPORT} --trials 3").exit_code == 0
    exported, source = EXPORTED_PATH.read_bytes(), Path("toys.py").read_text()
    assert len(json.loads(exported)["trials"]) == 3
    assert fsbench(f"{EXPORT} --trials 3 --out repeated").exit_code == 0
    for options in ("--trials 2", "--trials 4", "--trials 3 --seeds 2", "--trials 3 --select nll"):
        result = fsbench(f"{EXPORT} {options} --out refused")
        result.assert_input_error(f"{EXPORTED_PATH} (a search with different {options.split()[-2]})")
    for old, new, differences in (
        ("nn.tanh", "nn.relu", "code"),
        ("points(100,", "points(99,", "code, data"),
    ):
        Path("toys.py").write_text(source.replace(old, new))
        fsbench(f"{EXPORT} --trials 3 --out refused").assert_input_error(f"different {differences})")
    assert EXPORTED_PATH.read_bytes() == exported and not Path("refused").exists()


def test_an_export_keeps_the_users_file_and_an_edited_winner(fsbench, toys):
    write_text(EXPORTED_PATH, '{"mine": 1}')
    fsbench(f"{EXPORT} --trials 1").assert_input_error(f"{EXPORTED_PATH} (not a readable tuning record)")
    assert EXPORTED_PATH.read_text() == '{"mine": 1}' and not Path("results").exists()

    EXPORTED_PATH.unlink()
    (tuning,) = fsbench(f"{EXPORT} --trials 1 --json").json
    tuning["winner"]["strength"] = 0.125
    EXPORTED_PATH.write_text(json.dumps(tuning))
    result = fsbench(f"{EXPORT} --trials 1")
    assert result.exit_code == 2 and "different results" in result.stderr.splitlines()[-1]
    assert json.loads(EXPORTED_PATH.read_text()) == tuning


@pytest.mark.parametrize(
    ("name", "cause"),
    [("directory", "Is a directory"), ("file/a", "Not a directory"), ("a" * 300, "File name too long")],
)
def test_a_write_error_names_the_final_file(tmp_path, name, cause):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(WriteError) as error:
        write_text(tmp_path / name, "text")
    assert str(error.value) == f"cannot write {tmp_path / name}: {cause}"
    assert read_tree(tmp_path) == {"file": b""}


@pytest.mark.parametrize(
    ("line", "write_count", "name"),
    [
        ("new method mine", 0, "mine.py"),
        ("leaderboard results", 1, "site/leaderboard.csv"),
        ("run --method none --task digits --set task.epochs=1", 0, "results/runs/digits/none-seed0-"),
        ("study theorem1 --set widest=8 --set steps=1 --set seeds=1", 2, "steps-1-seeds-1.png"),
    ],
)
def test_a_full_disk_is_reported_with_the_file_and_the_command_can_be_repeated(
    fsbench, line, write_count, name
):
    store_runs("a")
    with pytest.MonkeyPatch.context() as patch:
        fill_disk_after(patch, write_count)
        result = fsbench(line)
    message = result.stderr.splitlines()[-1]
    assert result.exit_code == 2 and name in message
    assert message.startswith("fsbench: cannot write ") and message.endswith(": No space left on device")
    assert not list(Path().rglob("*.part"))
    assert fsbench(line).exit_code == 0
