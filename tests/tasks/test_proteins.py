"""The protein tasks' sampling, augmentation, network and metrics, and runs from the command line."""

import collections
import json

import jax
import numpy as np
import pytest
from fsbench_tasks.fasta import encode_sequences
from fsbench_tasks.protein_network import _max_pool_by_four
from fsbench_tasks.proteins import ScopAstral
from protein_helpers import (
    DOMAINS,
    format_fasta,
    get_distinct_inputs,
    make_astral_task,
    make_domains,
)


def test_errors_name_missing_settings_and_files(fsbench):
    run = "run --method none --task scop_astral"
    fsbench(run).assert_input_error("--set task.fasta=FILE")
    fsbench(f"{run} --set task.fasta=absent.fa").assert_input_error("cannot read absent.fa", "No such file")
    fsbench(f"{run} --set task.top_up=psiblast").assert_input_error("task.database")


def test_subset_samples_100_examples_per_class(tmp_path):
    task = make_astral_task(tmp_path, DOMAINS + make_domains({f"e.{fold}.1.1": 40 for fold in range(1, 9)}))
    train, _ = task.problems(final=True)["b.1.1.2"]
    first, same_seed, other_seed = (task.subset(train, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert np.bincount(first.y).tolist() == [100, 100] and len(get_distinct_inputs(first, 0)) == 100
    repeats = collections.Counter(row.tobytes() for row in first.x[first.y == 1])
    assert set(repeats) == get_distinct_inputs(train, 1) and sorted(repeats.values()) == [8] * 8 + [9] * 4
    assert np.array_equal(first.x, same_seed.x) and get_distinct_inputs(first, 0) != get_distinct_inputs(
        other_seed, 0
    )


def test_mutation_resamples_a_tenth_of_the_residues_in_half_of_the_sequences():
    task = ScopAstral()
    x = task.prepare(encode_sequences(["A" * 300] * 600))
    mutated = np.asarray(jax.jit(task.augment)(x, jax.random.key(0)))
    assert np.array_equal(mutated.sum(axis=2), np.sum(x, axis=2))
    is_mutated = mutated[:, :, 1:].any(axis=(1, 2))
    assert is_mutated.mean() == pytest.approx(0.5, abs=0.06)
    frequencies = mutated[is_mutated, :300].mean(axis=(0, 1))
    assert frequencies[0] == pytest.approx(0.905, abs=0.004) and frequencies[1:] == pytest.approx(
        0.005, abs=0.001
    )


def test_pooling_takes_the_maximum_of_four_positions():
    x = np.random.default_rng(0).normal(size=(2, 12, 3)).astype(np.float32)
    assert np.array_equal(jax.jit(_max_pool_by_four)(x), x.reshape(2, 3, 4, 3).max(axis=2))


def test_saturated_probabilities_cause_no_ties():
    log_probs = np.array([[-900.0, 0.0], [-800.0, 0.0], [0.0, -800.0], [0.0, -900.0]])
    scores = ScopAstral().extra_metrics(log_probs, np.array([1, 0, 1, 0]))
    assert scores == {"auroc50": 0.75, "auroc_fpr50": 0.5}


@pytest.mark.slow
def test_tunes_and_runs_from_the_command_line(fsbench, tmp_path):
    make_astral_task(tmp_path)
    options = "--method none --task scop_astral --set task.fasta=astral.fa --set task.epochs=8 --out out"
    assert fsbench(f"tune {options} --trials 1").exit_code == 0
    (trial,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/trials/*/*.json"))
    assert list(trial["problems"]) == ["a.1.1.1", "a.1.1.2"]
    (record,) = fsbench(f"run {options} --seeds 1 --json").json
    assert list(record["problems"]) == ["b.1.1.1", "b.1.1.2"] and record["metrics"]["auroc50"] > 0.9
    assert record["settings_source"] == "own tuning" and record["protocol"]["changed"] == {"epochs": 8}
    assert "are repeated" in record["protocol"]["caveat"]
    # A file that is too small for tuning still runs, and does not use the other file's tuning result.
    (tmp_path / "small.fa").write_text(format_fasta(DOMAINS[21:]))
    (record,) = fsbench(f"run {options.replace('astral.fa', 'small.fa')} --seeds 1 --json").json
    assert record["status"] == "ok" and record["settings_source"] == "defaults"
