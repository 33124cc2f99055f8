"""The reference probes of the published rows."""

import json
from pathlib import Path

import pytest
from command_helpers import list_run_paths

from fsbench import InputError
from fsbench.execution.options import Selection
from fsbench.records.discovery import get_published_directory, read_runs
from fsbench.workflows import reference_probes
from fsbench.workflows.reference_probes import (
    get_reference_key,
    needs_reference,
    read_references,
    update_references,
)


def test_every_published_cpu_run_has_a_probe_or_a_reference():
    runs = read_runs([get_published_directory()])
    keys = read_references(get_published_directory()).keys()
    # A CPU may be too slow to probe a task that was published from a GPU.
    required = {
        get_reference_key(run) for run in runs if needs_reference(run) and run.device.platform == "cpu"
    }
    message = "run `python -m fsbench.workflows.reference_probes TASK`"
    assert required <= keys <= set(map(get_reference_key, runs)), message


def test_update_adds_missing_references_and_deletes_unused_ones(fsbench, toys, monkeypatch):
    records = fsbench(f"run {toys} --method map,none --task blobs --json").json
    map_path, none_path = list_run_paths()
    for path, record in zip((map_path, none_path), records, strict=True):
        path.write_text(json.dumps(record | {"probe": None}))
    directory, selection = Path("results/runs"), Selection(methods="all", tasks="all", plugins="toys.py")
    update_references(directory, selection)
    assert [r.probe.model_dump() for r in read_references(directory).values()] == [
        r["probe"] for r in records
    ]
    assert len(read_runs([Path("results")])) == 2

    monkeypatch.delattr(reference_probes, "compute_probe")
    map_path.unlink()
    update_references(directory, selection)
    assert [key.split("/")[1] for key in read_references(directory)] == ["none"]

    none_path.write_text(json.dumps(records[1] | {"probe": None, "method_version": 0}))
    with pytest.raises(InputError, match="method_version=0"):
        update_references(directory, selection)
