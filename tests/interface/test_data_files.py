"""DataFiles, against an HTTP server on the loopback interface."""

import dataclasses
import errno
import gzip
import hashlib
import io
import os
import socket
import struct
import tarfile
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from fsbench_tasks import mnist, proteins

from fsbench import DataFiles, InputError
from fsbench.interface import data_files
from fsbench.interface.data_files import MissingDataError, get_data_directory
from fsbench.utils.errors import WriteError

CONTENT = {"a": np.random.default_rng(0).bytes(3000), "b": b"second file"}
HTML_PAGE = b"<html>Please sign in</html>"


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def make_tar(content, mode="w:bz2"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in content.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


ARCHIVE_CONTENT = {f"set/{name}": data for name, data in CONTENT.items()}


@dataclasses.dataclass
class DataSet:
    """A data set in one distribution format, with the expected content of its entry `name`."""

    files: DataFiles
    name: str
    compressed_name: str
    compressed: bytes
    uncompressed: dict

    def has_expected_content(self):
        if self.files.checksums[self.name] is None:
            return self.files.read_directory(self.name) == CONTENT
        return self.files.read(self.name) == CONTENT["a"]

    def write_files(self, content):
        for name, data in content.items():
            (self.files.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.files.directory / name).write_bytes(data)


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FSBENCH_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """The seconds of each delay before a retry, which is recorded and skipped."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requested_paths.append(self.path)
            if self.path not in self.server.pages:
                return self.send_error(404)
            page = self.server.pages[self.path]
            if self.server.faults:
                return self.send_fault(self.server.faults.pop(0), page)
            self.send_response(200)
            self.send_header("Content-Length", str(len(page) + self.server.missing_byte_count))
            self.end_headers()
            return self.wfile.write(page)

        def send_fault(self, fault, page):
            if isinstance(fault, int):
                self.send_error(fault)
            if "body" in str(fault):
                self.send_response(200)
                if "without length" not in fault:
                    self.send_header("Content-Length", str(len(page)))
                self.end_headers()
                self.wfile.write(page[: len(page) // 2])
            if "timeout" in str(fault):
                self.rfile.read(1)  # Blocks until the client disconnects.
            if "reset" in str(fault):
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.requested_paths, server.missing_byte_count = {}, [], 0
        server.faults = []
        server.mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("one", "two"))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unreachable_url():
    """An address that refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}/"


@pytest.fixture(params=["single", "archive", "directory"])
def data_set(request, server):
    if request.param == "single":
        files = DataFiles(
            "toy", {name: compute_sha256(data) for name, data in CONTENT.items()}, server.mirrors
        )
        return DataSet(files, "a", "a.gz", gzip.compress(CONTENT["a"]), CONTENT)
    known_checksums = {name: compute_sha256(data) for name, data in ARCHIVE_CONTENT.items()}
    checksums = known_checksums if request.param == "archive" else {"set": None}
    files = DataFiles("toy", checksums, server.mirrors, archive="set.tar.bz2")
    return DataSet(files, next(iter(checksums)), "set.tar.bz2", make_tar(ARCHIVE_CONTENT), ARCHIVE_CONTENT)


directory_format_only = pytest.mark.parametrize("data_set", ["directory"], indirect=True)
single_format_only = pytest.mark.parametrize("data_set", ["single"], indirect=True)


def test_the_default_directory_is_in_the_users_cache(monkeypatch):
    monkeypatch.delenv("FSBENCH_DATA")
    assert get_data_directory().parts[-2:] == ("fsbench", "data")


def test_downloads_once(data_set, server):
    server.pages[f"/one/{data_set.compressed_name}"] = data_set.compressed
    assert data_set.has_expected_content() and data_set.has_expected_content()
    assert server.requested_paths == [f"/one/{data_set.compressed_name}"]
    assert (data_set.files.directory / data_set.compressed_name).read_bytes() == data_set.compressed


@pytest.mark.parametrize("first_mirror", ["missing", "wrong", "unreachable"])
def test_falls_back_to_the_next_mirror(data_set, server, unreachable_url, first_mirror):
    server.pages[f"/two/{data_set.compressed_name}"] = data_set.compressed
    if first_mirror == "wrong":
        server.pages[f"/one/{data_set.compressed_name}"] = HTML_PAGE
    if first_mirror == "unreachable":
        data_set.files = dataclasses.replace(data_set.files, mirrors=(unreachable_url, server.mirrors[1]))
    assert data_set.has_expected_content()
    assert server.requested_paths[-1] == f"/two/{data_set.compressed_name}"


