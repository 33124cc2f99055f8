"""Grouping, intervals, paired p_values and ranks, compared with SciPy and with hand-computed values."""

import itertools

import numpy as np
import pytest
from report.synthetic import EDITED_METHOD_CODE, LAPTOP, LATER_TIMESTAMP, make_run, make_runs
from scipy import stats

from fsbench.report.ranking import adjust_p_values, rank_rows
from fsbench.report.statistics import compute_mean_interval, paired_difference, protocols


def build_rows(**scores):
    (rows,) = protocols([run for method, values in scores.items() for run in make_runs(method, values)])
    return {row.latest.method: row for row in rows}


def format_ranks(**scores):
    ranks = rank_rows(list(build_rows(**scores).values()), "accuracy").ranks
    return {row.latest.method: str(rank) for row, rank in ranks.items()}


def test_interval_matches_hand_computed_value():
    # The standard deviation is 1, and the 97.5% point of t with 2 degrees of freedom is 4.302653.
    assert compute_mean_interval([1, 2, 3]) == pytest.approx((2, 4.302653 / 3**0.5))
    assert compute_mean_interval([0.7]) == (0.7, None)


def test_paired_difference_pairs_by_seed_and_agrees_with_scipy():
    rows = build_rows(a=[0.91, None, 0.95, 0.90, 0.97, 0.5], b=[0.90, 0.1, 0.92, 0.91, 0.93])
    expected = stats.ttest_rel([0.91, 0.95, 0.90, 0.97], [0.90, 0.92, 0.91, 0.93])
    half_width = expected.confidence_interval().high - 0.0175
    difference = paired_difference(rows["a"], rows["b"], "accuracy")
    assert difference == pytest.approx((0.0175, half_width, expected.pvalue, 4))
    assert paired_difference(rows["b"], rows["a"], "accuracy").mean == pytest.approx(-0.0175)


def test_paired_difference_with_fewer_than_two_shared_seeds():
    rows = build_rows(a=[0.75, None], b=[0.5, 0.6], c=[None, 0.1], d=[None])
    assert paired_difference(rows["a"], rows["b"], "accuracy") == (0.25, None, None, 1)
    assert paired_difference(rows["a"], rows["c"], "accuracy") is None
    assert paired_difference(rows["d"], rows["d"], "accuracy") is None


@pytest.mark.parametrize(
    ("a", "b", "p"),
    [([0.91, 0.81], [0.9, 0.8], 0.5), ([1.0] * 10, [0.5] * 10, 2**-9), ([0.9, 0.8], [0.9, 0.8], 1)],
)
def test_equal_differences_use_the_sign_test(a, b, p):
    rows = build_rows(a=a, b=b)
    assert paired_difference(rows["a"], rows["b"], "accuracy").p == p


