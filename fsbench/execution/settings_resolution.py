"""Which settings a run uses: the user's own tuning, else the shipped one, else the defaults."""

import dataclasses
import inspect
from pathlib import Path
from typing import NamedTuple

from ..interface.method import Method
from ..interface.settings import describe_search_space, get_location_settings
from ..records.schema import TIMING_FIELDS, UNKNOWN_INPUTS, TuningRecord, TuningSummary
from ..records.storage import compute_digest, read_tuning, write_record
from ..utils.errors import InputError
from ..utils.filesystem import slugify
from ..utils.formatting import format_values
from .pairs import MethodTaskPair


class ResolvedSettings(NamedTuple):
    method: Method
    #: The record's `settings_source`.
    source: str
    tuning: TuningSummary | None = None
    #: Whether the user replaced any of the tuned or default settings.
    overridden: bool = False
    explanation: str = ""
    #: Whether the search had this protocol and these overrides, and no trial of it crashed.
    is_current: bool = False
    #: The search's requested trials, and the seeds of each.
    budget: tuple[int, int] | None = None
    #: Whether the search is the user's own.
    is_own: bool = False


def store_tuning(pair: MethodTaskPair, tuning: TuningRecord, output_directory: Path) -> TuningRecord:
    """Make `tuning` the pair's newest. Its file is named by its content, so it never replaces a different search."""
    digest = compute_digest(tuning.model_dump(exclude=TIMING_FIELDS))
    path = _get_tuning_directory(pair, output_directory) / f"{slugify(tuning.method)}-{digest[:12]}.json"
    if (
        path.exists()
        and (stored := read_tuning(path)).summarize()
        == resolve_settings(dataclasses.replace(pair, rule=None), output_directory).tuning
    ):
        return stored
    write_record(path, tuning)
    return tuning


def _get_tuning_directory(pair: MethodTaskPair, output_directory: Path) -> Path:
    return output_directory / "tuning" / slugify(pair.task_plugin.name)


def get_shipped_tuning_path(pair: MethodTaskPair, directory: Path | None = None) -> Path:
    """Return `directory`/TASK/METHOD.json. The default directory is `tuned`, beside the method's source file."""
    directory = directory or Path(inspect.getfile(pair.method_plugin.cls)).parent / "tuned"
    return directory / slugify(pair.task_plugin.name) / f"{slugify(pair.method_plugin.name)}.json"


def resolve_settings(pair: MethodTaskPair, output_directory: Path) -> ResolvedSettings:
    resolved = ResolvedSettings(pair.build_method({}), "defaults", explanation="default settings, not tuned")
    remarks: list[str] = []
    for path, tuning, is_own in _list_tunings(pair, output_directory):
        if reason := _get_incompatibility_reason(pair, tuning, is_own):
            remarks = remarks or [f"{path if is_own else 'the shipped tuning'} is not used: {reason}"]
        else:
            resolved = _apply_tuning(pair, tuning.select(pair.rule or tuning.rule), is_own)
            break
    else:
        resolved = resolved._replace(overridden=bool(pair.method_overrides))
    if resolved.overridden:
        remarks.insert(0, f"{format_values(pair.method_overrides)} as set")
        resolved = resolved._replace(source=f"{resolved.source}, then set")
    return resolved._replace(explanation="; ".join([resolved.explanation, *remarks]))


def _list_tunings(pair: MethodTaskPair, output_directory: Path) -> list[tuple[Path, TuningRecord, bool]]:
    """Return (path, tuning, whether it is the user's own) in order of precedence."""
    paths = _get_tuning_directory(pair, output_directory).glob(f"{slugify(pair.method_plugin.name)}-*.json")
    tunings = [(path, read_tuning(path), True) for path in paths]
    tunings.sort(
        key=lambda t: (
            t[1].changed == pair.task_overrides,
            t[1].pinned == pair.method_overrides,
            t[1].created,
        ),
        reverse=True,
    )
    # A shipped tuning is for a hash of source files, which a class object may not even have.
    if not pair.method_plugin.code.class_path and (path := get_shipped_tuning_path(pair)).exists():
        tunings.append((path, read_tuning(path), False))
    return [entry for entry in tunings if entry[1].method == pair.method_plugin.name]


