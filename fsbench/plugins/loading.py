"""Importing plugins, such that the code that runs is the code that was hashed."""

import ast
import contextlib
import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import jax

from ..interface.combination import combine_methods
from ..interface.method import Method
from ..interface.model import clear_models
from ..interface.task import Task
from ..utils.errors import InputError
from .objects import ObjectHasher
from .reads import READ_LOG
from .source import (
    BUILTIN_PACKAGES,
    Sources,
    collect_sources,
    hash_statements,
    is_library,
    list_imports,
    select_dependencies,
)


@dataclass(frozen=True)
class PluginCode:
    """The source of a plugin class, as it was imported."""

    hash: str
    sources: Sources
    is_builtin: bool = False
    #: The file that defines it, if it was given with `--plugin`.
    file: Path | None = None
    #: The definitions in `file` that the class does not depend on.
    unrelated_names: Collection[str] = ()
    #: "MODULE.NAME", if it was given as a class object. No other process can then load it.
    class_path: str | None = None
    #: For a class object, its functions and those that it references, as keys of `ReadLog.readers`.
    readers: Collection[tuple[str, str]] = ()

    @property
    def plugin_files(self) -> list[Path]:
        """The files that `--plugin` must name to load it."""
        return [self.file] if self.file else []

    def get_read_keys(self) -> set[str]:
        """Return the `ReadLog` keys of its imported modules, and of what it has read."""
        files = [*self.sources.files.values(), *filter(None, [self.file])]
        keys = READ_LOG.get_keys(
            files, lambda file, name: file == str(self.file) and name in self.unrelated_names
        )
        keys = keys.union(*(READ_LOG.readers.get(reader, ()) for reader in self.readers))
        return keys - READ_LOG.written - {f"file:{self.file}"}

    def get_reads(self) -> dict[str, str]:
        """Return the digest, by key, of each input that it has read and that `hash` does not cover."""
        keys = self.get_read_keys() - {f"file:{file}" for file in self.sources.files.values()}
        return {key: READ_LOG.get_digest(key) for key in keys}


