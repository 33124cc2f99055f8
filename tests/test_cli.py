"""The command line: input errors, imports and `fsbench list`."""

import subprocess
import sys
from pathlib import Path

import pytest
from command_helpers import list_run_paths


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--method nkt --task digits", ["unknown method 'nkt'", "'ntk'"]),
        ("--method ntk --task split_mnst", ["'split_mnist'"]),
        ("--method ntk --task mnist_5", ["task.size must be at least 10"]),
        ("--method ntk --task mnist_70000", ["60000 images"]),
        ("--method ntk --task digits --set method.strenght=1", ["'method.strength'"]),
        ("--method ntk --task digits --set method.strength=-1", ["at least 0"]),
        ("--method ntk --task digits --set method.strength=nan", ["finite"]),
        ("--method ntk --task digits --set method.strength=0,1", ["'0,1'"]),
        ("--method ntk --task digits --set method.context_size=2.5", ["must be an integer"]),
        ("--method ntk --task digits --set method.kernel=diag", ["'diagonal'"]),
        ("--method ntk --task digits --set strength", ["KEY=VALUE"]),
        ("--method dropout --task digits --set method.strength=1", ["below 1"]),
        ("--method ntk --task split_digits --set task.memory_size=0", ["memory_size"]),
        ("--method frcl --task split_mnist_single_head", ["needs each example's stage"]),
        ("--method ewc --task digits", ["ewc declines digits"]),
        ("--method ntk --task digits --seeds 0", ["--seeds"]),
        ("--method ntk --task digits --gpus 1", ["--slurm"]),
        ("--method ntk --task digits --plugin absent.py", ["does not exist"]),
        ("--method ntk", ["--task"]),
        ("--method ntk --task digits --set task.epochs=1 --set task.epochs=2", ["task.epochs is set twice"]),
        ("--method ntk --task digits --set task.epochs=1 --set Task.EPOCHS=2", ["to 1 and to 2"]),
        ("--method ntk --task digits --seeds 1 --seeds=5", ["--seeds is given more than once"]),
    ],
)
def test_invalid_options_give_a_one_line_error_before_any_training(fsbench, options, phrases):
    fsbench(f"run {options}").assert_input_error(*phrases)
    assert list_run_paths() == []


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("tune --method none --task digits --export a --export b", "--export is given more than once"),
        ("suite quick --dry-run --out a --out b", "--out is given more than once"),
        ("leaderboard --out a --published --out b", "--out is given more than once"),
        ("study norm --set seed=1 --set seed=2", "seed is set twice"),
        ("study norm --set seed=1 --set Study.Seed=2", "seed is set twice"),
        ("verify --method none --task digits --set task.epochs=1 --set task.epochs=2", "set twice"),
    ],
)
def test_every_command_rejects_a_repeated_option_or_setting(fsbench, line, phrase):
    fsbench(line).assert_input_error(phrase)


def test_repeated_lists_accumulate_and_repeated_flags_are_accepted(fsbench, toys):
    records = fsbench(f"run {toys} --method none --method map --task blobs --json --json").json
    assert [record["method"] for record in records] == ["none", "map"]


def test_an_unwritable_output_directory_is_named(fsbench):
    Path("file").touch()
    fsbench("run --method none --task digits --out file/results").assert_input_error(
        "cannot write", "file/results"
    )


def test_help_and_reports_do_not_import_jax(fsbench, toys):
    fsbench(f"run {toys} --method none --task blobs")
    for line in ("--help", "leaderboard results"):
        command = [sys.executable, "-X", "importtime", "-m", "fsbench", *line.split()]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " typer" in imports and " jax" not in imports


def test_list_contains_the_documented_names(fsbench):
    listing = fsbench("list --json").json
    assert {"ntk", "kernel_ntk", "sfsvi"} <= {method["name"] for method in listing["methods"]}
    assert {"digits", "mnist_50000", "cifar10_1000_aug"} <= {task["name"] for task in listing["tasks"]}
    assert {"cifar10_SIZE_aug", "tfds:DATASET"} <= set(listing["families"])
    assert "split_mnist_single_head" in fsbench("list").stdout
