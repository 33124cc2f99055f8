"""`Memory` as a reservoir, and the count of stored examples."""

import itertools
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import derpp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import evaluate_penalty, get_next_stage, init_first_stage, make_step, perturb_params
from harness import run_without_timing as run_experiment
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from scipy.stats import chisquare
from toys import LinearRolledBlobs

from fsbench import Batch, Memory, Method
from fsbench.interface.memory import count_stored_examples


class ThreeSlots(LinearRolledBlobs):
    memory_size = 1


@pytest.fixture
def stage():
    """The first stage of a task whose memory has 3 × 6 slots."""
    return init_first_stage(Method(), LinearRolledBlobs())[0]


def make_numbered_batch(start, stop):
    numbers = np.arange(start, stop, dtype=np.int32)
    return Batch(np.float32(numbers[:, None].repeat(4, axis=1)), numbers, numbers)


@pytest.mark.parametrize("boundaries", [(0, 7), (0, 2, 5, 7)])
def test_reservoir_holds_every_subset_with_equal_probability(boundaries):
    """With 3 slots, several examples of one batch often draw the same slot."""
    empty = Memory.empty(init_first_stage(Method(), ThreeSlots())[0], extras={"number": 0})

    def fill_reservoir(key):
        memory = empty
        for start, stop in itertools.pairwise(boundaries):
            batch = make_numbered_batch(start, stop)
            memory = memory.update_reservoir(batch, jax.random.fold_in(key, start), {"number": batch.y})
        return memory

    memories = jax.jit(jax.vmap(fill_reservoir))(jax.random.split(jax.random.key(0), 20_000))
    numbers = np.asarray(memories.examples.y)
    for column in (memories.examples.x[..., 0], memories.examples.stage, memories.extras["number"]):
        assert_array_equal(column, numbers)
    assert_allclose(np.bincount(numbers.ravel()) / len(numbers), 3 / 7, atol=0.015)
    subset_counts = Counter(map(tuple, np.sort(numbers).tolist()))
    assert set(subset_counts) == set(itertools.combinations(range(7), 3))
    assert chisquare(list(subset_counts.values())).pvalue > 1e-3


def test_context_sample_and_mean_use_only_the_stored_examples_of_a_reservoir(stage):
    memory, key = Memory.empty(stage, context_size=8), jax.random.key(0)
    assert memory.mean(jnp.full(5, jnp.nan)) == 0
    for seen_count in range(5, 30, 5):
        batch, size = make_numbered_batch(seen_count - 5, seen_count), min(seen_count, 18)
        memory = jax.jit(Memory.update_reservoir)(memory, batch, jax.random.key(seen_count))
        assert count_stored_examples(memory) == memory.size == size
        contexts = np.asarray(memory.contexts)[:, np.asarray(memory.mask)]
        assert {len(set(indices)) for indices in contexts} == {min(size, 8)}
        for indices, tolerance in ((contexts.ravel(), 0.02), (memory.sample(key, 20_000), 0.12)):
            assert_allclose(np.bincount(indices) / len(indices), np.full(size, 1 / size), rtol=tolerance)
        assert memory.mean(jnp.ones(30)) == 1
        if size <= 8:
            assert memory.mean(memory.examples.y[memory.context(3)]) == (size - 1) / 2


def test_invalid_arguments_are_rejected(stage):
    memory, batch, key = Memory.empty(stage), make_numbered_batch(0, 18), jax.random.key(0)
    with_extras = Memory.empty(stage, extras=np.zeros(3))
    for call, message in [
        (lambda: memory.update_reservoir(batch, key, np.zeros((18, 3))), "extras must have shape None"),
        (lambda: with_extras.update_reservoir(batch, key), r"shape \(18, 3\).*got None"),
        (lambda: with_extras.update_reservoir(batch, key, np.zeros((18, 1))), r"got \(18, 1\)"),
        (lambda: with_extras.add(stage), "add does not store extras"),
        (lambda: memory.add(stage, np.arange(7)), "task.memory_size is 6"),
        (lambda: memory.add(stage).add(stage).add(stage).add(stage), "0 slots are free"),
        (lambda: memory.mean(np.zeros((5, 3))), r"got shape \(5, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_examples_that_several_memories_share_count_once(stage):
    empty = Memory.empty(stage)
    coreset, repeated = empty.add(stage), empty.add(stage, np.array([0, 0, 1]))
    assert count_stored_examples({"a": coreset, "b": [Memory.empty(stage, 4).add(stage), empty]}) == 6
    assert count_stored_examples((coreset, coreset.add(get_next_stage(stage)))) == 12
    assert count_stored_examples(repeated) == 3
    assert count_stored_examples((repeated, empty.add(stage, np.array([1, 2])))) == 4
    assert count_stored_examples((coreset, SimpleNamespace(stored_examples=5), None)) == 11


def test_derpp_matches_its_formula_with_the_logits_of_the_step_that_stored_each_example():
    assert len(Path(derpp.__file__).read_text().splitlines()) <= 25
    method = derpp.DarkReplay(strength=0.5, label_weight=3.0)
    stage, old_params, memory = init_first_stage(method, LinearRolledBlobs())
    assert evaluate_penalty(stage, old_params, memory)[0] == 0
    memory = jax.jit(lambda: method.after_step(make_step(stage, old_params, memory), None))()
    params = perturb_params(old_params)
    first, second = (memory.sample(key, 32)[:16] for key in jax.random.split(jax.random.key(0)))
    old, new = (stage.data.x @ np.asarray(p["kernel"]) for p in (old_params, params))
    losses = -log_softmax(new, axis=1)[second, stage.data.y[second]]
    expected = 0.5 * (((new - old)[first] ** 2).mean() + 3 * losses.mean())
    assert evaluate_penalty(stage, params, memory)[0] == pytest.approx(expected, rel=1e-4)


def test_derpp_fills_the_whole_budget_and_compiles_one_step(compilations):
    assert run_experiment(derpp.DarkReplay(), LinearRolledBlobs()).stored.examples == 18
    assert compilations.count("jit(train_steps)") == 1
