"""`A+B` against its parts alone, and against a class that combines them directly."""

import dataclasses
import json
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fsbench_methods.replay import Replay
from fsbench_methods.si import SynapticIntelligence
from harness import flatten_tree, init_first_stage, make_step, run_without_timing
from toys import Blobs, RolledBlobs

from fsbench import InputError, Method, cross_entropy
from fsbench.interface.combination import combine_methods
from fsbench.plugins.registry import Registry, build_method
from fsbench.records.discovery import read_runs
from fsbench.report.command import build_command
from fsbench.report.statistics import protocols
from fsbench.training.objective import differentiate_objective

REGISTRY = Registry()
SUPERVISED, CONTINUAL = Blobs(), RolledBlobs()


def build(name, task, values=None):
    return build_method(REGISTRY.load("method", name), task, values or {})


def combine(first, second):
    return combine_methods(("a", first), ("b", second))(learning_rate=0.01)


@pytest.mark.parametrize(
    ("active", "neutral", "task"),
    [
        ("ntk", "dropout", SUPERVISED),
        ("dropout", "ntk", SUPERVISED),
        ("replay", "si", CONTINUAL),
        ("si", "replay", CONTINUAL),
        pytest.param("vcl", "dropout", CONTINUAL, marks=pytest.mark.slow),
    ],
)
def test_a_neutral_part_changes_nothing(active, neutral, task):
    combined = build(f"{active}+{neutral}", task, {f"{neutral}.strength": 0})
    expected = run_without_timing(build(active, task), task).metrics
    assert run_without_timing(combined, task).metrics == pytest.approx(expected, rel=1e-5)


class ReplayAndSi(SynapticIntelligence):
    def start(self, stage, params):
        return params, (super().start(stage, params)[1], Replay(context_size=40).start(stage, params)[1])

    def learn(self, stage, params, state):
        return stage.fit(params, (state[0]._replace(path_integral=optax.tree.zeros_like(params)), state[1]))

    def penalty(self, step):
        (importance, anchor, _), memory = step.state
        stored = memory.examples.take(memory.context(step.count))
        distances = jax.tree.map(lambda w, p, a: (w * (p - a) ** 2).sum(), importance, step.params, anchor)
        return optax.tree.sum(distances) + memory.mean(cross_entropy(step.net(step.params, stored), stored.y))

    def after_step(self, step, update):
        own, memory = step.state
        path = jax.tree.map(
            lambda w, g, d: w - g * d, own.path_integral, update.loss_gradient(), update.change
        )
        return own._replace(path_integral=path), memory

    def end_stage(self, stage, params, state):
        return super().end_stage(stage, params, state[0]), state[1].add(stage)


def test_replay_and_si_equal_one_class_with_both():
    expected = run_without_timing(ReplayAndSi(learning_rate=0.01), CONTINUAL)
    actual = run_without_timing(build("si+replay", CONTINUAL), CONTINUAL)
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert actual.stored == expected.stored


def test_the_gradient_is_the_sum_under_accumulation():
    task = type("Accumulated", (Blobs,), {"micro_batch_size": 6})()

    def compute_gradient(name):
        stage, params, state = init_first_stage(method := build(name, task), task)
        compute = jax.jit(lambda p: differentiate_objective(method, make_step(stage, p, state)).gradient)
        return flatten_tree(compute(params))

    # `grad_l2` averages over the batch, and `function_l2` sees the first micro-batch only.
    both, first, second, plain = map(
        compute_gradient, ("grad_l2+function_l2", "grad_l2", "function_l2", "none")
    )
    np.testing.assert_allclose(both, first + second - plain, atol=1e-6)


class RandomHooks(Method):
    def get_diagnostics(self, step):
        return {"noise": jax.random.normal(step.key)}

    def wrap_layer(self, layer, x, call, key):
        return call([*x, jax.random.normal(key)])

    def transform_gradient(self, gradient):
        return 2 * gradient


def test_hooks_compose_with_independent_keys():
    method = combine(RandomHooks, RandomHooks)
    diagnostics = method.get_diagnostics(make_step(*init_first_stage(method, SUPERVISED)))
    assert diagnostics["a.noise"] != diagnostics["b.noise"]
    first, second = method.wrap_layer(None, [], lambda x: x, jax.random.key(0))
    assert first != second
    assert method.transform_gradient(1) == 4
    assert not method.overrides("build_optimizer")


