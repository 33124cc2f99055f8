"""Training a small Mixer: gradient accumulation, data parallelism and resumption give the same result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import small_mixer
from fsbench_tasks.cifar import CIFAR10
from harness import compute_dense_jacobian, flatten_tree, require_data_files
from small_mixer import SmallMixerNoise, init_mixer_stage, make_google_tensors, train_mixer

from fsbench import tangent_kernel
from fsbench.training import checkpoints

pytestmark = pytest.mark.slow

METHODS = ["map", "ntk"]
# A batch of 22 splits into a first micro-batch, one in the loop, and a remainder of 6, which is uneven on 4 devices.
MICRO_BATCH_SIZE = 8
FOUR_DEVICE_SCRIPT = f"""
import json, sys, jax, numpy as np, small_mixer
from fsbench.training import loop

original, programs = loop.train_steps, []
def record_call(*arguments, **static):
    programs.append((arguments, static))
    return original(*arguments, **static)
loop.train_steps = record_call

results = {{}}
for name, size in (("map", 22), ("ntk", {MICRO_BATCH_SIZE})):
    results[name] = small_mixer.train_mixer(name, micro_batch_size=size)
    arguments, static = programs[-1]
    results[name]["has_all_reduce"] = "all-reduce" in original.jitted.lower(*arguments, **static).compile().as_text()
json.dump(results, sys.stdout, default=np.ndarray.tolist)
"""


def assert_same_training(result, expected):
    scale = np.abs(expected["change"]).max()
    assert scale > 0.01 and expected["curve"].min() > 1e-3
    np.testing.assert_allclose(result["change"], expected["change"], atol=1e-4 * scale)
    np.testing.assert_allclose(result["curve"], expected["curve"], rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_gradient_accumulation_matches_the_full_batch(method):
    assert_same_training(train_mixer(method, micro_batch_size=MICRO_BATCH_SIZE), train_mixer(method))


def test_four_devices_match_one():
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parent),
    }
    process = subprocess.run(
        [sys.executable, "-c", FOUR_DEVICE_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    for method in METHODS:
        assert results[method]["device_count"] == 4 and results[method]["has_all_reduce"]
        assert_same_training(results[method], train_mixer(method))


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    progress_fractions = []

    def raise_interrupt(fraction):
        raise KeyboardInterrupt

    stage, params = init_mixer_stage("map", SmallMixerNoise(), checkpoints.Checkpoints(tmp_path))
    stage.run.report_progress = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        stage.fit(params, None)
    stage, params = init_mixer_stage("map", SmallMixerNoise(), checkpoints.Checkpoints(tmp_path))
    stage.run.report_progress = progress_fractions.append
    resumed, _ = stage.fit(params, None)
    assert progress_fractions == [0.5, 0.75, 1.0]
    np.testing.assert_array_equal(
        np.float32(flatten_tree(resumed) - flatten_tree(params)), train_mixer("map")["change"]
    )


def test_bfloat16_training_approximates_float32_and_keeps_the_kernel_in_float32():
    float32_change, bfloat16_change = (
        train_mixer("map")["change"],
        train_mixer("map", precision="bfloat16")["change"],
    )
    assert 1e-4 < np.linalg.norm(bfloat16_change - float32_change) / np.linalg.norm(float32_change) < 0.05

    stage, params = init_mixer_stage("ntk", SmallMixerNoise(precision="bfloat16"))
    points, reference = stage.take(np.arange(2)), SmallMixerNoise(precision="float32").network()
    kernel = jax.jit(lambda p: tangent_kernel(stage.net.frozen(p), p, points, "per_class"))(params)
    jacobian = compute_dense_jacobian(lambda p: reference.apply({"params": p}, points.x), params)
    np.testing.assert_allclose(kernel, np.einsum("iop,jop->oij", jacobian, jacobian), rtol=1e-4)


def test_a_small_mixer_learns_cifar10(fsbench, tmp_path):
    require_data_files(
        CIFAR10, "cifar-10-batches-bin/data_batch_1.bin", "cifar-10-batches-bin/test_batch.bin"
    )
    np.savez(tmp_path / "random.npz", **make_google_tensors())
    (record,) = fsbench(
        "run --method ntk --task small_mixer_cifar --seeds 1 --json --set task.weights=random.npz",
        *("--set", "task.epochs=3"),
        *("--set", "task.micro_batch_size=128"),
        *("--set", "method.learning_rate=0.1"),
        *("--plugin", small_mixer.__file__),
    ).json
    assert record["scored"] == [10_000]
    assert record["metrics"]["accuracy"] > 0.22
    # The zero-initialized head gives an initial loss of log 10.
    assert record["training"]["stages"][0]["last_loss"] < np.log(10) - 0.15
    assert record["training"]["stages"][0]["last_penalty"] > 0
