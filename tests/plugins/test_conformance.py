"""The checks of `fsbench check`, on every registered method and bundled task."""

import pytest
from harness import get_cached_split

from fsbench.interface.settings import get_setting_values
from fsbench.plugins.registry import Registry, build_method, build_task
from fsbench.training.experiment import train_and_evaluate
from fsbench.workflows.method_checks import check_method
from fsbench.workflows.task_checks import check_task

REGISTRY = Registry()
METHODS = {plugin.name: plugin for plugin in REGISTRY.load_all("method")}
TASKS = {plugin.name: plugin for plugin in REGISTRY.load_all("task") if plugin.cls.bundled}
REQUIRED_METHOD_CHECKS = {
    "trains",
    "beats chance",
    "resumes from a checkpoint",
    "has a valid search space",
    "uses every setting",
}
METHOD_CHECKS = REQUIRED_METHOD_CHECKS | {
    "is plain training at zero strength",
    "differs at positive strength",
    "differs from no regularizer",
    "stays within the memory size",
    "is flat at its anchor",
}
TASK_CHECKS = {
    "loads the same data twice",
    "keeps test data out of training",
    "keeps examples apart",
    "trains without a regularizer",
    "has a loss that falls",
    "resumes from a checkpoint",
}


def test_every_built_in_plugin_loads():
    assert REGISTRY.load_errors == []
    assert len(METHODS) >= 28


FAST_METHODS = ("none", "map", "ntk", "kernel_ntk", "replay", "ema")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in FAST_METHODS)) for n in METHODS]
)
def test_method_conforms_and_a_second_seed_or_trial_compiles_nothing(name, compilations):
    plugin = METHODS[name]
    results = list(check_method(plugin, REGISTRY))
    assert [result for result in results if result.failure] == []
    titles = {result.check for result in results}
    assert REQUIRED_METHOD_CHECKS <= titles <= METHOD_CHECKS
    if name == "ntk":  # Every check applies to it.
        assert titles == METHOD_CHECKS

    tasks = [build_task(TASKS[task], {"epochs": 2}) for task in ("split_digits", "digits")]
    task = next(task for task in tasks if not build_method(plugin, task, {}).declines(task))
    first = train_and_evaluate(build_method(plugin, task, {}), task, get_cached_split(task), seed=0)
    values = {setting: axis.get_value(0.4) for setting, axis in plugin.cls.search_space(task).items()}
    values.pop("bias_variance", None)  # The analytic kernel's layers are static arguments.
    compilations.clear()
    second = train_and_evaluate(build_method(plugin, task, values), task, get_cached_split(task), seed=1)
    assert compilations == []
    assert second.metrics != first.metrics


@pytest.mark.parametrize("name", TASKS)
def test_bundled_task_conforms(name):
    assert {result.check: result.failure for result in check_task(TASKS[name])} == dict.fromkeys(TASK_CHECKS)


@pytest.mark.parametrize("task_name", ["digits", "split_mnist", "permuted_mnist", "mnist_100"])
def test_the_search_space_contains_the_defaults(task_name):
    task = build_task(REGISTRY.load("task", task_name), {})
    for plugin in METHODS.values():
        method = build_method(plugin, task, {})
        for setting, axis in ({} if method.declines(task) else plugin.cls.search_space(task)).items():
            default = get_setting_values(method)[setting]
            # No logarithmic range contains 0, which disables a term.
            assert default == 0 or axis.low <= default <= axis.high, (plugin.name, setting)


@pytest.mark.parametrize("task_name", ["cifar10_1000", "cifar10_1000_aug"])
def test_kernel_regression_declines_resnet(task_name):
    task = build_task(REGISTRY.load("task", task_name), {})
    assert "plain dense and convolutional" in build_method(METHODS["kernel_ntk"], task, {}).declines(task)
