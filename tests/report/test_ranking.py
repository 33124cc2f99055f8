"""Which rows are ranked, and the error rates of leaders and intervals in simulations."""

import numpy as np
import pytest
from report.synthetic import LATER_TIMESTAMP, make_runs, make_tuning_fields
from scipy import stats

from fsbench.report import overview, tables
from fsbench.report.aggregates import estimate_improvement, estimate_mean_ranks
from fsbench.report.ranking import rank_scores
from fsbench.report.statistics import compute_mean_interval
from fsbench.report.summary import summarize_protocols

TUNED = make_tuning_fields(pinned={}, created="2026-02-01")
BASELINES = [
    *make_runs("none", [0.80, 0.81, 0.82], **TUNED),
    *make_runs("a", [0.90, 0.912, 0.921], **TUNED),
    *make_runs("b", [0.91, 0.90, 0.92], **TUNED),
]


def get_ranks(records):
    (summary,) = summarize_protocols(records)
    return {e.row.latest.method: (e.rank, e.is_leader, e.missing_seeds) for e in summary.entries if e.rank}


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "mine"},
        {"method": "mine", "overridden": True, **TUNED},
        {"method": "a", "settings": {"strength": 3}, "overridden": True, **TUNED},
        {"method": "a", "settings": {"form": "x"}, "shown": ["form"]}
        | make_tuning_fields(pinned={"form": "x"}, created=LATER_TIMESTAMP),
        {"method": "a", "settings": {"strength": 3}}
        | make_tuning_fields(rule="nll", pinned={}, created="2026-02-01"),
    ],
    ids=["untuned", "set_by_hand", "ablation", "tuned_variant", "selected_by_nll"],
)
def test_other_rows_change_no_rank(fields):
    assert get_ranks(BASELINES + make_runs(scores=[0.99, 0.992, 0.991, 0.993], **fields)) == get_ranks(
        BASELINES
    )


def test_default_settings_are_ranked_where_nothing_is_tuned():
    (summary,) = summarize_protocols(
        make_runs("none", [0.8, 0.81, 0.82]) + make_runs("a", [0.9, 0.912, 0.921])
    )
    assert summary.verdict == "a leads none by 10.10 points (p < 0.001)."
    assert [entry.is_leader for entry in summary.entries] == [True, False]


def test_a_tie_is_named_and_not_highlighted():
    (table,) = tables.build_published_tables(*summarize_protocols(BASELINES))
    assert (table.summary, table.bold_cells) == ("No clear leader: a and b could each be first.", frozenset())


def test_the_verdict_omits_a_beaten_row_whose_range_an_erratic_row_widens():
    (summary,) = summarize_protocols([*BASELINES, *make_runs("erratic", [0.95, 0.9, 0.2], **TUNED)])
    assert [entry.rank.best for entry in summary.entries] == [1] * 4
    assert summary.verdict == "No clear leader: a, b and erratic could each be first."


def test_the_verdict_omits_a_row_that_only_the_second_beats():
    scores = {"a": [0.91, 0.95, 0.99], "b": [0.81, 0.85, 0.891], "c": [0.6, 0.641, 0.68]}
    records = [run for name, values in scores.items() for run in make_runs(name, values, **TUNED)]
    (summary,) = summarize_protocols(records + make_runs("erratic", [1.0, 0.9, 0.99], **TUNED))
    assert summary.verdict == "No clear leader: erratic and a could each be first."


def simulate_scores(rng, means, seed_count):
    """Each seed has an effect on all methods, as its training subset does."""
    return np.array(means)[:, None] + rng.normal(size=(len(means), seed_count)) + rng.normal(size=seed_count)


@pytest.mark.parametrize(("method_count", "seed_count"), [(2, 3), (3, 10), (9, 5)])
@pytest.mark.parametrize("resolution", [1e-9, 1.0], ids=["continuous", "small_test_set"])
def test_equal_methods_have_a_false_leader_at_most_5_percent_of_the_time(
    method_count, seed_count, resolution
):
    rng, leader_count, simulation_count = np.random.default_rng(0), 0, 600
    for _ in range(simulation_count):
        scores = np.round(simulate_scores(rng, [0] * method_count, seed_count) / resolution) + 100
        leader_count += rank_scores(scores[np.argsort(-scores.mean(axis=1))])[0][0] == (1, 1)
    assert stats.binomtest(leader_count, simulation_count, 0.05, alternative="greater").pvalue > 0.01