def test_holm_adjustment_matches_hand_computed_values():
    assert adjust_p_values(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert adjust_p_values(np.array([0.7, 0.6])) == pytest.approx([1, 1])


def test_ties_are_ranges():
    scores = {
        "a": [0.99, 0.985, 0.98],
        "b": [0.80, 0.82, 0.81],
        "c": [0.81, 0.80, 0.81],
        "d": [0.3, 0.31, 0.33],
    }
    assert format_ranks(**scores) == {"a": "1", "b": "2–3", "c": "2–3", "d": "4"}


def test_pairing_detects_a_small_difference_under_large_seed_variance():
    assert format_ranks(a=[0.511, 0.710, 0.909], b=[0.5, 0.7, 0.9]) == {"a": "1", "b": "2"}


def test_holm_correction_makes_a_marginal_difference_insignificant():
    a, b = [0.92, 0.93, 0.94], [0.9, 0.9, 0.9]
    assert 0.05 / 3 < stats.ttest_rel(a, b).pvalue < 0.05
    assert format_ranks(a=a, b=b) == {"a": "1", "b": "2"}
    assert set(format_ranks(a=a, b=b, c=[0.99, 0.8, 0.9]).values()) == {"1–3"}


@pytest.mark.parametrize("seed", range(5))
def test_ranks_agree_with_holm_step_down_on_scipy_p_values(seed):
    rng = np.random.default_rng(seed)
    scores = {
        name: list(rng.normal(0.5 + 0.02 * i, 0.01, rng.integers(3, 9))) for i, name in enumerate("abcdef")
    }
    p_values = {}
    for a, b in itertools.combinations(scores, 2):
        n = min(len(scores[a]), len(scores[b]))
        result = stats.ttest_rel(scores[a][:n], scores[b][:n])
        p_values[(a, b) if result.statistic > 0 else (b, a)] = result.pvalue
    significant_pairs = []
    for pair in sorted(p_values, key=p_values.get):
        if p_values[pair] > 0.05 / (15 - len(significant_pairs)):
            break
        significant_pairs.append(pair)
    assert 0 < len(significant_pairs) < 15
    rows = build_rows(**scores)
    best = [1 + sum(b == name for _, b in significant_pairs) for name in rows]
    worst = [6 - sum(a == name for a, _ in significant_pairs) for name in rows]
    expected = [(min(best[index:]), max(worst[: index + 1])) for index in range(6)]
    assert list(rank_rows(list(rows.values()), "accuracy").ranks.values()) == expected


def test_single_and_diverged_rows_have_no_rank():
    scores = {"diverged": [1.0, None, 1.0], "single": [0.95], "a": [0.9, 0.91, 0.92], "b": [0.5, 0.52, 0.51]}
    assert list(build_rows(**scores)) == ["single", "a", "b", "diverged"]
    assert format_ranks(**scores) == {"a": "1", "b": "2"}
    assert format_ranks(single=[0.95], a=[0.9, 0.91]) == {}


def test_rows_without_common_seeds_tie():
    other_seed_runs = [make_run("b", seed, 0.1 + seed / 100) for seed in (5, 6)]
    (rows,) = protocols(make_runs("a", [0.9, 0.91]) + other_seed_runs)
    assert list(rank_rows(rows, "accuracy").ranks.values()) == [(1, 2), (1, 2)]


def test_ranks_follow_the_order_of_the_rows_and_a_tie_has_no_leader():
    rows = build_rows(a=[0.9, 0.91, 0.92], b=[0.8, 0.812, 0.821], noisy=[0.1, 0.9])
    ranking = rank_rows(list(rows.values()), "accuracy")
    assert (list(ranking.ranks.values()), ranking.lead) == ([(1, 2), (1, 3), (1, 3)], None)


@pytest.mark.parametrize(
    "changed_fields",
    [
        {"task": "other"},
        {"task_version": 2},
        {"data_checksum": "e" * 64},
        {"changed": {"epochs": 1}},
        {"task_settings": {"batch_size": 1}},
        {"metric": "auroc50"},
    ],
)
def test_protocols_never_share_a_table(changed_fields):
    assert [len(rows) for rows in protocols([make_run("a"), make_run("b", **changed_fields)])] == [1, 1]


def test_order_follows_the_ranked_metric():
    a = make_run("a", score=0.6, metric="auroc50", metrics={"accuracy": 0.99})
    b = make_run("b", score=0.7, metric="auroc50")
    assert [row.latest.method for row in protocols([a, b])[0]] == ["b", "a"]


def test_duplicated_or_repeated_seed_counts_once():
    original_runs = make_runs("a", [0.5, 0.6])
    ((row,),) = protocols(original_runs * 2)
    assert (row.get_values("accuracy"), row.repeated_count) == ([0.5, 0.6], 0)
    ((row,),) = protocols([make_run("a", 1, 0.7, device=LAPTOP, created=LATER_TIMESTAMP), *original_runs])
    assert (row.get_values("accuracy"), row.repeated_count) == ([0.5, 0.7], 1)


def test_newer_code_replaces_a_whole_row():
    ((row,),) = protocols(
        [
            make_run("a", 0, 0.7, code=EDITED_METHOD_CODE, created=LATER_TIMESTAMP),
            *make_runs("a", [0.5, 0.6]) * 2,
        ]
    )
    assert row.get_values("accuracy") == [0.7]


def test_validation_runs_are_excluded():
    assert protocols([make_run(scored_on="validation")]) == []
