"""Records of every released format open without loss. The files of a released format are never edited."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from fsbench.records import FORMAT, provenance
from fsbench.records.schema import UNKNOWN_INPUTS
from fsbench.records.storage import read_run, read_tuning

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
FORMATS = range(1, FORMAT + 1)
#: By format: the key, accuracy and NLL of seed 0 of `ntk` on `permuted_digits`, and the winner of its tuning.
EXPECTED_RUNS = {
    1: ("488775f6e2f40be59fdd", 0.9383333333333332, 0.21594315386512414),
    2: ("f487ec3b9e9543f81bbe", 0.9361111111111111, 0.21063002006078402),
}
EXPECTED_WINNERS = {
    1: {"strength": 1.27, "learning_rate": 0.00694},
    2: {"strength": 0.797, "learning_rate": 0.00377},
}
#: The settings that 0.2.0 lacked, with the values under which the methods give its results.
IMPLIED_SETTINGS = {
    "ntk": {"absolute_ridge": 0.0},
    "dropout": {"layers": "all"},
    "kernel_ntk": {"bias_variance": 0.01},
}
#: By `settings_source`: whether the record is `overridden`.
EXPECTED_OVERRIDDEN = dict.fromkeys(
    ["defaults", "own tuning", "shipped tuning", "trial"], False
) | dict.fromkeys(["defaults, then set", "own tuning, then set"], True)


@pytest.fixture(params=FORMATS)
def format_number(request):
    return request.param


@pytest.fixture
def directory(format_number):
    return FORMATS_DIRECTORY / str(format_number)


def assert_no_field_is_lost(path, read_record):
    """Compare as JSON text, in which 1, 1.0 and true differ."""
    expected = json.loads(path.read_bytes()) | {"format": FORMAT}
    if read_record is read_run:
        expected.setdefault("overridden", EXPECTED_OVERRIDDEN[expected["settings_source"]])
    for kind in ("method", "task"):
        if expected[kind] in ("exponential", "failing"):
            expected["code"].setdefault(f"{kind}_inputs", UNKNOWN_INPUTS)
    record = read_record(path)
    implied = IMPLIED_SETTINGS.get(expected["method"], {})
    if read_record is read_run and json.loads(path.read_bytes())["format"] == 1:
        expected["settings"]["method"] |= implied
        if "digits" in expected["task"] or expected["task"].startswith(("split_", "permuted_")):
            is_wide = expected["task"].startswith(("split_mnist", "split_fashion"))
            expected["settings"]["task"]["width"] = 256 if is_wide else 100
    if read_record is read_tuning and "selections" not in expected:
        expected["winner"] |= implied
        expected |= {"final_space": expected["space"], "trial_budget": len(expected["trials"])}
        best = min(expected["trials"], key=lambda trial: trial.get("nll", 1e9))
        assert record.select("nll").winner == best["settings"] | expected["pinned"] | implied
        assert record.select(record.rule) == record
        expected |= {"rerun_seeds": [], "folds": 1, "selections": record.model_dump()["selections"]}
    assert json.dumps(record.model_dump(), sort_keys=True) == json.dumps(expected, sort_keys=True), path
    assert record.model_extra == {}, f"{path} has fields that the schema does not declare"


def test_every_format_has_a_directory():
    assert {int(path.name) for path in FORMATS_DIRECTORY.iterdir()} == set(FORMATS)


@pytest.mark.parametrize(
    ("kind", "read_record"), [("runs", read_run), ("trials", read_run), ("tuning", read_tuning)]
)
def test_no_field_of_a_sample_is_lost(directory, kind, read_record):
    paths = list(directory.rglob(f"{kind}/*/*.json"))
    assert paths
    for path in paths:
        assert_no_field_is_lost(path, read_record)


@pytest.mark.parametrize(
    ("prefix", "read_record", "expected_count"),
    [("leaderboard/runs/", read_run, 720), ("methods/tuned/", read_tuning, 107)],
)
def test_no_field_of_a_record_published_in_format_1_is_lost(tmp_path, prefix, read_record, expected_count):
    record_count = 0
    with tarfile.open(FORMATS_DIRECTORY / "1" / "published.tar.xz") as archive:
        for member in archive:
            if member.isfile() and member.name.startswith(prefix):
                path = tmp_path / member.name.replace("/", "-")
                path.write_bytes(content := archive.extractfile(member).read())
                assert json.loads(content)["format"] == 1
                assert_no_field_is_lost(path, read_record)
                record_count += 1
    assert record_count == expected_count


def test_a_run_has_its_stored_values(directory, format_number):
    (run,) = map(read_run, directory.glob("runs/permuted_digits/ntk-seed0-*.json"))
    assert (run.key, run.metrics["accuracy"], run.metrics["nll"]) == EXPECTED_RUNS[format_number]
    assert (run.format, run.method, run.seed, run.status, run.overridden) == (FORMAT, "ntk", 0, "ok", False)
    assert (
        IMPLIED_SETTINGS["ntk"] | run.settings.method
        == IMPLIED_SETTINGS["ntk"]
        | {"context_size": 40, "kernel": "per_class", "ridge": 1e-4}
        | EXPECTED_WINNERS[format_number]
    )
    assert (run.protocol.stages, run.training.steps, run.stored.examples) == (5, 2250, 200)
    assert run.tuning.history[0] == (1.0, 0.9375)


def test_unfinished_and_overridden_runs_have_their_stored_values(directory):
    runs = {
        (run.status, run.settings_source): run
        for run in map(read_run, directory.glob("variants/runs/*/*.json"))
    }
    assert {key: (run.overridden, run.tuning is not None) for key, run in runs.items()} == {
        ("ok", "defaults"): (False, False),
        ("failed", "defaults"): (False, False),
        ("diverged", "defaults, then set"): (True, False),
        ("ok", "own tuning, then set"): (True, True),
    }
    failed, diverged = runs["failed", "defaults"], runs["diverged", "defaults, then set"]
    assert "missing_attribute" in failed.error and failed.traceback.startswith("Traceback")
    assert (diverged.metrics, diverged.error) == ({}, "the penalty is not finite at step 1 of stage 1")


def test_a_tuning_has_its_stored_values(directory):
    (tuning,) = map(read_tuning, directory.glob("variants/tuning/*/*.json"))
    assert tuning.space == {"strength": {"low": 0.01, "high": 1e6}, "power": {"options": [2, 4]}}
    assert (tuning.pinned, tuning.changed) == ({"learning_rate": 0.01}, {"epochs": 1})
    assert tuning.winner == {"strength": 0.0101, "power": 2, "learning_rate": 0.01}
    assert [trial.status for trial in tuning.trials] == ["ok", "diverged", "ok", "ok"]
    assert [set(trial.metrics) for trial in tuning.trials[:2]] == [{"accuracy", "nll"}, set()]
    summaries = [run.tuning for run in map(read_run, directory.glob("variants/runs/*/*.json")) if run.tuning]
    (summary,) = summaries
    assert summary.model_dump().items() <= tuning.summarize().model_dump().items()


def test_the_commands_read_every_format(directory, format_number, fsbench, monkeypatch):
    monkeypatch.setattr(provenance, "_get_version", lambda package: "a later release")
    shutil.copytree(directory, "results")
    assert fsbench("leaderboard results --out site").exit_code == 0
    leaderboard = Path("site/leaderboard.md").read_text(encoding="utf-8")
    assert all(text in leaderboard for text in ("permuted_digits", "1 diverged", "1 failed"))
    (run,) = fsbench("run --method ntk --task permuted_digits --set task.epochs=1 --json").json
    assert run["settings_source"] == "own tuning"
    assert run["settings"]["method"].items() >= EXPECTED_WINNERS[format_number].items()
