"""Keeping Python's cycle collector from rescanning thousands of records."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """Collect only the young generations meanwhile. A full collection visits every live object."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, thresholds[1], 1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
