"""Exporting tuning records as the `tuned` directory of a plugin package."""

import os
from pathlib import Path

from ..execution.options import TuneRequest
from ..execution.pairs import MethodTaskPair
from ..execution.settings_resolution import get_shipped_tuning_path
from ..interface.settings import describe_search_space
from ..records.schema import TIMING_FIELDS, PairIdentity, TuningRecord
from ..records.storage import compute_digest, read_tuning, write_record
from ..tuning.tuner import FIRST_TUNING_SEED, count_trials
from ..utils.errors import InputError
from ..utils.filesystem import require_writable
from ..utils.formatting import Values, format_values
from .session import BenchmarkSession


def tune_and_export(request: TuneRequest, export_directory: Path) -> list[TuningRecord]:
    """Tune, and export each search that has a winner. An existing file is never replaced."""
    session = BenchmarkSession(request)
    if any(pair.method_overrides or pair.task_overrides for pair in session.pairs):
        raise InputError(
            f"--export cannot be combined with --set {format_values(request.overrides)}: "
            "exported results require the default task settings and the full search space"
        )
    pairs = {get_shipped_tuning_path(pair, export_directory): pair for pair in session.pairs}
    _require_same_searches(
        {path: _describe_plan(pair, request) for path, pair in pairs.items() if os.path.lexists(path)}
    )
    for path in pairs:
        require_writable(path.parent)
    tunings = session.tune(request)
    exported = {path: t for path, t in zip(pairs, tunings, strict=True) if t.winner is not None}
    _require_same_searches(
        {path: _describe_search(tuning) for path, tuning in exported.items() if os.path.lexists(path)},
        f". The new trials are stored in {request.output_directory}, and are not repeated",
    )
    for path, tuning in exported.items():
        if not os.path.lexists(path):
            write_record(path, tuning)
    return tunings


def _require_same_searches(searches: dict[Path, Values], remark: str = "") -> None:
    """Raise `InputError` unless the record at each path agrees with every item of its description."""
    conflicts = []
    for path, search in searches.items():
        try:
            stored = _describe_search(read_tuning(path))
        except InputError:
            conflicts.append(f"{path} (not a readable tuning record)")
            continue
        if differences := [n for n in search if compute_digest(search[n]) != compute_digest(stored[n])]:
            conflicts.append(f"{path} (a search with different {', '.join(differences)})")
    if conflicts:
        raise InputError(
            f"refusing to overwrite {'; '.join(conflicts)}. Move or delete them, or export to another "
            f"directory{remark}"
        )


def _describe_plan(pair: MethodTaskPair, request: TuneRequest) -> Values:
    """Return the items of `_describe_search` that are known before training."""
    return _describe_identity(pair.identity) | {
        "--trials": count_trials(pair, request.trial_count),
        "--seeds": [FIRST_TUNING_SEED + seed for seed in request.seeds],
        "--select": request.rule or "score",
        "search space": describe_search_space(pair.search_space),
        "data": pair.data.tuning.checksum,
    }


def _describe_search(tuning: TuningRecord) -> Values:
    """Times and provenance are left out: a search is the same if its inputs and its results are."""
    return _describe_identity(tuning) | {
        "--trials": tuning.trial_budget,
        "--seeds": tuning.seeds,
        "--select": tuning.rule,
        "search space": tuning.space,
        "data": tuning.data_checksum,
        "results": [tuning.winner, tuning.model_dump(exclude=TIMING_FIELDS)["trials"]],
    }


def _describe_identity(identity: PairIdentity) -> Values:
    return {
        "names": [identity.method, identity.task],
        "versions": [identity.method_version, identity.task_version],
        "code": [identity.code.method, identity.code.task],
    }
