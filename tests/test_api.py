"""The Python API, and its equivalence to the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_helpers import list_run_paths

import fsbench as api
from fsbench.execution.options import RunRequest, TuneRequest
from fsbench.workflows import session

PUBLIC_NAMES_0_2_0 = [
    *("analytic", "metrics", "check", "leaderboard", "run", "run_study", "run_suite", "tune", "verify"),
    *("analytic_ntk", "KernelRidge", "DataFiles", "InputError", "KernelForm", "empirical_ntk"),
    *("squared_gradients", "tangent_kernel", "ntk_penalty", "rkhs_norm", "squared_norm", "whitener"),
    *("Memory", "Method", "Step", "Tree", "Update", "cross_entropy", "Batch", "Network", "Choice"),
    *("LogRange", "SearchSpace", "setting", "Stage", "Study", "Data", "Task", "stratified"),
]
TYPED_SETTINGS_PLUGIN = """
from dataclasses import dataclass
from fsbench import Method

@dataclass(frozen=True)
class Mine(Method):
    strength: float = 0.0
    enabled: bool = False
    path: str = ""
"""


def test_every_public_name_of_release_0_2_0_resolves():
    assert set(PUBLIC_NAMES_0_2_0) <= set(api.__all__)
    assert [name for name in api.__all__ if not hasattr(api, name)] == []
    assert callable(api.analytic.lenet) and callable(api.metrics.auroc50)


def test_the_api_and_the_command_line_give_the_same_results(fsbench, toys):
    options = {"plugins": "toys.py", "settings": {"task.epochs": 2}}
    trials = api.tune("map", "blobs", trials=3, **options)
    runs = api.run(["map", "none"], "blobs", seeds=2, **options)
    result = fsbench(f"run {toys} --method map,none --task blobs --seeds 2 --set task.epochs=2 --json")
    assert "4 of 4 runs are already" in result.stderr
    assert list(runs["accuracy"]) == [record["metrics"]["accuracy"] for record in result.json]
    assert trials.loc[trials["winner"], "method.strength"].item() == runs["method.strength"][0]
    assert sorted(api.leaderboard("results")["nll"]) == sorted(runs["nll"])
    with pytest.raises(api.InputError, match="Did you mean 'map'"):
        api.run("mop", "digits")


SHARED_OPTIONS = (
    "--seeds 3 --set task.epochs=2 --plugin a.py --plugin b.py --out x "
    "--jobs 4 --slurm short --gpus 1 --minutes 30"
)
SHARED_KEYWORDS = {
    "seeds": 3,
    "settings": {"task.epochs": "2"},
    "plugins": ["a.py", Path("b.py")],
    "out": "x",
    "jobs": 4,
    "slurm": "short",
    "gpus": 1,
    "minutes": 30,
}


@pytest.mark.parametrize(
    ("command", "options", "keywords"),
    [
        ("run", "", {"jobs": "auto"}),
        ("tune", "", {"jobs": "auto"}),
        ("run", SHARED_OPTIONS, SHARED_KEYWORDS),
        (
            "tune",
            f"{SHARED_OPTIONS} --trials 5 --select nll",
            SHARED_KEYWORDS | {"trials": 5, "select": "nll"},
        ),
    ],
    ids=["run defaults", "tune defaults", "run", "tune"],
)
def test_the_api_and_the_command_line_build_equal_requests(fsbench, monkeypatch, command, options, keywords):
    requests = []

    def record_request(request):
        requests.append(request)
        raise api.InputError("recorded")

    monkeypatch.setattr(session, "BenchmarkSession", record_request)
    fsbench(f"{command} --method map --method ntk --task digits {options}").assert_input_error("recorded")
    with pytest.raises(api.InputError, match="recorded"):
        getattr(api, command)(["map", "ntk"], "digits", **keywords)
    from_command_line, from_api = requests
    assert type(from_api) is {"run": RunRequest, "tune": TuneRequest}[command]
    assert from_command_line == from_api
    assert from_api.model_dump(exclude_defaults=True).keys() == {"methods", "tasks", *keywords}


@pytest.mark.parametrize(
    ("command", "keyword", "value"),
    [
        ("run", "seeds", 0),
        ("run", "jobs", 0),
        ("run", "minutes", 2),
        ("tune", "seeds", 101),
        ("tune", "trials", 0),
        ("tune", "select", "loss"),
    ],
)
def test_an_invalid_option_is_named_as_the_user_typed_it(fsbench, command, keyword, value):
    fsbench(f"{command} --method map --task digits --{keyword} {value}").assert_input_error(
        f"--{keyword}", str(value)
    )
    with pytest.raises(api.InputError, match=f"^invalid {keyword}={value!r}: "):
        getattr(api, command)("map", "digits", **{keyword: value})


def test_an_unknown_keyword_is_named(fsbench):
    with pytest.raises(api.InputError, match="seed=3"):
        api.run("map", "digits", seed=3)


def test_numpy_scalars_and_paths_are_valid_setting_values(fsbench, toys):
    Path("mine.py").write_text(TYPED_SETTINGS_PLUGIN)
    settings = {
        "method.strength": np.float32(0.25),
        "method.enabled": np.True_,
        "method.path": Path("a/b"),
        "task.epochs": np.int64(1),
    }
    runs = api.run("mine", "blobs", seeds=np.int64(2), settings=settings, plugins=["toys.py", "mine.py"])
    assert list(runs["status"]) == ["ok", "ok"]
    stored = json.loads(list_run_paths()[0].read_text())["settings"]
    assert repr(stored["method"]) == repr(
        {"learning_rate": 0.01, "strength": 0.25, "enabled": True, "path": "a/b"}
    )
    assert repr(stored["task"]["epochs"]) == "1"


def test_list_pairs_gives_the_settings_of_a_run_without_writing(fsbench):
    settings = {"method.strength": 0.125, "task.epochs": 1}
    # `ewc` declines a supervised task.
    (pair,) = api.list_pairs("map,ewc", "digits", settings=settings)
    assert not Path("results").exists()
    assert json.loads(json.dumps(pair)) == pair
    api.run("map", "digits", settings=settings)
    record = json.loads(list_run_paths()[0].read_text())
    identity = {name: record[name] for name in ("method", "method_version", "task", "task_version", "code")}
    assert pair == identity | {"settings": record["settings"]["method"]}
    assert (pair["settings"]["strength"], record["settings_source"]) == (0.125, "shipped tuning, then set")


def test_measure_step_cost_times_each_pair_without_writing(fsbench, toys):
    costs = api.measure_step_cost("none,replay", "blobs,headed_blobs", steps=4, plugins="toys.py")
    assert list(zip(costs["method"], costs["task"], strict=True)) == [
        ("none", "blobs"),
        ("none", "headed_blobs"),
        ("replay", "headed_blobs"),
    ]
    assert (costs["ms_per_step"] > 0).all() and (costs["peak_mb"] > 10).all()
    assert costs["device"].str.startswith("Device: ").all()
    assert not Path("results").exists()
