"""Atomic file writes, and safe file names."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import InputError, WriteError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` on success and deleted on an exception.

    An error of the operating system becomes a `WriteError` for `path`.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with suppress(FileExistsError):  # The write then fails with the clearer "Not a directory".
            path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        # The HTTP client's exceptions derive from OSError too, but have no errno.
        if error.errno is None or isinstance(error, WriteError):
            raise
        raise WriteError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise `InputError` unless a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"cannot write to the directory {directory}: {error.strerror}") from error


def slugify(name: str) -> str:
    """Convert `name` to a single path component of at most 100 word characters and hyphens."""
    return re.sub(r"[^\w-]", "_", name)[:100]
