"""Searches on closed-form objectives."""

import math

import numpy as np
import pytest

from fsbench import Choice, InputError, LinearRange, LogRange
from fsbench.records.schema import Outcome, Trial
from fsbench.tuning.search import Criterion, rerun_finalists, run_trials
from fsbench.tuning.space import SearchRegion

CRITERION = Criterion("accuracy", 1)


def make_fields(accuracy, nll=None):
    metrics = {} if accuracy is None else {"accuracy": accuracy, "nll": -accuracy if nll is None else nll}
    return {"status": "ok" if metrics else "diverged", "seconds": 0.0, **metrics}


def run_search(space, defaults, objective, trial_count=20, integer_names=(), is_valid=lambda values: True):
    region = SearchRegion(space, integer_names, is_valid)

    def evaluate(proposals):
        return [Trial(settings=values, **make_fields(objective(**values))) for values in proposals]

    return run_trials(region, defaults, trial_count, CRITERION, evaluate), region


def get_winner(trials, rule="score"):
    return CRITERION.select_winner(trials, rule).settings


@pytest.mark.parametrize("seed", range(5))
def test_the_search_converges_to_the_optimum_without_repeating_a_trial(seed):
    space = {"a": LogRange(1e-4, 1e4), "b": LinearRange(-1, 1)}
    optimum = np.random.default_rng(seed).uniform(0.1, 0.9, 2)

    def objective(**values):
        return -float(np.linalg.norm([space[name].get_position(values[name]) for name in space] - optimum))

    trials, _ = run_search(space, {"a": 1e-4, "b": -1.0}, objective)
    assert len({tuple(trial.settings.values()) for trial in trials}) == 20
    assert objective(**get_winner(trials)) > -0.1


def test_four_trials_span_each_range():
    space = {"a": LogRange(1e-3, 2), "b": LogRange(3e-5, 1e-2), "c": LinearRange(0, 1)}
    trials, region = run_search(space, {"a": 0.05, "b": 1e-3, "c": 0.5}, lambda **_: 0.0, trial_count=4)
    assert (np.ptp([region.get_position(trial.settings) for trial in trials], axis=0) > 0.85).all()


@pytest.mark.parametrize("optimum", [1e-7, 100.0])
def test_a_range_grows_to_an_optimum_outside_it(optimum):
    trials, region = run_search(
        {"a": LogRange(1e-4, 1e-1)}, {"a": 1e-2}, lambda a: -abs(math.log10(a / optimum))
    )
    assert len(trials) == 20 and 0.5 < get_winner(trials)["a"] / optimum < 2
    assert region.describe()["a"]["low"] < optimum < region.describe()["a"]["high"]
    assert region.list_edge_settings(get_winner(trials)) == []


def test_a_range_grows_no_further_than_the_method_accepts_and_is_then_flagged():
    trials, region = run_search(
        {"a": LogRange(0.02, 0.8)}, {"a": 0.1}, lambda a: a, is_valid=lambda v: v["a"] < 1
    )
    assert 0.95 < get_winner(trials)["a"] < 1
    assert region.list_edge_settings(get_winner(trials)) == ["a"]


def test_integer_settings_get_distinct_integers():
    trials, _ = run_search({"n": LogRange(2, 64)}, {"n": 8}, lambda n: -abs(n - 13), integer_names=["n"])
    counts = [trial.settings["n"] for trial in trials]
    assert {type(count) for count in counts} == {int} and len(set(counts)) == 20
    assert get_winner(trials) == {"n": 13}


def test_a_small_discrete_space_is_exhausted_without_repeats():
    space = {"n": LinearRange(1, 3), "form": Choice(("x", "y"))}
    options = {"integer_names": ["n"], "is_valid": lambda values: 1 <= values["n"] <= 3}
    trials, _ = run_search(space, {"n": 1, "form": "x"}, lambda n, form: n / 10, **options)
    assert sorted(tuple(trial.settings.values()) for trial in trials) == [
        (n, f) for n in (1, 2, 3) for f in "xy"
    ]


def test_a_search_in_which_every_trial_diverges_uses_its_budget_and_has_no_finalists():
    trials, _ = run_search({"a": LogRange(1, 100)}, {"a": 10.0}, lambda a: None)
    assert len(trials) == 20 and rerun_finalists(trials, 20, CRITERION, None) == trials


def test_a_trial_that_collapses_or_diverges_on_another_seed_loses():
    """By index: the accuracy on each seed, and the NLL."""
    results = [
        ([0.961, 0.96, 0.1, 0.96], 0.3),
        ([0.96, 0.97, None, 0.97], 0.3),
        ([0.955, 0.95, 0.956, 0.954], 0.3),
        ([0.954, 0.99, 0.99, 0.99], 0.3),
        ([0.9, 0.9, 0.9, 0.9], 0.1),
    ]
    trials = [
        Trial(settings={"index": i}, **make_fields(scores[0], nll)) for i, (scores, nll) in enumerate(results)
    ]

    def rerun(proposals):
        selected = (results[values["index"]] for values in proposals)
        return [[Outcome(**make_fields(score, nll)) for score in scores[1:]] for scores, nll in selected]

    trials = rerun_finalists(trials, 20, CRITERION, rerun)
    assert [len(trial.reruns) for trial in trials] == [3, 3, 3, 0, 3]
    assert (get_winner(trials), get_winner(trials, "nll")) == ({"index": 2}, {"index": 4})
    assert CRITERION.average_metrics(trials[2])["accuracy"] == pytest.approx(0.95375)


@pytest.mark.parametrize(("rule", "expected"), [("score", [1, 0, 2, 3]), ("nll", [2, 1, 0, 3])])
def test_trials_are_ordered_by_the_metric_then_nll_with_diverged_ones_last(rule, expected):
    trials = [
        Trial(settings={}, **make_fields(*scores)) for scores in ((0.9, 0.5), (0.9, 0.4), (0.8, 0.1), (None,))
    ]
    assert sorted(range(4), key=lambda index: CRITERION.get_sort_key(trials[index], rule)) == expected
    assert np.argsort(-CRITERION.compute_scores(trials, rule)).tolist() == expected


def test_values_are_rounded_relative_to_their_range():
    assert [LogRange(1e-3, 1).get_value(0.5), LinearRange(0.99, 0.999).get_value(1 / 7)] == [0.0316, 0.99129]
    assert LinearRange(0, 0.123456).get_value(0.99999) <= 0.123456
    with pytest.raises(InputError, match="low < high"):
        LinearRange(1, 1)
