"""Results on the GPU against results on the CPU: kernels, short training runs, and published rows."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from fsbench_tasks.networks import LeNet, Mlp
from fsbench_tasks.resnet import ResNet18

import fsbench
from fsbench.plugins.registry import Registry
from fsbench.report.statistics import compute_mean_interval

from .measurement import Check, Measurement, run_in_subprocess

#: Each model with the shape of one input.
MODELS = {
    "resnet18": (ResNet18(), (32, 32, 3)),
    "lenet": (LeNet(), (28, 28, 1)),
    "mlp": (Mlp((256, 256), 10), (784,)),
}
CONTEXT_SIZE = 10
# TF32 keeps 10 mantissa bits, so a product that falls back to it has an error of about 3e-4.
KERNEL_TOLERANCE = 1e-4
PENALTY_TOLERANCE = 1e-3
ANALYTIC_TOLERANCE = 1e-6
TRAINING_TOLERANCE = 1e-2
#: Task, epochs and seeds of the short runs: 3 steps of ResNet-18, 10 of LeNet, and 5 stages of 41.
#: The continual task has one head. On `split_digits`, serial and batched runs of `function_l2` on one CPU
#: already differ by 1%: a past head's gradient starts as rounding error, which Adam scales to a full step.
SHORT_RUNS = (("cifar10_20", 3, 1), ("mnist_100", 10, 2), ("permuted_digits", 1, 2))
RESNET_METHODS = ("ntk", "jacobian", "dropout")
PUBLISHED_TASKS = ("split_mnist", "mnist_100")


def list_checks() -> Iterator[Check]:
    """The slowest checks come first."""
    published = fsbench.leaderboard(published=True)
    methods = published.groupby("task")["method"].unique().to_dict() | {"cifar10_20": RESNET_METHODS}
    for task, epochs, seed_count in SHORT_RUNS:
        for method in methods[task]:
            name = f"training/{task}/{method}"
            yield Check(name, partial(compare_short_runs, name, method, task, epochs, seed_count))
    for model in MODELS:
        for quantity in (*get_args(fsbench.KernelForm), "penalty"):
            name = f"kernel/{model}/{quantity}"
            yield Check(name, partial(compare_empirical_kernel, name, model, quantity))
    for task in PUBLISHED_TASKS:
        for method, runs in published[published["task"] == task].groupby("method"):
            name, accuracies = f"published/{task}/{method}", runs.sort_values("seed")["accuracy"].to_numpy()
            yield Check(name, partial(compare_published_row, name, method, task, accuracies))
    for architecture in ("lenet", "convnet", "mlp"):
        name = f"analytic/{architecture}"
        yield Check(name, partial(compare_analytic_kernel, name, architecture))


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compare_empirical_kernel(name: str, model: str, quantity: str) -> list[Measurement]:
    compute = partial(run_in_subprocess, compute_kernel_quantity, model, quantity)
    expected = compute(np.float64, jax_platforms="cpu", jax_enable_x64=True)
    default_error = compute_relative_error(compute(np.float32), expected)
    if quantity != "penalty":
        return [Measurement(f"{name}: relative error", default_error, at_most=KERNEL_TOLERANCE)]
    # The penalty's forward pass follows the caller's precision, which is TF32 by default.
    error = compute_relative_error(compute(np.float32, jax_default_matmul_precision="highest"), expected)
    details = f"{default_error:.1e} at the default precision"
    return [Measurement(f"{name}: relative error", error, at_most=PENALTY_TOLERANCE, details=details)]


def compute_kernel_quantity(model_name: str, quantity: Any, dtype: type) -> np.ndarray:
    """A kernel form, or `ntk_penalty`, on inputs and variables that are equal in float32 and float64."""
    (model, input_shape), rng = MODELS[model_name], np.random.default_rng(0)

    def draw_variable(path: Any, variable: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("scale", "var"):
            return rng.uniform(0.5, 1, variable.shape)
        deviation = np.sqrt(2 / prod(variable.shape[:-1])) if path[-1].key == "kernel" else 0.1
        return rng.normal(0, deviation, variable.shape)

    x = rng.normal(size=(CONTEXT_SIZE, *input_shape))
    variables = jax.tree.map_with_path(draw_variable, jax.eval_shape(model.init, jax.random.key(0), x))
    variables, x = jax.tree.map(lambda array: array.astype(np.float32).astype(dtype), (variables, x))
    if quantity == "penalty":
        result = jax.jit(partial(fsbench.ntk_penalty, model))(variables, x)
    else:
        result = fsbench.empirical_ntk(model, variables, x, quantity)
    if result.dtype != dtype:
        raise TypeError(f"{quantity} of {model_name} has dtype {result.dtype}, expected {dtype}")
    return np.asarray(result)


def compare_analytic_kernel(name: str, architecture: str) -> list[Measurement]:
    compute = partial(run_in_subprocess, compute_analytic_kernel, architecture)
    error = compute_relative_error(compute(), compute(jax_platforms="cpu"))
    return [Measurement(f"{name}: relative error", error, at_most=ANALYTIC_TOLERANCE)]


def compute_analytic_kernel(architecture: str) -> np.ndarray:
    x = np.random.default_rng(0).uniform(size=(CONTEXT_SIZE, 28, 28, 1))
    return fsbench.analytic_ntk(getattr(fsbench.analytic, architecture)(), x)


def compare_short_runs(name: str, method: str, task: str, epochs: int, seed_count: int) -> list[Measurement]:
    """Serial and batched runs in full float32, so that the tolerance need not cover TF32."""
    train = partial(run_in_subprocess, train_briefly, method, task, epochs, seed_count)
    expected = train(jax_platforms="cpu")["serial"]
    measurements = []
    for mode, actual in train(jax_default_matmul_precision="highest").items():
        # The absolute term covers a loss or penalty of zero.
        error = float(np.max(np.abs(actual - expected) / (np.abs(expected) + 1e-6)))
        measurements.append(Measurement(f"{name}, {mode}: relative error", error, at_most=TRAINING_TOLERANCE))
    return measurements


def train_briefly(method: str, task: str, epochs: int, seed_count: int) -> dict[str, np.ndarray]:
    """For serial and for batched execution, each seed's NLL, final loss and final penalty."""
    # A command batches only the seeds that are not yet stored, so adding one seed at a time is serial.
    schedules = {"serial": list(range(1, seed_count + 1))}
    has_own_learn = Registry().load("method", method).cls.learn is not fsbench.Method.learn
    if seed_count > 1 and fsbench.get_backend().batches_runs and not has_own_learn:
        schedules["batched"] = [seed_count]
    results = {}
    for mode, schedule in schedules.items():
        with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stderr(io.StringIO()):
            for seeds in schedule:
                settings = {"task.epochs": epochs}
                fsbench.run(method, task, seeds=seeds, settings=settings, out=output_directory)
            paths = sorted(Path(output_directory, "runs").rglob("*.json"))
            records = [json.loads(path.read_bytes()) for path in paths]
        results[mode] = np.array([_extract_losses(record, schedule[0]) for record in records])
    return results


