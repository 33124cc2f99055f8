"""Reading, planning and executing suites."""

import json
from pathlib import Path

import pytest

from fsbench.workflows.suite_config import read_suite

SUITE = """# Zoë's suite
plugins = ["toys.py"]
methods = ["none", "si"]
tasks = ["blobs", "headed_blobs"]
seeds = 2
trials = 2
set = { task.epochs = 2 }
"""


def get_plan_lines(fsbench, name="suite.toml"):
    result = fsbench(f"suite {name} --dry-run")
    assert result.exit_code == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_a_suite_tunes_runs_writes_the_site_and_resumes(fsbench, toys):
    Path("suite.toml").write_text(SUITE, encoding="utf-8")
    assert "si on headed_blobs 2 trials to do 2 0" in get_plan_lines(fsbench)
    assert get_plan_lines(fsbench)[-1].startswith("si declines blobs: it requires a continual task")
    assert not Path("results").exists()

    assert fsbench("suite suite.toml").exit_code == 0
    paths = sorted(Path("results/runs").rglob("*.json"))
    runs = [json.loads(path.read_text()) for path in paths]
    assert [(run["tuning"]["trials"], run["settings"]["task"]["epochs"]) for run in runs] == [(2, 2)] * 6
    assert "headed_blobs" in Path("site/index.html").read_text(encoding="utf-8")

    paths[-1].unlink()
    assert "si on headed_blobs own tuning 1 1" in get_plan_lines(fsbench)
    resumed = fsbench("suite suite.toml")
    assert "5 of 6 runs are already" in resumed.stderr and ", trial " not in resumed.stderr
    assert json.loads(paths[-1].read_text())["metrics"] == runs[-1]["metrics"]

    Path("suite.toml").write_text(SUITE.replace("trials = 2", "trials = 3"), encoding="utf-8")
    assert "none on blobs 3 trials to do 2 0" in get_plan_lines(fsbench)


def test_a_suite_selects_tasks_and_a_rule(fsbench, toys):
    Path("suite.toml").write_text(SUITE + 'select = "nll"\nstudies = ["norm"]', encoding="utf-8")
    assert fsbench("suite suite.toml --task Blobs").exit_code == 0
    runs = [json.loads(path.read_text()) for path in Path("results/runs").rglob("*.json")]
    assert [(run["task"], run["tuning"]["rule"]) for run in runs] == [("blobs", "nll")] * 2
    assert not Path("results/studies").exists()
    fsbench("suite suite.toml --task digits").assert_input_error("task of the suite", "digits")


@pytest.mark.slow
def test_the_shipped_suites_are_valid_and_reuse_shipped_tuning(fsbench):
    assert "kernel_ntk on digits shipped tuning 3 0" in get_plan_lines(fsbench, "quick")
    paper = get_plan_lines(fsbench, "paper")
    assert "ntk on split_mnist 20 trials to do 10 0" in paper, "the shipped tuning has a smaller budget"
    assert "ntk on mixer_cifar100 20 trials to do 10 0" in paper
    assert "study norm – 1 0" in paper


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("seeds", "  Seeds"),
        lambda text: text.replace("set = { task.epochs = 2 }", '[set]\n"task.epochs" = 2'),
        lambda text: text.replace("seeds = 2", "").replace("set = {", "[[group]]\nseeds = 2\nset = {"),
    ],
)
def test_equivalent_toml_gives_an_equal_suite(tmp_path, reformat):
    (tmp_path / "a.toml").write_bytes(SUITE.encode())
    (tmp_path / "b.toml").write_bytes(reformat(SUITE).encode())
    assert read_suite(str(tmp_path / "a.toml")) == read_suite(str(tmp_path / "b.toml"))


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("seeds", "seed", "Did you mean 'seeds'?"),
        ("seeds = 2", "seeds = 2.5", "invalid seeds=2.5: Input should be a valid integer"),
        ('"si"', "si", "line 3"),
        ("seeds = 2", "seeds =\xa02", "no-break spaces"),
        ('"si"', '"sii"', "Did you mean 'si'?"),
        ('tasks = ["blobs", "headed_blobs"]', "", "tasks is missing"),
        ("task.epochs", "epochs", "task.epochs"),
        ("task.epochs = 2", 'task.epochs = 2, "task.epochs" = 3', "task.epochs is set twice, to 2 and to 3"),
        ("task.epochs = 2", "task.epochs = 2, Task.Epochs = 3", "task.epochs is set twice, to 2 and to 3"),
        ("trials = 2", 'studies = ["norm seed=1 seed=2"]', "seed is set twice"),
        ("trials = 2", 'studies = ["norm seed=1 study.SEED=2"]', "seed is set twice"),
        ("trials = 2", 'studies = ["cost task=digit"]', "Did you mean 'digits'?"),
        ("trials = 2", 'studies = ["theorem"]', "Did you mean 'theorem1'?"),
    ],
)
def test_an_error_in_a_suite_is_named_before_any_training(fsbench, toys, old, new, phrase):
    Path("suite.toml").write_text(SUITE.replace(old, new), encoding="utf-8")
    fsbench("suite suite.toml").assert_input_error(phrase)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ("task.epochs = 2", "task.epochs = 3", {"task.epochs": 3}),
        ("Task.Epochs = 2", "task.epochs = 3", {"task.epochs": 3}),
        ("task.epochs = 2, method.k = 4", "TASK.epochs = 3", {"task.epochs": 3, "method.k": 4}),
        ("method.K = 2", "method.k = 3", {"method.K": 2, "method.k": 3}),
    ],
)
def test_a_group_overrides_the_outer_setting_in_any_letter_case(fsbench, outer, inner, expected):
    Path("mine.py").write_text(
        "from dataclasses import dataclass\nfrom fsbench import Method\n"
        "@dataclass(frozen=True)\nclass Mine(Method):\n    K: int = 1\n    k: int = 1\n"
    )
    Path("suite.toml").write_text(
        f'plugins = "mine.py"\nmethods = "mine"\ntasks = "digits"\nset = {{ {outer} }}\n'
        f"[[group]]\nset = {{ {inner} }}\n"
    )
    assert read_suite("suite.toml").groups[0].overrides == expected