@pytest.mark.parametrize("fault", ["page", "empty", "half", "last bytes", "other data", "dropped connection"])
def test_an_invalid_download_is_rejected_and_leaves_no_file(data_set, server, fault):
    other_data = make_tar({"elsewhere/a": b"x"}) if data_set.files.archive else gzip.compress(b"x")
    responses = {
        "page": HTML_PAGE,
        "empty": b"",
        "other data": other_data,
        "last bytes": data_set.compressed[:-4],
    }
    if fault == "last bytes" and data_set.name == "set/a":
        # Removing 4 bytes leaves every member's checksum valid, so truncate the content instead.
        responses[fault] = data_set.compressed[:-40]
    server.pages[f"/one/{data_set.compressed_name}"] = responses.get(
        fault, data_set.compressed[: len(data_set.compressed) // 2]
    )
    server.missing_byte_count = 1000 * (fault == "dropped connection")
    cause = "failed" if server.missing_byte_count else "sent the wrong content"
    with pytest.raises(MissingDataError, match=rf"/one/ {cause}.*/two/ failed \(HTTP 404\)"):
        data_set.has_expected_content()
    assert list(data_set.files.directory.iterdir()) == []


@single_format_only
@pytest.mark.parametrize(
    "fault",
    [
        429,
        500,
        503,
        "reset",
        "reset in body",
        "timeout",
        "timeout in body",
        "short body",
        "body without length",
    ],
)
def test_a_transient_failure_is_retried_on_the_same_mirror(
    data_set, server, retry_delays, monkeypatch, fault
):
    if "timeout" in str(fault):
        monkeypatch.setattr(data_files, "_READ_TIMEOUT", 0.5)
    server.pages["/one/a.gz"], server.faults = data_set.compressed, [fault]
    assert data_set.has_expected_content()
    assert (server.requested_paths, retry_delays) == (["/one/a.gz"] * 2, [1])
    assert [path.name for path in data_set.files.directory.iterdir()] == ["a.gz"]


@single_format_only
def test_retries_are_bounded(data_set, server, retry_delays):
    server.pages["/one/a.gz"], server.faults = data_set.compressed, [503] * 10
    with pytest.raises(MissingDataError, match=r"/one/ failed \(HTTP 503\)"):
        data_set.has_expected_content()
    assert (server.requested_paths, retry_delays) == (["/one/a.gz"] * 4 + ["/two/a.gz"], [1, 2, 4])


@single_format_only
def test_a_permanent_failure_is_not_retried(data_set, server, unreachable_url, retry_delays):
    server.pages["/two/a.gz"] = HTML_PAGE
    with pytest.raises(MissingDataError, match=r"ConnectionError.*HTTP 404.*wrong content"):
        dataclasses.replace(data_set.files, mirrors=(unreachable_url, *server.mirrors)).read("a")
    assert (server.requested_paths, retry_delays) == (["/one/a.gz", "/two/a.gz"], [])


@single_format_only
def test_a_write_error_names_the_file_and_is_not_blamed_on_the_mirror(data_set, server):
    server.pages["/one/a.gz"] = data_set.compressed
    (data_set.files.directory / "a.gz").mkdir(parents=True)
    with pytest.raises(WriteError) as error:
        data_set.has_expected_content()
    assert str(error.value) == f"cannot write {data_set.files.directory / 'a.gz'}: Is a directory"
    assert server.requested_paths == ["/one/a.gz"]


@pytest.mark.parametrize("is_compressed", [True, False])
def test_existing_files_need_no_download_and_no_write_access(data_set, server, data_directory, is_compressed):
    data_set.write_files(
        {data_set.compressed_name: data_set.compressed} if is_compressed else data_set.uncompressed
    )
    original_paths = sorted(data_directory.rglob("*"))
    data_set.files.directory.chmod(0o555)
    assert data_set.has_expected_content()
    assert server.requested_paths == [] and sorted(data_directory.rglob("*")) == original_paths


def test_another_compression_of_the_same_content_is_accepted(data_set):
    recompressed = (
        make_tar(ARCHIVE_CONTENT, "w:gz") if data_set.files.archive else gzip.compress(CONTENT["a"], 0)
    )
    data_set.write_files({data_set.compressed_name: recompressed})
    assert data_set.has_expected_content()


@pytest.mark.parametrize("content", [HTML_PAGE, None])
def test_a_corrupt_file_is_named_and_not_deleted(data_set, server, content):
    data_set.write_files({data_set.compressed_name: content or data_set.compressed[:1000]})
    with pytest.raises(InputError, match=f"{data_set.compressed_name} is truncated.*Delete it") as error:
        data_set.has_expected_content()
    assert "\n" not in str(error.value)
    assert server.requested_paths == [] and data_set.files.locate(data_set.name)


@pytest.mark.parametrize("data_set", ["single", "archive"], indirect=True)
def test_every_read_verifies_the_checksum(data_set):
    data_set.write_files(data_set.uncompressed)
    assert data_set.files.verify(data_set.name) == "verified, 0.0 MB"
    data_set.write_files({data_set.name: CONTENT["a"][:-1]})
    with pytest.raises(InputError, match="wrong checksum"):
        data_set.has_expected_content()


def test_a_read_only_directory_is_named_before_any_download(data_set, server, monkeypatch):
    def raise_read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permission bits do not apply to root.
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)
    with pytest.raises(
        MissingDataError, match=f"cannot write to the directory {data_set.files.directory}: Read-only"
    ):
        data_set.has_expected_content()
    assert server.requested_paths == []


