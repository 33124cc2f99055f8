"""A manifest lets a command replace and remove the files that it wrote, and no others."""

import hashlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from file_helpers import read_tree

from fsbench import InputError
from fsbench.utils.manifest import Manifest

NAMES = ("a", "sub/b", "sub/c")


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest = Manifest(Path("out/.manifest"))
    manifest.write_files({"a": b"old a", "sub/b": b"old b"}, NAMES)
    return manifest


def format_entry(content, name):
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def assert_holds_only(files):
    listing = "".join(format_entry(content, name) for name, content in sorted(files.items()))
    assert read_tree("out") == files | {".manifest": listing.encode()}


@pytest.mark.parametrize("rename_count", range(4))
def test_a_write_that_is_interrupted_at_any_file_can_be_followed_by_any_other(manifest, rename_count):
    counter, replace = itertools.count(), os.replace

    def replace_or_interrupt(*paths):
        if next(counter) == rename_count:
            raise KeyboardInterrupt
        replace(*paths)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_or_interrupt)
        manifest.write_files({"a": b"new a", "sub/c": b"new c"}, NAMES)
    manifest.write_files({"a": b"newest a"}, NAMES)
    assert_holds_only({"a": b"newest a"})


def test_concurrent_writers_leave_the_files_of_one(manifest):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: manifest.write_files(dict.fromkeys(NAMES, b"%d" % n), NAMES), range(12)))
    assert_holds_only(dict.fromkeys(NAMES, Path("out/a").read_bytes()))


def test_an_unlisted_file_that_has_the_new_content_is_adopted(manifest):
    manifest.path.unlink()
    manifest.write_files({"a": b"old a", "sub/b": b"old b"}, NAMES)
    assert_holds_only({"a": b"old a", "sub/b": b"old b"})


@pytest.mark.parametrize("name", ["a", "sub", ".manifest"])
@pytest.mark.parametrize("replacement", ["file", "link", "dangling link"])
def test_a_path_of_the_users_is_refused_and_nothing_changes(manifest, name, replacement):
    path = Path("out", name)
    path.rename("moved")
    if replacement == "file":
        path.write_text("mine")
    else:
        path.symlink_to(Path("moved" if replacement == "link" else "absent").absolute())
    before = read_tree(".")
    with pytest.raises(InputError, match=f"refusing to overwrite .*{name}.* in out: "):
        manifest.write_files({"a": b"new a", "sub/b": b"new b", "sub/c": b"new c"}, NAMES)
    assert read_tree(".") == before and path.is_symlink() == (replacement != "file")


def test_listed_names_cannot_direct_a_removal(manifest):
    Path("out/sub").rename("moved")
    Path("out/sub").symlink_to("../moved")
    Path("out/notes").write_bytes(b"old b")
    names = ("../moved/b", Path("moved/b").absolute(), "sub/b", "notes", "nul\0")
    manifest.path.write_text("".join(format_entry(b"old b", name) for name in names))
    manifest.write_files({"d": b"d"}, NAMES)
    assert Path("moved/b").read_bytes() == Path("out/notes").read_bytes() == b"old b"


def test_the_output_directory_itself_may_be_a_link(manifest):
    Path("link").symlink_to("out")
    Manifest(Path("link/.manifest")).write_files({"a": b"new a"}, NAMES)
    assert_holds_only({"a": b"new a"})
