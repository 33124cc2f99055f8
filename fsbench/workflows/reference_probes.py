"""Probes for the published rows whose records store none, in `probes.json` beside the published runs.

`python -m fsbench.workflows.reference_probes TASK[,TASK…|all] [task.KEY=PATH]...` computes the missing ones.
"""

import json
import sys
from pathlib import Path

from ..execution.options import Selection
from ..execution.pairs import build_pairs
from ..plugins.registry import Registry
from ..records import provenance
from ..records.discovery import get_published_directory, read_runs
from ..records.schema import FORMAT, Device, Model, Probe, RunRecord
from ..records.storage import compute_digest, read_record
from ..training.verification_probe import compute_probe
from ..utils.compilation_cache import enable_compilation_cache
from ..utils.console import log_message
from ..utils.errors import InputError
from ..utils.filesystem import write_text
from .stored_rows import select_stored_rows


class ReferenceProbe(Model):
    probe: Probe
    #: What computed the probe, which is not what computed the row.
    device: Device
    jax: str


class _ReferenceFile(Model):
    #: By `get_reference_key`.
    references: dict[str, ReferenceProbe]


def get_reference_key(run: RunRecord) -> str:
    """Return a key that all seeds of a row share, and that changes with its versions, settings or data."""
    digest = compute_digest([run.method_version, run.task_version, run.settings, run.data_checksum])
    return f"{run.task}/{run.method}/{digest}"


def needs_reference(run: RunRecord) -> bool:
    return run.probe is None and run.took_steps


def read_references(runs_directory: Path) -> dict[str, ReferenceProbe]:
    path = runs_directory.with_name("probes.json")
    return read_record(path, _ReferenceFile).references if path.exists() else {}


def find_reference(runs_directory: Path, run: RunRecord) -> ReferenceProbe | None:
    return read_references(runs_directory).get(get_reference_key(run))


def prune_references(runs_directory: Path, records: list[RunRecord]) -> dict[str, ReferenceProbe]:
    """Delete the references that none of `records` needs, and return the others."""
    keys = set(map(get_reference_key, filter(needs_reference, records)))
    references = {key: value for key, value in read_references(runs_directory).items() if key in keys}
    _write_references(runs_directory, references)
    return references


def update_references(runs_directory: Path, selection: Selection) -> None:
    """Compute the missing references of the selected rows, and delete those of rows that no longer exist.

    The file is written after each probe, and an existing reference is never recomputed.
    """
    records = read_runs([runs_directory])
    references = prune_references(runs_directory, records)
    for row, row_selection in select_stored_rows(records, selection):
        if any(map(needs_reference, row.runs)) and (key := get_reference_key(row.latest)) not in references:
            references[key] = _compute_reference(row.latest, row_selection)
            _write_references(runs_directory, references)
            log_message(f"Probed {row.latest.method} on {row.latest.task}")


def _compute_reference(run: RunRecord, selection: Selection) -> ReferenceProbe:
    (pair,), _ = build_pairs(Registry(selection.plugins), selection)
    method, split = pair.build_method({}), pair.data.final
    for name, value in (
        ("method_version", pair.identity.method_version),
        ("task_version", pair.identity.task_version),
        ("data_checksum", split.checksum),
    ):
        if getattr(run, name) != value:
            raise InputError(f"{pair} was published with {name}={getattr(run, name)}, not {value}")
    probe = compute_probe(method, pair.task, split)
    return ReferenceProbe(probe=probe, device=provenance.get_device(), jax=pair.libraries["jax"])


def _write_references(runs_directory: Path, references: dict[str, ReferenceProbe]) -> None:
    """Write one line for each reference, so that a diff shows which rows changed."""
    lines = ",\n".join(f"{json.dumps(k)}:{references[k].model_dump_json()}" for k in sorted(references))
    text = f'{{"format":{FORMAT},"references":{{\n{lines}\n}}}}\n'
    write_text(runs_directory.with_name("probes.json"), text)


def main(arguments: list[str]) -> None:
    enable_compilation_cache()
    keywords = {"methods": "all", "tasks": arguments[:1], "settings": arguments[1:]}
    try:
        update_references(get_published_directory(), Selection.build(keywords))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
