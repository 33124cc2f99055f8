"""`fsbench verify`, and the probe that each new record stores for it."""

import json
from pathlib import Path

import optax
import pytest
from command_helpers import list_run_paths
from fsbench_methods.function_l2 import FunctionL2

import fsbench as api
from fsbench.execution import runner
from fsbench.records.discovery import get_published_directory, read_runs

pytestmark = pytest.mark.slow

PLUGIN = """
from dataclasses import dataclass
import jax.numpy as jnp
import optax
from fsbench import Method

@dataclass(frozen=True)
class Anchored(Method):
    strength: float = 0.1

    def start(self, stage, params):
        return params, optax.tree.zeros_like(params)

    def end_stage(self, stage, params, state):
        return params

    def penalty(self, step):
        return self.strength * optax.tree.norm(optax.tree.sub(step.params, step.state), squared=True)

    def predict(self, net, params, state, batch, key):
        return net(params, batch)
"""
ANCHORED_OPTIONS = "--plugin toys.py --plugin anchored.py --method anchored --task rolled_blobs"
MAP_OPTIONS = "--plugin toys.py --method map --task blobs"


def edit_records(edit):
    for path in list_run_paths():
        record = json.loads(path.read_text())
        edit(record)
        path.write_text(json.dumps(record))


def move_to_other_cpu(record):
    record["device"]["kind"] = "another CPU"


def convert_to_format_1(record):
    del record["probe"], record["overridden"]
    record["code"] = {name: record["code"][name] for name in ("engine", "method", "task")}
    record["format"] = 1


def verify_toys(method, task, **options):
    return api.verify(method, task, "results", plugins=sorted(Path().glob("*.py")), **options)


def verify_anchored():
    (line,) = verify_toys("anchored", "rolled_blobs").to_dict("records")
    return line


@pytest.fixture
def edit_plugin(fsbench, toys):
    """Stores a run of `PLUGIN`, and returns a function that replaces text in it."""
    Path("anchored.py").write_text(PLUGIN)
    assert fsbench(f"run {ANCHORED_OPTIONS}").exit_code == 0

    def replace_text(old, new):
        assert PLUGIN.count(old) == 1
        Path("anchored.py").write_text(PLUGIN.replace(old, new))

    return replace_text


def test_verify_detects_a_modified_record(fsbench, toys):
    fsbench(f"run {MAP_OPTIONS} --seeds 2 --set method.strength=0.02 --set task.epochs=2")
    line = f"verify results {MAP_OPTIONS} --seeds 2"
    result = fsbench(line)
    assert (result.exit_code, result.stdout.count("identical")) == (0, 2)
    edit_records(lambda record: record["metrics"].update(accuracy=record["metrics"]["accuracy"] - 0.001))
    result = fsbench(line)
    assert (result.exit_code, result.stdout.count("different")) == (1, 2)
    edit_records(move_to_other_cpu)
    result = fsbench(line)
    assert (result.exit_code, result.stdout.count("close")) == (0, 2)
    edit_records(lambda record: record["metrics"].update(accuracy=record["metrics"]["accuracy"] - 0.01))
    assert list(verify_toys("map", "blobs")["Differs in"]) == ["score"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return self.strength *", "return 1.05 * self.strength *"),
        ("        return params\n", "        return optax.tree.scale(0.95, params)\n"),
        ("return net(params, batch)", "return 1.5 * net(params, batch)"),
    ],
    ids=["penalty", "end_stage", "predict"],
)
def test_probe_detects_an_edit_under_the_same_settings_and_version(edit_plugin, old, new):
    edit_plugin(old, new)
    line = verify_anchored()
    assert (line["Verdict"], line["Probe"]) == ("different", "stored")
    assert "probe" in line["Differs in"]


def test_an_edit_that_changes_only_rounding_passes(edit_plugin):
    edit_plugin("return self.strength *", "return self.strength / 3 * 3.000001 *")
    assert verify_anchored()["Verdict"] == "close"


def test_a_record_without_a_probe_gets_the_weaker_comparison(fsbench, edit_plugin):
    edit_records(convert_to_format_1)
    result = fsbench(f"verify results {ANCHORED_OPTIONS}")
    assert result.exit_code == 0
    assert "identical" in result.stdout and "only the weaker comparison" in result.stdout
    edit_plugin("return self.strength *", "return 0 *")
    line = verify_anchored()
    assert (line["Verdict"], line["Probe"]) == ("different", "missing")
    assert "last penalties" in line["Differs in"]


def test_tolerances_are_wider_for_a_gpu(edit_plugin):
    edit_records(lambda record: record["device"].update(platform="gpu"))
    edit_plugin("return self.strength *", "return 1.05 * self.strength *")
    assert verify_anchored()["Verdict"] == "close"
    edit_plugin("return self.strength *", "return 2 * self.strength *")
    assert verify_anchored()["Verdict"] == "different"


@pytest.mark.parametrize(
    ("edit", "expected_mismatch"),
    [
        (
            lambda training: training["stages"][0].update(
                first_loss=1.1 * training["stages"][0]["first_loss"]
            ),
            "first loss",
        ),
        (lambda training: training["stages"][2].update(first_loss=100.0), "later losses"),
        (lambda training: training.update(steps=1), "steps"),
    ],
)
def test_the_training_summary_must_agree(edit_plugin, edit, expected_mismatch):
    edit_records(lambda record: edit(record["training"]))
    assert verify_anchored()["Differs in"] == expected_mismatch