class _SiblingFinder:
    """Finds the modules beside plugin files. They take precedence over everything but libraries."""

    def __init__(self) -> None:
        self.directories: list[Path] = []
        #: The directory of the plugin file that is being imported.
        self.current_directory: Path | None = None

    def find_siblings(self, name: str) -> dict[Path, ModuleSpec]:
        specs = {d: spec for d in self.directories if (spec := PathFinder.find_spec(name, [str(d)]))}
        if not specs or name in (*sys.stdlib_module_names, *BUILTIN_PACKAGES):
            return {}
        installed = PathFinder.find_spec(name)
        if is_library(name, _get_location(installed) if installed else None):
            return {}
        # A directory without __init__.py, which may hold anything, does not shadow a module.
        return {d: spec for d, spec in specs.items() if spec.origin or not (installed and installed.origin)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        specs = {} if path is not None else self.find_siblings(name)
        if self.current_directory in specs:
            return specs[self.current_directory]
        if len(specs) > 1:
            raise ImportError(_format_ambiguity(name, specs))
        return next(iter(specs.values()), None)


_FINDER = _SiblingFinder()


def prepare_imports(files: Iterable[Path]) -> None:
    """Make the modules beside `files` importable, and unload users' modules if anything they read has changed."""
    _FINDER.directories = list(dict.fromkeys(file.parent for file in files))
    if _FINDER.directories and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if not READ_LOG.is_current():
        files_read = {key.removeprefix("file:") for key in READ_LOG.digests}
        loaded = {
            name: vars(m).get("__file__") for name, m in sys.modules.copy().items() if inspect.ismodule(m)
        }
        _unload_modules(name for name, file in loaded.items() if file in files_read)
        READ_LOG.clear()
    importlib.invalidate_caches()


def import_entry_point(entry_point: metadata.EntryPoint) -> tuple[Any, PluginCode]:
    package = entry_point.module.partition(".")[0]
    sources = collect_sources([(entry_point.module, False)], package)
    if package in BUILTIN_PACKAGES:
        return entry_point.load(), PluginCode(sources.compute_hash(), sources, is_builtin=True)
    READ_LOG.plugin_packages.add(package)
    _refresh_modules(sources)
    with READ_LOG.track():
        return entry_point.load(), PluginCode(sources.compute_hash(), sources)


def import_file(file: Path) -> dict[type, PluginCode]:
    """Execute `file` as a new module, and return the subclasses of `Method` and `Task` that it defines."""
    content = file.read_bytes()
    tree = ast.parse(content, file)
    module = types.ModuleType(f"fsbench_plugin_{hashlib.sha256(bytes(file) + content).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    _FINDER.current_directory = file.parent
    try:
        _unload_modules(_list_loaded_modules(lambda specs, spec: _is_shadowed(specs.get(file.parent), spec)))
        sources = collect_sources(list_imports(tree.body))
        for name in sources.lazy_imports:
            if len(specs := _FINDER.find_siblings(name)) > 1:
                raise InputError(_format_ambiguity(name, specs))
        _refresh_modules(sources)
        for reader in [reader for reader in READ_LOG.readers if reader[0] == str(file)]:
            del READ_LOG.readers[reader]
        with READ_LOG.track(), contextlib.redirect_stdout(sys.stderr):
            exec(compile(tree, file, "exec"), vars(module))
    finally:
        _FINDER.current_directory = None
        # The plugin keeps its references to them, and no other plugin can get them by name.
        _unload_modules(_list_loaded_modules(lambda specs, spec: len(specs) > 1))

    members = (member for member in vars(module).values() if inspect.isclass(member))
    classes = [cls for cls in members if issubclass(cls, Method | Task) and cls.__module__ == module.__name__]
    codes = {}
    for cls in classes:
        statements = select_dependencies(tree, cls.__name__, [other.__name__ for other in classes])
        unrelated_names = [getattr(node, "name", "") for node in tree.body if node not in statements]
        code_hash = sources.compute_hash(hash_statements(statements), cls.__name__)
        codes[cls] = PluginCode(code_hash, sources, file=file, unrelated_names=unrelated_names)
    return codes


def inspect_class(cls: type) -> PluginCode:
    """Hash a class that the caller has imported or defined, and discard every trace of its earlier state."""
    # JAX caches traces by the identity of classes and functions, which a changed global leaves the same.
    # That global may be one that only the probe detects, so an equal hash does not make a trace valid.
    jax.clear_caches()
    clear_models()
    combine_methods.cache_clear()
    hasher = ObjectHasher()
    class_hash = hasher.compute_hash(cls)
    sources = collect_sources((name, False) for name in hasher.module_names)
    class_path = f"{cls.__module__}.{cls.__qualname__}"
    return PluginCode(
        sources.compute_hash(class_hash), sources, class_path=class_path, readers=hasher.readers
    )


def _refresh_modules(sources: Sources) -> None:
    """Log the files of `sources`, and unload their modules if any may have been edited since it was imported."""
    files = {n: file for n, file in sources.files.items() if n.partition(".")[0] not in BUILTIN_PACKAGES}
    unlogged = [name for name, file in files.items() if f"file:{file}" not in READ_LOG.digests]
    if not all(_is_compiled_from_current_file(sys.modules[name]) for name in unlogged if name in sys.modules):
        _unload_modules(files)
    for file in files.values():
        READ_LOG.observe(f"file:{file}")


def _is_compiled_from_current_file(module: types.ModuleType) -> bool:
    """The only trace of when the user imported a module is its cached bytecode."""
    try:
        return Path(module.__cached__).stat().st_mtime_ns > Path(str(module.__file__)).stat().st_ctime_ns
    except (AttributeError, OSError, TypeError):
        return False


def _list_loaded_modules(predicate: Any) -> list[str]:
    """Return the loaded modules whose top-level package satisfies `predicate(sibling specs, loaded spec)`."""
    modules = sys.modules.copy()
    packages = {
        name
        for name, module in modules.items()
        if "." not in name and predicate(_FINDER.find_siblings(name), getattr(module, "__spec__", None))
    }
    return [name for name in modules if name.partition(".")[0] in packages]


def _is_shadowed(sibling: ModuleSpec | None, loaded: ModuleSpec | None) -> bool:
    return bool(sibling and loaded and _get_location(sibling) != _get_location(loaded))


def _unload_modules(names: Iterable[str]) -> None:
    for name in list(names):
        file = str(getattr(sys.modules.get(name), "__file__", None) or "")
        top_level = name.partition(".")[0]
        # An extension module cannot be imported twice, and the engine holds references to the built-in ones.
        if top_level not in ("__main__", "fsbench", *BUILTIN_PACKAGES) and Path(file).suffix in ("", ".py"):
            sys.modules.pop(name, None)


def _get_location(spec: ModuleSpec) -> Path:
    return Path(spec.origin or next(iter(spec.submodule_search_locations or [""]))).resolve()


def _format_ambiguity(name: str, directories: Iterable[Path]) -> str:
    return (
        f"the module {name!r} exists in {' and '.join(map(str, directories))}; "
        "import it at the top of each plugin file, or rename one"
    )
