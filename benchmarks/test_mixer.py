"""A training step of the full Mixer B/16 with 100 classes: `ntk` at its defaults against `map`.

The images are CIFAR-10's and the weights are random, which changes no cost. This takes minutes on a CPU.
"""

import time

import jax
import numpy as np
import pytest
from fsbench_tasks.cifar import CIFAR10, Cifar10Data
from fsbench_tasks.mixer import MixerFineTuning

from fsbench import Batch
from fsbench.plugins.registry import Registry, build_method
from fsbench.training import loop
from fsbench.training.experiment import build_first_stage
from fsbench.training.splits import load_tuning_split

STEP_COUNT = 2


class RandomB16(MixerFineTuning, Cifar10Data):
    classes = 100
    training_file_count = 1

    def pretrained(self):
        """Under a zero head, the first step would send only zeros through the blocks."""
        return {"head": {"kernel": 0.02 * np.random.default_rng(0).standard_normal((768, 100), np.float32)}}


class StepTimer:
    """One method's compiled step, and its training state."""

    def __init__(self, name):
        task = RandomB16(precision="float32")
        self.method = build_method(Registry().load("method", name), task, {})
        stage, params = build_first_stage(self.method, task, load_tuning_split(task), 0)
        x, y = stage.data.take(np.arange(STEP_COUNT * task.batch_size))
        source = Batch(x, y, np.zeros_like(y))
        steps, key = np.int32(STEP_COUNT), jax.random.key(0)
        self.net, self.plan = stage.net, loop.Plan(source, np.int32(len(y)), steps, key, key)
        self.carry = loop.init_carry(self.method, self.net, params, None, self.plan.optimizer, steps)
        self.seconds = []
        self.program = loop.train_steps.jitted.lower(*self.get_arguments(), raw_inputs=True).compile()

    def get_arguments(self):
        completed, size = len(self.seconds), self.net.task.batch_size
        rows = np.arange(completed * size, (completed + 1) * size, dtype=np.int32)[None]
        return (
            self.method,
            self.net,
            self.plan,
            self.carry,
            rows,
            np.int32(completed),
            np.int32(completed + 1),
        )

    def take_step(self):
        # Processor time, so that other work on the machine does not count.
        clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
        start_time = clock()
        self.carry, terms = jax.block_until_ready(self.program(*self.get_arguments()))
        self.seconds.append(clock() - start_time)
        print(f"{type(self.method).__name__}: {self.seconds[-1]:.1f} s, loss and penalty {terms[0]}")
        assert np.isfinite(terms).all() and (terms > 0).all()


@pytest.fixture(scope="module")
def runs():
    if not CIFAR10.locate("cifar-10-batches-bin/data_batch_1.bin"):
        pytest.skip("needs cifar10 in FSBENCH_DATA")
    return {name: StepTimer(name) for name in ("map", "ntk")}


def test_steps_fit_in_16_gb(runs):
    for name, run in runs.items():
        memory = run.program.memory_analysis()
        total_bytes = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        print(f"{name}: {total_bytes / 1e9:.2f} GB")
        assert total_bytes < 16e9


def test_ntk_costs_at_most_1_7_map_steps(benchmark, runs):
    assert (runs["ntk"].method.context_size, runs["ntk"].net.task.batch_size) == (2, 128)
    # Alternately, so that a change in load affects both equally.
    benchmark.pedantic(runs["ntk"].take_step, setup=runs["map"].take_step, rounds=STEP_COUNT)
    benchmark.extra_info["ratio"] = ratio = min(runs["ntk"].seconds) / min(runs["map"].seconds)
    print(f"ntk / map: {ratio:.3f}")
    assert ratio <= 1.7
