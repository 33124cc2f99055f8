"""A metric of which less is better is minimized by the tuner, and ranked, sorted and drawn that way."""

import csv
from pathlib import Path

import pytest

TASK = """
import numpy as np
import toys

class Mine(toys.Blobs):
    metric = {!r}
    metric_directions = {}

    def extra_metrics(self, log_probs, labels):
        brier = np.square(np.exp(log_probs) - np.eye(3)[labels]).sum(axis=1).mean()
        return {{"brier": brier, "negative_brier": -brier}}
"""


@pytest.mark.parametrize(
    ("metric", "directions", "select"),
    [("nll", {}, min), ("brier", {"brier": "min"}, min), ("negative_brier", {}, max)],
)
def test_the_best_trial_wins_and_the_best_row_leads(fsbench, toys, metric, directions, select):
    Path("mine.py").write_text(TASK.format(metric, directions))
    line = "--plugin mine.py --task mine --json"
    (tuning,) = fsbench(f"tune {line} --method none --trials 3").json
    scores = [trial[metric] for trial in tuning["trials"]]
    assert tuning["validation"][metric] == select(scores) and len(set(scores)) == 3

    fsbench(f"tune {line} --method map --set method.strength=10 --trials 1")
    fsbench(f"run {line} --method none,map --set method.strength=10 --seeds 4")
    fsbench("leaderboard results")
    rows = csv.DictReader(Path("site/leaderboard.csv").read_text(encoding="utf-8").splitlines())
    assert [(row["method"], row["rank_best"], row["rank_worst"]) for row in rows] == [
        ("none", "1", "1"),
        ("map", "2", "2"),
    ]
    for page in ("index.html", "tasks/mine.html"):
        text = Path("site", page).read_text(encoding="utf-8")
        assert f'data-first="{"ascending" if select is min else "descending"}"' in text
    assert ("lower is better" in text) == (select is min)


@pytest.mark.parametrize(
    ("directions", "phrase"), [({}, "would be maximized"), ({"brier": "low"}, "'max' or 'min'")]
)
def test_an_undeclared_loss_is_refused(fsbench, toys, directions, phrase):
    Path("mine.py").write_text(TASK.format("brier", directions))
    fsbench("run --plugin mine.py --task mine --method none").assert_input_error("brier", phrase)
