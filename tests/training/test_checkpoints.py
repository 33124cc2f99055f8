"""Resuming a run from its checkpoints."""

import contextlib
import dataclasses
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from fsbench_methods.ntk import Ntk
from fsbench_methods.si import SynapticIntelligence
from fsbench_methods.vcl import Vcl
from harness import get_cached_split, run_batched, run_without_timing
from toys import Blobs, HeadedBlobs, ManyBlobs, RolledBlobs

from fsbench import Method
from fsbench.kernels import backend
from fsbench.training import checkpoints, loop
from fsbench.training.checkpoints import Checkpoints
from fsbench.training.experiment import start_run
from fsbench.utils.deadline import DeadlineReached, enforce_deadline
from fsbench.utils.errors import DivergenceError


@struct.dataclass
class NoiseState:
    key: jax.Array
    total: jax.Array
    scale: jax.Array
    label: str = struct.field(pytree_node=False, default="static")


class Noisy(Method):
    """Its state has a typed key, a weak int that a step promotes to float, and a weak float."""

    def start(self, stage, params):
        return params, NoiseState(jax.random.key(0, impl="rbg"), 0, 0.3)

    def penalty(self, step):
        noise = step.state.scale * jax.random.normal(step.state.key, step.logits.shape, jnp.bfloat16)
        return (noise * step.logits).mean() * jnp.cos(step.state.total)

    def after_step(self, step, update):
        key, total = jax.random.fold_in(step.state.key, 1), step.state.total + step.logits.mean()
        return step.state.replace(key=key, total=total)


class Bfloat16Blobs(Blobs):
    def network(self):
        return nn.Sequential([nn.Dense(8, param_dtype=jnp.bfloat16), nn.tanh, nn.Dense(3)])

    def optimizer(self, learning_rate, steps):
        return optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.adam(learning_rate))


class GrowingState(Method):
    """Its state changes structure and shape, which is possible with one step for each call."""

    def after_step(self, step, update):
        return jnp.append(jnp.zeros(0) if step.state is None else step.state, step.logits.mean())

    def predict(self, net, params, state, batch, key):
        return net(params, batch) * state.sum()


class AccumulatedBlobs(Blobs):
    micro_batch_size = 100


class RepeatedFit(Method):
    """It calls `fit` on two copies of the stage, whose `curves` are both empty."""

    def learn(self, stage, params, state):
        for _ in range(2):
            params, state = dataclasses.replace(stage, curves=[]).fit(params, state)
        return params, state


class RetriedFit(Method):
    """Its first `fit` diverges after saving a checkpoint."""

    def learn(self, stage, params, state):
        with contextlib.suppress(DivergenceError):
            stage.fit(params, 140)
        return stage.fit(params, 1000)

    def penalty(self, step):
        return jnp.where(step.count < step.state, 0, jnp.inf)


class GlobalGenerators(Method):
    def learn(self, stage, params, state):
        for _ in range(2):
            indices = [*np.random.randint(stage.size, size=40), *random.sample(range(stage.size), 40)]
            params, state = stage.fit(params, state, indices=np.array(indices))
        return params, state


@pytest.fixture(autouse=True)
def save_after_every_call(monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)


@pytest.mark.parametrize(
    ("method", "task", "interrupt_at_call", "repeated_call_count"),
    [
        pytest.param(SynapticIntelligence(), HeadedBlobs(epochs=50), 4, 0, id="state"),
        pytest.param(Vcl(), HeadedBlobs(epochs=50), 6, 0, id="fit in adapt"),
        pytest.param(Ntk(), ManyBlobs(epochs=50), 4, 0, id="collection"),
        pytest.param(Noisy(), Bfloat16Blobs(epochs=50), 1, 0, id="dtypes"),
        pytest.param(GrowingState(), AccumulatedBlobs(epochs=3, batch_size=100), 2, 0, id="growing state"),
        pytest.param(RepeatedFit(), Blobs(epochs=50), 4, 0, id="repeated fit"),
        pytest.param(RetriedFit(), Blobs(epochs=50), 3, 1, id="retried fit"),
        pytest.param(GlobalGenerators(), Blobs(epochs=50), 3, 0, id="global generators"),
    ],
)
@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_result(
    method, task, interrupt_at_call, repeated_call_count, tmp_path, monkeypatch
):
    train_steps, call_count, call_limit = loop.train_steps, 0, None

    def count_call(*arguments, **options):
        nonlocal call_count
        if call_count == call_limit:
            raise KeyboardInterrupt
        call_count += 1
        return train_steps(*arguments, **options)

    count_call.jitted = train_steps.jitted
    monkeypatch.setattr(loop, "train_steps", count_call)
    expected, expected_call_count = run_without_timing(method, task), call_count
    call_count, call_limit = 0, interrupt_at_call
    with pytest.raises(KeyboardInterrupt):
        run_without_timing(method, task, checkpoints=Checkpoints(tmp_path))
    call_limit = None
    assert run_without_timing(method, task, checkpoints=Checkpoints(tmp_path)) == expected
    assert call_count == expected_call_count + repeated_call_count


