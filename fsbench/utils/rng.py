"""Independent, named random streams derived from one seed."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np


def make_rng(seed: int, stream: str, *indices: int) -> np.random.Generator:
    """Return the generator for `stream` at `indices`, such as (stage, epoch). Streams share no state."""
    spawn_key = (zlib.crc32(stream.encode()), *indices)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


def make_key(seed: int, stream: str, *indices: int) -> jax.Array:
    """Return a JAX key drawn from `make_rng(seed, stream, *indices)`."""
    words = make_rng(seed, stream, *indices).integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def seed_global_generators(seed: int) -> None:
    """Seed `np.random` and `random`, so that a hook that draws from them is a function of the run's seed."""
    numpy_seed, python_seed = make_rng(seed, "global").integers(2**32, size=2).tolist()
    np.random.seed(numpy_seed)
    random.seed(python_seed)


def get_global_states() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def set_global_states(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the states of `np.random` and `random` on exit."""
    states = get_global_states()
    try:
        yield
    finally:
        set_global_states(states)