def _extract_losses(record: dict[str, Any], expected_batch_width: int) -> list[float]:
    if record["status"] != "ok":
        raise RuntimeError(record.get("traceback") or record["error"])
    if record["batched"] != expected_batch_width:
        raise RuntimeError(f"the run has batched={record['batched']}, expected {expected_batch_width}")
    last_stage = record["training"]["stages"][-1] or {}
    return [record["metrics"]["nll"], last_stage.get("last_loss", 0), last_stage.get("last_penalty", 0)]


def compare_published_row(name: str, method: str, task: str, expected: np.ndarray) -> list[Measurement]:
    """The default GPU path, batched and in TF32, within one standard deviation of the published seeds."""
    actual = run_in_subprocess(compute_accuracies, method, task, len(expected))
    difference, half_width = compute_mean_interval((100 * (actual - expected)).tolist())
    deviation = float(100 * expected.std(ddof=1))
    details = f"{100 * actual.mean():.2f}%, paired difference {difference:+.2f} ± {half_width:.2f}"
    label = f"{name}: accuracy gap, points"
    return [Measurement(label, abs(difference), at_most=deviation, details=details)]


def compute_accuracies(method: str, task: str, seed_count: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stderr(io.StringIO()):
        runs = fsbench.run(method, task, seeds=seed_count, out=output_directory)
    if (runs["status"] != "ok").any():
        raise RuntimeError(f"{method} on {task} has errors: {list(runs['error'].dropna())}")
    return runs["accuracy"].to_numpy()
