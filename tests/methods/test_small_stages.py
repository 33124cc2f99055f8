"""Methods on stages that have fewer examples than `memory_size`."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods import frcl
from fsbench_methods.fromp import Fromp
from fsbench_methods.function_l2 import FunctionL2
from fsbench_methods.ntk import Ntk
from fsbench_methods.replay import Replay
from fsbench_methods.sfsvi import Sfsvi
from fsbench_methods.vcl import Vcl
from harness import evaluate_penalty, flatten_tree, get_next_stage, init_first_stage, perturb_params
from harness import run_without_timing as run_experiment
from method_helpers import compute_linear_fisher, end_two_stages, get_weights
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax
from test_frcl import compute_dense_kl
from toys import Blobs, HeadedBlobs, LinearRolledBlobs

from fsbench import Data, Stage


def truncate_stage(data, stage, sizes):
    return data.take(np.arange(10 * stage, 10 * stage + sizes[stage]))


class SmallStages(LinearRolledBlobs):
    """`memory_size` is 6, so the first two stages are stored whole."""

    def view(self, data, stage, rng):
        return truncate_stage(data, stage, (3, 4, 9))


class HeadedSmallStages(HeadedBlobs):
    def view(self, data, stage, rng):
        return truncate_stage(data, stage, (4, 1, 9))


def get_first_two_stages(method):
    first = init_first_stage(method, SmallStages())[0]
    return first, get_next_stage(first)


def compute_replay(x, y, anchor, params):
    return -log_softmax(x @ get_weights(params), axis=1)[np.arange(len(y)), y].mean()


def compute_function_l2(x, y, anchor, params):
    change = x @ (get_weights(params) - get_weights(anchor))
    return np.sqrt((change**2).sum(axis=1) + 1e-6).mean() ** 2


def compute_ntk(x, y, anchor, params):
    change, kernel = x @ (get_weights(params) - get_weights(anchor)), x @ x.T
    return (change * np.linalg.solve(kernel + 0.1 * kernel.diagonal().mean() * np.eye(len(x)), change)).sum()


def compute_sfsvi(x, y, anchor, params):
    (m, v), (m0, v0) = ((x @ get_weights(q.mean), x**2 @ get_weights(q.variance)) for q in (params, anchor))
    return ((np.log(v0 / v) + (v + (m - m0) ** 2) / v0 - 1) / 2).sum(axis=1).mean()


@pytest.mark.parametrize(
    ("method", "compute_reference"),
    [
        (Replay(strength=1.0, context_size=40), compute_replay),
        (FunctionL2(strength=1.0, context_size=40), compute_function_l2),
        (Ntk(strength=1.0, context_size=40, ridge=0.1), compute_ntk),
        (Sfsvi(strength=1.0, context_size=40), compute_sfsvi),
    ],
    ids=["replay", "function_l2", "ntk", "sfsvi"],
)
def test_context_penalty_uses_each_example_of_small_stages_once(method, compute_reference):
    stage, _, anchor, state = end_two_stages(method, SmallStages())
    x, y = map(np.concatenate, zip(*(s.data for s in get_first_two_stages(method)), strict=True))
    params = perturb_params(anchor, seed=2)
    expected = compute_reference(np.float64(x), y, anchor, params)
    actual, _ = evaluate_penalty(stage, params, state, stage.take(np.arange(4)))
    assert actual == pytest.approx(expected, rel=1e-3)


def test_fromp_matches_the_dense_penalty_on_small_stages():
    method = Fromp(strength=2.0, prior_precision=0.5, jitter=1e-3)
    stage, first_params, anchor, state = end_two_stages(method, SmallStages())
    first, second = get_first_two_stages(method)
    curvature = 3 * compute_linear_fisher(first.data, first_params)
    curvature += 4 * compute_linear_fisher(second.data, anchor)
    params, expected = perturb_params(anchor, seed=2), 0
    for x in (first.data.x, second.data.x):
        p = softmax(x @ get_weights(anchor), axis=1)
        jacobians = np.einsum("nc,nck,nj->cnjk", p, np.eye(3) - p[:, None], x).reshape(3, len(x), -1)
        for g, d in zip(jacobians, (softmax(x @ get_weights(params), axis=1) - p).T, strict=True):
            expected += d @ np.linalg.solve(g / (curvature.ravel() + 0.5) @ g.T + 1e-3 * np.eye(len(x)), d)
    actual, _ = evaluate_penalty(stage, params, state, stage.take(np.arange(4)))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_frcl_matches_the_dense_kl_and_prediction_on_small_stages():
    method, rng = frcl.Frcl(ridge=0.1), np.random.default_rng(0)
    first, q, state = init_first_stage(method, HeadedSmallStages())
    q = frcl.FrclParams(q.network, jnp.array(rng.normal(size=(9, 3))), jnp.array(rng.normal(size=(9, 3, 9))))
    stages = first, get_next_stage(first)
    for stage in stages:
        state = method.end_stage(stage, q, state)
    current, factors = q._replace(network=perturb_params(q.network)), np.swapaxes(q.lower_factor, 0, 1)
    for stage in stages:
        batch = stage.take(np.arange(stage.size))
        old, new = (np.float64(frcl.compute_features(stage.net, p.network, batch)) for p in (q, current))
        jitter = 0.1 * (old**2).sum(axis=1).mean() * np.eye(stage.size)
        mean, prior = old @ np.float64(q.mean), new @ new.T + jitter
        covariances = [old @ factor @ factor.T @ old.T + jitter for factor in factors]
        kl = sum(compute_dense_kl(m, s, prior) for m, s in zip(mean.T, covariances, strict=True))
        penalty, _ = evaluate_penalty(stage, current, state, batch, count=stage.index)
        assert penalty * stage.size - frcl.compute_weight_kl(q) == pytest.approx(2 * kl, rel=1e-3)

        a = np.linalg.solve(prior, new @ new.T).T
        variance = np.transpose([np.diag(new @ new.T - a @ (prior - s) @ a.T) for s in covariances])
        expected = (a @ mean - (a @ mean).mean(axis=1, keepdims=True)) / np.sqrt(1 + np.pi / 8 * variance)
        assert_allclose(jax.jit(method.predict)(stage.net, current, state, batch, None), expected, atol=1e-4)


@pytest.mark.slow
def test_vcl_trains_on_half_of_a_small_stage_and_adapts_each_head_to_its_own_examples(monkeypatch):
    calls = []

    def record_fit(stage, params, state, *, indices, source=None, epochs=None):
        calls.append(len(indices) if source is None else np.asarray(source.stage)[indices].tolist())
        return params, state

    monkeypatch.setattr(Stage, "fit", record_fit)
    result = run_experiment(Vcl(prediction_samples=1), HeadedSmallStages())
    assert calls == [2, [0, 0], 1, [0, 0], 3, [0, 0], [2] * 6]
    assert result.stored.examples == 2 + 0 + 6


def test_the_record_counts_the_examples_that_are_stored():
    assert run_experiment(Replay(), SmallStages()).stored.examples == 3 + 4 + 6


class MeanEmbedding(nn.Module):
    """Token 0 is padding, so an input of zeros gives 0 / 0."""

    @nn.compact
    def __call__(self, tokens):
        mask = (tokens > 0)[..., None]
        return (nn.Embed(5, 3)(tokens) * mask).sum(axis=1) / mask.sum(axis=1)


@dataclass(frozen=True)
class Tokens(Blobs):
    stages = 2

    def network(self):
        return MeanEmbedding()

    def prepare(self, x):
        return x

    def training_data(self):
        return Data(np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1]] * 6, np.int32), np.arange(18) % 3)

    test_data = training_data


@pytest.mark.parametrize("method", [Replay(), FunctionL2(), Ntk()], ids=lambda method: type(method).__name__)
def test_unfilled_slots_give_a_zero_gradient_on_a_model_that_is_nan_on_zeros(method):
    stage, params, state = init_first_stage(method, Tokens())
    penalty, gradient = evaluate_penalty(stage, params, state)
    assert penalty == 0
    assert not flatten_tree(gradient).any()
    assert np.isfinite(flatten_tree(method.end_stage(stage, params, state))).all()
