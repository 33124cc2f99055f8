"""Finding the run records below a directory, and what is known about each from outside its file."""

import contextlib
import importlib.util
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..utils.errors import InputError
from ..utils.filesystem import write_text
from ..utils.garbage_collection import defer_full_collections
from .schema import RunRecord, get_timestamp
from .storage import read_run

_RECORD_NAME = re.compile(r".+-seed\d+-(?P<key>[0-9a-f]{20})(\.failed)?\.json")


def get_published_directory() -> Path:
    """Return the directory of the published run records, which are installed with the package."""
    spec = importlib.util.find_spec("fsbench_published")
    for location in getattr(spec, "submodule_search_locations", ()):
        # pip leaves an empty directory behind when an editable install replaces a regular one.
        if any(Path(location, "runs").glob("*/*.json")):
            return Path(location, "runs")
    raise InputError("this installation has no published records; reinstall fsbench")


def confirm_run(output_directory: Path, key: str) -> None:
    """Note that the stored run `key` was reused now, which makes its code the current one in reports."""
    write_text(output_directory / "confirmed" / key, get_timestamp())


def read_runs(folders: Iterable[Path]) -> list[RunRecord]:
    """Return the run records in the result directories `folders`, or anywhere below them."""
    return [run for runs in find_runs(folders).values() for run in runs]


@defer_full_collections()
def find_runs(directories: Iterable[Path], published: bool = False) -> dict[Path, list[RunRecord]]:
    """Return the run records below `directories`, and the published ones, by the directory that `run` wrote."""
    directories = [*directories, *([get_published_directory()] if published else [])]
    if not directories:
        raise InputError("name a directory of results, or select the published ones with --published")
    paths: dict[Path, dict[Path, None]] = defaultdict(dict)
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory")
        if not (found := list(_walk_records(directory.resolve()))):
            raise InputError(f"{directory} holds no run records; name one that `fsbench run --out` wrote")
        for path in found:
            paths[path.parents[2] if path.parent.parent.name == "runs" else path.parent][path] = None
    published_keys = _list_published_keys()
    return {root: [_annotate(read_run(path), root, published_keys) for path in paths[root]] for root in paths}


def _walk_records(root: Path) -> Iterator[Path]:
    visited = set()

    def fail(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    for name, subdirectories, file_names in os.walk(root, onerror=fail, followlinks=True):
        directory = Path(name)
        # Tuning trials and the runs of studies are no results, and a virtual environment holds the published runs.
        is_internal = directory.parts[-2:] == ("studies", "work") or "pyvenv.cfg" in file_names
        if (is_internal and directory != root) or directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories.sort()
        if directory.parent.name != "trials":
            # macOS creates a hidden ._ metadata file beside each file that it copies.
            names = (n for n in sorted(file_names) if n.endswith(".json") and not n.startswith("."))
            yield from (
                directory / n for n in names if _RECORD_NAME.fullmatch(n) or _is_renamed_record(directory / n)
            )


def _is_renamed_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size < 2**20 and isinstance(document := json.loads(path.read_bytes()), dict):
            return {"format", "key", "scored_on"} <= document.keys()
    return False


def _list_published_keys() -> set[str]:
    with contextlib.suppress(InputError):
        return {
            m["key"]
            for p in get_published_directory().glob("*/*.json")
            if (m := _RECORD_NAME.fullmatch(p.name))
        }
    return set()


def _annotate(run: RunRecord, output_directory: Path, published_keys: set[str]) -> RunRecord:
    if run.key in published_keys:
        return run.model_copy(update={"is_published": True})
    if run.key.isalnum() and (path := output_directory / "confirmed" / run.key).is_file():
        return run.model_copy(update={"confirmed": path.read_text(encoding="utf-8")})
    return run
