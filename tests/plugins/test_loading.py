"""Each plugin gets the modules beside it, and its hash follows what it computes."""

import ast
from pathlib import Path

import pytest

from fsbench import InputError
from fsbench.plugins.registry import Registry
from fsbench.plugins.source import hash_source, select_dependencies

SOURCE = '''
"""A module."""
from fsbench import Method

def compute(x):
    """A function."""
    return x * 2  # A comment.

class Mine(Method):
    """A class."""
    def get_value(self):
        return compute(1)

def unrelated():
    return 5

class Other(Method):
    def get_value(self):
        return unrelated()
'''


def write_plugins(root, import_statement, helper_name="helpers.py"):
    for name in ("weak", "strong"):
        (root / name / helper_name).parent.mkdir(parents=True)
        (root / name / helper_name).write_text(f"VALUE = {name!r}")
        (root / name / "method.py").write_text(import_statement.replace("NAME", name.title()))
    return [root / name / "method.py" for name in ("weak", "strong")]


@pytest.mark.parametrize(
    ("module", "file"), [("helpers", "helpers.py"), ("shared.values", "shared/values.py")]
)
def test_sibling_modules_of_one_name_stay_apart(tmp_path, module, file):
    source = f"from fsbench import Method\nfrom {module} import VALUE\nclass NAME(Method):\n    value = VALUE"
    files = write_plugins(tmp_path, source, file)
    hashes = set()
    for selected in (files, files[::-1], files[:1], files[1:]):
        registry = Registry(selected)
        for name in (path.parent.name for path in selected):
            assert registry.load("method", name).cls.value == name
            hashes.add(registry.load("method", name).code.hash)
    assert len(hashes) == 2


def test_an_ambiguous_import_inside_a_function_is_refused(tmp_path):
    source = (
        "from fsbench import Method\nclass NAME(Method):\n    def start(self, *_):\n        import helpers"
    )
    with pytest.raises(InputError, match=r"'helpers' exists in .*weak and .*strong"):
        Registry(write_plugins(tmp_path, source)).load("method", "weak")


def test_a_sibling_does_not_shadow_a_library(tmp_path):
    (tmp_path / "seaborn.py").write_text("raise SystemError")
    (tmp_path / "mine.py").write_text(f"import seaborn\n{SOURCE}")
    assert Registry([tmp_path / "mine.py"]).load("method", "mine").code.sources.libraries == {"seaborn"}


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("# A comment.", "# Another.", False),
        ("A module", "Le module é", False),
        ('"""A function."""', "", False),
        ("A class", "The class", False),
        ("x * 2", "(x\n  * 2)", False),
        ("\n", "\r\n\r\n", False),
        ("return 5", "return 6", False),
        ("return unrelated()", "return 0", False),
        ("x * 2", "x * 2.0", True),
        ("x * 2", "x * '2'", True),
        ("compute(1)", "compute(True)", True),
        ("from fsbench", "X = 1\nfrom fsbench", True),
    ],
)
def test_the_hash_changes_only_with_code_that_the_plugin_can_reach(tmp_path, old, new, is_changed):
    hashes = []
    for name, source in (("first.py", SOURCE), ("second.py", SOURCE.replace(old, new))):
        (tmp_path / name).write_bytes(source.encode())
        hashes.append(Registry([tmp_path / name]).load("method", "mine").code.hash)
    assert (hashes[0] != hashes[1]) == is_changed


def test_code_that_uses_reflection_depends_on_every_definition():
    tree = ast.parse(SOURCE.replace("compute(1)", "globals()['unrelated']()"))
    assert select_dependencies(tree, "Mine", ["Mine", "Other"]) == tree.body


def test_the_hash_is_the_same_in_every_python_version():
    assert hash_source(SOURCE.encode() + b"\nf'{1!r:>{2}} a'")[:16] == "94c353d9442d8d31"


def test_an_installed_plugin_is_reloaded_after_an_edit(tmp_path, monkeypatch):
    files = {
        "editable-1.dist-info/METADATA": "Name: editable\nVersion: 1",
        "editable-1.dist-info/entry_points.txt": "[fsbench.methods]\neditable = editable_plugin.method:Mine",
        "editable_plugin/method.py": "from fsbench import Method\nfrom . import X\nclass Mine(Method):\n    x = X",
    }
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(exist_ok=True)
        Path(tmp_path, name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    plugins = []
    for value in (1, 2, 1):
        (tmp_path / "editable_plugin" / "__init__.py").write_text(f"X = {value}")
        plugins.append(Registry().load("method", "editable"))
    assert [plugin.cls.x for plugin in plugins] == [1, 2, 1]
    assert plugins[0].code.hash == plugins[2].code.hash != plugins[1].code.hash
