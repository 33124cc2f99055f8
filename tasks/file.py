"""The task `file:PATH`: the user's own table, arrays or images."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fsbench import CategoricalLikelihood, Data, GaussianLikelihood, InputError, Likelihood, Task, setting

from .holdout import group_equal_rows
from .networks import MAX_WIDTH, Mlp, SmallCnn
from .user_data import DataSet, Options, encode_inputs, get_signature, load_data_set


@functools.lru_cache(maxsize=2)
def _load_cached(path: Path, options: Options, signature: object) -> DataSet:
    return load_data_set(path, options)


@dataclass(frozen=True, kw_only=True)
class FileTask(Task):
    """Your CSV, TSV or npz file, or directory of images, with a small MLP or CNN.

    It infers classification or regression, and holds out a fixed fifth as the test set. A subclass may give `path` a
    default, and define its own `network`.
    """

    batch_size: int = 32
    path: str = setting("", location=True)
    #: The column or array to predict. If empty, the last.
    target: str = ""
    kind: Literal["auto", "classification", "regression"] = "auto"
    #: Comma-separated column names: to leave out, to use although they look like IDs or copy the target, and to
    #: treat as categories although they hold numbers.
    ignore: str = ""
    keep: str = ""
    categorical: str = ""
    decimal: Literal["auto", "point", "comma"] = "auto"
    header: Literal["auto", "yes", "no"] = "auto"
    #: The side to which the images of a directory are resized.
    image_size: int = setting(32, at_least=8, at_most=512)
    width: int = setting(64, at_least=4, at_most=MAX_WIDTH)

    learning_rate = 3e-3

    @functools.cached_property
    def _data_set(self) -> DataSet:
        if not self.path:
            raise InputError("task.path is empty: give it with --set task.path=PATH")
        path, options = Path(self.path).expanduser(), Options(*(getattr(self, n) for n in Options._fields))
        return _load_cached(path, options, get_signature(path))

    @functools.cached_property
    def preprocessing(self) -> dict[str, Any]:
        return self._data_set.preprocessing

    @functools.cached_property
    def model_key(self) -> str:
        return json.dumps([self.classes, self.preprocessing.get("channels")])

    @property
    def likelihood(self) -> Likelihood:
        return CategoricalLikelihood() if self.preprocessing["classes"] else GaussianLikelihood()

    @property
    def classes(self) -> int:
        return len(self.preprocessing["classes"]) or 1

    def describe_data(self) -> list[str]:
        return self._data_set.remarks

    def training_data(self) -> Data:
        return self._data_set.train

    def test_data(self) -> Data:
        return self._data_set.test

    def get_groups(self, pool: Data) -> np.ndarray:
        return group_equal_rows(pool.x)

    def encode(self, raw_inputs: Any) -> np.ndarray:
        return encode_inputs(self.preprocessing, raw_inputs)

    def prepare(self, x: jax.Array) -> jax.Array:
        """Standardize each channel of images, which are stored as they were read. Tables are standardized already."""
        if not (channels := self.preprocessing.get("channels")):
            return x
        return (x.astype(jnp.float32) - np.float32(channels["mean"])) / np.float32(channels["deviation"])

    def network(self) -> nn.Module:
        if "channels" in self.preprocessing:
            return SmallCnn(self.width, self.classes)
        return Mlp((self.width, self.width), self.classes)


class NamedFile(FileTask):
    """Your CSV, TSV or npz file, or directory of images, with a small MLP or CNN."""

    pattern = r"file:(?P<path>.+)"
