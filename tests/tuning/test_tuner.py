"""`fsbench tune`: the budget, the selection rule and the shipped results."""

import json
from pathlib import Path

import pytest

from fsbench.execution.options import Selection
from fsbench.execution.pairs import build_pairs
from fsbench.execution.settings_resolution import resolve_settings
from fsbench.plugins.registry import Registry
from fsbench.records.storage import read_tuning
from fsbench.tuning.search import Criterion

CONFLICTING_METRIC = """    classes = 3
    metric = "entropy"

    def extra_metrics(self, log_probs, labels):
        return {"entropy": -(np.exp(log_probs) * log_probs).mean()}
"""
SHIPPED_PATHS = sorted((Path(__file__).parents[2] / "methods" / "tuned").glob("*/*.json"))


def test_with_every_setting_fixed_there_is_one_trial(fsbench):
    result = fsbench("tune --method none --task digits --set method.learning_rate=0.01 --set task.epochs=1")
    assert result.exit_code == 0 and "trial 1/1 " in result.stderr


def test_every_method_gets_the_same_trials_without_test_data_or_final_seeds(fsbench, toys):
    source = Path("toys.py").read_text()
    Path("toys.py").write_text(
        source.replace("return _sample_points(601, self.classes, 2)", "raise SystemError")
    )
    results = fsbench(f"tune {toys} --method none,map --task blobs --trials 5 --json").json
    for result in results:
        assert len(result["trials"]) == 5
        assert len({trial["settings"]["learning_rate"] for trial in result["trials"]}) > 2
        finalists = [[trial, *trial["reruns"]] for trial in result["trials"] if "reruns" in trial]
        means = [sum(run["accuracy"] for run in runs) / 4 for runs in finalists]
        assert len(means) == 2 and result["validation"]["accuracy"] == pytest.approx(max(means))
        assert len(set(seeds := result["seeds"] + result["rerun_seeds"])) == 4 and min(seeds) > 20_000
    assert len(list(Path("results/trials").rglob("*.json"))) == 2 * (5 + 2 * 3)
    fsbench("leaderboard results").assert_input_error("no run records")


def test_an_interrupted_search_resumes_with_the_same_trials(fsbench, toys):
    line = f"tune {toys} --method map --task blobs --trials 6 --json"
    (uninterrupted,) = fsbench(line).json
    paths = sorted(
        Path("results/trials").rglob("*.json"), key=lambda path: json.loads(path.read_text())["created"]
    )
    original_texts = [path.read_text() for path in paths[:4]]
    for path in paths[4:]:
        path.unlink()
    (resumed,) = fsbench(line).json
    assert [trial["nll"] for trial in resumed["trials"]] == [
        trial["nll"] for trial in uninterrupted["trials"]
    ]
    assert [path.read_text() for path in paths[:4]] == original_texts


def test_a_winner_on_the_edge_is_flagged(fsbench, toys):
    Path("low_learning_rate.py").write_text(
        "from dataclasses import dataclass\nfrom fsbench import *\n@dataclass(frozen=True)\n"
        "class LowLearningRate(Method):\n"
        "    learning_rate: float = setting(1e-5, at_most=2e-4, search=LogRange(1e-6, 1e-4))\n"
    )
    result = fsbench(
        f"tune {toys} --plugin low_learning_rate.py --method low_learning_rate --task blobs --trials 8 --select nll"
    )
    assert "learning_rate=0.0002 is on the edge" in result.stdout


def test_one_search_serves_both_selection_rules(fsbench, toys):
    Path("toys.py").write_text(Path("toys.py").read_text().replace("    classes = 3", CONFLICTING_METRIC, 1))
    line = f"{toys} --method map --task blobs --json"
    (tuning,) = fsbench(f"tune {line} --trials 4").json
    winners = {rule: selection["winner"] for rule, selection in tuning["selections"].items()}
    assert tuning["winner"] == winners["score"] != winners["nll"]
    assert fsbench(f"run {line} --select nll").json[0]["settings"]["method"] == winners["nll"]
    assert fsbench(f"run {line}").json[0]["settings"]["method"] == winners["score"]
    repeated = fsbench(f"tune {line} --trials 4 --select nll")
    assert repeated.json[0]["winner"] == winners["nll"] and "trial" not in repeated.stderr
    assert fsbench(f"run {line}").json[0]["settings"]["method"] == winners["nll"]


def test_an_integer_setting_is_searched(fsbench, toys):
    Path("partial.py").write_text(
        "from dataclasses import dataclass\nfrom fsbench import *\n@dataclass(frozen=True)\n"
        "class Partial(Method):\n"
        "    count: int = setting(4, at_least=1, search=LogRange(1.5, 12.5))\n"
        "    def penalty(self, step):\n        return (step.logits[: self.count] ** 2).mean()\n"
    )
    (tuning,) = fsbench(
        f"tune {toys} --plugin partial.py --method partial --task blobs --trials 3 --json"
    ).json
    assert [trial["settings"]["count"] for trial in tuning["trials"]] == [4, 2, 11]


def test_small_data_trains_for_a_minimum_number_of_steps_unless_epochs_is_given(fsbench, toys):
    Path("toys.py").write_text(Path("toys.py").read_text().replace("    epochs: int = 3\n", ""))
    line = f"run {toys} --method none --task blobs --json"
    default, explicit = (fsbench(f"{line} {option}").json[0] for option in ("", "--set task.epochs=10"))
    assert (default["training"]["steps"], default["settings"]["task"]["epochs"]) == (600, 100)
    assert (default["protocol"]["changed"], explicit["protocol"]["changed"]) == ({}, {"epochs": 10})
    assert explicit["training"]["steps"] == 60


def test_shipped_winners_are_the_best_trials_under_equal_budgets_and_still_apply(tmp_path):
    registry, budgets = Registry(), {}
    assert SHIPPED_PATHS
    for path in SHIPPED_PATHS:
        tuning = read_tuning(path)
        criterion = Criterion(tuning.metric, -1 if tuning.metric == "rmse" else 1)
        best = criterion.select_winner(tuning.trials, tuning.rule)
        assert tuning.winner.items() >= best.settings.items()
        if tuning.space:
            assert budgets.setdefault(tuning.task, len(tuning.trials)) == len(tuning.trials) >= 12
        (pair,), _ = build_pairs(registry, Selection(methods=tuning.method, tasks=tuning.task))
        if not tuning.task.startswith("scop"):  # Its tuning applies only to the same FASTA file.
            assert resolve_settings(pair, tmp_path).source == "shipped tuning"
