"""Identifies what a user's plugin reads besides its source: environment variables, files and modules.

Each version of those inputs has an id and a directory, `inputs/SCOPE/ID/`, which collects evidence: the reads that
Python logged, and the fingerprints of probes, which also show the effects of native readers and of objects in
memory. A command takes the id of a version whose evidence all still holds, or else starts a new one. Evidence files
are named by content and never modified, so commands that share a directory need no lock.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..plugins.loading import PluginCode
from ..plugins.reads import READ_LOG
from ..records.provenance import get_device
from ..records.schema import FORMAT, Model
from ..records.storage import compute_digest, read_record, write_record
from ..training.probe import Fingerprint

#: Stands for the plugin's directory in a key, so that a project can be moved or copied with its results.
_ROOT = "file:{plugin}/"
#: An accelerator's reductions are not deterministic. A CPU's are.
_ACCELERATOR_TOLERANCE = 1e-3


class Evidence(Model):
    format: int = FORMAT
    #: The digest of each input, by `ReadLog` key.
    reads: dict[str, str]
    #: By a hash of everything else that a probe depends on: settings, data, libraries and device.
    fingerprints: dict[str, Fingerprint]


@dataclass(frozen=True)
class InputVersion:
    code: PluginCode
    directory: Path

    @property
    def id(self) -> str:
        return self.directory.name

    def load_evidence(self) -> Evidence:
        parts = [read_record(path, Evidence) for path in sorted(self.directory.glob("[!.]*.json"))]
        reads = {key: digest for part in parts for key, digest in part.reads.items()}
        if file := self.code.file:
            reads = {key.replace(_ROOT, f"file:{file.parent}/"): digest for key, digest in reads.items()}
        return Evidence(
            reads=reads, fingerprints={c: f for part in parts for c, f in part.fingerprints.items()}
        )

    def save_evidence(self, fingerprints: dict[str, Fingerprint] | None = None) -> None:
        """Store the reads and `fingerprints` that are not stored yet."""
        stored = self.load_evidence()
        reads = {key: digest for key, digest in self.code.get_reads().items() if key not in stored.reads}
        if file := self.code.file:
            reads = {key.replace(f"file:{file.parent}/", _ROOT): digest for key, digest in reads.items()}
        fingerprints = {c: f for c, f in (fingerprints or {}).items() if c not in stored.fingerprints}
        if reads or fingerprints:
            evidence = Evidence(reads=reads, fingerprints=fingerprints)
            write_record(self.directory / f"{compute_digest(evidence)}.json", evidence)


def find_input_version(code: PluginCode, scope_directory: Path) -> InputVersion:
    """Return the last used version whose reads are unchanged. This neither probes nor writes, so it is an estimate."""
    return next(iter(_list_candidates(code, scope_directory)), InputVersion(code, scope_directory / "new"))


def confirm_input_version(
    code: PluginCode, scope_directory: Path, context: str, probe: Callable[[], Fingerprint]
) -> InputVersion:
    """Return the version that the plugin's reads and `probe` agree with, which may be a new one."""
    tolerance = 0 if get_device().platform == "cpu" else _ACCELERATOR_TOLERANCE
    with READ_LOG.track():
        fingerprint = probe()
    # A plugin that draws unseeded random numbers never repeats its values, and yet its inputs are the same.
    is_deterministic = cache(lambda: probe().matches(fingerprint, tolerance))

    def is_match(version: InputVersion) -> bool:
        stored = version.load_evidence().fingerprints.get(context, fingerprint)
        return stored.matches(fingerprint, tolerance) or (
            stored.program == fingerprint.program and not is_deterministic()
        )

    version = next(filter(is_match, _list_candidates(code, scope_directory)), None)
    if version is None:
        # Derived from content alone, so that equal inputs have equal ids in other directories and on other machines.
        ids = (compute_digest([sorted(code.get_reads().values()), index])[:8] for index in itertools.count())
        versions = (InputVersion(code, scope_directory / id) for id in ids)
        # Another worker may have stored this very version since it was looked for.
        version = next(v for v in versions if _are_reads_unchanged(v) and is_match(v))
    version.save_evidence({context: fingerprint})
    version.directory.touch()
    return version


def _list_candidates(code: PluginCode, scope_directory: Path) -> list[InputVersion]:
    directories = sorted(
        scope_directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns, reverse=True
    )
    return [version for path in directories if _are_reads_unchanged(version := InputVersion(code, path))]


def _are_reads_unchanged(version: InputVersion) -> bool:
    return all(READ_LOG.get_digest(key) == digest for key, digest in version.load_evidence().reads.items())
