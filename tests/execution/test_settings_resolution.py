"""Which tuning result a run takes its settings from."""

from pathlib import Path

import pytest
from command_helpers import replace_text
from fsbench_tasks.digits import Digits

from fsbench import LogRange
from fsbench.records import read_runs
from fsbench.records.storage import read_tuning
from fsbench.report.summary import summarize_protocols


def test_run_uses_the_winner_and_reports_its_source(fsbench, toys):
    line = f"{toys} --method map --task blobs --json"
    assert "default settings, not tuned" in fsbench(f"run {line}").stderr
    (tuning,) = fsbench(f"tune {line} --trials 4").json
    result = fsbench(f"run {line}")
    assert "own tuning, 4 trials" in result.stderr
    assert result.json[0]["settings"]["method"] == tuning["winner"]
    assert result.json[0]["tuning"]["trials"] == 4
    (record,) = fsbench(f"run {line} --set method.strength=0.0123").json
    assert record["settings"]["method"] == tuning["winner"] | {"strength": 0.0123}
    assert record["settings_source"] == "own tuning, then set"


def test_own_tuning_takes_precedence_over_shipped_tuning(fsbench):
    line = "--method none --task digits --json"
    assert fsbench(f"run {line}").json[0]["settings_source"] == "shipped tuning"
    fsbench(f"tune {line} --trials 1")
    assert fsbench(f"run {line}").json[0]["settings_source"] == "own tuning"


def test_a_tuning_for_another_protocol_is_not_used(fsbench, toys):
    fsbench(f"tune {toys} --method map --task blobs --trials 2 --set task.epochs=1")
    result = fsbench(f"run {toys} --method map --task blobs --json")
    assert result.json[0]["settings_source"] == "defaults"
    assert "it is for task.epochs=1" in result.stderr


def test_each_set_of_overrides_has_its_own_tuning(fsbench, toys):
    lines = [
        f"{toys} --method map --task blobs --json {override}"
        for override in ("--set method.strength=0.5", "")
    ]
    fsbench(f"tune {lines[0]} --trials 2")
    assert fsbench(f"run {lines[1]}").json[0]["settings_source"] == "defaults"
    fsbench(f"tune {lines[1]} --trials 3")
    assert [fsbench(f"run {line}").json[0]["tuning"]["trials"] for line in lines] == [2, 3]
    fsbench(f"tune {lines[0]} --export tuned").assert_input_error(
        "--export cannot be combined with --set method.strength=0.5"
    )


def test_a_tuning_is_not_used_once_the_data_has_changed(fsbench, toys):
    Path("toys.py").write_text(
        Path("toys.py").read_text().replace("_sample_points(100,", "_sample_points(int(np.loadtxt('size')),")
    )
    Path("size").write_text("100")
    line = f"{toys} --method map --task blobs"
    fsbench(f"tune {line} --trials 2")
    Path("size").write_text("110")
    assert "it is for other data" in fsbench(f"run {line}").stderr


def test_a_record_is_marked_tuned_if_its_settings_win_even_with_an_equal_override(fsbench, toys):
    line = f"{toys} --method ntk --task blobs --json"
    (untuned,) = fsbench(f"run {line}").json
    fsbench(f"tune {line} --trials 1")
    for override in ("", "--set method.kernel=per_class"):
        (record,) = fsbench(f"run {line} {override}").json
        assert (record["created"], record["settings_source"]) == (untuned["created"], "own tuning")


SHRINK_PLUGIN = """
import os
from dataclasses import dataclass
from fsbench import LogRange, Method, setting

SCALE = float(os.environ.get("SHRINK_SCALE", 1))

@dataclass(frozen=True)
class Shrink(Method):
    strength: float = setting(0.01, search=LogRange(1e-4, 1.0))

    def penalty(self, step):
        return SCALE * self.strength * (step.logits**2).mean()
"""


@pytest.mark.parametrize("change", ["penalty", "range", "variable", "network"])
def test_a_tuning_applies_only_while_its_code_and_inputs_are_current(fsbench, toys, monkeypatch, change):
    Path("shrink.py").write_text(SHRINK_PLUGIN)
    line = f"{toys} --plugin shrink.py --method shrink --task blobs --json"
    (tuning,) = fsbench(f"tune {line} --trials 3").json
    edits = {
        "penalty": ("shrink.py", "**2", "**4"),
        "range": ("shrink.py", "1e-4, 1.0", "1e-9, 1e-1"),
        "network": ("toys.py", "nn.Dense(8)", "nn.Dense(9)"),
    }
    with monkeypatch.context() as patch:
        if change == "variable":
            patch.setenv("SHRINK_SCALE", "5")
        else:
            replace_text(*edits[change])
        result = fsbench(f"run {line}")
    assert (result.json[0]["tuning"], result.json[0]["settings"]["method"]["strength"]) == (None, 0.01)
    assert "tune again" in result.stderr
    if change != "variable":
        file, old, new = edits[change]
        replace_text(file, new, old)
    replace_text("shrink.py", "import os", "import os  # A comment.")
    assert fsbench(f"run {line}").json[0]["settings"]["method"] == tuning["winner"]


def test_a_built_in_methods_tuning_for_another_search_space_is_not_used(fsbench, monkeypatch):
    line = "--method none --task digits --set task.epochs=1 --json"
    assert fsbench(f"tune {line} --trials 1").exit_code == 0
    monkeypatch.setattr(Digits, "learning_rates", LogRange(1e-4, 1e-2))
    result = fsbench(f"run {line}")
    assert result.json[0]["settings_source"] == "defaults" and "another search space" in result.stderr
    monkeypatch.setattr("fsbench.execution.settings_resolution._is_same_release", lambda *arguments: False)
    assert fsbench(f"run {line}").json[0]["settings_source"] == "own tuning", (
        "another release's goes by version"
    )


def test_every_search_is_kept_and_the_last_one_stands_in_the_overview(fsbench, toys):
    line = f"{toys} --method map --task blobs --json"
    rows = {}
    for trial_count, seed_count in ((1, 4), (6, 2), (1, 1)):
        fsbench(f"tune {line} --trials {trial_count}")
        record = fsbench(f"run {line} --seeds {seed_count}").json[0]
        (summary,) = summarize_protocols(read_runs([Path("results")]))
        rows[trial_count] = summary.representatives["map"].row
        assert rows[trial_count].latest.settings.method == record["settings"]["method"]
        assert rows[trial_count].source_run.tuning.trials == trial_count
    assert (len(rows[1].runs), len(rows[6].runs)) == (4, 2)
    assert sorted(len(read_tuning(path).trials) for path in Path("results/tuning").rglob("*.json")) == [1, 6]


def test_a_suite_uses_its_own_budget_and_keeps_a_larger_search(fsbench, toys):
    fsbench(f"tune {toys} --method map --task blobs --trials 4 --seeds 2")
    (path,) = Path("results/tuning").rglob("*.json")
    content = path.read_bytes()
    Path("suite.toml").write_text(
        'plugins = "toys.py"\nmethods = "map"\ntasks = "blobs"\nseeds = 1\ntrials = 2'
    )
    fsbench("suite suite.toml")
    (run,) = read_runs([Path("results")])
    assert (run.tuning.trials, len(run.tuning.seeds)) == (2, 1)
    assert path.read_bytes() == content
