"""Data sets on disk: found, downloaded once, and verified at every read."""

import gzip
import hashlib
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import platformdirs

from ..utils.console import log_message, show_progress
from ..utils.errors import InputError, WriteError
from ..utils.filesystem import require_writable, write_atomically, write_text

_CONNECT_TIMEOUT, _READ_TIMEOUT = 3, 10  # Seconds.
#: The attempts for each mirror, and the seconds before the second. Each later delay is twice the previous one.
_MAX_ATTEMPTS, _FIRST_RETRY_DELAY = 4, 1.0
_ADVICE = "Delete it to download it again, or replace it"


class MissingDataError(InputError):
    """Files that are not on disk and cannot be downloaded."""


class _UnverifiedLengthError(InputError):
    """A response with the wrong content and no Content-Length, which may therefore be truncated."""


def get_data_directory() -> Path:
    configured = os.environ.get("FSBENCH_DATA")
    return Path(configured).expanduser() if configured else platformdirs.user_cache_path("fsbench") / "data"


@dataclass(frozen=True, eq=False)
class DataFiles:
    """The files of one data set, kept in `get_data_directory() / name`, compressed or not.

    Copies differ in their compression, so checksums are of the uncompressed content.
    """

    name: str
    #: SHA-256 by file name. None stands for a whole directory in `archive` whose checksum is not known in
    #: advance: that of the download is kept beside it, and later reads must match.
    checksums: Mapping[str, str | None]
    #: Base URLs to which a compressed file's name is appended.
    mirrors: tuple[str, ...]
    #: The tar file that holds them all. Without one, each file is compressed separately as NAME.gz.
    #: Where only the archive's own checksum is known, it is the one name in `checksums`.
    archive: str | None = None
    #: For each file that the mirrors serve uncompressed, its path there.
    remote_paths: Mapping[str, str] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        return get_data_directory() / self.name

    def read(self, name: str) -> bytes:
        """The verified content of one file, downloaded first if missing."""
        path = self._fetch_file(name)
        return self._read_verified(path, name, compressed=path != self.directory / name)

    def read_directory(self, name: str) -> dict[str, bytes]:
        """The content of each file in a directory that has no known checksum, downloaded first if missing."""
        path, checksum_path = self._fetch_file(name), self._get_checksum_path(name)
        files = _read_directory_files(path, name)
        if checksum_path.is_file() and checksum_path.read_text().strip() != _hash_files(files):
            raise InputError(f"{path} differs from the download. {_ADVICE}, or delete {checksum_path}.")
        return files

    def verify(self, name: str) -> str:
        """The state of a file or directory, as text. Raises `InputError` if it is corrupt."""
        if self.checksums[name] is not None:
            return f"verified, {len(self.read(name)) / 1e6:.1f} MB"
        files = self.read_directory(name)
        state = "as downloaded" if self._get_checksum_path(name).is_file() else "no known checksum"
        return f"{state}, {len(files)} files, SHA-256 {_hash_files(files)[:16]}"

    def locate(self, name: str) -> Path | None:
        candidates = self.directory / name, self.directory / self._get_remote_name(name)
        if self.checksums.get(name, "") is None and any(candidates[0].glob("*")):
            return candidates[0]
        return next((path for path in candidates if path.is_file()), None)

    def fetch(self, names: Iterable[str]) -> None:
        """Download those of `names` that are missing."""
        for name in names:
            if self.locate(name) is not None:
                continue
            try:
                require_writable(self.directory)
                self._download(name)
            except InputError as error:
                missing = {self._get_remote_name(n): None for n in self.checksums if self.locate(n) is None}
                form = "as it is" if self.archive in self.checksums else "compressed or not"
                form = f"named {', '.join(missing)}" if self.remote_paths else form
                sources = ", ".join(self.remote_paths.get(n, n) for n in missing)
                raise MissingDataError(
                    f"cannot download {self.name}: {error}. Get {sources} from {self.mirrors[0]} "
                    f"and put them in {self.directory}, {form} (FSBENCH_DATA sets that directory)."
                ) from error

    def _fetch_file(self, name: str) -> Path:
        self.fetch([name])
        path = self.locate(name)
        assert path is not None
        return path

    def _get_checksum_path(self, name: str) -> Path:
        return self.directory / f"{name}.sha256"

    def _get_remote_name(self, name: str) -> str:
        return self.archive or (name if name in self.remote_paths else f"{name}.gz")

    def _download(self, name: str) -> None:
        import tenacity

        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            wait=tenacity.wait_exponential(_FIRST_RETRY_DELAY),
            reraise=True,
        )
        failures = []
        for mirror in self.mirrors:
            try:
                return retry(self._download_from_mirror, mirror, name)
            except WriteError:
                raise
            except InputError:
                failures.append(f"{mirror} sent the wrong content")
            except OSError as error:
                status = _get_status_code(error)
                reason = f"HTTP {status}" if status else error.strerror or type(error).__name__
                failures.append(f"{mirror} failed ({reason})")
        raise InputError("; ".join(failures))

    def _download_from_mirror(self, mirror: str, name: str) -> None:
        import pooch  # Slow to import, and rarely needed.

        compressed = self._get_remote_name(name)
        with (
            write_atomically(self.directory / compressed) as temporary_path,
            show_progress(f"downloading {compressed}") as show,
        ):
            bar = _PoochBar(show)
            download = pooch.HTTPDownloader(progressbar=bar, timeout=(_CONNECT_TIMEOUT, _READ_TIMEOUT))
            download(mirror + self.remote_paths.get(name, compressed), str(temporary_path), None)
            try:
                for member in self.checksums if self.archive else [name]:
                    if self.checksums[member] is None:
                        checksum = _hash_files(_read_directory_files(temporary_path, member))
                        write_text(self._get_checksum_path(member), f"{checksum}\n")
                    else:
                        self._read_verified(temporary_path, member, compressed=member != compressed)
            except InputError as error:
                if bar.total:
                    raise
                raise _UnverifiedLengthError(str(error)) from error
        log_message(f"Downloaded {self.directory / compressed}")

    def _read_verified(self, path: Path, name: str, *, compressed: bool) -> bytes:
        with _report_read_errors(path):
            if compressed and self.archive:
                with tarfile.open(path, "r|*") as archive:
                    member = next((archive.extractfile(m) for m in archive if m.name == name), None)
                    content = member.read() if member else b""
            else:
                content = gzip.decompress(path.read_bytes()) if compressed else path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.checksums[name]:
            raise InputError(f"{path} is truncated or not {self.name}'s {name}: wrong checksum. {_ADVICE}.")
        return content


