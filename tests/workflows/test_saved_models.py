"""`--save` and `load_model`: a saved model gives the predictions that its record scored."""

import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from command_helpers import replace_text
from flax.traverse_util import unflatten_dict
from models.model_zoo import TASKS
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from toys import Blobs, HeadedBlobs, ManyBlobs

import fsbench as api
from fsbench import Batch, InputError, metrics
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.tree_files import read_tree, write_tree

METHODS = {plugin.name: plugin for plugin in Registry().load_all("method")}
#: These export something other than the network's own weights.
FAST_METHODS = ("ema", "kernel_ntk", "frcl")
pytestmark = pytest.mark.usefixtures("fsbench")


def assert_reproduces_record(model, task):
    stages = [model.select_stage(task.test_data(), stage) for stage in range(task.stages)]
    predictions = [model(x, stage=stage) for stage, (x, _) in enumerate(stages)]
    for metric in (metrics.accuracy, metrics.nll):
        actual = np.mean([metric(p, y) for p, (_, y) in zip(predictions, stages, strict=True)])
        assert actual == pytest.approx(model.record.metrics[metric.__name__], rel=1e-6)
    return np.concatenate(predictions)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n not in FAST_METHODS))
        for n in (*METHODS, "map+ema", "vcl+dropout")
    ],
)
def test_every_method_gives_a_model_that_reproduces_its_record(name, toys):
    declines = build_method(Registry().load("method", name), Blobs(), {}).declines(Blobs())
    task, task_name = (HeadedBlobs(), "headed_blobs") if declines else (Blobs(), "blobs")
    api.run(name, task_name, plugins="toys.py", save="weights,predictions")
    model = api.load_model("results", name, task_name, plugins="toys.py")
    with np.load(model.path.with_name("predictions.npz")) as saved:
        assert_allclose(assert_reproduces_record(model, task), saved["predictions"], atol=1e-6)
        assert np.bincount(saved["stages"]).tolist() == model.record.scored
        assert saved["targets"][:601].tolist() == task.test_data().y.tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "nnx_norm")) for n in TASKS]
)
def test_every_kind_of_model_is_restored(name):
    api.run("none", type(TASKS[name]), save="weights")
    assert_reproduces_record(api.load_model("results", "none", type(TASKS[name])), TASKS[name])


class Normalized(nn.Module):
    use_running_average: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.BatchNorm(self.use_running_average)(nn.Dense(5)(x)))


class ConditionedBlobs(Blobs):
    def network(self):
        return Normalized()


def test_the_file_holds_plain_flax_variables_with_batch_statistics():
    api.run("none", ConditionedBlobs, save="weights")
    model, x = api.load_model("results", "none", ConditionedBlobs), Blobs().test_data().x
    variables = unflatten_dict(load_file(model.path), sep="/")
    del variables["fsbench"]
    assert_allclose(jax.nn.log_softmax(Normalized(True).apply(variables, x)), model(x), atol=1e-5)


def test_a_stored_run_is_computed_again_only_to_save_what_it_lacks(fsbench, toys):
    line = f"run {toys} --method none --task blobs --json"
    plain = fsbench(line).json
    with pytest.raises(InputError, match="repeat its command with --save weights"):
        api.load_model("results", "none", "blobs", plugins="toys.py")
    saving = fsbench(f"{line} --save weights")
    assert "already" not in saving.stderr and saving.json[0]["metrics"] == plain[0]["metrics"]
    assert "already" in fsbench(f"{line} --save weights").stderr
    fsbench(f"{line} --save weight").assert_input_error("--save", "'weights' or 'predictions'")

    model = api.load_model("results", "none", "blobs", plugins="toys.py")
    with pytest.raises(InputError, match=r"must have shape \(n, 4\)"):
        model(np.ones(4))
    with pytest.raises(InputError, match="no run of none on blobs with seed=1"):
        api.load_model("results", "none", "blobs", 1, plugins="toys.py")
    replace_text("toys.py", "nn.tanh", "nn.relu")
    with pytest.raises(InputError, match="has changed since the model was saved"):
        api.load_model("results", "none", "blobs", plugins="toys.py")


def test_each_problem_of_a_collection_has_a_model():
    api.run("none", ManyBlobs, save="weights")
    model, (x, y) = (
        api.load_model("results", "none", ManyBlobs, problem="4"),
        ManyBlobs().problems(True)["4"][1],
    )
    assert metrics.accuracy(model(x), y) == model.record.problems["4"]


def test_a_model_of_a_table_takes_raw_rows_without_its_file():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(50, 9, 200), "city": rng.choice(["A", "B"], 200)})
    table["price"] = 1000 * table["size"] + 9000 * (table["city"] == "B")
    Path("data").mkdir()
    table.to_csv("data/houses.csv", index=False)
    api.run("none", "file:data/houses.csv", save="weights")
    shutil.rmtree("data")
    model = api.load_model("results", "none", "file:houses.csv")
    assert_allclose(model(table[["city", "size"]]), table["price"], rtol=0.05)
    assert 0 < model.noise < 1000


def test_a_tree_keeps_its_containers_and_dtypes():
    tree = {
        "a": {0: [jnp.ones(2, jnp.bfloat16), None, 1.5], 1: (Batch(np.float64(2), np.arange(3), "text"),)}
    }
    write_tree(Path("tree"), tree | {"key": jax.random.key(3)})
    restored = read_tree(Path("tree"))
    assert restored.pop("key") == jax.random.key(3)
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert restored["a"][0][0].dtype == jnp.bfloat16 and restored["a"][1][0].x == 2
    with pytest.raises(TypeError, match="cannot save a, of type object"):
        write_tree(Path("tree"), {"a": object()})
