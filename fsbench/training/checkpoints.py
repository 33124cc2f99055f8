"""Checkpoints of a long run, from which it resumes to the same result."""

import shutil
import time
import zipfile
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..interface.network import Tree
from ..kernels.backend import get_backend
from ..records.schema import Measurements
from ..records.storage import write_record
from ..utils.console import log_message
from ..utils.filesystem import write_atomically
from .loop import Carry

T = TypeVar("T")

INTERVAL_SECONDS = 60.0
#: `zipfile` raises RuntimeError or OSError if a header's flags or offsets are corrupt.
_READ_ERRORS = (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError)


@dataclass
class Checkpoints:
    """One file for each call of `Stage.fit`. With `directory=None`, nothing is saved.

    A resumed run restarts at stage 0. It is deterministic given the seed, so it recomputes everything but the
    training steps, which each `fit` restores. A file that is corrupt, or is for other inputs or another carry,
    is reported, and its steps are repeated. A run shorter than `INTERVAL_SECONDS` writes nothing.
    """

    directory: Path | None = None
    #: Training time spent before an interruption.
    restored_seconds: float = 0.0
    #: The reason for each checkpoint of a `fit` that exists but was not restored.
    restore_errors: list[str] = field(default_factory=list)
    _restored_fit_seconds: float = 0.0
    _fit_count: int = 0
    _last_save_time: float = field(default_factory=time.monotonic)

    def restore(
        self, inputs: Tree, carry: Carry, step_count: int, infer_carry: Callable[[Carry, int], Carry]
    ) -> tuple[Carry, np.ndarray, int]:
        """Begin the next `fit`, which is a function of `inputs`.

        `infer_carry(carry, completed)` returns the shapes and dtypes of the carry after that many steps.
        Returns the carry, the `terms` of each step (zeros unless restored), and the number of completed steps.
        """
        self._fit_count += 1
        self._restored_fit_seconds = 0.0
        if (path := self._get_path()) and path.exists():
            try:
                with zipfile.ZipFile(path) as archive:
                    if name := archive.testzip():
                        raise ValueError(f"{name} has an invalid CRC")
                with np.load(path, allow_pickle=False) as saved:
                    if saved["input_checksum"] != _compute_checksum(inputs):
                        raise ValueError("the inputs of `stage.fit` differ from those that it was saved for")
                    terms, completed, seconds = saved["terms"], int(saved["completed"]), saved["seconds"]
                    carry = _load_carry(saved, infer_carry(carry, completed))
            except _READ_ERRORS as error:
                self.restore_errors.append(str(error))
                log_message(f"Cannot restore the checkpoint {path}, so its steps are repeated: {error}")
            else:
                self._restored_fit_seconds = float(seconds)
                self.restored_seconds += self._restored_fit_seconds
                return carry, terms, completed
        return carry, np.zeros((step_count, 2)), 0

    def save_if_due(
        self,
        inputs: Tree,
        carry: Carry,
        terms: np.ndarray,
        completed: int,
        seconds: float,
        is_stopping: bool = False,
    ) -> None:
        """Save every `INTERVAL_SECONDS`, if `is_stopping`, and at the last step of a `fit` if `directory` exists."""
        path = self._get_path()
        is_due = is_stopping or time.monotonic() - self._last_save_time >= INTERVAL_SECONDS
        if path is None or not (is_due or (completed == len(terms) and path.parent.exists())):
            return
        metadata: dict[str, Any] = {
            "input_checksum": _compute_checksum(inputs),
            "leaf_types": _format_leaf_types(carry),
            "terms": terms,
            "completed": completed,
            "seconds": self._restored_fit_seconds + seconds,
        }
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, *map(_encode_leaf, jax.tree.leaves(carry)), allow_pickle=False, **metadata)
        self._last_save_time = time.monotonic()

    def load_or_compute(
        self, index: int, compute: Callable[["Checkpoints"], Generator[T, None, Measurements]]
    ) -> Generator[T, None, Measurements]:
        """Load the result of problem `index` of a collection, or compute it with its own checkpoints."""
        if self.directory is None:
            return (yield from compute(Checkpoints()))
        if (path := self.directory / f"problem{index}.json").exists():
            try:
                result = Measurements.model_validate_json(path.read_bytes())
            except ValueError:
                log_message(f"The checkpoint {path} is corrupt, so its steps are repeated")
            else:
                self.restored_seconds += sum((result.timing or {}).values())
                return result
        nested = Checkpoints(self.directory / f"problem{index}")
        write_record(path, result := (yield from compute(nested)))
        nested.delete()
        self.restored_seconds += nested.restored_seconds
        return result

    def delete(self) -> None:
        if self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _get_path(self) -> Path | None:
        return None if self.directory is None else self.directory / f"fit{self._fit_count}.npz"


def _is_prng_key(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _encode_leaf(leaf: Any) -> np.ndarray:
    """Return the bytes of `leaf` as uint8, since the NPY format has no PRNG keys, bfloat16 or float8."""
    array = np.asarray(jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf)
    return array.ravel().view(np.uint8) if array.nbytes else np.zeros(0, np.uint8)


def _decode_leaf(buffer: np.ndarray, expected: jax.ShapeDtypeStruct) -> Any:
    if _is_prng_key(expected):
        key_data = _decode_leaf(buffer, jax.eval_shape(jax.random.key_data, expected))
        return jax.random.wrap_key_data(key_data, dtype=expected.dtype)
    array = np.ndarray(expected.shape, expected.dtype, buffer)
    if expected.weak_type:
        # It affects dtype promotion. Only a Python scalar creates one, and an indexed update preserves it.
        return jnp.full(array.shape, array.dtype.type().item()).at[...].set(array)
    return jax.device_put(array)


def _format_leaf_types(carry: Carry) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(carry)]


def _load_carry(saved: Any, expected: Carry) -> Carry:
    """Decode the arrays in `saved`, or raise ValueError unless they have the shapes and dtypes of `expected`."""
    leaves, structure = jax.tree.flatten_with_path(expected)
    if len(saved_types := saved["leaf_types"]) != len(leaves):
        raise ValueError(f"it has {len(saved_types)} leaves, expected {len(leaves)}")
    for (path, _), actual, leaf_type in zip(leaves, saved_types, _format_leaf_types(expected), strict=True):
        if actual != leaf_type:
            raise ValueError(f"carry{jax.tree_util.keystr(path)} is {actual}, expected {leaf_type}")
    arrays = [_decode_leaf(saved[f"arr_{index}"], leaf) for index, (_, leaf) in enumerate(leaves)]
    return jax.tree.unflatten(structure, arrays)


def _compute_checksum(inputs: Tree) -> int:
    """Return the CRC of the leaves. On an accelerator it excludes floats, whose rounding is not reproducible."""
    checksum = 0
    for leaf in jax.tree.leaves(inputs):
        if get_backend().is_deterministic or not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            checksum = zlib.crc32(_encode_leaf(leaf).data, checksum)
    return checksum
