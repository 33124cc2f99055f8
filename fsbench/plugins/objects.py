"""A hash of a class as it is in memory: its bytecode, and the globals, closures and defaults that it references.

It needs no source, and omits comments, docstrings, line numbers and addresses. An object without accessible state,
such as a connection, contributes only its type; `training/probe.py` detects its effects.
"""

import contextlib
import copyreg
import dis
import hashlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from .source import BUILTIN_PACKAGES, find_module_file, is_library

#: Documentation, locations and caches that Python stores in a class, a module or a wrapper of a function.
_IGNORED_ATTRIBUTES = {
    *("__doc__", "__module__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__warningregistry__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
}
_JITTED_FUNCTION_TYPE: Any = type(jax.jit(abs))


class ObjectHasher:
    """Follows references through users' code. Library and built-in code is identified by its name."""

    def __init__(self) -> None:
        #: The library and built-in modules that are referenced.
        self.module_names: set[str] = set()
        #: The (file, top-level class or function) of each user's function, as in `ReadLog.readers`.
        self.readers: set[tuple[str, str]] = set()
        # By id. Each object is kept too, so that its id is not reused.
        self._hashes: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def compute_hash(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, f"cycle to depth {self._depth}"
            self._depth += 1
            content = self._describe(value)
            if isinstance(content, list):
                content = ",".join(map(self.compute_hash, content)).encode()
            self._depth -= 1
            self._hashes[id(value)] = value, hashlib.sha256(content).hexdigest()
        return self._hashes[id(value)][1]

    def _describe(self, value: Any) -> Any:
        """Return the list of objects that determine the behaviour of `value`, or else a buffer of its bytes."""
        kind = type(value)
        if kind is bytes:
            return value
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self.compute_hash, value))]
        if kind is CodeType:
            return _describe_code(value)
        if isinstance(value, ModuleType):
            return self._describe_module(value)
        if name := _find_library_name(value):
            self.module_names.add(name[0])
            return ["library", *name]
        if isinstance(value, type):
            return ["class", value.__name__, kind, value.__bases__, _get_attributes(value)]
        if kind is FunctionType:
            return self._describe_function(value)
        try:
            return [kind, *_get_state(value)]
        except Exception:
            return [kind]

    def _describe_module(self, module: ModuleType) -> list[Any]:
        name = module.__name__
        # The globals of __main__ include the variables of the code that calls fsbench.
        if name != "__main__" and not _is_library_module(module):
            return ["module", name, _get_attributes(module)]
        self.module_names.add(name)
        if name in BUILTIN_PACKAGES:
            self.module_names |= {child.name for child in pkgutil.iter_modules(module.__path__, f"{name}.")}
        return ["module", name]

    def _describe_function(self, function: FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not assigned.
                closure[name] = cell.cell_contents
        parts = [closure, function.__defaults__, function.__kwdefaults__, _get_attributes(function)]
        module = sys.modules.get(namespace.get("__name__", ""))
        if module and vars(module) is namespace and _is_library_module(module):
            return ["library function", module, code.co_qualname, *parts]
        self.readers.add((code.co_filename, code.co_qualname.partition(".")[0]))
        return ["function", code, *parts, *self._iterate_references(code, namespace)]

    def _iterate_references(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
        """Yield the globals that `code` reads and the users' modules that it imports, also in nested functions."""
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                yield name, namespace[name]
            elif instruction.opname == "IMPORT_NAME":
                level, members = (operand.argval for operand in instructions[index - 2 : index])
                top_level = name.partition(".")[0]
                if not level and _is_library_file(top_level, find_module_file(top_level)):
                    self.module_names |= {name, *(f"{name}.{member}" for member in members or ())}
                    continue
                # Imported now, so that the hash is the same before and after the function's first call.
                with contextlib.suppress(ImportError):
                    yield __import__(name, namespace, None, members, level)
            elif isinstance(name, CodeType):
                yield from self._iterate_references(name, namespace)


def _describe_code(code: CodeType) -> list[Any]:
    """Constants are listed where they are used, which omits a function's docstring."""
    operations: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in _IGNORED_ATTRIBUTES:
            operations.pop()
        argument = instruction.arg or 0
        is_constant = instruction.opcode in dis.hasconst
        operations.append((instruction.opname, code.co_consts[argument] if is_constant else argument))
    variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, variadic_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return ["code", signature, names, code.co_exceptiontable, *operations]


def _get_state(value: Any) -> list[Any]:
    """Return the objects from which an instance could be rebuilt. It raises an exception if there are none."""
    if value is os.environ:  # `ReadLog` tracks the variables that are read.
        return []
    if type(value) is _JITTED_FUNCTION_TYPE:  # Its other attributes hold line numbers.
        return [value.__wrapped__]
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return [str(jax.typeof(value)), np.asarray(jax.random.key_data(value) if is_key else value)]
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [str(value.dtype), value.shape, hashlib.sha256(content.data).hexdigest()]
    if isinstance(value, nn.Module):  # `_id` counts the modules that the process has created.
        return [{name: item for name, item in vars(value).items() if name != "_id"}]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__, getattr(value, "__self__", None)]
    if "__wrapped__" in getattr(value, "__dict__", ()):
        return [_get_attributes(value)]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(i or ()) for i in reduced[3:5])]


def _get_attributes(value: Any) -> Mapping[str, Any]:
    return {name: vars(value)[name] for name in sorted(vars(value).keys() - _IGNORED_ATTRIBUTES)}


def _find_library_name(value: Any) -> tuple[str, str] | None:
    """Return the module and the name under which a library or a built-in plugin defines `value`, if one does."""
    with contextlib.suppress(Exception):
        module = sys.modules[value.__module__]
        if _is_library_module(module) and vars(module)[value.__name__] is value:
            return module.__name__, value.__name__
    return None


def _is_library_module(module: ModuleType) -> bool:
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ != "__main__" and _is_library_file(module.__name__.partition(".")[0], location)


def _is_library_file(top_level: str, file: Any) -> bool:
    is_in_interpreter = file is None and top_level in sys.stdlib_module_names
    return is_in_interpreter or top_level in BUILTIN_PACKAGES or is_library(top_level, file)