def save_carry(directory, carry, inputs=()):
    saver = Checkpoints(directory)
    saver.restore(inputs, carry, 2, None)
    saver.save_if_due(inputs, carry, np.ones((2, 2)), 1, 0.0)


def restore_carry(directory, carry, inputs=()):
    """Return the restored carry, or None if the checkpoint is rejected."""
    restored, _, completed = Checkpoints(directory).restore(
        inputs, None, 2, lambda *_: jax.eval_shape(lambda tree: tree, carry)
    )
    return restored if completed else None


def test_every_kind_of_leaf_is_restored_with_its_type_and_value(tmp_path):
    names = "bool uint8 int4 uint2 float16 bfloat16 float8_e4m3fn float8_e5m2 float4_e2m1fn complex64"
    arrays = {name: np.arange(-2, 4).reshape(2, 3).astype(jnp.dtype(name)) for name in names.split()}
    keys = [jax.random.key(1, impl=name) for name in ("threefry2x32", "rbg", "unsafe_rbg")]
    keys += [jax.random.split(keys[0], (2, 3)), jax.random.split(keys[0], 0), jax.random.PRNGKey(1)]
    scalars = [1, 0.1, 1j, True, np.float32("nan"), jnp.bfloat16(3), jnp.full((2,), 0.5), None]
    empty = [np.zeros((0, 3), jnp.bfloat16), np.zeros(2, jax.dtypes.float0), {}]
    carry = jax.jit(lambda tree: tree)(loop.Carry(arrays, NoiseState(keys, scalars, empty), (), {}))
    save_carry(tmp_path, carry, inputs=carry)
    restored = restore_carry(tmp_path, carry, inputs=carry)
    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, carry)
    assert restored.state.total[1].weak_type
    assert repr(restored) == repr(carry)


@pytest.mark.parametrize(
    ("carry", "inputs", "message"),
    [
        ([jnp.ones((2, 3)), 1], 0, "it has 1 leaves, expected 2"),
        ([], 0, "it has 1 leaves, expected 0"),
        ([jnp.ones((3, 2))], 0, "carry[0] is float32[2, 3], expected float32[3, 2]"),
        ([jnp.ones((2, 3), int)], 0, "expected int32[2, 3]"),
        ([jnp.ones((2, 3))], 1, "the inputs of `stage.fit` differ"),
    ],
)
def test_a_checkpoint_of_another_carry_or_other_inputs_is_rejected(tmp_path, capsys, carry, inputs, message):
    save_carry(tmp_path, [jnp.ones((2, 3))], inputs=0)
    assert restore_carry(tmp_path, carry, inputs) is None
    assert message in capsys.readouterr().err


def test_a_truncated_or_corrupt_checkpoint_never_restores_other_values(tmp_path):
    carry = [np.arange(2000, dtype=np.float32)]
    save_carry(tmp_path, carry)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for index in range(0, len(content), 37):
        path.write_bytes(content[:index])
        assert restore_carry(tmp_path, carry) is None
        path.write_bytes(content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :])
        restored = restore_carry(tmp_path, carry)
        assert restored is None or np.array_equal(restored, carry)


@pytest.mark.parametrize("task", [Blobs(epochs=50), ManyBlobs(epochs=50)], ids=["fit", "collection"])
def test_the_steps_of_a_truncated_checkpoint_are_repeated(task, tmp_path, capsys):
    expected = run_without_timing(Ntk(), task, checkpoints=Checkpoints(tmp_path))
    path = min(tmp_path.iterdir())
    path.write_bytes(path.read_bytes()[:50])
    assert run_without_timing(Ntk(), task, checkpoints=Checkpoints(tmp_path)) == expected
    assert str(path) in capsys.readouterr().err


def test_batched_runs_have_separate_global_generator_states(emulate_accelerator):
    class RandomShift(Method):
        def end_stage(self, stage, params, state):
            draws.append((stage.run.seed, np.random.random()))

    task, draws, widths = RolledBlobs(), [], emulate_accelerator()
    arguments = [(RandomShift(), task, get_cached_split(task), seed) for seed in range(2)]
    for group in ([arguments[0]], [arguments[1]], arguments):
        run_batched([start_run(*run) for run in group])
    assert sorted(draws[6:]) == sorted(draws[:6]) and widths == [2] * 3


def test_an_interrupted_batch_resumes_to_the_same_results(emulate_accelerator, tmp_path, monkeypatch):
    def run_seeds(directory=None):
        directories = [Checkpoints(directory and directory / str(seed)) for seed in range(2)]
        return run_batched(
            [start_run(Ntk(), task, get_cached_split(task), *run) for run in enumerate(directories)]
        )

    task, widths = Blobs(epochs=50), emulate_accelerator()
    monkeypatch.setitem(backend._BY_PLATFORM, "cpu", backend.ACCELERATOR._replace(max_steps_per_call=128))
    expected = [result.metrics for result in run_seeds()]
    with pytest.raises(DeadlineReached), enforce_deadline(0):
        run_seeds(tmp_path)
    assert [result.metrics for result in run_seeds(tmp_path)] == expected
    assert widths == [2] * 6
