"""The training loop, and the evaluation of one run."""

import jax
import numpy as np
import optax
import pytest
from fsbench_methods.dropout import Dropout
from fsbench_methods.map import WeightDecay
from fsbench_methods.none import Plain
from harness import flatten_tree, init_first_stage, run_without_timing
from toys import Blobs, HeadedBlobs, ManyBlobs, RolledBlobs

from fsbench import Method
from fsbench.training.splits import load_tuning_split
from fsbench.utils.errors import DivergenceError
from fsbench.utils.rng import make_rng


def test_training_equals_a_plain_optax_loop():
    method, task = WeightDecay(strength=0.1, learning_rate=0.01), Blobs(epochs=25)
    stage, params, state = init_first_stage(method, task)
    trained, _ = method.learn(stage, params, state)

    optimizer = optax.adam(0.01)

    @jax.jit
    def take_step(params, state, x, y):
        def compute_objective(params):
            logits = task.network().apply({"params": params}, x)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
            return loss + 0.05 * optax.tree.norm(params, squared=True)

        updates, state = optimizer.update(jax.grad(compute_objective)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for epoch in range(25):
        for rows in np.resize(make_rng(0, "order", 0, 0, epoch).permutation(90), (6, 16)):
            params, state = take_step(params, state, *stage.data.take(rows))
    np.testing.assert_allclose(flatten_tree(trained), flatten_tree(params), atol=1e-5)


def test_a_run_is_deterministic_given_its_seed():
    method, task = Dropout(), HeadedBlobs()
    assert (
        run_without_timing(method, task)
        == run_without_timing(method, task)
        != run_without_timing(method, task, seed=1)
    )


def test_a_methods_random_draws_do_not_change_the_shared_streams():
    class RngConsumer(Method):
        def learn(self, stage, params, state):
            stage.rng.random(1000)
            return stage.fit(params, state)

    assert run_without_timing(RngConsumer(), RolledBlobs()) == run_without_timing(Plain(), RolledBlobs())


def test_every_test_example_is_scored_once_and_without_its_label_or_stage():
    batches = []

    class BatchRecorder(Method):
        traced_prediction = False

        def predict(self, net, params, state, batch, key):
            batches.append(batch)
            return np.asarray(batch.x)[:, :3]

    result = run_without_timing(BatchRecorder(), RolledBlobs())
    x, y = RolledBlobs().test_data()
    accuracies = [np.mean(np.roll(x, s, axis=1)[s:, :3].argmax(axis=1) == y[s:]) for s in range(3)]
    assert result.scored == [601, 600, 599]
    assert result.accuracy_matrix == [accuracies[: n + 1] + [None] * (2 - n) for n in range(3)]
    assert result.metrics["accuracy"] == pytest.approx(np.mean(accuracies))
    assert not any(batch.y.any() or batch.stage.any() for batch in batches)


def test_divergence_names_the_step():
    with pytest.raises(DivergenceError, match="not finite at step 1 of stage 1"):
        run_without_timing(WeightDecay(strength=3e38), Blobs())


def test_a_collection_averages_its_problems_and_tunes_on_others():
    result = run_without_timing(Plain(), ManyBlobs())
    assert list(result.problems) == ["3", "4", "5"]
    assert len(set(result.problems.values())) == 3
    assert result.metrics["accuracy"] == pytest.approx(np.mean(list(result.problems.values())))
    assert list(load_tuning_split(ManyBlobs()).problems) == ["0", "1", "2"]
