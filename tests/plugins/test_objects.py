"""The hash of a class in memory changes with its behaviour, and with nothing else."""

import sys

import jax
import pytest
from flax import nnx

from fsbench.plugins.objects import ObjectHasher

SOURCE = '''
import collections, dataclasses, enum, functools, logging, pathlib, re, threading, types
from os import environ
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from fsbench import LogRange, Method, setting

SCALE = 101
seeds = 5
class Mode(enum.Enum):
    FAST = 102
@dataclasses.dataclass
class Config:
    width: int = 103
class Block(nn.Module):
    features: int = 104
    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.features)(x) * 105
class NnxBlock(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(106))
VALUES = [
    np.arange(107), jnp.full(2, 108), jax.random.key(109), {"a", "b", "110"}, types.SimpleNamespace(a=111),
    pd.DataFrame({"a": [112.0], "b": ["x"]}), pathlib.Path("113"), re.compile("114"), np.float32(115),
    np.random.default_rng(116), collections.defaultdict(int, a=117), optax.adam(118), Config(119), Mode.FAST,
    nn.Sequential([nn.Dense(120), nn.relu]), nn.remat(Block), NnxBlock(), functools.partial(max, 121),
    logging.getLogger("a"), threading.Lock(), environ, np.array([{"a": 122}]),
]
@jax.jit
def jitted(x):
    return jnp.sum(x, axis=0) * 123
@functools.cache
def cached():
    return 124
@jax.custom_vjp
def custom(x):
    return x
custom.defvjp(lambda x: (x, None), lambda _, g: (125 * g,))
def make_closure(factor):
    return lambda x: factor * x
closure, mapped = make_closure(126), jax.vmap(jax.grad(lambda x: 127 * x))
def recurse(n, offset=128, *, step=129):
    return [recurse(n - step) * SCALE for _ in range(n)]
def unused():
    return 201
class Base(Method):
    @property
    def factor(self):
        return 130
    @staticmethod
    def get_offset():
        return 131
@dataclasses.dataclass(frozen=True)
class Mine(Base):
    """DOCSTRING"""
    strength: float = setting(132.0, search=LogRange(1, 133))
    version = 134
    def penalty(self, step):
        """DOCSTRING"""
        class Local:
            """DOCSTRING"""
        return super().penalty(step), self.seeds, VALUES, jitted, cached, custom, closure, mapped, recurse, 135
'''


def define_class(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Mine"]


def hash_class(cls):
    return ObjectHasher().compute_hash(cls)


def test_every_referenced_value_changes_the_hash():
    original = hash_class(define_class(SOURCE))
    edits = [(str(number), str(number + 800)) for number in range(101, 136)]
    edits += [
        ("jnp.sum", "jnp.mean"),
        ("axis=", "keepdims="),
        ("nn.relu", "nn.tanh"),
        ("n - step", "n + step"),
    ]
    assert [old for old, new in edits if hash_class(define_class(SOURCE.replace(old, new))) == original] == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("\n", "\n# A comment.\n\n"),
        ("DOCSTRING", "Other text."),
        ("    return 124", '    """A new docstring."""\n    return 124'),
        ("seeds = 5", "seeds = 6\nprint(seeds)"),
        ("201", "202"),
    ],
)
def test_comments_docstrings_and_unreferenced_code_keep_the_hash(old, new):
    assert hash_class(define_class(SOURCE.replace(old, new))) == hash_class(define_class(SOURCE))


def test_calling_the_referenced_code_keeps_the_hash():
    cls = define_class(SOURCE)
    original, namespace, x = hash_class(cls), cls.penalty.__globals__, jax.numpy.ones((1, 2))
    values = namespace["VALUES"]
    for module in (values[14], values[15]()):
        jax.eval_shape(module.init, jax.random.key(0), x)
    values[5].sum(), values[5]["a"], str(values[6]), nnx.split(values[16])
    namespace["jitted"](x), namespace["cached"](), namespace["mapped"](x[0]), repr(cls())
    assert hash_class(cls) == original


@pytest.mark.parametrize("indentation", ["", "        "], ids=["top_level", "lazy"])
def test_an_imported_module_is_hashed_as_it_is_in_memory(tmp_path, monkeypatch, indentation):
    (tmp_path / "hashed_helpers.py").write_text("SCALE = 1\ndef scale(x): return SCALE * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    cls = define_class(
        f"class Mine:\n    def f(self):\n        pass\n{indentation}import hashed_helpers\n".replace(
            "pass", "lambda: hashed_helpers.scale"
        )
    )
    original = hash_class(cls)
    assert hash_class(cls) == original
    module = sys.modules["hashed_helpers"]
    module.SCALE = 2
    changed = hash_class(cls)
    del sys.modules["hashed_helpers"]
    assert changed != original
