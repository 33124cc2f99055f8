"""Equal input values give equal results in every dtype, or else an error before training."""

import jax.numpy as jnp
import numpy as np
import pytest
from harness import init_first_stage, run_without_timing
from toys import Blobs

from fsbench import Data, InputError, Method
from fsbench.training.splits import load_final_split, load_tuning_split

PIXELS = np.random.default_rng(0).integers(256, size=(100, 4), dtype=np.uint8)
FLOATS = PIXELS.astype(np.float32)
BITS = PIXELS > 127
LABELS = BITS[:, :2].sum(axis=1)


class Plain(Method):
    pass


def make_task(train, test=None, **members):
    members = {
        "training_data": lambda self: Data(train, LABELS),
        "test_data": lambda self: Data(train if test is None else test, LABELS),
        "memory_size": 5,
    } | members
    return type("Inputs", (Blobs,), members)()


def convert_inputs(data, condition=True):
    return Data(data.x.astype(np.float32), data.y) if condition else data


def make_collection(*arrays):
    problems = {f"p{index}": (Data(x, LABELS), Data(x, LABELS)) for index, x in enumerate(arrays)}
    return make_task(None, problems=lambda self, final: problems)


def test_equal_values_give_equal_results_in_every_unscaled_dtype():
    dtypes = [(np.float32, np.float32), (bool, np.int64), (np.float64, bool), (jnp.bfloat16, np.uint16)]
    tasks = [make_task(BITS.astype(train), BITS.astype(test)) for train, test in dtypes]
    expected, *results = (run_without_timing(Plain(), task).metrics for task in tasks)
    assert results == [expected] * 3
    assert len({load_final_split(task).checksum for task in tasks}) == 4


def test_pixels_are_scaled_to_the_unit_interval():
    stage, *_ = init_first_stage(Plain(), make_task(PIXELS))
    np.testing.assert_allclose(stage.take(np.arange(5)).x, stage.data.x[:5] / 255, rtol=1e-6)


REJECTED_TASKS = {
    "float test": (make_task(PIXELS, FLOATS), "but the test data of stage 1 has float32"),
    "uint8 test": (make_task(FLOATS, PIXELS), "the test data of stage 1 has uint8"),
    "problem": (make_collection(PIXELS, FLOATS), "of problem p1 has float32"),
    "view": (
        make_task(PIXELS, stages=2, view=lambda self, data, stage, rng: convert_inputs(data, stage)),
        "training data of stage 2 has float32",
    ),
    "subset": (
        make_task(PIXELS, subset=lambda self, data, rng: convert_inputs(data)),
        "training data of stage 1 has float32",
    ),
    "validation": (
        make_task(PIXELS, FLOATS, subset=lambda self, data, rng: convert_inputs(data)),
        "validation data of stage 1 has uint8",
    ),
    "one-hot": (make_task(BITS.astype(np.uint8)), r"at most 1, .* features to np\.float32"),
    "counts": (make_task(PIXELS // 16, PIXELS), "uint8 inputs of at most 15"),
    "counts in a problem": (
        make_collection(PIXELS, PIXELS // 16),
        "problem p1 has uint8 inputs of at most 15",
    ),
    "int64 overflow": (make_task(np.full((100, 4), 2**32)), "4294967296, which becomes 0.0 in float32"),
    "int64 overflow before prepare": (
        make_task(np.full((100, 4), 2**31), prepare=lambda self, x: x),
        "becomes -2147483648 in int32",
    ),
    "int32 rounding": (make_task(np.full((100, 4), 2**24 + 1, np.int32)), "becomes 16777216.0"),
    "float64 rounding": (make_task(1.7e9 + PIXELS.astype(float)), "centre and scale"),
    "float64 overflow": (make_task(FLOATS, np.full((100, 4), -1e300)), "becomes -inf"),
    "shape": (
        make_task(FLOATS, FLOATS.reshape(-1, 2, 2)),
        r"shape \(2, 2\), but the training data has \(4,\)",
    ),
    "complex": (make_task(FLOATS * 1j), "imaginary parts"),
    "object": (make_task(FLOATS.astype(object)), "dtype object"),
    "string": (make_task(FLOATS, FLOATS.astype(str)), "test data of stage 1 has inputs of dtype <U"),
}


@pytest.mark.parametrize(("task", "message"), REJECTED_TASKS.values(), ids=REJECTED_TASKS)
def test_inputs_that_would_be_misread_are_rejected(task, message):
    with pytest.raises(InputError, match=message):
        load_final_split(task)


ACCEPTED_TASKS = {
    "dark test images": make_task(PIXELS, PIXELS // 16),
    "dark stage": make_task(PIXELS, stages=2, view=lambda self, data, s, rng: Data(data.x >> 4 * s, data.y)),
    "converting view": make_task(PIXELS // 16, FLOATS, view=lambda self, data, *_: convert_inputs(data)),
    "own prepare": make_task(PIXELS // 16, FLOATS[:, :3], prepare=lambda self, x: x),
    "int32 for own prepare": make_task(np.full((100, 4), 2**24 + 1), prepare=lambda self, x: x),
    "large floats": make_task(1e6 * np.pi * PIXELS),
    "large constant": make_task(np.full((100, 4), 1e9 + 0.1)),
    "exact integers": make_task(PIXELS.astype(np.int64) << 20),
}


@pytest.mark.parametrize("task", ACCEPTED_TASKS.values(), ids=ACCEPTED_TASKS)
def test_unambiguous_inputs_are_loaded_unchanged(task):
    np.testing.assert_array_equal(load_final_split(task).problems[""].scored.x, task.test_data().x)


def test_the_tuner_validates_inputs_without_test_data():
    assert load_tuning_split(make_task(PIXELS, test_data=None)).scored_on == "validation"
    with pytest.raises(InputError, match="at most 15"):
        load_tuning_split(make_task(PIXELS // 16, test_data=None))


def test_a_dtype_that_differs_only_under_a_later_seed_is_rejected():
    def convert_unless_seed_is_zero(self, data, rng):
        return convert_inputs(data, rng.bit_generator.seed_seq.entropy != 0)

    with pytest.raises(InputError, match="the training data has float32"):
        run_without_timing(Plain(), make_task(PIXELS, subset=convert_unless_seed_is_zero), seed=1)