def _apply_tuning(pair: MethodTaskPair, tuning: TuningRecord, is_own: bool) -> ResolvedSettings:
    winner, source = tuning.winner or {}, "own tuning" if is_own else "shipped tuning"
    remarks = []
    if tuning.changed != pair.task_overrides:
        remarks.append("tuned under the task's default settings")
    if tuning.failure_count:
        remarks.append(f"{tuning.failure_count} of the trials failed")
    tuned = format_values({n: value for n, value in winner.items() if n not in pair.method_overrides})
    summary = (
        f"{source}, {len(tuning.trials)} trials"
        + ", selected by NLL" * (tuning.rule == "nll")
        + f" ({tuned})" * bool(tuned)
    )
    return ResolvedSettings(
        pair.build_method(winner),
        source,
        tuning.summarize(),
        overridden=not pair.method_overrides.items() <= winner.items(),
        explanation="; ".join([summary, *remarks]),
        is_current=not remarks and pair.method_overrides == tuning.pinned and _has_same_space(pair, tuning),
        budget=(tuning.trial_budget, len(tuning.seeds)),
        is_own=is_own,
    )


def _has_same_space(pair: MethodTaskPair, tuning: TuningRecord) -> bool:
    space = describe_search_space(pair.method_plugin.cls.search_space(pair.task))
    return tuning.space == {name: axis for name, axis in space.items() if name not in tuning.pinned}


def _is_same_release(pair: MethodTaskPair, tuning: TuningRecord) -> bool:
    return tuning.libraries.get("fsbench") == pair.libraries["fsbench"]


def _has_other_code(pair: MethodTaskPair, tuning: TuningRecord, is_own: bool) -> bool:
    stored, current = tuning.code, pair.identity.code
    # Across releases, `version` says whether a built-in plugin has changed. Within one, the user has edited it.
    is_same_release = _is_same_release(pair, tuning)
    for stored_hash, stored_inputs, current_hash, current_inputs in (
        (stored.method, stored.method_inputs, current.method, current.method_inputs),
        (stored.task, stored.task_inputs, current.task, current.task_inputs),
    ):
        if is_own and (current_inputs or is_same_release):
            if (stored_hash, stored_inputs) != (current_hash, current_inputs):
                return True
        # A package's tuning was made on its author's machine, whose inputs say nothing about this one's.
        elif stored_inputs not in (None, UNKNOWN_INPUTS) and stored_hash != current_hash:
            return True
    return False


def _get_incompatibility_reason(pair: MethodTaskPair, tuning: TuningRecord, is_own: bool) -> str | None:
    """Return why `tuning` does not apply to `pair`, or None if it does."""
    for name in ("task", "method_version", "task_version"):
        if (stored := getattr(tuning, name)) != (current := getattr(pair.identity, name)):
            return f"it is for {name}={stored}, not {current}"
    if tuning.changed not in ({}, pair.task_overrides):
        return f"it is for {format_values(tuning.changed, 'task.')}"
    if _has_other_code(pair, tuning, is_own):
        return "the method's or task's code, or what it reads, has changed since; tune again"
    # A release may change the ranges. The selection of an earlier one holds as long as the versions do.
    if _is_same_release(pair, tuning) and not _has_same_space(pair, tuning):
        return "it is for another search space"
    if pair.rule and pair.rule not in tuning.selections:
        return f"it has no selection by {pair.rule}"
    # The version of a shipped task determines its data, unless the user supplies the files.
    if is_own or get_location_settings(pair.task):
        split = pair.data.find_tuning_split()
        if split is None or split.checksum != tuning.data_checksum:
            return "it is for other data"
    if conflicts := {n: v for n, v in tuning.pinned.items() if pair.method_overrides.get(n) != v}:
        return f"it is for {format_values(conflicts, 'method.')}"
    try:
        return pair.build_method(tuning.select(pair.rule or tuning.rule).winner or {}).declines(pair.task)
    except InputError as error:
        return str(error)
