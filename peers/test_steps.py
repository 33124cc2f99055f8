"""The time of a training step compared with Avalanche's and plain PyTorch's: same network, batch size and data.

fsbench's time is the whole of `Stage.fit`, shuffling and the transfer of the data included, divided by its steps.
The data is random, in the shapes of MNIST and CIFAR-10.
"""

import dataclasses

import jax
import numpy as np
import pytest
from exchange import TORCH, measure_min_seconds
from fsbench_tasks.cifar import SmallCifar10
from fsbench_tasks.mnist import PermutedMnist, SmallMnist

from fsbench import Data
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.experiment import build_first_stage
from fsbench.training.splits import Problem, Split, get_stage_data

METHODS = ["none", "ewc", "si", "replay"]
REPEATS, ROUND_COUNT = 3, 2


class WideMlp(PermutedMnist):
    """The 2×256 MLP on one head, which Avalanche runs faster than a head for each stage."""

    width = 256


def make_random_data(count, shape):
    return Data(
        np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8), np.arange(count) % 10
    )


def init_first_stage(name, task, data):
    method = build_method(Registry().load("method", name), task, {})
    stage, params = build_first_stage(method, task, Split({"": Problem(data, data)}, "validation", {}), 0)
    return stage, *method.start(stage, params)


def measure_seconds_per_step(stage, params, state, repeats):
    steps = stage.task.epochs * stage.size / stage.task.batch_size
    learn = stage.run.method.learn
    return measure_min_seconds(lambda: jax.block_until_ready(learn(stage, params, state)), repeats) / steps


def count_parameters(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


# About a stage of split MNIST.
CONTINUAL_TASK, STAGE_DATA = WideMlp(epochs=3), make_random_data(96 * 128, (28, 28, 1))


def prepare_second_stage(name):
    stage, params, state = init_first_stage(name, CONTINUAL_TASK, STAGE_DATA)
    params, state = stage.run.method.learn(stage, params, state)
    state = stage.run.method.end_stage(stage, params, state)
    data = get_stage_data(CONTINUAL_TASK, STAGE_DATA, 1, 0)
    return dataclasses.replace(stage, index=1, data=data, curves=[]), params, state


@pytest.fixture(scope="module")
def continual_seconds(run_peer):
    """By method, the least seconds per step of ours and of Avalanche, timed in turns."""
    x, y = zip(*(get_stage_data(CONTINUAL_TASK, STAGE_DATA, stage, 0) for stage in range(2)), strict=True)
    runs, rounds = {name: prepare_second_stage(name) for name in METHODS}, []
    for _ in range(ROUND_COUNT):
        avalanche = run_peer(
            "avalanche_peer.py",
            TORCH,
            methods=METHODS,
            x=np.float32(x) / 255,
            y=y,
            batch_size=CONTINUAL_TASK.batch_size,
            memory_size=CONTINUAL_TASK.memory_size,
            replayed=runs["replay"][0].run.method.context_size,
            epochs=REPEATS,
        )
        rounds.append([(measure_seconds_per_step(*runs[name], REPEATS), avalanche[name]) for name in METHODS])
    for name, (stage, params, _) in runs.items():
        assert count_parameters(params) == avalanche["parameters"]
        assert (stage.curves[-1][-1, 1] > 0) == (name != "none"), "the penalty must be active"
    return dict(zip(METHODS, np.min(rounds, axis=0), strict=True))


@pytest.mark.parametrize("name", METHODS)
def test_four_times_as_fast_as_avalanche(name, continual_seconds, report_timing):
    assert report_timing(f"step of {name} (Avalanche)", *continual_seconds[name]) >= 4


@pytest.mark.parametrize(
    ("network", "task", "shape", "repeats", "min_speedup"),
    [
        pytest.param("lenet", SmallMnist(size=40 * 128, epochs=1), (28, 28, 1), REPEATS, 1.5, id="lenet"),
        pytest.param("resnet18", SmallCifar10(size=256, epochs=1), (32, 32, 3), 1, 1, id="resnet18"),
    ],
)
def test_against_pytorchs_faster_layout(network, task, shape, repeats, min_speedup, run_peer, report_timing):
    data = make_random_data(task.size, shape)
    peer_results = run_peer(
        "torch_peer.py", TORCH, network=network, **data._asdict(), batch_size=task.batch_size, repeats=repeats
    )
    stage, params, state = init_first_stage("none", task, data)
    assert count_parameters(params) == peer_results["parameters"]
    seconds = measure_seconds_per_step(stage, params, state, repeats)
    layout = min(("channels_first", "channels_last"), key=peer_results.get)
    assert (
        report_timing(f"step of {network} (PyTorch, {layout})", seconds, peer_results[layout]) >= min_speedup
    )