@directory_format_only
def test_an_unknown_checksum_is_recorded_and_then_enforced(data_set, server):
    server.pages["/one/set.tar.bz2"] = data_set.compressed
    checksum = compute_sha256(
        f"{compute_sha256(CONTENT['a'])}  a\n{compute_sha256(CONTENT['b'])}  b\n".encode()
    )
    assert data_set.files.verify("set") == f"as downloaded, 2 files, SHA-256 {checksum[:16]}"
    checksum_path = data_set.files.directory / "set.sha256"
    assert checksum_path.read_text() == f"{checksum}\n"
    data_set.write_files(ARCHIVE_CONTENT)
    assert data_set.has_expected_content()
    data_set.write_files({"set/b": b"edited"})
    with pytest.raises(InputError, match="differs from the download"):
        data_set.files.read_directory("set")
    checksum_path.unlink()
    assert data_set.files.verify("set").startswith("no known checksum, 2 files")


@directory_format_only
def test_an_empty_directory_does_not_shadow_the_archive(data_set):
    data_set.write_files(
        {"set.tar.bz2": make_tar({f"./{name}": data for name, data in ARCHIVE_CONTENT.items()})}
    )
    (data_set.files.directory / "set").mkdir()
    assert data_set.has_expected_content()


def test_without_a_network_the_error_names_the_files_directory_and_bundled_tasks(
    fsbench, data_directory, unreachable_url, monkeypatch
):
    monkeypatch.setattr(
        mnist.MnistData, "files", dataclasses.replace(mnist.MNIST, mirrors=(unreachable_url,))
    )
    file_names = [f"{name}.gz" for name in mnist.MNIST.checksums]
    fsbench("run --method none --task split_mnist").assert_input_error(
        *file_names,
        unreachable_url,
        str(data_directory / "mnist"),
        "FSBENCH_DATA",
        "need no download",
        "split_digits",
    )


def test_the_data_command_fetches_lists_and_detects_corruption(fsbench, data_directory, server, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(proteins.Scop, "files", dataclasses.replace(proteins.SCOP167, mirrors=server.mirrors))
    server.pages["/one/SCOP167-superfamily.tar.bz2"] = make_tar({"SCOP167-superfamily/a": b"x"})
    assert "missing" in fsbench("data show scop").stdout
    fetched = fsbench("data fetch scop")
    assert fetched.exit_code == 0 and "as downloaded" in fetched.stdout
    (data_directory / "scop" / "SCOP167-superfamily.tar.bz2").write_bytes(HTML_PAGE)
    corrupt = fsbench("data show scop")
    assert corrupt.exit_code == 2 and "corrupt" in corrupt.stdout
    assert len(server.requested_paths) == 1
