"""Step times and throughput. Each benchmark compiles its programs concurrently, then times them in turns."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any

import jax
import numpy as np
from fsbench_tasks.cifar import SmallCifar10
from fsbench_tasks.mnist import SmallMnist

import fsbench
from fsbench import Task
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.profiling import make_step_timer
from fsbench.training.splits import load_tuning_split
from peers import exchange

from .measurement import Check, Measurement, run_in_subprocess

#: Does some work, and returns the seconds for each unit of it. The first call compiles.
Timer = Callable[[], float]

REPEAT_COUNT = 3
STEP_COUNTS = {"resnet18": 64, "lenet": 512, "mixer": 8}
MAX_NTK_RATIO = 1.5
BATCHED_RUN_COUNT, MIN_BATCHED_SPEEDUP = 64, 20
TABLE_3_COMMANDS = ("tune", "run --seeds 10")
TABLE_3_OPTIONS = (
    "--method none,ewc,si,vcl,fromp,frcl,function_l2,ntk --task split_mnist,permuted_mnist --jobs 8"
)
TABLE_3_MINUTES = 10


class SingleStepCifar10(SmallCifar10):
    """A micro-batch of the whole batch leaves the step unchanged, and makes each step one device call."""

    micro_batch_size = SmallCifar10.batch_size


def list_checks() -> Iterator[Check]:
    yield Check("speed/steps", partial(run_in_subprocess, measure_steps))
    yield Check("speed/mixer", partial(run_in_subprocess, measure_mixer))
    yield Check("table3", measure_table_3)


def measure_table_3() -> list[Measurement]:
    """Tune and run the paper's Table 3 from nothing. The commands stop at twice the target."""
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        for line in TABLE_3_COMMANDS:
            remaining = max(2 * TABLE_3_MINUTES - (time.perf_counter() - start_time) / 60, 0.1)
            arguments = f"{line} {TABLE_3_OPTIONS} --timeout-minutes {remaining}".split()
            subprocess.run(
                [sys.executable, "-m", "fsbench", *arguments, "--out", output_directory], check=True
            )
    minutes = (time.perf_counter() - start_time) / 60
    return [Measurement("table3: minutes to tune and run", minutes, at_most=TABLE_3_MINUTES)]


def measure_steps() -> list[Measurement]:
    resnet, lenet = SmallCifar10(), SmallMnist()
    cases: dict[str, tuple[str, Task]] = {
        **{
            f"resnet18/{method}": (method, resnet)
            for method in ("ntk", "jacobian", "dropout", "function_l2", "map", "none")
        },
        "resnet18/none, 1 step per call": ("none", SingleStepCifar10()),
        **{f"lenet/{method}": (method, lenet) for method in ("ntk", "map", "none")},
    }
    factories = {
        name: partial(create_step_timer, *case, STEP_COUNTS[name.partition("/")[0]])
        for name, case in cases.items()
    }
    factories["mlp/serial"] = partial(create_run_timer, 1)
    factories["mlp/batched"] = partial(create_run_timer, BATCHED_RUN_COUNT)
    seconds, measurements = time_in_turns(factories)
    for network, task in (("resnet18", resnet), ("lenet", lenet)):
        ratio = seconds[f"{network}/ntk"] / seconds[f"{network}/map"]
        measurements.append(Measurement(f"speed/{network}: ntk / map", ratio, at_most=MAX_NTK_RATIO))
        measurements.append(compare_with_pytorch(network, task, seconds[f"{network}/none"]))
    speedup = seconds["mlp/serial"] / seconds["mlp/batched"]
    name = f"speed/mlp: throughput of {BATCHED_RUN_COUNT} batched runs / serial"
    return [*measurements, Measurement(name, speedup, at_least=MIN_BATCHED_SPEEDUP)]


def measure_mixer() -> list[Measurement]:
    from benchmarks.test_mixer import RandomB16  # Imports pytest, which the other checks do not need.

    step_count = STEP_COUNTS["mixer"]
    seconds, measurements = time_in_turns(
        {
            f"mixer/{name}": partial(create_step_timer, name, RandomB16(), step_count)
            for name in ("ntk", "map")
        }
    )
    ratio = seconds["mixer/ntk"] / seconds["mixer/map"]
    return [*measurements, Measurement("speed/mixer: ntk / map", ratio, at_most=MAX_NTK_RATIO)]


def create_step_timer(method_name: str, task: Task, step_count: int) -> Timer:
    method = build_method(Registry().load("method", method_name), task, {})
    return make_step_timer(method, task, load_tuning_split(task), step_count)


def create_run_timer(seed_count: int) -> Timer:
    """Seconds for each whole run of `none` on split MNIST, scoring included and data loading excluded."""

    def time_runs() -> float:
        with tempfile.TemporaryDirectory() as output_directory:
            runs = fsbench.run("none", "split_mnist", seeds=seed_count, out=output_directory)
        if (runs["status"] != "ok").any():
            raise RuntimeError(f"none on split_mnist has errors: {list(runs['error'].dropna())}")
        return fmean(runs["seconds"])

    return time_runs


def time_in_turns(factories: Mapping[str, Callable[[], Timer]]) -> tuple[dict[str, float], list[Measurement]]:
    """The minimum seconds of each timer, and the same as measurements. A timer that fails gives NaN."""

    def compile_timer(factory: Callable[[], Timer]) -> tuple[Timer, float]:
        start_time = time.perf_counter()
        try:
            timer = factory()
            timer()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            return lambda: np.nan, np.nan
        return timer, time.perf_counter() - start_time

    # One process compiles all programs, so they share the autotuner's choice for equal convolutions.
    with contextlib.redirect_stderr(io.StringIO()), ThreadPoolExecutor(len(factories)) as executor:
        timers, startup_seconds = zip(*executor.map(compile_timer, factories.values()), strict=True)
        samples = np.array([[timer() for timer in timers] for _ in range(REPEAT_COUNT)]).T
    measurements = [
        Measurement(
            f"speed/{name}: ms",
            1e3 * float(seconds.min()),
            details=f"slowest repeat {1e3 * seconds.max():.3g}, compilation and first call {startup:.0f} s",
        )
        for name, seconds, startup in zip(factories, samples, startup_seconds, strict=True)
    ]
    return dict(zip(factories, samples.min(axis=1).tolist(), strict=True)), measurements


def compare_with_pytorch(network: str, task: Task, seconds_per_step: float) -> Measurement:
    """Against eager PyTorch in its faster memory layout, with TF32 and cuDNN's autotuner as in JAX."""
    name = f"speed/{network}: PyTorch's step time / ours"
    os.environ.setdefault(exchange.TORCH.variable, sys.executable)
    step_count = min(STEP_COUNTS[network], 128)
    data = task.training_data()
    x, y = data.take(np.arange(step_count * task.batch_size) % len(data.y))
    options: dict[str, Any] = {"network": network, "batch_size": task.batch_size, "repeats": REPEAT_COUNT}
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    try:
        result = exchange.call_peer("torch_peer.py", exchange.TORCH, x=x, y=y, device=device, **options)
    except RuntimeError as error:
        return Measurement(name, np.nan, at_least=1, details=str(error).strip().splitlines()[-1])
    layouts = {layout: float(result[layout]) for layout in ("channels_first", "channels_last")}
    details = ", ".join(f"{layout} {1e3 * seconds:.3g} ms" for layout, seconds in layouts.items())
    return Measurement(name, min(layouts.values()) / seconds_per_step, at_least=1, details=details)
