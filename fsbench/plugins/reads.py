"""A log of the environment variables and files that users' code reads, for the lifetime of this process.

A read is identified by a key, `env:NAME` or `file:PATH`, and attributed to the innermost frame of users' code.
Reads by native code are invisible here; `training/probe.py` detects their effects.
"""

import functools
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from .source import BUILTIN_PACKAGES, hash_source, is_library

#: Reads made through these modules are library imports, tracebacks or compilation caching.
_IGNORED_MODULES = ("importlib._bootstrap", "linecache", "jax._src.compiler", "jax._src.xla_bridge")
#: A larger file is hashed again only if its metadata changes.
_MIN_CACHED_BYTES = 2**20


class ReadLog:
    def __init__(self) -> None:
        #: Each key's digest when it was first read.
        self.digests: dict[str, str] = {}
        #: The keys that each (file, top-level class or function) has read.
        self.readers: dict[tuple[str, str], set[str]] = defaultdict(set)
        #: Keys that had another digest when they were read again.
        self.changed: set[str] = set()
        #: Keys that users' code wrote. They are its outputs, not its inputs.
        self.written: set[str] = set()
        #: Installed packages that hold plugins, and so count as users' code.
        self.plugin_packages: set[str] = set()
        self.is_active = False

    def observe(self, key: str) -> None:
        if self.digests.setdefault(key, digest := compute_read_digest(key)) != digest:
            self.changed.add(key)

    def get_digest(self, key: str) -> str:
        """Return the digest of what this process has read under `key`, or else would read now."""
        return self.digests.get(key) or compute_read_digest(key)

    def is_current(self) -> bool:
        inputs = self.digests.keys() - self.written
        return not self.changed - self.written and all(
            compute_read_digest(k) == self.digests[k] for k in inputs
        )

    def get_keys(self, files: Collection[Path], is_excluded: Callable[[str, str], bool]) -> set[str]:
        """Return what the code in `files` has read, directly or through the modules that it has imported."""
        keys = {f"file:{file}" for file in files}
        while True:
            readers = [r for r in self.readers if f"file:{r[0]}" in keys and not is_excluded(*r)]
            if keys == (keys := keys.union(*(self.readers[reader] for reader in readers))):
                return keys - self.written

    def clear(self) -> None:
        for collection in (self.digests, self.readers, self.changed, self.written):
            collection.clear()

    @contextmanager
    def track(self) -> Iterator[None]:
        """Log reads inside this context, in every thread."""
        _install_hooks()
        previous = self.is_active, sys.dont_write_bytecode
        # Cached bytecode is matched by size and whole seconds, so it could be stale after an edit.
        self.is_active = sys.dont_write_bytecode = True
        try:
            yield
        finally:
            self.is_active, sys.dont_write_bytecode = previous

    def record(
        self, key: str, frame: FrameType | None, is_write: bool = False, is_import: bool = False
    ) -> None:
        """Attribute an access to the innermost frame of users' code, unless the engine or a library made it."""
        while frame:
            module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            top_level = module.partition(".")[0]
            if top_level in ("fsbench", *BUILTIN_PACKAGES) or (
                module.startswith(_IGNORED_MODULES) and not is_import
            ):
                return
            if self.is_users_code(top_level, file):
                if is_write:
                    self.written.add(key)
                elif key not in self.written:
                    self.readers[file, frame.f_code.co_qualname.partition(".")[0]].add(key)
                    self.observe(key)
                return
            # A library's own variables, such as JAX's flags, are read once in a process by whichever code is first.
            if key.startswith("env:") and top_level not in sys.stdlib_module_names:
                return
            frame = frame.f_back

    def is_users_code(self, top_level: str, file: str) -> bool:
        if file.startswith("<"):  # Generated or frozen code, unless it is from `python -c` or a prompt.
            return top_level == "__main__"
        return top_level in self.plugin_packages or not is_library(top_level, file)


READ_LOG = ReadLog()


def compute_read_digest(key: str) -> str:
    kind, _, name = key.partition(":")
    if kind == "env":
        return hashlib.sha256(ascii(os.environ.get(name)).encode()).hexdigest()
    try:
        if not (path := Path(name)).is_file():
            return "missing"
        if path.suffix == ".py":
            return hash_source(path.read_bytes())
        status = path.stat()
        hash_file = _hash_file if status.st_size >= _MIN_CACHED_BYTES else _hash_file.__wrapped__
        return hash_file(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return "unreadable"


@functools.cache
def _hash_file(path: Path, *metadata: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not READ_LOG.is_active:
        return
    if event == "open" and not isinstance(arguments[0], int):
        if not (path := os.fsdecode(arguments[0])).startswith(("/proc/", "/sys/", "/dev/")):
            is_write = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            READ_LOG.record(f"file:{path}", sys._getframe().f_back, is_write)
    # With cached bytecode, an import executes a module without opening its source file.
    elif event == "exec" and READ_LOG.is_users_code("", file := getattr(arguments[0], "co_filename", "<")):
        READ_LOG.record(f"file:{file}", sys._getframe().f_back, is_import=True)


@functools.cache
def _install_hooks() -> None:
    """An audit hook cannot be removed, so both hooks stay, and do nothing outside `track`."""

    class TrackedEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            if READ_LOG.is_active:
                READ_LOG.record(f"env:{name}", sys._getframe().f_back)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            if READ_LOG.is_active:
                READ_LOG.record(f"env:{name}", sys._getframe().f_back, is_write=True)
            super().__setitem__(name, value)

    os.environ.__class__ = TrackedEnviron
    sys.addaudithook(_handle_audit_event)