def test_rank_ranges_contain_all_true_ranks_95_percent_of_the_time():
    rng, miss_count = np.random.default_rng(0), 0
    for _ in range(500):
        scores = simulate_scores(rng, [3, 2.9, 2.8, 0.1, 0], 10)
        order = np.argsort(-scores.mean(axis=1))
        ranks = zip(order + 1, rank_scores(scores[order])[0], strict=True)
        miss_count += not all(rank.best <= true_rank <= rank.worst for true_rank, rank in ranks)
    assert miss_count <= 25


@pytest.mark.parametrize("seed_count", [3, 10])
def test_score_intervals_cover_95_percent(seed_count):
    intervals = map(compute_mean_interval, np.random.default_rng(0).normal(size=(4000, seed_count)).tolist())
    assert np.mean([abs(mean) <= half_width for mean, half_width in intervals]) == pytest.approx(
        0.95, abs=0.01
    )


@pytest.mark.parametrize(
    ("task_count", "seed_count", "gap"), [(2, 5, 0.0), (3, 10, 1.0), (6, 3, 0.5), (3, 5, 4.0)]
)
def test_intervals_across_tasks_cover_at_least_95_percent(task_count, seed_count, gap):
    rng, means, simulation_count = np.random.default_rng(0), np.array([gap, 0, 0, -1]), 100
    true_rank = 0.5 + stats.norm.cdf((means - gap) / 2**0.5).sum()
    # Runs on one seed differ with variance 2, and runs on different seeds with variance 4.
    true_improvement = np.average(stats.norm.cdf(gap / np.sqrt([2, 4])), weights=[1, seed_count - 1])
    miss_counts = np.zeros(2, int)
    for _ in range(simulation_count):
        scores = [simulate_scores(rng, means, seed_count) for _ in range(task_count)]
        estimates = estimate_mean_ranks(scores)[0], estimate_improvement([task[:2] for task in scores])
        miss_counts += [
            not e.low <= t <= e.high for e, t in zip(estimates, (true_rank, true_improvement), strict=True)
        ]
    assert stats.binomtest(miss_counts.max(), simulation_count, 0.05, alternative="greater").pvalue > 0.05


def test_estimates_match_scipys_ranks_and_mann_whitney_statistic():
    scores = [
        np.round(simulate_scores(np.random.default_rng(seed), [1, 0, 0.5], 4 + seed)) for seed in range(3)
    ]
    expected = np.mean([stats.rankdata(-task, axis=0).mean(axis=1) for task in scores], axis=0)
    assert [estimate.value for estimate in estimate_mean_ranks(scores)] == pytest.approx(expected)
    expected = np.mean([stats.mannwhitneyu(*task[:2]).statistic / task.shape[1] ** 2 for task in scores])
    assert estimate_improvement([task[:2] for task in scores]).value == pytest.approx(expected)


def test_winning_every_run_gives_the_clopper_pearson_bound():
    assert estimate_improvement([np.array([[1.0] * 5, [0.0] * 5])] * 2) == pytest.approx(
        (1, 0.025**0.1, 1), abs=0.02
    )


def test_a_method_that_lacks_a_task_has_no_mean_rank_and_changes_no_other():
    records = [
        *BASELINES,
        *(run.model_copy(update={"task": "other", "key": f"{run.key}2"}) for run in BASELINES),
    ]
    before, after = (
        tables.build_aggregate_table(*overview.build_sections(summarize_protocols(runs))).rows
        for runs in (records, records + make_runs("mine", [0.99, 0.98], **TUNED))
    )
    assert after[:-1] == before
    assert list(after[-1].values())[:3] == ["mine", "1 of 2", "–"]
    assert before[-1]["Mean rank"].startswith("3.0 [")
