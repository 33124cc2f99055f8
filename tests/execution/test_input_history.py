"""A stored run of a user's plugin is reused exactly while everything that the plugin reads is unchanged."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from command_helpers import get_run_metrics, list_run_paths, replace_text, start_command
from fsbench_methods.map import WeightDecay
from harness import run_without_timing
from toys import Blobs

from fsbench.records import read_runs
from fsbench.report.statistics import protocols

pytestmark = pytest.mark.slow

#: `map` with the strength `get_scale()`, which is read at import, when a step is traced, or in a hook.
PLUGIN = """
import importlib, json, os, sqlite3
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np, optax
from fsbench import Method

def get_scale():
    {}

{}
"""
AT_IMPORT = """
SCALE = get_scale()
class Mine(Method):
    def penalty(self, step):
        return SCALE / 2 * optax.tree.norm(step.params, squared=True)
"""
IN_STEP = """
class Mine(Method):
    def penalty(self, step):
        return get_scale() / 2 * optax.tree.norm(step.params, squared=True)
"""
IN_HOOK = """
class Mine(Method):
    def start(self, stage, params):
        return params, jnp.float32(get_scale())
    def penalty(self, step):
        return step.state / 2 * optax.tree.norm(step.params, squared=True)
"""
LINE = "run --plugin toys.py --plugin mine.py --method mine --task blobs --json"


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_package(scale):
    write_file("scale_package/__init__.py", f"SCALE = {scale}")
    write_file("scale_package/child.py", "import sys; SCALE = sys.modules['scale_package'].SCALE")


def write_database(scale):
    with closing(sqlite3.connect("scale.db")) as database:
        database.execute(f"PRAGMA user_version = {round(1000 * scale)}")


#: The body of `get_scale`, and a function that sets the scale.
SOURCES = {
    "variable": ("return float(os.getenv('MINE_SCALE'))", lambda s: os.environ.update(MINE_SCALE=str(s))),
    "file": ("return json.loads(Path('scale.json').read_text())", lambda s: write_file("scale.json", str(s))),
    "library reader": ("return float(np.loadtxt('scale.txt'))", lambda s: write_file("scale.txt", str(s))),
    "native reader": (
        "return sqlite3.connect('scale.db').execute('PRAGMA user_version').fetchone()[0] / 1000",
        write_database,
    ),
    "lazy import": ("from lazy_scale import S; return S", lambda s: write_file("lazy_scale.py", f"S = {s}")),
    "dynamic import": (
        "return importlib.import_module('dynamic_scale').S",
        lambda s: write_file("dynamic_scale.py", f"S = {s}"),
    ),
    "parent package": ("from scale_package.child import SCALE; return SCALE", write_package),
}


@pytest.fixture(autouse=True)
def restore_variable(monkeypatch):
    monkeypatch.setenv("MINE_SCALE", "1")


def compute_expected_nll(scale):
    result = run_without_timing(WeightDecay(strength=scale, learning_rate=Blobs.learning_rate), Blobs())
    return pytest.approx(result.metrics["nll"], rel=1e-5)


def read_rows():
    return {row.latest.method: row for (*rows,) in protocols(read_runs([Path("results")])) for row in rows}


@pytest.mark.parametrize(
    ("source", "usage"),
    [
        *((source, IN_STEP) for source in SOURCES),
        *((source, IN_HOOK) for source in ("variable", "native reader", "dynamic import")),
        *((source, AT_IMPORT) for source in ("variable", "file", "native reader")),
    ],
    ids=lambda value: {IN_STEP: "step", IN_HOOK: "hook", AT_IMPORT: "import"}.get(value, value),
)
def test_runs_and_rows_follow_an_input_and_return_with_it(fsbench, toys, source, usage):
    body, set_scale = SOURCES[source]
    Path("mine.py").write_text(PLUGIN.format(body, usage))
    for scale, seed_count, row_size, is_cached in ((0.1, 2, 2, False), (0.9, 1, 1, False), (0.1, 1, 2, True)):
        set_scale(scale)
        result = fsbench(LINE, "--seeds", seed_count)
        assert result.json[0]["metrics"]["nll"] == compute_expected_nll(scale)
        assert ("already" in result.stderr) == is_cached
        nll_values = read_rows()["mine"].get_values("nll")
        assert (nll_values[0], len(nll_values)) == (compute_expected_nll(scale), row_size)


def test_an_input_that_no_short_run_shows_is_tracked(fsbench, toys, monkeypatch):
    late_read = """
class Mine(Method):
    def learn(self, stage, params, state):
        for _ in range(8):
            params, state = stage.fit(params, state)
        if stage.curves[-1][-1, 0] < 0.9 * stage.curves[0][0, 0] and len(stage.curves[0]) > 3:
            params = jax.tree.map(lambda leaf: leaf * get_scale(), params)
        return params, state
