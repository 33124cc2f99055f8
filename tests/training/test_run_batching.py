"""Runs batched with `vmap` give the same results as single runs."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from command_helpers import get_run_metrics
from fsbench_methods.none import Plain
from harness import get_cached_split, run_batched
from toys import Blobs, HeadedBlobs

from fsbench import Batch, Task
from fsbench.interface.stage import CHUNK_SIZE
from fsbench.training import run_batching
from fsbench.training.experiment import start_run, train_and_evaluate


@pytest.mark.parametrize(
    ("method", "task", "run_count"),
    [("ntk", "headed_blobs", 2), ("ewc+dropout", "headed_blobs", 2), ("ntk", "many_blobs", 6)],
)
def test_batched_seeds_or_problems_agree_with_single_ones(
    fsbench, toys, emulate_accelerator, monkeypatch, method, task, run_count
):
    # In a stage's first step, ntk's gradient on earlier heads is rounding error, which Adam's default eps of
    # 1e-8 would scale up to a full step. Three steps per stage limit its further growth.
    monkeypatch.setattr(
        Task, "optimizer", lambda _, learning_rate, steps: optax.adam(learning_rate, eps=1e-3)
    )
    schedule = "--set task.epochs=1 --set task.batch_size=34"
    line = f"run {toys} --method {method} --task {task} {schedule} --seeds 2 --json"
    single, run_counts = get_run_metrics(fsbench(f"{line} --out single")), emulate_accelerator()
    for (*_, batched), (*_, unbatched) in zip(get_run_metrics(fsbench(line)), single, strict=True):
        assert batched == pytest.approx(unbatched, rel=2e-5, abs=1e-6)
    assert set(run_counts) == {run_count}


@pytest.mark.slow
def test_batched_trials_match_single_ones_when_some_diverge(fsbench, toys, emulate_accelerator):
    Path("exponential.py").write_text(
        "from dataclasses import dataclass\nimport jax.numpy as jnp\nfrom fsbench import *\n"
        "@dataclass(frozen=True)\nclass Exponential(Method):\n"
        "    strength: float = setting(0.1, search=LogRange(0.01, 1e6))\n"
        "    def penalty(self, step):\n        return jnp.exp(self.strength) * jnp.mean(step.logits**2)\n"
    )
    line = f"tune {toys} --plugin exponential.py --method exponential --task headed_blobs --trials 8 --json"
    (single,), run_counts = fsbench(f"{line} --out single").json, emulate_accelerator()
    (batched,) = fsbench(line).json
    assert max(run_counts) == 12 * 5, "the finalists' seeds and folds are one batch"
    assert {trial["status"] for trial in single["trials"]} == {"ok", "diverged"}
    assert [t.get("nll", 0) for t in batched["trials"]] == pytest.approx(
        [t.get("nll", 0) for t in single["trials"]], rel=1e-3
    )


def test_a_method_with_its_own_learn_runs_serially(fsbench, toys, emulate_accelerator):
    widths = emulate_accelerator()
    records = fsbench(f"run {toys} --method si --task headed_blobs --seeds 2 --json").json
    assert [(record["status"], record["batched"]) for record in records] == [("ok", 1)] * 2 and not widths


def test_a_stage_is_one_call_and_its_data_is_transferred_once(emulate_accelerator, monkeypatch):
    widths, task, transferred, device_put = emulate_accelerator(), HeadedBlobs(epochs=100), [], jax.device_put

    def record_transfer(tree, *arguments):
        if isinstance(tree, Batch) and len(tree.y) != CHUNK_SIZE:
            transferred.append(len(tree.y))
        return device_put(tree, *arguments)

    monkeypatch.setattr(jax, "device_put", record_transfer)
    methods = [Plain(learning_rate=rate) for rate in (0.01, 0.02)]
    results = run_batched(
        [start_run(m, task, get_cached_split(task), seed) for m in methods for seed in range(10)]
    )
    assert results[0].training.steps == 2100
    assert (widths, transferred) == ([20] * 3, [100] * 3)


def test_runs_with_different_data_train_on_their_own(emulate_accelerator):
    class SampledBlobs(Blobs):
        def subset(self, data, rng):
            return data.take(rng.permutation(len(data.y))[:40])

    task = SampledBlobs()
    arguments = [(Plain(learning_rate=0.01), task, get_cached_split(task), seed) for seed in (0, 1, 0, 2)]
    expected, widths = [train_and_evaluate(*run).metrics["nll"] for run in arguments], emulate_accelerator()
    actual = [result.metrics["nll"] for result in run_batched([start_run(*run) for run in arguments])]
    assert actual == pytest.approx(expected, rel=1e-5) and widths == [4]


def test_batched_runs_keep_the_callers_precision(fsbench, toys, emulate_accelerator):
    emulate_accelerator()
    with jax.default_matmul_precision("highest"):
        records = fsbench(f"run {toys} --method none --task blobs --seeds 2 --json").json
    assert [(r["batched"], r["device"]["matmul_precision"]) for r in records] == [(2, "highest")] * 2


@pytest.mark.parametrize("budget_bytes", [10**8, 10**9])
def test_the_run_count_decreases_with_size_and_fits_the_memory_budget(monkeypatch, budget_bytes):
    monkeypatch.setattr(run_batching, "_get_memory_budget", lambda: budget_bytes)
    parameter_counts, data_sizes = 10 ** np.arange(2, 8)[:, None], 10 ** np.arange(4, 11)
    run_counts = np.vectorize(run_batching.get_max_run_count)(parameter_counts, data_sizes)
    assert (np.diff(run_counts, axis=0) <= 0).all() and (np.diff(run_counts, axis=1) <= 0).all()
    assert run_counts[0, 0] > 1000
    assert (run_counts[-1] == 1).all() and (run_counts[:, -1] == 1).all()
    # A lower bound: the data and its stacked copy, and float32 weights, gradients and both Adam moments.
    run_bytes = 2 * data_sizes + 4 * 4 * parameter_counts
    assert (run_counts * run_bytes <= budget_bytes)[run_counts > 1].all()
