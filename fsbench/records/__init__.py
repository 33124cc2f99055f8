"""The stored formats: their schema, migrations and storage. Only `provenance` imports JAX."""

from .discovery import read_runs
from .schema import FORMAT

__all__ = ["FORMAT", "read_runs"]
