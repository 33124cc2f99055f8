"""The typed requests that both front ends build. Each option is declared here once. Nothing here imports JAX."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..records.schema import SelectionRule, SettingValue
from ..utils.errors import InputError
from ..utils.formatting import Values

DEFAULT_TRIAL_COUNT = 20
MAX_GRID_SIZE = 1000


def parse_overrides(overrides: Any) -> Any:
    """Convert a mapping, or the command line's list of KEY=VALUE strings, to a dict of plain values."""
    if isinstance(overrides, Mapping):
        return {name: _to_plain_value(value) for name, value in overrides.items()}
    if not isinstance(overrides, list | tuple):
        return overrides or {}
    parsed = []
    for assignment in overrides:
        name, separator, value = str(assignment).partition("=")
        if not separator:
            raise InputError(f"a setting must have the form KEY=VALUE, got {assignment!r}")
        parsed.append((name.strip(), value.strip()))
    return collect_overrides(parsed)


def collect_overrides(items: Iterable[tuple[str, Any]], resolve_name: Callable[[str], str] = str) -> Values:
    """Return the values by resolved name, or raise `InputError` if two of `items` name the same setting."""
    values: Values = {}
    for key, value in items:
        if (name := resolve_name(key)) in values:
            raise InputError(f"{name} is set twice, to {values[name]} and to {value}; set it once")
        values[name] = value
    return values


def _to_plain_value(value: Any) -> Any:
    """Convert a NumPy or JAX scalar to a Python one, and a path to a string."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value


def _to_tuple(value: Any) -> tuple[Any, ...]:
    """Convert one item, or an iterable of items, to a tuple."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def parse_plugins(value: Any, other_types: Any = str) -> tuple[Any, ...]:
    """Convert one item, or an iterable of items, to a tuple of classes and values of `other_types`."""
    items = _to_tuple(value)
    for item in items:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            name = type(item).__name__
            raise InputError(
                f"expected the class {name}, got an instance of it; pass {name} without parentheses, "
                "and its values as in settings={'method.KEY': VALUE, 'task.KEY': VALUE}"
            )
        if not isinstance(item, type | other_types):
            raise InputError(f"expected a string or a subclass of Method or Task, got {item!r}")
    return items


def split_commas(value: Any) -> tuple[Any, ...]:
    """Convert one item or an iterable of items, of which a string may be a comma-separated list, to a tuple."""
    items = (
        item.split(",") if isinstance(item, str) else [_to_plain_value(item)] for item in _to_tuple(value)
    )
    return tuple(
        part.strip() if isinstance(part, str) else part for parts in items for part in parts if part != ""
    )


def _parse_grid(grid: Any) -> Any:
    """Convert a mapping to lists, or the command line's list of KEY=V1,V2 strings, to a dict of tuples."""
    axes = {
        name: split_commas(values)
        for name, values in (grid if isinstance(grid, Mapping) else parse_overrides(grid)).items()
    }
    if not 1 <= len(axes) <= 2 or not 1 <= math.prod(map(len, axes.values())) <= MAX_GRID_SIZE:
        sizes = ", ".join(f"{name} with {len(values)}" for name, values in axes.items()) or "none"
        raise InputError(
            f"--grid must have one or two settings, and 1 to {MAX_GRID_SIZE} points, got {sizes}"
        )
    return axes


Names = Annotated[tuple[str, ...], BeforeValidator(_to_tuple)]
NamesOrClasses = Annotated[tuple[str | type, ...], BeforeValidator(lambda value: parse_plugins(value))]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_to_tuple)]
Overrides = Annotated[dict[str, SettingValue], BeforeValidator(parse_overrides)]


def _declare(usage: str, description: str, default: Any = ..., alias: str = "", **bounds: Any) -> Any:
    """Declare a field from its usage, "--FLAG METAVAR". Its keyword in the Python API is `alias`, or else FLAG."""
    flag, metavar = usage.split()
    extra: dict[str, Any] = {"flag": flag, "metavar": metavar}
    return Field(default, alias=alias or flag[2:], description=description, json_schema_extra=extra, **bounds)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True, defer_build=True)

    @classmethod
    def build(cls, keywords: Mapping[str, Any], labels: Mapping[str, str] | None = None) -> Self:
        """Validate `keywords`. An `InputError` names the option by its entry in `labels`, or else its keyword."""
        try:
            return cls.model_validate(keywords)
        except ValidationError as error:
            first = error.errors()[0]
            if cause := first.get("ctx", {}).get("error"):
                raise cause from None
            keyword = str(first["loc"][0])
            label = (labels or {}).get(keyword, keyword)
            if first["type"] == "missing":
                raise InputError(f"{label} is missing") from None
            raise InputError(f"invalid {label}={first['input']!r}: {first['msg']}") from None


