"""`leaderboard DIR` reads every run below DIR, and nothing else."""

import shutil
from pathlib import Path

from report.synthetic import make_run

from fsbench.records import read_runs
from fsbench.records.discovery import get_published_directory
from fsbench.records.storage import write_record
from fsbench.report.statistics import protocols


def store_run(directory, seed, name=None):
    run = make_run(seed=seed)
    write_record(path := Path(directory, name or f"none-seed{seed}-{run.key}.json"), run)
    return path


def test_runs_are_found_in_any_subdirectory_and_counted_by_source(fsbench):
    directories = [
        "all/runs/toy",
        "all/studies/first/runs/toy",
        "all/trials/runs/toy",
        "all/.old/runs/toy",
        "all/flat",
    ]
    for seed, directory in enumerate([*directories, "elsewhere/runs/toy", "all/runs/toy"]):
        store_run(directory, seed)
    store_run("all/flat", 7, "renamed.json")
    Path("all/link").symlink_to("../elsewhere")
    Path("all/flat/cycle").symlink_to("..")
    assert sorted(run.seed for run in read_runs([Path("all")])) == list(range(8))
    messages = fsbench("leaderboard all all/runs").stderr.replace(f"{Path.cwd()}/", "").splitlines()
    counts = {"all": 2, "all/.old": 1, "all/flat": 2, "all/link": 1, "all/studies/first": 1, "all/trials": 1}
    assert sorted(messages) == sorted(f"Read {count} run(s) from {name}" for name, count in counts.items())


def test_other_files_are_not_mistaken_for_runs(fsbench):
    path = store_run("all/runs/toy", 0)
    for name, text in {
        "config.json": '{"format": 1}',
        "list.json": "[1]",
        "broken.json": "{",
        "._x.json": "\0",
    }.items():
        Path("all/runs/toy", name).write_text(text)
    for seed, directory in enumerate(
        ["all/studies/work/runs/toy", "all/trials/toy", "all/env/lib/runs/toy"], 1
    ):
        store_run(directory, seed)
    Path("all/env/pyvenv.cfg").touch()
    assert [run.seed for run in read_runs([Path("all")])] == [0]
    path.write_text("{")
    fsbench("leaderboard all").assert_input_error(path.name, "not JSON")


def test_published_seeds_stay_beside_a_local_seed_of_a_baseline(fsbench):
    def get_row(runs):
        return next(
            row for rows in protocols(runs) for row in rows if (row.latest.method, row.latest.task) == pair
        )

    pair, published = ("none", "digits"), read_runs([get_published_directory()])
    seed_count = len(get_row(published).runs)
    local = fsbench(f"run --method none --task digits --seeds {seed_count + 1} --json").json
    row = get_row(read_runs([Path("results")]) + published)
    assert row.runs[:seed_count] == get_row(published).runs
    assert [run.key for run in row.runs[seed_count:]] == [local[-1]["key"]]
    # A copy of the published records is recognized too.
    shutil.copytree(get_published_directory() / "digits", "results/copy")
    assert get_row(read_runs([Path("results")])).runs == row.runs
