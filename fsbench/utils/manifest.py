"""Writing generated files into a directory that may also hold the user's own."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import InputError
from .filesystem import require_writable, write_bytes, write_text

#: A file's path relative to the manifest's directory, and the SHA-256 of its content.
_Entry = tuple[str, str]
_ENTRY_PATTERN = re.compile(r"^(?P<digest>[0-9a-f]{64})  (?P<name>.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Manifest:
    """The files that fsbench wrote in the directory of `path`, listed in the format of `sha256sum`.

    A file may be replaced or removed only while its content has a listed hash. The listed names are only
    compared with the caller's and never opened, so a manifest cannot direct a write or a removal.
    """

    path: Path

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if writing any of `names` would replace something that fsbench did not write."""
        self._require_listed(names, self._read_entries())

    def write_files(self, files: Mapping[str, bytes], removable_names: Collection[str]) -> None:
        """Write `files`, and remove those other `removable_names` that are as fsbench wrote them."""
        directory = self.path.parent
        new_entries = {(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()}
        require_writable(directory)
        with _lock_directory(directory):
            entries = self._read_entries() | new_entries
            self._require_listed(files, entries)
            # Both versions of each file are listed meanwhile, so an interruption leaves none unlisted.
            self._write_entries(entries)
            for name, content in files.items():
                write_bytes(directory / name, content)
            for name in removable_names:
                if name not in files and self._is_listed(name, entries):
                    (directory / name).unlink()
            self._write_entries(new_entries)

    def _require_listed(self, names: Iterable[str], entries: set[_Entry]) -> None:
        directory, conflicts = self.path.parent, set()
        for name in names:
            if os.path.lexists(directory / name) and not self._is_listed(name, entries):
                conflicts.add(name)
            for parent in Path(name).parents[:-1]:
                path = directory / parent
                if path.is_symlink() or (path.exists() and not path.is_dir()):
                    conflicts.add(str(parent))
        if os.path.lexists(self.path) and (self.path.is_symlink() or not self._read_entries()):
            conflicts.add(self.path.name)
        if conflicts:
            remark = "" if self.path.exists() else " (fsbench 0.2.0 did not record what it wrote)"
            raise InputError(
                f"refusing to overwrite {', '.join(sorted(conflicts))} in {directory}: edited, or not known to "
                f"be written by fsbench{remark}. Move or delete them, or choose another directory"
            )

    def _is_listed(self, name: str, entries: set[_Entry]) -> bool:
        path = self.path.parent.resolve() / name
        # `resolve` changes a path that has a symbolic link in any component.
        if not path.is_file() or path.resolve() != path:
            return False
        with path.open("rb") as file:
            return (name, hashlib.file_digest(file, "sha256").hexdigest()) in entries

    def _read_entries(self) -> set[_Entry]:
        text = self.path.read_text("utf-8", "replace") if self.path.is_file() else ""
        return {(match["name"], match["digest"]) for match in _ENTRY_PATTERN.finditer(text)}

    def _write_entries(self, entries: set[_Entry]) -> None:
        write_text(self.path, "".join(f"{digest}  {name}\n" for name, digest in sorted(entries)))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize concurrent writers, where the platform and the file system support `flock`."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