"""
    Path("mine.py").write_text(PLUGIN.format(SOURCES["variable"][0], late_read))
    line = f"{LINE} --set task.epochs=5"
    assert fsbench(line).json[0]["metrics"]["nll"] < 1
    monkeypatch.setenv("MINE_SCALE", "0")
    assert fsbench(line).json[0]["metrics"]["nll"] == pytest.approx(1.0986123)  # log(3), from zero weights.


def test_a_task_that_reads_its_width_never_ranks_two_networks_together(fsbench, toys, monkeypatch):
    replace_text("toys.py", "nn.Dense(8)", "nn.Dense(int(__import__('os').environ['MINE_SCALE']))")
    fsbench(f"run {toys} --method none --task blobs --seeds 2")
    monkeypatch.setenv("MINE_SCALE", "16")
    fsbench(f"run {toys} --method map --task blobs --seeds 2")
    assert read_rows().keys() == {"map"}
    fsbench(f"run {toys} --method none --task blobs --seeds 2")
    assert read_rows().keys() == {"map", "none"}


def test_editing_a_method_keeps_the_baselines_on_a_task_in_the_same_file(fsbench, toys, monkeypatch):
    Path("toys.py").write_text(Path("toys.py").read_text() + PLUGIN.format(SOURCES["variable"][0], IN_STEP))
    line = f"run {toys} --method none,mine --task blobs"
    fsbench(line)
    replace_text("toys.py", "/ 2 *", "/ 3 *")
    assert "1 of 2 runs are already" in fsbench(line).stderr
    monkeypatch.setenv("MINE_SCALE", "0.5")
    assert "1 of 2 runs are already" in fsbench(line).stderr


def test_a_helper_edited_in_a_live_process_is_reloaded_and_poisons_no_later_command(
    fsbench, toys, monkeypatch
):
    Path("mine.py").write_text("import live_scale\n" + PLUGIN.format("return live_scale.S", IN_STEP))
    write_file("live_scale.py", "S = 0.5")
    # The user imports it first, as in a notebook, and edits it before fsbench has seen it.
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("live_scale")
    for scale in (0.1, 0.9):
        write_file("live_scale.py", f"S = {scale}")
        shutil.rmtree("__pycache__", ignore_errors=True)
        assert fsbench(LINE).json[0]["metrics"]["nll"] == compute_expected_nll(scale)
    output, messages = start_command(LINE).communicate()
    assert json.loads(output)[0]["metrics"]["nll"] == compute_expected_nll(0.9)
    assert "1 of 1 runs are already" in messages


def test_a_helper_modified_in_memory_is_used_and_not_confused_with_its_file(fsbench, toys):
    Path("mine.py").write_text("import mutable_scale\n" + PLUGIN.format("return mutable_scale.S", IN_STEP))
    write_file("mutable_scale.py", "S = 0.1")
    for scale in (0.1, 0.9, 0.1):
        if module := sys.modules.get("mutable_scale"):
            module.S = scale
        assert fsbench(LINE).json[0]["metrics"]["nll"] == compute_expected_nll(scale)


def test_a_file_that_changes_during_a_command_fails_the_run(fsbench, toys, monkeypatch):
    Path("mine.py").write_text(PLUGIN.format(SOURCES["file"][0], IN_HOOK))
    write_file("scale.json", "0.1")
    monkeypatch.setattr("fsbench.execution.runner.format_outcome", lambda _: write_file("scale.json", "0.9"))
    first, second = fsbench(LINE, "--seeds", 2).json
    assert (first["status"], second["status"]) == ("ok", "failed")
    assert "scale.json changed while this command was running" in second["error"]


def test_a_copied_project_keeps_its_runs_and_reads_its_own_files(fsbench, toys, monkeypatch):
    body = "return json.loads(Path(__file__).with_name('scale.json').read_text())"
    Path("mine.py").write_text(PLUGIN.format(body, IN_HOOK))
    write_file("scale.json", "0.1")
    fsbench(LINE)
    shutil.copytree(".", "../copy" + Path.cwd().name)
    monkeypatch.chdir("../copy" + Path.cwd().name)
    assert "already" in fsbench(LINE).stderr
    write_file("scale.json", "0.9")
    assert fsbench(LINE).json[0]["metrics"]["nll"] == compute_expected_nll(0.9)


def test_a_plugins_own_log_and_unseeded_noise_are_not_inputs(fsbench, toys):
    body = "open('log', 'a').write('.'); open('log').read(); return np.random.default_rng().uniform()"
    Path("mine.py").write_text(PLUGIN.format(body, IN_HOOK))
    first = get_run_metrics(fsbench(LINE))
    assert get_run_metrics(fsbench(LINE, "--seeds", 2))[:1] == first
    assert len(list_run_paths()) == len(read_rows()["mine"].runs) == 2
