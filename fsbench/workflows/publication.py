"""Renewing a task's shipped tunings and published records in a checkout, by the suite `published`.

`python -m fsbench.workflows.publication TASK[,TASK…] [--tune-only]` resumes from `results/publication`.
"""

import shutil
import sys
from pathlib import Path

from ..execution.options import ExecutionOptions
from ..execution.runner import run_pairs
from ..execution.settings_resolution import get_shipped_tuning_path
from ..records.discovery import get_published_directory, read_runs
from ..records.storage import read_tuning, write_record
from ..tuning.tuner import is_search_successful
from ..utils.errors import InputError
from ..utils.filesystem import slugify
from .reference_probes import prune_references
from .session import BenchmarkSession
from .suite import open_session, tune_group
from .suite_config import Group, read_suite, select_tasks

WORK_DIRECTORY = Path("results/publication")


def tune_task(groups: list[Group], options: ExecutionOptions) -> None:
    for group in groups:
        for tuning in tune_group(group, open_session(group, options)):
            if not is_search_successful(tuning):
                raise InputError(f"the search of {tuning.method} on {tuning.task} failed")


def publish_task(groups: list[Group], options: ExecutionOptions, runs_directory: Path) -> None:
    """Ship the searches that `tune_task` stored, run their winners, and replace the task's records with those runs.

    `groups` must all be on one task. Its records are replaced only once every run has finished.
    """
    sessions = [_open_final_session(group, options) for group in groups]
    # A machine's speed drifts. With one seed of every method at a time, the drift affects all their times alike.
    for seed in range(max(group.seed_count for group in groups)):
        for session in (session for session in sessions if seed in session.request.seeds):
            request = session.request.model_copy(update={"first_seed": seed, "seed_count": 1})
            run_pairs([*map(session.identify, session.pairs)], request)
    task_name, record_paths = slugify(sessions[0].pairs[0].task_plugin.name), list[Path]()
    for session in sessions:
        for run in session.run():
            if run.status == "failed":
                raise InputError(f"seed {run.seed} of {run.method} on {run.task} failed")
            record_paths += (session.request.output_directory / "runs" / task_name).glob(f"*-{run.key}.json")
    task_directory = runs_directory / task_name
    task_directory.mkdir(exist_ok=True)
    for path in record_paths:
        shutil.copy(path, task_directory)
    for name in {path.name for path in task_directory.iterdir()} - {path.name for path in record_paths}:
        (task_directory / name).unlink()
    prune_references(runs_directory, read_runs([runs_directory]))


def _open_final_session(group: Group, options: ExecutionOptions) -> BenchmarkSession:
    """Ship the group's searches, and return a session that runs their winners in this process."""
    pairs, directory = open_session(group, options).pairs, options.output_directory
    # A shipped tuning has no fixed settings, so a row that has some runs where its search is stored.
    if not any(pair.method_overrides for pair in pairs):
        paths = (directory / "tuning" / slugify(pairs[0].task_plugin.name)).glob("*.json")
        newest = {
            t.method: t for t in sorted(map(read_tuning, paths), key=lambda t: t.created) if not t.pinned
        }
        for pair in pairs:
            if tuning := newest.get(pair.method_plugin.name):
                write_record(get_shipped_tuning_path(pair), tuning)
        # A directory without the searches makes the runs use the shipped tunings, as users' runs do.
        directory /= "final"
    session = open_session(group, ExecutionOptions.build({"out": directory}))
    session.prepare(["runs"], lambda data: data.final)
    return session


def main(arguments: list[str]) -> None:
    options = ExecutionOptions.build({"out": WORK_DIRECTORY, "jobs": "auto"})
    try:
        for task_name in arguments[0].split(","):
            groups = select_tasks(read_suite("published"), [task_name]).groups
            tune_task(groups, options)
            if "--tune-only" not in arguments:
                publish_task(groups, options, get_published_directory())
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
