"""The exception types of fsbench, and the formatting of their messages."""

import difflib
import importlib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ENGINE_DIRECTORY = Path(__file__).parents[1]
_TRACER_MESSAGE = (
    "a training step is compiled, so its arrays and float settings cannot be passed to `if`, `float` or NumPy; "
    "use jnp.where and jax.numpy"
)


class InputError(ValueError):
    """An invalid argument or input. The command line prints the message on one line and exits with 2."""


class WriteError(OSError):
    """A failure to write `filename`, which is the final path and never a temporary one."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


class DivergenceError(ArithmeticError):
    """Training or prediction produced a value that is not finite."""


class WorkerLostError(RuntimeError):
    """A worker process or Slurm job exited without a result."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return an error that suggests the closest of `known_names`, or lists them all if none is close."""
    choices = sorted(known_names)
    closest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {closest[0]!r}?" if closest else f"Choose from: {', '.join(choices)}."
    return InputError(f"unknown {kind} {name!r}. {hint}")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an `InputError` that names the `extra` of fsbench that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'this requires the {extra} extra ({error}): run pip install ".[{extra}]" in the fsbench source directory'
        ) from error


def format_exception(error: BaseException) -> str:
    """Format `error` on one line, with the innermost frame that is outside the libraries and the engine."""
    hidden = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), f"{ENGINE_DIRECTORY}/", "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(hidden)]
    location = "".join(f" ({Path(f.filename).name}, line {f.lineno}: {f.line})" for f in frames[-1:])
    message = str(error).strip().partition("\n")[0]
    if type(error).__name__.startswith(("Tracer", "Concretization")):
        message = _TRACER_MESSAGE
    return f"{type(error).__name__}: {message}{location}"
