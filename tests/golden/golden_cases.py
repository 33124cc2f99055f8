"""The golden cases, and how one is run."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import jax
from golden_tasks import METHOD_CLASSES, SYNTHETIC_TASKS, build_task

#: Every method runs on each of these that it accepts. Each other synthetic task has a case of its own.
METHOD_TASKS = ("supervised", "multi_head", "single_head", "regression")

#: Settings for all of a method's cases on `METHOD_TASKS`: its penalty must matter within four steps.
METHOD_SETTINGS = {
    "adamw": {"strength": 3.0},
    "agem": {"context_size": 6},
    "derpp": {"context_size": 6},
    "ema": {"strength": 0.5},
    "fs_eb": {"strength": 10.0, "feature_variance": 1.0},
    "l2_init": {"strength": 10.0},
    "mixup": {"strength": 1.0},
    "sfr": {"strength": 10.0},
    "ewc": {"strength": 300.0},
    "frcl": {"ridge": 0.03},
    "fromp": {"strength": 100.0, "learning_rate": 3e-3, "clip": 1.0},
    "function_l2": {"strength": 3.0, "context_size": 6},
    "grad_l2": {"strength": 1.0},
    "jacobian": {"strength": 0.1},
    "kernel_ntk": {"strength": 0.1},
    "map": {"strength": 0.05},
    "ntk": {"strength": 10.0, "context_size": 6},
    "replay": {"context_size": 6},
    "sfsvi": {"strength": 0.01, "context_size": 6, "prediction_samples": 2},
    "si": {"strength": 3000.0},
    "vcl": {"strength": 0.1, "coreset_epochs": 2, "prediction_samples": 2},
}

#: By task, the method and settings of its case, where they are not `none` with its defaults.
TASK_METHODS = {
    # One case covers both the task and the kernel under batch norm, because ResNet-18 is slow to compile.
    "cifar10_10": ("ntk", {"strength": 100.0, "context_size": 2, "learning_rate": 1e-3}),
    "cifar10_10_aug": ("none", {"learning_rate": 1e-3}),
    # The head starts at zero, so at the default rate the other layers would not change within four steps.
    "mixer_cifar10": ("ntk", {"strength": 10.0, "learning_rate": 0.5}),
    "cifar10_10_narrow": ("none", {"learning_rate": 1e-3}),
    "finetune_cifar10_10": ("none", {"learning_rate": 1e-3}),
    "mnist_100_authors": ("dropout", {}),
    "mixer_cifar100": ("none", {"learning_rate": 0.5}),
}

#: Further cases, as (method, task, settings): the settings and networks that select another code path.
VARIANTS = [
    ("ewc", "single_head", {"anchors": "online"}),
    ("ewc", "multi_head", {"fisher": "empirical"}),
    ("adamw", "supervised", {"schedule": "constant"}),
    ("sfr", "single_head", {"stages_per_step": "all"}),
    ("vcl", "multi_head", {"coreset": False}),
    ("frcl", "multi_head", {"inducing": "random"}),
    ("ntk", "supervised", {"kernel": "full"}),
    ("ntk", "supervised", {"kernel": "trace"}),
    ("ntk", "supervised", {"kernel": "diagonal"}),
    ("ntk", "multi_head", {"kernel": "full"}),
    ("ntk", "multi_head", {"kernel": "trace"}),
    ("ntk", "multi_head", {"kernel": "diagonal"}),
    ("ntk", "supervised", {"kernel": "trace", "absolute_ridge": 3.0}),
    ("ntk", "multi_head", {"absolute_ridge": 3.0}),
    ("ntk", "mnist_10", {"strength": 10.0, "context_size": 2}),
    ("grad_l2", "mixer_cifar10", {"strength": 10.0, "learning_rate": 0.5}),
    ("kernel_ntk", "mnist_10", {"strength": 0.1, "architecture": "convnet"}),
    ("kernel_ntk", "mnist_10", {"strength": 0.1, "architecture": "lenet"}),
]


class Case(NamedTuple):
    #: The JSON file that stores the case, relative to the values directory.
    file_name: str
    method_name: str
    task_name: str
    settings: dict

    @property
    def key(self):
        """The case's key in its file. Other settings give another key, and so another case."""
        settings = (f"{name}={value}" for name, value in self.settings.items())
        return "-".join([self.method_name, self.task_name, *settings])


def build_method(case):
    method_class, task = METHOD_CLASSES[case.method_name], build_task(case.task_name)
    names = {field.name for field in dataclasses.fields(method_class)}
    # The stored values of `ntk` are for the pure kernel, unless a case names a ridge.
    settings = method_class.defaults(task) | task.method_defaults | {"absolute_ridge": 0.0}
    return method_class(**{name: settings[name] for name in names & settings.keys()} | case.settings)


def list_cases():
    def create_method_case(method_name, task_name, settings):
        shared_settings = METHOD_SETTINGS.get(method_name, {}) if task_name in METHOD_TASKS else {}
        return Case(f"methods/{method_name}.json", method_name, task_name, shared_settings | settings)

    def create_task_case(task_name):
        method_name, settings = TASK_METHODS.get(task_name, ("none", {}))
        return Case(f"tasks/{SYNTHETIC_TASKS[task_name][0]}.json", method_name, task_name, settings)

    candidates = [create_method_case(method, task, {}) for method in METHOD_CLASSES for task in METHOD_TASKS]
    return [
        *(case for case in candidates if not build_method(case).declines(build_task(case.task_name))),
        *(create_method_case(*variant) for variant in VARIANTS),
        *(create_task_case(name) for name in SYNTHETIC_TASKS if name not in METHOD_TASKS),
    ]


def run_experiment(method, task):
    """Train and score under seed 0. Returns each `Stage.fit` call's mean loss and penalty, (epochs, 2).

    This is the only function in this directory that uses the engine's internals.
    """
    from fsbench import Stage
    from fsbench.training.experiment import train_and_evaluate
    from fsbench.training.splits import load_final_split

    curves, fit = [], Stage.fit

    def fit_and_record(stage, *args, **kwargs):
        result = fit(stage, *args, **kwargs)
        curves.append(stage.curves[-1])
        return result

    with mock.patch.object(Stage, "fit", fit_and_record):
        train_and_evaluate(method, task, load_final_split(task), 0)
    return curves


def run_case(case):
    """The case's values: one flat list per `Stage.fit` call, or for `log_probs` per scored test set."""
    task, log_probs = build_task(case.task_name), []
    extra_metrics = task.extra_metrics

    def record_predictions(_, predictions, labels):
        log_probs.append(predictions.ravel().tolist())
        return extra_metrics(predictions, labels)

    # A GPU multiplies float32 matrices at reduced precision.
    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(type(task), "extra_metrics", record_predictions),
    ):
        curves = run_experiment(build_method(case), task)
    return {
        "losses": [curve[:, 0].tolist() for curve in curves],
        "penalties": [curve[:, 1].tolist() for curve in curves],
        "log_probs": log_probs,
    }


def get_versions(case):
    return {"method": METHOD_CLASSES[case.method_name].version, "task": build_task(case.task_name).version}
