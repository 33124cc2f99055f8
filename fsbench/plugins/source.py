"""Hashes of Python source that ignore comments, docstrings and formatting."""

import ast
import functools
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ..records.provenance import CORE_LIBRARIES
from ..records.storage import compute_digest

BUILTIN_PACKAGES = ("fsbench_methods", "fsbench_studies", "fsbench_tasks")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: With one of these names, code can reach a definition without naming it.
_REFLECTION_NAMES = {"eval", "exec", "globals", "locals", "vars", "modules", "__globals__", "__subclasses__"}


@dataclass
class Sources:
    """A module and, transitively, the modules that it imports. Libraries are listed, but not read."""

    #: Each module's file, by module name.
    files: dict[str, Path] = field(default_factory=dict)
    #: The hash of each of `files`.
    hashes: dict[str, str] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    #: The top-level names that a function imports when it is called.
    lazy_imports: set[str] = field(default_factory=set)

    def compute_hash(self, *other_hashes: str) -> str:
        """Paths and library versions are excluded, so that the hash is the same on every machine."""
        return compute_digest([sorted(self.hashes.values()), *other_hashes])[:16]


def collect_sources(imports: Iterable[tuple[str, bool]], own_package: str = "") -> Sources:
    """Follow `imports`, as `list_imports` gives them, without executing anything.

    The modules of `own_package` are read even if it is installed as a library.
    """
    sources, visited, pending = Sources(), set(), list(imports)
    while pending:
        name, is_lazy = pending.pop()
        top_level = name.partition(".")[0]
        sources.lazy_imports |= {top_level} if is_lazy else set()
        if name in visited or top_level in ("", "fsbench", "__main__", *sys.stdlib_module_names):
            continue
        visited.add(name)
        if top_level != own_package and is_library(top_level, find_module_file(top_level)):
            sources.libraries.add(top_level)
            continue
        # Importing a.b executes a/__init__.py too.
        pending.append((name.rpartition(".")[0], False))
        if file := find_module_file(name):
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            read = _read_builtin_module if top_level in BUILTIN_PACKAGES else _read_module
            sources.hashes[name], module_imports = read(file, package)
            sources.files[name] = file
            pending += module_imports
    return sources


def is_library(top_level: str, file: Path | str | None) -> bool:
    """Return True for a module that is installed, rather than edited by the user or built into fsbench."""
    if top_level in BUILTIN_PACKAGES:
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(file or "").parts)
    return top_level in CORE_LIBRARIES or bool(is_installed) or str(file).startswith(_STANDARD_LIBRARY)


def hash_source(content: bytes) -> str:
    """Hash the syntax tree of Python source, or the bytes of anything else."""
    try:
        return hash_statements(ast.parse(content).body)
    except (SyntaxError, ValueError):
        return hashlib.sha256(content).hexdigest()


def hash_statements(statements: list[ast.stmt]) -> str:
    return hashlib.sha256(_serialize(statements).encode()).hexdigest()


def select_dependencies(tree: ast.Module, class_name: str, plugin_names: Collection[str]) -> list[ast.stmt]:
    """Return the module's statements, less the plugin classes and plain functions that `class_name` cannot reach.

    Editing one method of a file thus keeps the runs of its other methods and tasks.
    """
    unreached: dict[ast.stmt, str] = {
        node: node.name
        for node in tree.body
        if (isinstance(node, ast.ClassDef) and node.name in plugin_names)
        or (isinstance(node, ast.FunctionDef) and not node.decorator_list)
    }
    names = {class_name}
    pending = [node for node in tree.body if node not in unreached or unreached[node] == class_name]
    while pending:
        for node in pending:
            unreached.pop(node, None)
            names |= {getattr(child, key, "") for child in ast.walk(node) for key in ("id", "attr")}
        pending = [node for node, name in unreached.items() if name in names]
    return [node for node in tree.body if node not in unreached or names & _REFLECTION_NAMES]


def list_imports(
    nodes: Iterable[ast.AST], package: str = "", is_lazy: bool = False
) -> Iterator[tuple[str, bool]]:
    """Yield (a name that may be a module, whether it is imported inside a function)."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, is_lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", is_lazy) for alias in node.names)
        elif not isinstance(node, ast.expr):
            yield from list_imports(
                ast.iter_child_nodes(node), package, is_lazy or isinstance(node, ast.FunctionDef)
            )


def find_module_file(name: str) -> Path | None:
    """Find a module's file without importing it or its package."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file)
    spec = _find_spec(name)
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def _find_spec(name: str) -> ModuleSpec | None:
    parent, _, child = name.rpartition(".")
    if not parent:
        loaded = sys.modules.get(name)
        return loaded.__spec__ if loaded else importlib.util.find_spec(name)
    directories = getattr(_find_spec(parent), "submodule_search_locations", None)
    # The spec of a nested namespace package can be built only under its own name if its parent is imported.
    return PathFinder.find_spec(child, list(directories)) if directories else None


def _read_module(file: Path, package: str) -> tuple[str, list[tuple[str, bool]]]:
    """Return the hash of a module's file and its imports. A file that does not parse fails when it is imported."""
    content = file.read_bytes()
    try:
        statements = ast.parse(content).body
    except (SyntaxError, ValueError):
        return hash_source(content), []
    return hash_statements(statements), list(list_imports(statements, package))


# A built-in module is imported once in a process, so its first version is the one that runs.
_read_builtin_module = functools.cache(_read_module)


def _serialize(node: Any) -> str:
    """Unlike `ast.dump`, this omits docstrings, and the empty fields that differ between Python versions."""
    if isinstance(node, list):
        return "[" + ",".join(_serialize(item) for item in node if not _is_bare_string(item)) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_serialize(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_bare_string(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)
