"""Every size has a limit, which the manual states and which is enforced before any training."""

import re
import typing
from importlib import metadata
from pathlib import Path

import pytest

import fsbench as api
from fsbench import InputError
from fsbench.execution.options import RunRequest, TuneRequest
from fsbench.interface.settings import build_from_settings, get_setting_names

MANUAL = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
BUILTIN_CLASSES = {
    f"{entry_point.group}:{entry_point.name}": entry_point
    for entry_point in metadata.distribution("fsbench").entry_points
    if entry_point.group.startswith("fsbench.")
}


def assert_documented(name, limit):
    assert re.search(rf"(?m)^\| [^|]*`{name}`.*\| {int(limit):,} \|$", MANUAL), (name, limit)


@pytest.mark.parametrize("name", BUILTIN_CLASSES)
def test_every_integer_setting_has_a_documented_upper_bound(name):
    cls = BUILTIN_CLASSES[name].load()
    types = typing.get_type_hints(cls)
    for setting in (setting for setting in get_setting_names(cls) if types[setting] is int):
        with pytest.raises(InputError, match=rf"x\.{setting} must be at most \d+, got") as error:
            build_from_settings(cls, {setting: 10**15}, "x")
        assert_documented(setting, re.search(r"at most (\d+)", str(error.value))[1])


@pytest.mark.parametrize("request_type", [RunRequest, TuneRequest])
def test_every_integer_option_has_a_documented_upper_bound(request_type):
    for field in request_type.model_fields.values():
        if field.alias and field.annotation in (int, int | None):
            (limit,) = (constraint.le for constraint in field.metadata if hasattr(constraint, "le"))
            assert_documented(field.json_schema_extra["flag"], limit)


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("none digits", "task.epochs=100000 task.batch_size=1", "at most 10000000, got 129300000"),
        ("none cifar10_50000", "task.batch_size=50000", "task.batch_size must be at most 4096, got 50000"),
        ("fromp permuted_mnist", "task.memory_size=5000", "at most 250000000, got 2500000000"),
        ("frcl permuted_mnist", "task.memory_size=2000", "at most 250000000, got 400000000"),
        ("ntk permuted_mnist", "task.memory_size=5000 method.context_size=4000", "got 4000000000"),
        (
            "ntk permuted_mnist",
            "task.memory_size=5000 method.context_size=400 method.kernel=full",
            "got 4000000000",
        ),
        ("vcl permuted_mnist", "task.batch_size=1 method.coreset_epochs=10000", "10000000, got 20000000"),
        ("jacobian cifar10_5000", "task.batch_size=4000 method.context_size=4000", "20000, got 40000"),
        ("adversarial cifar10_5000", "task.batch_size=4000 method.context_size=4000", "20000, got 40000"),
    ],
)
def test_an_excessive_product_of_settings_is_refused(fsbench, line, settings, message):
    options = (f"--set={setting}" for setting in settings.split())
    fsbench("run --method {} --task {}".format(*line.split()), *options).assert_input_error(message)
    assert not list(Path().rglob("*.json"))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("1,5000", "at most 4096, got 5000"),
        ("1,33", "at most 32"),
        ("2,02", "must not repeat"),
        pytest.param("9" * 5000, "comma-separated integers", id="many digits"),
        pytest.param(",".join(map(str, range(1, 102))), "at most 100 items, got 101", id="many items"),
    ],
)
def test_the_context_sizes_are_all_checked_before_the_first_run(fsbench, sizes, message):
    fsbench(f"study context_size --set task=digits --set sizes={sizes}").assert_input_error(message)
    assert not Path("results").exists()


@pytest.mark.parametrize("steps", [-1, 100_001, 2.5, "8", True])
def test_the_number_of_timed_steps_is_bounded(steps):
    with pytest.raises(InputError, match="steps must be an integer from 0 to 100000"):
        api.measure_step_cost("none", "digits", steps=steps)


def test_the_number_of_timed_examples_is_bounded():
    with pytest.raises(InputError, match="at most 100000000, got 200000000"):
        api.measure_step_cost("none", "digits", steps=100_000, settings={"task.batch_size": 2000})
