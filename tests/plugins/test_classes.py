"""Methods and tasks that are passed to the Python API as classes."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from flax import nnx
from fsbench_methods.map import WeightDecay
from toys import Blobs

import fsbench as api
from fsbench.plugins.registry import Registry
from fsbench.records import read_runs
from fsbench.report.command import build_command
from fsbench.report.statistics import protocols

DEFINITIONS = """
import json, os, sqlite3
from dataclasses import dataclass
from pathlib import Path
import jax
import fsbench
from toys import LinearBlobs

print("imported")
SCALE = 1.0
DATABASE = sqlite3.connect(":memory:")

@jax.jit
def compute_norm(logits):
    return (SCALE + DATABASE.execute("pragma user_version").fetchone()[0]) * (logits**2).mean()

@dataclass(frozen=True)
class SmallLogits(fsbench.Method):
    strength: float = fsbench.setting(1.0, search=fsbench.LogRange(0.1, 1))

    def penalty(self, step):
        return self.strength * compute_norm(step.logits)

    def end_stage(self, stage, params, state):
        os.environ.get("NOTE")

def report_run(**options):
    (nll,) = fsbench.run(SmallLogits, LinearBlobs, **options)["nll"]
    print(json.dumps([nll, len(list(Path("results/runs").rglob("*.json")))]))
"""


def run_python(directory, *arguments):
    """Return the (NLL, number of stored runs) that each call of `report_run` printed."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first_line, *lines = result.stdout.splitlines()
    assert first_line == "imported"
    return [tuple(json.loads(line)) for line in lines]


@pytest.mark.slow
def test_runs_of_a_class_in_main_are_reused_until_what_it_reads_changes(tmp_path):
    driver = """
report_run()
SCALE = 2.0
report_run()
SCALE = 1.0
DATABASE.execute("pragma user_version = 1")
report_run()
os.environ["NOTE"] = "changed"
report_run()
"""
    original, *changed = run_python(tmp_path, "-c", DEFINITIONS + driver)
    assert changed == [(changed[0][0], count) for count in (2, 3, 4)]
    assert changed[0][0] != original[0]

    driver = "seeds = 1\nreport_run(seeds=seeds)\nSCALE = 2.0\nreport_run()\n"
    (tmp_path / "script.py").write_text(DEFINITIONS.replace("\n", "\n# A comment.\n") + driver)
    assert run_python(tmp_path, "script.py") == [(original[0], 4), (changed[0][0], 4)]


class Halved(WeightDecay):
    name = "Half_Map"

    def penalty(self, step):
        return super().penalty(step) / 2


@pytest.mark.slow
def test_tune_run_verify_and_the_reproduction_command_take_classes(fsbench, toys):
    trials = api.tune(Halved, "blobs", trials=1, plugins="toys.py")
    runs = api.run([Halved, Halved], "blobs", plugins="toys.py")
    assert [*trials["method"], *runs["method"], *runs["settings_source"]] == ["half_map"] * 2 + ["own tuning"]
    assert list(api.verify(Halved, "blobs", "results", plugins="toys.py")["Verdict"]) == ["identical"]

    ((row,),) = protocols(read_runs([Path("results")]))
    command = build_command(row)
    assert command.startswith("fsbench.run(Halved, 'blobs', seeds=1, settings={'method.")
    assert f"{__name__}.Halved" in command
    assert list(eval(command, {"fsbench": api, "Halved": Halved})["seconds"]) == list(runs["seconds"])


def test_a_builtin_class_is_the_builtin_plugin_and_mixes_with_names(fsbench):
    assert api.list_pairs([WeightDecay, "none", "map"], "digits", jobs=2) == api.list_pairs(
        "map,none", "digits"
    )


def test_a_class_replaces_its_own_entry_point(monkeypatch):
    entry = metadata.EntryPoint("installed", f"{__name__}:Halved", "fsbench.methods")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry] * (group == entry.group))
    (plugin,) = Registry().select("method", ["installed", Halved])
    assert (plugin.name, plugin.cls, plugin.code.class_path) == ("installed", Halved, f"{__name__}.Halved")


def test_the_hash_of_a_subclass_covers_the_source_of_its_builtin_base():
    (plugin,) = Registry().select("method", [Halved])
    assert "fsbench_methods.map" in plugin.code.sources.hashes


def test_check_takes_classes_and_sees_a_changed_global(fsbench):
    options = {"shares_data": False}

    class Leaky(Blobs):
        def test_data(self):
            return self.training_data() if options["shares_data"] else super().test_data()

    assert api.check(Leaky)["failure"].isna().all()
    options["shares_data"] = True
    assert "also in the training data" in api.check([Leaky])["failure"].dropna().item()


def make_method(name):
    return type(name, (api.Method,), {})


@pytest.mark.parametrize(
    ("methods", "tasks", "options", "message"),
    [
        (make_method("Ntk"), "digits", {}, "'ntk' is defined twice, in fsbench_methods.ntk:Ntk and .*:Ntk"),
        ([make_method("Mine"), make_method("Mine")], "digits", {}, "'mine' is defined twice"),
        (Halved(), "digits", {}, "expected the class Halved, got an instance"),
        ("none", ["digits", Blobs()], {}, "expected the class Blobs, got an instance"),
        (Blobs, "digits", {}, "the method Blobs is not a subclass of fsbench.Method"),
        (len, "digits", {}, "expected a string or a subclass"),
        ("none", type("Family", (Blobs,), {"pattern": "a+"}), {}, "Family is a family of tasks"),
        (Halved, "digits", {"jobs": 2}, "cannot load the class .*Halved.*'half_map' with plugins="),
        ("none", Blobs, {"slurm": "cpu"}, "cannot load the class toys.Blobs"),
    ],
)
def test_invalid_classes_raise_an_input_error(fsbench, methods, tasks, options, message):
    with pytest.raises(api.InputError, match=message):
        api.run(methods, tasks, **options)
    assert not Path("results").exists()


WIDTH = 2


class NnxBlobs(Blobs):
    def network(self):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(4, WIDTH, rngs=rngs), nnx.Linear(WIDTH, self.classes, rngs=rngs))


def test_an_nnx_model_is_built_again_after_a_global_changes(tmp_path, monkeypatch):
    def compute_nll():
        return api.run("none", NnxBlobs, settings={"task.epochs": 1}, out=tmp_path)["nll"].item()

    narrow_nll = compute_nll()
    monkeypatch.setitem(globals(), "WIDTH", 5)
    assert compute_nll() != narrow_nll


@pytest.mark.slow
def test_the_call_of_a_class_combination_names_the_combination_and_verifies(tmp_path):
    class Shrink(api.Method):
        def penalty(self, step):
            return step.logits.var()

    api.run([Shrink, "shrink+none"], "digits", settings={"task.epochs": 1}, out=tmp_path)
    commands = {row.latest.method: build_command(row) for row in protocols(read_runs([tmp_path]))[0]}
    assert commands["shrink+none"].startswith("fsbench.run([Shrink, 'shrink+none'], 'digits'")
    verdicts = api.verify([Shrink, "none+shrink"], "digits", tmp_path)
    assert dict(verdicts[["Method", "Verdict"]].values) == {"shrink": "identical", "shrink+none": "identical"}
