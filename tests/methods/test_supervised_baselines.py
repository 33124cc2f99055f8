"""`label_smoothing`, `mixup`, `sam`, `ema`, `adamw`, `l2_init` and `fs_eb` against Optax and dense references."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from fsbench_methods.adamw import AdamW
from fsbench_methods.ema import Ema
from fsbench_methods.fs_eb import FsEb
from fsbench_methods.l2_init import L2Init
from fsbench_methods.label_smoothing import LabelSmoothing
from fsbench_methods.mixup import Mixup
from fsbench_methods.none import Plain
from fsbench_methods.sam import Sam
from fsbench_tasks.uci import UciYacht
from harness import evaluate_penalty, flatten_tree, init_first_stage, make_step, perturb_params
from numpy.testing import assert_allclose
from scipy import stats
from toys import Blobs

STEP_COUNT = 6


@dataclass(frozen=True)
class FullBatchBlobs(Blobs):
    """Every step sees all examples, so a reference needs no knowledge of their order."""

    epochs: int = STEP_COUNT
    batch_size: int = 90


class SgdBlobs(FullBatchBlobs):
    def optimizer(self, learning_rate, steps):
        return optax.sgd(learning_rate)


def train_with_optax(stage, params, optimizer, step_count=STEP_COUNT):
    """Return the parameters after each step of a plain Optax loop."""

    def compute_loss(params):
        logits = stage.task.network().apply({"params": params}, stage.data.x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, stage.data.y).mean()

    @jax.jit
    def take_step(params, state):
        gradient_fn = jax.grad(compute_loss)
        change, state = optimizer.update(
            gradient_fn(params), state, params, grad_fn=lambda p, _: gradient_fn(p)
        )
        return optax.apply_updates(params, change), state

    optimizer, history = optax.with_extra_args_support(optimizer), []
    state = optimizer.init(params)
    for _ in range(step_count):
        params, state = take_step(params, state)
        history.append(params)
    return history


def assert_trains_like(method, task, optimizer):
    stage, params, state = init_first_stage(method, task)
    actual, expected = method.learn(stage, params, state)[0], train_with_optax(stage, params, optimizer)[-1]
    assert_allclose(flatten_tree(actual), flatten_tree(expected), atol=1e-5)


def test_label_smoothing_matches_optax():
    method = LabelSmoothing(strength=0.3)
    step = make_step(*init_first_stage(method, Blobs()))
    targets = optax.smooth_labels(jax.nn.one_hot(step.batch.y, 3), 0.3)
    assert method.loss(step) == pytest.approx(
        float(optax.softmax_cross_entropy(step.logits, targets).mean()), rel=1e-6
    )


def test_mixup_is_cross_entropy_on_mixed_inputs_and_one_hot_labels():
    method = Mixup(strength=2.0)
    step = make_step(*init_first_stage(method, Blobs()))
    weight, permutation = method.sample_mixture(step.key, 16)
    assert 0.01 < weight < 0.99 and sorted(permutation.tolist()) == list(range(16)) != permutation.tolist()
    x, y = (weight * v + (1 - weight) * v[permutation] for v in (step.batch.x, np.eye(3)[step.batch.y]))
    expected = optax.softmax_cross_entropy(Blobs().network().apply({"params": step.params}, x), y).mean()
    assert method.loss(step) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("strength", [0.01, 0.2, 4.0])
def test_mixup_weights_have_the_moments_of_a_beta_distribution(strength):
    keys = jax.random.split(jax.random.key(0), 20_000)
    weights = jax.jit(jax.vmap(lambda key: Mixup(strength=strength).sample_mixture(key, 2)[0]))(keys)
    assert_allclose((weights.mean(), weights.var()), stats.beta.stats(strength, strength), rtol=0.03)


def test_sam_matches_optax():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.7))
    optimizer = optax.contrib.sam(optax.sgd(0.3), ascent, opaque_mode=True)
    assert_trains_like(Sam(strength=0.7, learning_rate=0.3), SgdBlobs(), optimizer)


def test_sam_is_finite_at_a_zero_gradient():
    step = make_step(*init_first_stage(Sam(), Blobs()))
    gradient = Sam().compute_gradient(step, lambda params=step.params: optax.tree.sub(params, step.params))
    assert not flatten_tree(gradient).any()


def test_ema_matches_the_debiased_average_of_optax_and_predicts_with_it():
    method = Ema(strength=0.5, learning_rate=0.3)
    stage, params, state = init_first_stage(method, SgdBlobs())
    history, average = train_with_optax(stage, params, optax.sgd(0.3)), optax.ema(np.exp(-1 / 3))
    average_state = average.init(params)
    for iterate in history:
        expected, average_state = average.update(iterate, average_state)
    trained, state = method.learn(stage, params, state)
    assert_allclose(flatten_tree(trained), flatten_tree(history[-1]), atol=1e-5)
    batch = stage.take(np.arange(5))
    assert_allclose(
        method.predict(stage.net, trained, state, batch, None), stage.net(expected, batch), atol=1e-5
    )


def test_ema_averages_running_statistics():
    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(3)(nn.BatchNorm(not train, momentum=0.5)(x))

    method = Ema(strength=1e6)
    stage, params, state = init_first_stage(
        method, type("Task", (SgdBlobs,), {"network": lambda _: Normalized()})()
    )
    actual = method.learn(stage, params, state)[1].model_state["batch_stats"]["BatchNorm_0"]["mean"]
    expected = np.mean(1 - 0.5 ** np.arange(1, STEP_COUNT + 1)) * stage.data.x.mean(axis=0)
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_adamw_matches_optax(schedule):
    rate = optax.cosine_decay_schedule(0.03, STEP_COUNT) if schedule == "cosine" else 0.03
    method = AdamW(strength=2.0, learning_rate=0.03, schedule=schedule)
    assert_trains_like(method, SgdBlobs(), optax.adamw(rate, weight_decay=2.0))


def test_adamw_has_its_own_learning_rates_only_on_a_task_with_another_optimizer():
    assert AdamW.defaults(Blobs()) == Plain.defaults(Blobs()) | {"schedule": "constant"}
    assert AdamW.defaults(UciYacht()) == {"learning_rate": UciYacht.learning_rate, "schedule": "cosine"}
    assert AdamW.search_space(Blobs())["learning_rate"] == Blobs().learning_rates
    assert AdamW.defaults(SgdBlobs()) == {"learning_rate": 1e-3, "schedule": "cosine"}
    assert AdamW.search_space(SgdBlobs())["learning_rate"] != SgdBlobs().learning_rates


def test_adamw_does_not_decay_frozen_parameters():
    layers = [nn.Dense(8), jax.lax.stop_gradient, nn.Dense(3)]
    method = AdamW(strength=1.0, learning_rate=0.1)
    task = type("Task", (Blobs,), {"network": lambda _: nn.Sequential(layers)})()
    stage, params, state = init_first_stage(method, task)
    trained = method.learn(stage, params, state)[0]
    assert (trained["layers_0"]["kernel"] == params["layers_0"]["kernel"]).all()
    assert (trained["layers_2"]["kernel"] != params["layers_2"]["kernel"]).all()


def test_l2_init_is_half_the_squared_distance_from_the_initial_weights():
    stage, initial, state = init_first_stage(L2Init(strength=3.0), Blobs())
    change = flatten_tree(params := perturb_params(initial)) - flatten_tree(initial)
    value, gradient = evaluate_penalty(stage, params, state)
    assert value == pytest.approx(1.5 * change @ change, rel=1e-5)
    assert_allclose(flatten_tree(gradient), 3 * change, atol=1e-6)


def test_fs_eb_is_the_negative_log_density_of_its_sources_prior():
    scale, diagonal, prior_variance, example_count = 0.3, 0.05, 0.1, 90
    method = FsEb(
        strength=1 / diagonal,
        feature_variance=scale / diagonal,
        weight_decay=1 / (example_count * prior_variance),
    )
    stage, initial, state = init_first_stage(method, Blobs())
    params, x = perturb_params(initial, 0.5), stage.data.x[:10]
    features = np.tanh(np.float64(x @ initial["layers_0"]["kernel"] + initial["layers_0"]["bias"]))
    prior = stats.multivariate_normal(cov=scale * (features @ features.T + 1) + diagonal * np.eye(10))
    logits = Blobs().network().apply({"params": params}, x)
    function_term = (prior.logpdf(np.zeros(10)) - prior.logpdf(logits.T)).sum()
    expected = (function_term + (flatten_tree(params) ** 2).sum() / (2 * prior_variance)) / example_count
    assert evaluate_penalty(stage, params, state)[0] == pytest.approx(expected, rel=1e-3)
    without_decay = replace(method, weight_decay=0.0).penalty(make_step(stage, params, state))
    assert without_decay == pytest.approx(function_term / example_count, rel=1e-3)
