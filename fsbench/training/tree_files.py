"""A pytree as a safetensors file: its arrays by path, and its structure as JSON in the metadata.

Reading imports and calls nothing. It fills in named tuples and dataclasses whose classes are loaded already.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from ..utils.errors import InputError
from ..utils.filesystem import write_atomically

_SEQUENCE_TYPES = {"list": list, "tuple": tuple}


def write_tree(path: Path, tree: Mapping[str, Any]) -> None:
    """Raise `TypeError` for a node that is neither an array, a scalar, a container nor a dataclass."""
    tensors: dict[str, np.ndarray] = {}
    structure = _encode_node(tree, (), tensors)
    with write_atomically(path) as temporary_path:
        safetensors.numpy.save_file(tensors, temporary_path, {"structure": json.dumps(structure)})


def read_tree(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _decode_node(json.loads(file.metadata()["structure"]), file)
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load {path}: {error}") from error


def _encode_node(node: Any, path: tuple[str, ...], tensors: dict[str, np.ndarray]) -> Any:
    def encode_items(items: Any) -> list[Any]:
        return [[key, _encode_node(child, (*path, str(key)), tensors)] for key, child in items]

    if isinstance(node, jax.Array | np.ndarray | np.generic):
        is_key = jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        name = "/".join(path)
        while name in tensors:  # A key may contain a slash.
            name += "'"
        tensors[name] = np.asarray(jax.random.key_data(node) if is_key else node, order="C")  # type: ignore[arg-type]
        return {"type": "array", "name": name, "key_impl": is_key and str(jax.random.key_impl(node))}  # type: ignore[arg-type]
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Mapping):
        return {"type": "dict", "items": encode_items(node.items())}
    if type(node) in _SEQUENCE_TYPES.values():
        return {"type": type(node).__name__, "items": encode_items(enumerate(node))}
    if (names := _list_fields(type(node))) is None:
        raise TypeError(
            f"cannot save {'/'.join(path)}, of type {type(node).__name__}; "
            "return arrays in named tuples, dataclasses, dicts or lists from the method's `export_model`"
        )
    items = encode_items((name, getattr(node, name)) for name in names)
    return {
        "type": "record",
        "module": type(node).__module__,
        "class": type(node).__qualname__,
        "items": items,
    }


def _decode_node(node: Any, file: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node["type"] == "array":
        array = file.get_tensor(node["name"])
        return jax.random.wrap_key_data(array, impl=node["key_impl"]) if node["key_impl"] else array
    children = {key: _decode_node(child, file) for key, child in node["items"]}
    if node["type"] == "dict":
        return children
    if node["type"] in _SEQUENCE_TYPES:
        return _SEQUENCE_TYPES[node["type"]](children.values())
    cls = _find_class(node["module"], node["class"], list(children))
    if issubclass(cls, tuple):
        return tuple.__new__(cls, children.values())
    record: Any = object.__new__(cls)
    for name, value in children.items():
        object.__setattr__(record, name, value)
    return record


def _list_fields(cls: type) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _find_class(module: str, name: str, fields: list[str]) -> type:
    """Prefer the newest class of `module`. A plugin file's module has another name after it is moved."""
    classes: list[type] = [object]
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        classes += [subclass for subclass in subclasses if subclass.__base__ is cls]
    matches = [cls for cls in classes if cls.__qualname__ == name and _list_fields(cls) == fields]
    if not matches:
        raise ValueError(f"no named tuple or dataclass {name} with the fields {', '.join(fields)} is defined")
    return max(reversed(matches), key=lambda cls: cls.__module__ == module)
