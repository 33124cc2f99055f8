"""`lwf`, `derpp`, `agem`, `sfr` and `joint` against dense references."""

import jax
import numpy as np
import pytest
from fsbench_methods.agem import Agem
from fsbench_methods.derpp import DerPlusPlus
from fsbench_methods.joint import Joint
from fsbench_methods.lwf import Lwf
from fsbench_methods.none import Plain
from fsbench_methods.sfr import Sfr
from harness import (
    compute_dense_jacobian,
    evaluate_penalty,
    flatten_tree,
    get_next_stage,
    init_first_stage,
    make_step,
    perturb_params,
    run_without_timing,
)
from method_helpers import end_two_stages, get_weights
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax
from toys import HeadedBlobs, LinearRolledBlobs, RolledBlobs

from fsbench import Data


class IncrementalBlobs(RolledBlobs):
    classes, class_incremental = 6, True

    def view(self, data, stage, rng):
        return data.take(data.y // 2 == stage)


def apply_network(stage, params, x):
    return np.float64(stage.task.network().apply({"params": params}, x))


@pytest.mark.parametrize(
    ("task", "output_groups"),
    [(HeadedBlobs(), [slice(3), slice(3, 6)]), (RolledBlobs(), [slice(3)]), (IncrementalBlobs(), [slice(4)])],
)
def test_lwf_distils_the_learned_heads_or_classes_on_the_current_batch(task, output_groups):
    stage, _, teacher, state = end_two_stages(Lwf(strength=0.7, temperature=3.0), task)
    stage, params = get_next_stage(stage), perturb_params(teacher, 0.5, seed=2)
    old, new = (apply_network(stage, p, stage.data.x[:16]) / 3 for p in (teacher, params))
    losses = [
        -(softmax(old[:, g], axis=1) * log_softmax(new[:, g], axis=1)).sum() / 16 for g in output_groups
    ]
    value, gradient = evaluate_penalty(stage, params, state)
    assert value == pytest.approx(0.7 * 9 * sum(losses), rel=1e-5)
    assert np.isfinite(flatten_tree(gradient)).all()


def test_derpp_stores_the_logits_of_the_step_at_which_an_example_entered():
    method = DerPlusPlus(strength=0.3, label_strength=2.0, context_size=5)
    stage, initial, memory = init_first_stage(method, RolledBlobs())
    for index in range(2):
        batch = stage.take(np.arange(8) + 8 * index)
        memory = method.after_step(make_step(stage, perturb_params(initial, seed=index), memory, batch), None)
    x, y = stage.data.take(np.arange(16))
    stored = np.concatenate(
        [apply_network(stage, perturb_params(initial, seed=i), x[8 * i :][:8]) for i in (0, 1)]
    )
    first, second = np.split(np.asarray(memory.sample(jax.random.key(0), 10)), 2)
    logits = apply_network(stage, initial, x)
    expected = (
        0.3 * ((logits - stored)[first] ** 2).mean()
        - 2 * log_softmax(logits, axis=1)[second, y[second]].mean()
    )
    assert evaluate_penalty(stage, initial, memory)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_agem_projects_only_a_gradient_that_opposes_that_of_the_memory(sign):
    method = Agem(context_size=40)
    stage, _, params, memory = end_two_stages(method, LinearRolledBlobs())
    x, y, _ = memory.examples.take(slice(12))
    reference = x.T @ (softmax(x @ get_weights(params), axis=1) - np.eye(3)[y]) / 12
    orthogonal = np.random.default_rng(0).normal(size=reference.shape)
    orthogonal -= np.vdot(orthogonal, reference) / np.vdot(reference, reference) * reference
    gradient = np.float32(orthogonal + sign * reference)
    actual = method.compute_gradient(make_step(stage, params, memory), lambda: {"kernel": gradient})
    assert_allclose(actual["kernel"], gradient if sign > 0 else orthogonal, atol=1e-5)


def compute_sfr_term(stage, anchor, params):
    """Return Σ_c uᵀK⁻¹BK⁻¹u / 2M for one stage, from explicit Jacobians."""
    everything, coreset = stage.take(np.arange(stage.size)), stage.coreset()
    jacobian = compute_dense_jacobian(lambda p: stage.net(p, everything), anchor)
    p = softmax(np.float64(stage.net(anchor, everything)), axis=1)
    change, total = np.float64(stage.net(params, everything) - stage.net(anchor, everything))[coreset], 0
    for c, u in enumerate(change.T):
        columns = jacobian[coreset, c] @ jacobian[:, c].T
        weights = np.linalg.solve(columns[:, coreset], u)
        total += (p[:, c] * (1 - p[:, c]) * (weights @ columns) ** 2).sum() if c in stage.data.y else u @ u
    return total / (2 * len(coreset))


class SmallStageBlobs(RolledBlobs):
    def view(self, data, stage, rng):
        return Data(data.x[stage::24], data.y[stage::24])


@pytest.mark.parametrize(
    "task", [HeadedBlobs(), IncrementalBlobs(), SmallStageBlobs()], ids=lambda t: type(t).__name__
)
@pytest.mark.parametrize("stages_per_step", ["one", "all"])
def test_sfr_matches_explicit_jacobians_on_average_over_steps(task, stages_per_step):
    method = Sfr(strength=2.0, weight_decay=0.01, stages_per_step=stages_per_step)
    stage, first_params, second_params, state = end_two_stages(method, task)
    params = perturb_params(second_params, seed=2)
    terms = compute_sfr_term(init_first_stage(method, task)[0], first_params, params)
    terms += compute_sfr_term(stage, second_params, params)
    values = [evaluate_penalty(stage, params, state, stage.take(np.arange(3)), count)[0] for count in (0, 1)]
    assert np.mean(values) == pytest.approx(2 * terms + 0.005 * (flatten_tree(params) ** 2).sum(), rel=5e-3)
    assert (values[0] == values[1]) == (stages_per_step == "all")


def test_joint_trains_on_all_stages_so_far_each_on_its_own_head():
    class AugmentedBlobs(HeadedBlobs):
        def prepare(self, x):
            return 2 * x

        def augment(self, x, key):
            return x + 1

    method = Joint(learning_rate=1e-12)
    first, params, state = init_first_stage(method, AugmentedBlobs(epochs=1, batch_size=1))
    _, state = method.learn(first, params, state)
    method.learn(second := get_next_stage(first), params, state)
    losses = [
        -log_softmax(apply_network(s, params, 2 * s.data.x + 1)[:, 3 * s.index :][:, :3], axis=1)[
            np.arange(s.size), s.data.y
        ]
        for s in (first, second)
    ]
    assert second.curves[0][0, 0] == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)


def test_only_joint_is_over_budget():
    joint, plain = (run_without_timing(method, RolledBlobs()) for method in (Joint(), Plain()))
    assert (joint.stored.examples, joint.training.steps, joint.over_budget) == (297, 3 * (7 + 13 + 19), True)
    assert (plain.training.steps, plain.over_budget) == (3 * 21, False)


def test_a_row_that_takes_more_steps_than_the_task_allows_is_not_ranked(fsbench, toys, tmp_path):
    (tmp_path / "twice.py").write_text(
        "from fsbench import Method\n"
        "class Twice(Method):\n"
        "    def learn(self, stage, params, state):\n"
        "        return stage.fit(*stage.fit(params, state))\n"
    )
    result = fsbench(
        f"run {toys} --plugin twice.py --method none,map,twice,joint --task rolled_blobs --seeds 2"
    )
    ranked, others = result.stdout.split("Not ranked: stores more examples or takes more steps")
    assert all(name in others and name not in ranked for name in ("twice", "joint"))
