"""The time of each regularizer relative to unregularized training, in the real training loop."""

import timeit
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from fsbench.training.experiment import train_and_evaluate
from fsbench.training.profiling import make_step_timer


@pytest.mark.parametrize(
    ("task", "method", "reference", "steps", "rounds", "max_ratio"),
    [
        ("split_mnist", "ntk", "none", 512, 5, 1.35),
        ("mnist_1000", "ntk", "map", 50, 5, 1.3),
        ("mnist_1000", "jacobian", "map", 50, 5, 2.5),
        ("cifar10_1000", "ntk", "map", 1, 2, 1.25),
        ("cifar10_1000", "jacobian", "map", 1, 2, 2.5),
        ("mnist_1000", "sam", "none", 50, 5, 2.2),
        *(
            ("mnist_1000", method, "none", 50, 5, 1.4)
            for method in ("label_smoothing", "mixup", "ema", "adamw", "l2_init", "fs_eb")
        ),
        ("split_mnist", "lwf", "none", 256, 5, 1.4),
        *(("split_mnist", method, "none", 256, 5, 2) for method in ("derpp", "agem", "sfr")),
    ],
)
def test_step(build_run, measure_ratio, task, method, reference, steps, rounds, max_ratio):
    assert (
        measure_ratio(
            *(make_step_timer(*build_run(name, task), steps) for name in (method, reference)), rounds
        )
        <= max_ratio
    )


@pytest.mark.parametrize(
    ("method", "max_ratio"), [("ewc", 1.5), ("si", 1.5), ("fromp", 3), ("vcl", 5), ("frcl", 5), ("sfsvi", 5)]
)
def test_whole_run_on_split_mnist(build_run, measure_ratio, method, max_ratio):
    assert (
        measure_ratio(
            *(partial(train_and_evaluate, *build_run(name, "split_mnist"), 0) for name in (method, "none")), 1
        )
        <= max_ratio
    )


def test_plain_training_reaches_half_of_the_matmul_rate(build_run, benchmark, report_result):
    matrix, matmul = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    peak_rate = (
        2
        * 2048**3
        / min(timeit.repeat(lambda: matmul(matrix, matrix).block_until_ready(), number=1, repeat=8))
    )
    time_steps = make_step_timer(*build_run("none", "split_mnist"), 1024)
    benchmark.pedantic(time_steps, warmup_rounds=1, rounds=3)
    # Forward, weight gradient and, after the first layer, input gradient.
    flops_per_step = 2 * 128 * (2 * 784 * 256 + 3 * 256 * (256 + 10))
    rate = 1024 * flops_per_step / benchmark.stats["min"]
    report_result(f"{rate / 1e9:.0f} of {peak_rate / 1e9:.0f} GFLOP/s")
    assert rate >= peak_rate / 2
