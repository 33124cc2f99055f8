"""JAX's caches of compiled programs, on disk and in memory."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import platformdirs

from .errors import InputError
from .filesystem import require_writable

#: A pair's programs take up to about 1,000 memory mappings. XLA crashes at Linux's default limit of 65,530.
_MAX_LOADED_PAIR_COUNT = 30
_LOADED_PAIRS: set[str] = set()


def enable_compilation_cache() -> None:
    """Enable the cache in the user's cache directory, unless `jax_compilation_cache_dir` is already set."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        directory = platformdirs.user_cache_path("fsbench") / "compiled"
        with contextlib.suppress(InputError):  # Without a writable cache, runs only compile more often.
            require_writable(directory)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def use_private_cache() -> Iterator[Callable[[], None]]:
    """Compile into a directory of this process, and yield a function that synchronizes it with the shared cache.

    JAX writes an entry in place, so a concurrent worker could read half of it. A rename publishes it whole.
    """
    enable_compilation_cache()
    with contextlib.ExitStack() as stack:
        try:
            shared = Path(jax.config.values["jax_compilation_cache_dir"]).resolve(strict=True)
            require_writable(shared)
            private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".worker", dir=shared)))
        except (TypeError, InputError, OSError):  # There is no cache, or it is remote or read-only.
            yield lambda: None
            return

        def synchronize() -> None:
            with contextlib.suppress(OSError):
                for path in list(private.glob("*-cache")):
                    if not path.is_symlink():
                        path.replace(shared / path.name)
                for name in {p.name for p in shared.glob("*-cache")} - {p.name for p in private.iterdir()}:
                    (private / name).symlink_to(shared / name)

        jax.config.update("jax_compilation_cache_dir", str(private))
        yield synchronize


def limit_loaded_programs(pair_name: str) -> None:
    """Unload all compiled programs if `pair_name` is one pair too many for this process."""
    if len(_LOADED_PAIRS | {pair_name}) > _MAX_LOADED_PAIR_COUNT:
        jax.clear_caches()
        _LOADED_PAIRS.clear()
    _LOADED_PAIRS.add(pair_name)
