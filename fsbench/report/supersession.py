"""Which stored runs belong in a report: one copy of each, and only those of the code that was used last."""

from collections.abc import Callable, Iterable
from typing import Any

from ..records.schema import RunRecord

#: The version of each scope that a run belongs to. In each scope only one version is current.
Versions = dict[Any, Any]
Rule = Callable[[RunRecord], Versions]


def get_protocol_key(run: RunRecord) -> list[Any]:
    """Return the fields that must be equal for runs to be ranked together. Device and libraries may differ."""
    scenario = [run.protocol.metric, run.protocol.stages, run.protocol.multi_head]
    return [run.task, run.task_version, run.settings.task, run.data_checksum, scenario]


def is_tuned(run: RunRecord) -> bool:
    """Return whether a search selected the method settings of `run` and the user overrode none of them."""
    return run.tuning is not None and not run.overridden


def select_current_runs(records: Iterable[RunRecord]) -> tuple[list[RunRecord], list[RunRecord]]:
    """Return the current and the superseded test runs, oldest first. A published run is always current."""
    copies: dict[str, RunRecord] = {}
    last_used: dict[str, str] = {}
    for run in (run for run in records if run.scored_on == "test"):
        last_used[run.key] = max(last_used.get(run.key, ""), run.last_used)
        if copies.setdefault(run.key, run) is not run:
            copies[run.key] = max(copies[run.key], run, key=_get_duplicate_priority)
    local = sorted(
        (run for run in copies.values() if not run.is_published), key=lambda r: (last_used[r.key], r.key)
    )
    # A crash may have any cause, such as a lack of memory, so it is no evidence that the inputs have changed.
    failed_first = sorted(local, key=lambda run: run.status != "failed")
    superseded = set()
    for rules, runs in ((_CODE_RULES, local), (_INPUT_RULES, failed_first)):
        for rule in rules:
            entries = {run.key: rule(run).items() for run in runs}
            current = {scope: version for entry in entries.values() for scope, version in entry}
            superseded |= {key for key, entry in entries.items() if not entry <= current.items()}
    runs = sorted(copies.values(), key=lambda run: (run.created, run.key))
    return [run for run in runs if run.key not in superseded], [run for run in runs if run.key in superseded]


def _get_duplicate_priority(run: RunRecord) -> tuple[Any, ...]:
    # A later search can mark a stored record as tuned without changing `created`, so a tuned copy is preferred.
    # The last items only make the choice independent of the order of the copies.
    tie_breakers = (
        run.tuning is not None,
        run.overridden,
        repr(run.tuning),
        run.settings_source,
        run.last_used,
    )
    return run.status != "failed", is_tuned(run), run.tuning_time, run.created, *tie_breakers


def _get_task_scope(run: RunRecord) -> tuple[Any, ...]:
    return run.task, run.task_version, frozenset(run.settings.task.items()), run.data_checksum


def _by_method_code(run: RunRecord) -> Versions:
    if run.code.method_inputs is not None:
        parts = {(name, part.version): part.code for name, part in run.method_parts.items()}
        return parts | {(run.method, run.method_version): run.code.method}
    # Across releases, `version` says whether a built-in method has changed. Within one, the user has edited it.
    return {(run.method, run.method_version, run.task, run.libraries.get("fsbench")): run.code.method}


def _by_task_code(run: RunRecord) -> Versions:
    if run.code.task_inputs is not None:
        return {(run.task, run.task_version): run.code.task}
    return {(run.task, run.task_version, run.method, run.libraries.get("fsbench")): run.code.task}


def _by_method_inputs(run: RunRecord) -> Versions:
    inputs = run.code.method_inputs
    return {} if inputs is None else {(run.method, run.code.method, _get_task_scope(run)): inputs}


def _by_task_inputs(run: RunRecord) -> Versions:
    inputs = run.code.task_inputs
    return {} if inputs is None else {(run.code.task, _get_task_scope(run)): inputs}


_CODE_RULES: tuple[Rule, ...] = (_by_method_code, _by_task_code)
_INPUT_RULES: tuple[Rule, ...] = (_by_method_inputs, _by_task_inputs)
