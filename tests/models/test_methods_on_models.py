"""On each model, every method either trains and differs from `none`, or declines for a known reason."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.mean_field import sample_logits
from fsbench_methods.vcl import Vcl
from harness import init_first_stage, run_without_timing
from model_zoo import CONTINUAL_TASKS, TASKS
from toys import HeadedBlobs

from fsbench.plugins.registry import Registry, build_method

pytestmark = pytest.mark.slow

METHODS = {plugin.name: plugin for plugin in Registry().load_all("method") if plugin.name != "none"}
INPUT_GRADIENT_METHODS = {"jacobian", "grad_l2", "adversarial"}
#: Every other pair must work. `kernel_ntk` does not use the model, and declines those unlike its own.
EXPECTED_DECLINES = {
    "transformer": {*INPUT_GRADIENT_METHODS, "frcl", "mixup"},
    "nnx_transformer": {*INPUT_GRADIENT_METHODS, "mixup"},
    "frozen_backbone": INPUT_GRADIENT_METHODS,
    "raw_parameters": {"dropout", "frcl", "fs_eb"},
    "wrapped": {"frcl", "fs_eb"},
    "frozen_by_optimizer": {"frcl"},
}
#: The models train by plain SGD, which diverges on a KL term whose curvature is 1 / (a small variance).
WIDE_VARIANCES = {"vcl": {"initial_variance": 0.1}, "sfsvi": {"initial_variance": 0.1, "prior_variance": 1.0}}


def list_pairs():
    """Each pair compiles several programs, so most are slow."""
    for model, method in itertools.product(TASKS, sorted(METHODS)):
        is_default = method == "dropout" or (model == "nnx_norm" and method in ("ntk", "ewc", "jacobian"))
        yield pytest.param(model, method, marks=() if is_default else pytest.mark.slow)


@functools.cache
def select_task(model, method):
    """Prefer the continual task, which uses more of a method's hooks."""
    if method == "agem":  # It changes only gradients that conflict with an earlier stage's.
        members = {"view": lambda _, data, stage, rng: data._replace(y=np.full_like(data.y, stage))}
        return type(model, (type(CONTINUAL_TASKS[model]),), members)()
    tasks = (TASKS[model],) if method == "dropout" else (CONTINUAL_TASKS[model], TASKS[model])
    return next((task for task in tasks if not build_method(METHODS[method], task, {}).declines(task)), None)


@functools.cache
def compute_nll(plugin_name, task):
    plugin = Registry().load("method", plugin_name)
    settings = {} if plugin_name == "kernel_ntk" else {"learning_rate": 0.01}
    settings |= WIDE_VARIANCES.get(plugin_name, {})
    return run_without_timing(build_method(plugin, task, settings), task).metrics["nll"]


@pytest.mark.parametrize("model", TASKS)
def test_only_the_expected_methods_decline(model):
    declining = {method for method in METHODS.keys() - {"kernel_ntk"} if select_task(model, method) is None}
    assert declining == EXPECTED_DECLINES.get(model, set())


@pytest.mark.parametrize(("model", "method"), list(list_pairs()))
def test_a_method_that_accepts_a_model_changes_its_result(model, method):
    if task := select_task(model, method):
        assert compute_nll(method, task) != pytest.approx(compute_nll("none", task), rel=1e-7, abs=0)
    else:
        assert method in {"kernel_ntk", *EXPECTED_DECLINES.get(model, ())}


@pytest.mark.parametrize("model", ["wrapped", "transformer", "nnx_norm"])
def test_a_mean_field_sample_of_negligible_variance_is_the_models_own_output(model):
    stage, q, _ = init_first_stage(Vcl(initial_variance=1e-24), CONTINUAL_TASKS[model])
    batch = stage.take(np.arange(5))
    logits = jax.jit(sample_logits)(stage.net, q, batch, jax.random.key(0))
    np.testing.assert_allclose(logits, stage.net(q.mean, batch), atol=1e-5)


def test_vcl_leaves_the_heads_of_later_stages_alone_however_they_are_written():
    class SeparateHeads(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.relu(nn.Dense(8)(x))
            heads = [
                nn.Dense(3, name=f"last{i}")(nn.relu(nn.Dense(4, name=f"first{i}")(hidden))) for i in range(3)
            ]
            return jnp.concatenate(heads, axis=1)

    method, task = Vcl(), type("Task", (HeadedBlobs,), {"network": lambda _: SeparateHeads()})()
    stage, initial, state = init_first_stage(method, task)
    q, _ = method.learn(stage, initial, state)
    is_unchanged = jax.tree.map(lambda a, b: bool((a == b).all()), q.mean, initial.mean)
    assert {name for name, layer in is_unchanged.items() if all(layer.values())} == {
        "first1",
        "last1",
        "first2",
        "last2",
    }