class Anchoring(Method):
    def start(self, stage, params):
        return params, params


class Shrinking(Method):
    def start(self, stage, params):
        return optax.tree.scale(0.5, params), None


class Wrapping(Method):
    def start(self, stage, params):
        return (params, jnp.zeros(1)), None


class Untrained(Method):
    def learn(self, stage, params, state):
        return params, state


def test_an_anchor_is_taken_after_the_other_part_changes_the_parameters():
    _, params, state = init_first_stage(combine(Anchoring, Shrinking), SUPERVISED)
    np.testing.assert_array_equal(flatten_tree(state["a"]), flatten_tree(params))


@pytest.mark.parametrize(
    ("first", "second", "phrase"),
    [
        (Shrinking, Shrinking, "both change the initial parameters"),
        (Anchoring, Wrapping, "b replaces the network's parameters"),
        (Anchoring, Untrained, "b does not call `stage.fit`"),
    ],
)
def test_a_conflict_that_only_a_run_shows_fails_it(first, second, phrase):
    with pytest.raises(InputError, match=phrase):
        run_without_timing(combine(first, second), SUPERVISED)


def test_the_parts_share_one_memory_budget():
    class OtherExamples(Replay):
        def end_stage(self, stage, params, state):
            return state.add(stage, np.setdiff1d(np.arange(stage.size), stage.coreset())[:6])

    def end_stages(second):
        values = {
            f"{n}.{key}": value for n in "ab" for key, value in (("strength", 1.0), ("context_size", 4))
        }
        method = combine_methods(("a", Replay), ("b", second))(learning_rate=0.01, **values)
        stage, params, state = init_first_stage(method, CONTINUAL)
        for _ in range(CONTINUAL.stages):
            state = method.end_stage(stage, params, state)

    end_stages(Replay)
    with pytest.raises(InputError, match=r"a and b cannot be combined: together they store 24 .* allows 18"):
        end_stages(OtherExamples)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("si+vcl", "si and vcl cannot be combined: both replace `learn`"),
        ("sfsvi+map", "sfsvi replaces the network's parameters with its own, but map expects"),
        ("kernel_ntk+dropout", "kernel_ntk takes no training steps"),
        ("map+map", "two different methods"),
        ("map+ntk+dropout", "two different methods"),
        ("map+dropuot", "Did you mean 'dropout'?"),
        ("ewc+map", "for ewc, it requires a continual task"),
        ("ntk+dropout --set method.strength=0.1", "set method.ntk.strength or method.dropout.strength"),
        ("ntk,ntk+dropout --set method.strength=0.1", "ambiguous for ntk+dropout"),
        ("ntk+dropout --set method.ridge=1 --set method.ntk.ridge=2", "set twice"),
        ("ntk+dropout --set method.dropout.strength=1", "method.dropout.strength must be below 1"),
    ],
)
def test_an_invalid_combination_is_refused(fsbench, toys, arguments, phrase):
    fsbench(f"run {toys} --task blobs --method {arguments}").assert_input_error(phrase)


def test_defaults_and_ranges_come_from_the_parts():
    task = type("Headed", (RolledBlobs,), {"multi_head": True, "method_defaults": {"damping": 0.5}})()
    method = build("si+fromp", task)
    assert (method.learning_rate, method.parts["fromp"].strength, method.parts["si"].damping) == (
        1e-4,
        10,
        0.5,
    )
    space = REGISTRY.load("method", "dropout+si").cls.search_space(task)
    assert space.keys() == {"si.strength", "si.damping", "dropout.strength", "learning_rate"}
    assert space["learning_rate"] == task.learning_rates
    assert method != build("si+fromp", task, {"si.damping": 1})