@pytest.mark.parametrize("first_step", [1, 5], ids=["within_probe", "after_probe"])
def test_a_diverged_row_is_verified(fsbench, edit_plugin, first_step):
    def diverge_from(step):
        edit_plugin(
            "return self.strength *", f"return jnp.where(step.count >= {step}, jnp.inf, 0) + self.strength *"
        )

    diverge_from(first_step)
    assert verify_anchored()["Verdict"] == "diverged"
    assert fsbench(f"run {ANCHORED_OPTIONS}").exit_code == 1
    line = verify_anchored()
    assert (line["Verdict"], line["Probe"]) == ("identical", "stored")
    diverge_from(1000)
    assert verify_anchored()["Verdict"] == "different"


def test_verify_takes_lists_and_applies_each_setting_where_it_exists(fsbench, toys):
    fsbench(f"run {toys} --method map,none --task blobs")
    fsbench(f"run {toys} --method none --task rolled_blobs")
    table = verify_toys(["map", "none"], "all", settings={"method.strength": 0.3})
    assert {(line.Method, line.Task): line.Verdict for line in table.itertuples()} == {
        ("map", "blobs"): "different",
        ("none", "blobs"): "identical",
        ("none", "rolled_blobs"): "identical",
    }
    assert {"Seed", "Stored accuracy %", "Rerun %", "Tolerance"} <= set(table)
    result = fsbench(f"verify results {toys} --method all --task rolled_blobs,BLOBS")
    assert (result.exit_code, result.stdout.count("identical")) == (0, 3)
    for options, phrase in (
        ("--method mop --task blobs", "Did you mean 'map'?"),
        ("--method map,none --task rolled_blobs", "unknown stored method 'map'"),
        ("--method , --task blobs", "no method is named"),
        ("--method none --task all --set method.strength=1", "unknown setting 'method.strength'"),
        ("--method none,map --task all --set method.strength=-1", "method.strength"),
    ):
        fsbench(f"verify results {toys} {options}").assert_input_error(phrase)


def test_a_method_without_training_steps_is_compared_by_its_nll(fsbench):
    fsbench("run --method kernel_ntk --task digits")
    edit_records(move_to_other_cpu)
    table = api.verify("kernel_ntk", "digits", "results")
    assert (table["Verdict"].item(), table["Probe"].item()) == ("identical", "no steps")
    edit_records(lambda record: record["metrics"].update(nll=1.01 * record["metrics"]["nll"]))
    assert api.verify("kernel_ntk", "digits", "results")["Differs in"].item() == "NLL"


def test_a_published_row_passes_until_its_strength_or_code_changes(fsbench, monkeypatch):
    line = "verify --method function_l2 --task permuted_digits"
    result = fsbench(line)
    assert result.exit_code == 0 and "reference" in result.stdout
    (strength,) = {
        run.settings.method["strength"]
        for run in read_runs([get_published_directory() / "permuted_digits"])
        if run.method == "function_l2"
    }
    result = fsbench(f"{line} --set method.strength={10 * strength}")
    assert result.exit_code == 1 and "settings, probe" in result.stdout

    def compute_anchor(self, stage, params, state):
        return end_stage(self, stage, optax.tree.scale(0.9, params), state)

    end_stage = FunctionL2.end_stage
    monkeypatch.setattr(FunctionL2, "end_stage", compute_anchor)
    result = fsbench(line)
    assert result.exit_code == 1 and "probe" in result.stdout and "settings" not in result.stdout


def test_the_probe_is_computed_once_and_only_for_new_final_runs(fsbench, toys, monkeypatch):
    calls, compute_probe = [], runner.compute_probe
    monkeypatch.setattr(runner, "compute_probe", lambda *args: calls.append(args) or compute_probe(*args))
    fsbench(f"tune {MAP_OPTIONS} --trials 1")
    assert calls == []
    for _ in range(2):
        first, second = fsbench(f"run {MAP_OPTIONS} --seeds 2 --json").json
        assert first["probe"] == second["probe"]
        assert len(calls) == 1


def test_the_probe_compiles_nothing(fsbench, toys, monkeypatch, compilations):
    def compute_and_count(*arguments):
        compilations.clear()
        probe = compute_probe(*arguments)
        compilation_counts.append(len(compilations))
        return probe

    compilation_counts, compute_probe = [], runner.compute_probe
    monkeypatch.setattr(runner, "compute_probe", compute_and_count)
    assert (
        fsbench("run --method function_l2 --task permuted_digits --seeds 2 --set task.epochs=1").exit_code
        == 0
    )
    assert compilation_counts == [0]


def test_an_exception_in_the_probe_does_not_fail_the_run(fsbench, toys, monkeypatch):
    monkeypatch.setattr(runner, "compute_probe", lambda *arguments: 1 / 0)
    result = fsbench(f"run {MAP_OPTIONS} --json")
    assert result.exit_code == 0 and "no probe" in result.stderr
    assert "probe" not in result.json[0]