def _is_transient(error: BaseException) -> bool:
    """Return False if no connection was established, so that a machine without a network fails at once."""
    from urllib3.exceptions import ProtocolError, ReadTimeoutError, SSLError

    if status := _get_status_code(error):
        return status in (408, 429) or status >= 500
    # requests passes urllib3's exception as the first argument. For a failure to connect, that is MaxRetryError.
    return isinstance(error, _UnverifiedLengthError) or any(
        isinstance(cause, ProtocolError | ReadTimeoutError | SSLError) for cause in error.args[:1]
    )


def _get_status_code(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        cause = str(error).partition(":\n")[0]
        raise InputError(f"{path} is truncated or unreadable ({cause}). {_ADVICE}.") from error


def _read_directory_files(path: Path, name: str) -> dict[str, bytes]:
    """The files of the directory `path`, or those of the directory `name` in the archive `path`."""
    with _report_read_errors(path):
        if path.is_dir():
            files = {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}
        else:
            # Stream mode `r|*` can treat truncation as end of archive, and there is no checksum to detect it.
            with tarfile.open(path, "r:*") as archive:
                files = {
                    member_path.name: content.read()
                    for member in archive
                    if (member_path := PurePosixPath(member.name)).parent.name == name
                    and (content := archive.extractfile(member))
                }
                # The compression format's CRC follows the last member.
                archive.fileobj.read(-1)
    if not files:
        raise InputError(f"{path} holds no files of {name}. {_ADVICE}.")
    return files


def _hash_files(files: Mapping[str, bytes]) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, in the order of their names."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


class _PoochBar:
    """Adapts a progress callback to pooch's progress bar interface."""

    def __init__(self, show: Callable[[float], None]) -> None:
        self.show, self.total, self.received = show, 0, 0

    def update(self, count: int) -> None:
        self.received += count
        self.show(self.received / max(self.total, self.received, 1))

    def reset(self) -> None:
        self.received = 0

    def close(self) -> None:
        self.show(1.0)