def test_a_search_compiles_once_and_both_orders_are_one_row(fsbench, toys, compilations):
    options = f"{toys} --task blobs --json --method"
    (tuning,) = fsbench(f"tune {options} dropout+map --trials 3").json
    assert len([name for name in compilations if "train_steps" in name]) <= 2  # One is the task's probe.
    (record,) = fsbench(f"run {options} map+dropout").json
    assert record["method"] == "map+dropout"
    assert record["settings"]["method"] == tuning["winner"] | {"dropout.layers": "all"}
    ((row,),) = protocols(read_runs([Path("results")]))
    (repeated,) = fsbench("", *shlex.split(build_command(row))[1:], "--json").json
    assert repeated["key"] == record["key"]


PART_SOURCE = """
import json, pathlib
from fsbench import Method
SCALE = json.loads(pathlib.Path("{name}.json").read_text())
class {name}(Method):
    def penalty(self, step):
        return 0.1 * SCALE * step.logits.var()
"""


def test_editing_a_part_or_its_input_invalidates_runs_and_tunings(fsbench, toys):
    for name in "ab":
        Path(f"{name}.py").write_text(PART_SOURCE.format(name=name))
        Path(f"{name}.json").write_text(json.dumps(1))
    options = f"{toys} --plugin a.py --plugin b.py --task blobs --json --method b+a"
    fsbench(f"tune {options} --trials 1")
    (first,) = fsbench(f"run {options}").json
    assert (first["settings_source"], first["plugin_files"]) == ("own tuning", ["a.py", "b.py", "toys.py"])
    Path("b.json").write_text(json.dumps(2))
    (second,) = fsbench(f"run {options}").json
    assert second["settings_source"] == "defaults" and second["metrics"] != first["metrics"]
    hashes = {second["code"]["method"]}
    for name in "ab":
        Path(f"{name}.py").write_text(Path(f"{name}.py").read_text().replace("0.1", "0.2"))
        hashes.add(Registry(["a.py", "b.py"]).load("method", "a+b").code.hash)
    assert len(hashes) == 3


def test_a_run_of_an_edited_part_supersedes_its_combinations(fsbench, toys):
    Path("a.py").write_text(PART_SOURCE.format(name="a"))
    Path("a.json").write_text(json.dumps(1))
    options = f"{toys} --plugin a.py --task blobs --set task.epochs=1 --method"

    def list_rows():
        return {row.latest.method for table in protocols(read_runs([Path("results")])) for row in table}

    fsbench(f"run {options} a+none,a")
    assert list_rows() == {"a", "a+none"}
    Path("a.py").write_text(Path("a.py").read_text().replace("0.1", "0.2"))
    fsbench(f"run {options} a")
    assert list_rows() == {"a"}


class RelabelsInPlace(Method):
    def learn(self, stage, params, state):
        stage.data = stage.data._replace(y=(stage.data.y + 1) % stage.task.classes)
        return stage.fit(params, state)


class RelabelsACopy(Method):
    def learn(self, stage, params, state):
        data = stage.data._replace(y=(stage.data.y + 1) % stage.task.classes)
        return dataclasses.replace(stage, data=data).fit(params, state)


@pytest.mark.parametrize("cls", [RelabelsInPlace, RelabelsACopy])
def test_a_part_trains_on_the_data_that_it_substitutes(cls):
    expected = run_without_timing(cls(learning_rate=0.01), SUPERVISED).metrics
    assert run_without_timing(combine(cls, Method), SUPERVISED).metrics == pytest.approx(expected, rel=1e-5)


def test_a_part_cannot_train_in_a_hook_that_drops_the_other_state():
    class TrainsInStart(Method):
        def start(self, stage, params):
            return stage.fit(params, None)

    with pytest.raises(InputError, match=r"a calls `stage\.fit` outside `learn` and `adapt`"):
        run_without_timing(combine(TrainsInStart, Method), SUPERVISED)


def test_si_accepts_the_fine_tuning_of_the_other_part():
    class FineTunes(Method):
        def adapt(self, stage, params, state, head):
            return stage.fit(params, state, epochs=1)

    cls = combine_methods(("a", FineTunes), ("si", SynapticIntelligence))
    combined = cls(learning_rate=0.01, **{"si.strength": 0.0, "si.damping": 0.1})
    expected = run_without_timing(FineTunes(learning_rate=0.01), CONTINUAL).metrics
    assert run_without_timing(combined, CONTINUAL).metrics == pytest.approx(expected, rel=1e-5)