class Selection(Options):
    """Methods, tasks, settings and seeds. A name may be a comma-separated list, `all`, or in Python a class."""

    methods: NamesOrClasses = _declare("--method M[,M…|all]", "Methods; see `fsbench list`.", alias="methods")
    tasks: NamesOrClasses = _declare("--task T[,T…]", "Tasks; see `fsbench list`.", alias="tasks")
    seed_count: int = _declare("--seeds N", "The number of seeds.", 1, ge=1, le=10_000)
    overrides: Overrides = _declare("--set KEY=VALUE", "Fix method.KEY or task.KEY.", {}, "settings")
    plugins: Paths = _declare("--plugin FILE.py", "A file of your own methods or tasks.", (), "plugins")


class ExecutionOptions(Options):
    """Where results are stored, and what computes them: this process, local workers or a Slurm job array."""

    output_directory: Path = _declare("--out DIR", "The directory for records and tunings.", Path("results"))
    #: The command line's default is "auto". A Python session may have state that a worker would lack.
    worker_count: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] | None = _declare(
        "--jobs N|auto", "Worker processes. With auto, as many as make it faster.", None
    )
    timeout_minutes: float | None = _declare(
        "--timeout-minutes N",
        "Stop after this time. The same command resumes.",
        None,
        "timeout_minutes",
        gt=0,
        le=10**6,
    )
    partition: str | None = _declare("--slurm PARTITION", "Submit the work as a Slurm job array.", None)
    gpu_count: int | None = _declare("--gpus N", "GPUs for each Slurm job.", None, ge=0, le=1000)
    time_limit_minutes: int | None = _declare(
        "--minutes N", "A Slurm job's time limit.", None, ge=3, le=1_000_000
    )
    log: Literal["tensorboard"] | None = _declare(
        "--log tensorboard", "Stream the training curves to DIR/tensorboard.", None
    )
    saved_kinds: Annotated[tuple[Literal["weights", "predictions"], ...], BeforeValidator(split_commas)] = (
        _declare("--save weights,predictions", "Also store these for each final run, in DIR/saved.", ())
    )

    @model_validator(mode="after")
    def _require_partition(self) -> Self:
        if self.partition is None and (self.gpu_count is not None or self.time_limit_minutes is not None):
            raise InputError("--gpus and --minutes apply to Slurm jobs, and require --slurm PARTITION")
        return self

    @property
    def explicit_worker_count(self) -> int | None:
        return None if self.worker_count == "auto" else self.worker_count

    @property
    def requires_workers(self) -> bool:
        return self.partition is not None or self.explicit_worker_count not in (None, 1)


class RunRequest(ExecutionOptions, Selection):
    #: Not an option: it gives each worker its own range of seeds.
    first_seed: int = 0
    rule: SelectionRule | None = _declare(
        "--select score|nll", "Use a search's selection by the ranked metric, or by NLL.", None
    )

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seed_count)


class TuneRequest(RunRequest):
    seed_count: int = _declare("--seeds N", "Tuning seeds for each trial.", 1, ge=1, le=100)
    trial_count: int = _declare("--trials N", "Trials for each method.", DEFAULT_TRIAL_COUNT, ge=1, le=1000)
    #: Not an option: a search makes no final run.
    saved_kinds: tuple[Literal["weights", "predictions"], ...] = ()


class SweepRequest(RunRequest):
    seed_count: int = _declare("--seeds N", "Seeds for each point of the grid.", 3, ge=1, le=10_000)
    grid: Annotated[dict[str, tuple[SettingValue, ...]], BeforeValidator(_parse_grid)] = _declare(
        "--grid KEY=V1,V2,…", "A setting to vary, and its values. Give one or two."
    )
    scored_on: Literal["validation", "test"] = _declare(
        "--on validation|test", "The data to score on.", "validation"
    )
    #: Not an option: a sweep makes no final run.
    saved_kinds: tuple[Literal["weights", "predictions"], ...] = ()


class StudyRequest(Options):
    """A suite's study, for a worker."""

    name: str
    overrides: Overrides
    output_directory: Path
