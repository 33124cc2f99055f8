"""Settings of methods and tasks: how they are declared, parsed and checked."""

import dataclasses
import json
import math
import operator
import typing
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ..utils.errors import InputError, make_unknown_name_error
from ..utils.formatting import Values

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_RELATIONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


@dataclass(frozen=True)
class Range(ABC):
    """Numbers from `low` to `high`, at positions from 0 to 1. The tuner may extend it, and rounds an int setting."""

    low: float
    high: float

    @abstractmethod
    def get_value(self, position: float) -> float:
        """Return the value at any real `position`, rounded so that `--set` can repeat it."""

    @abstractmethod
    def get_position(self, value: float) -> float: ...


class LogRange(Range):
    """Values that are searched evenly in their logarithm."""

    def __init__(self, low: float, high: float) -> None:
        if not 0 < low < high < math.inf:
            raise InputError(f"LogRange requires 0 < low < high, got low={low}, high={high}")
        super().__init__(low, high)

    def get_value(self, position: float) -> float:
        value = self.low * (self.high / self.low) ** position
        width = value * min(math.log(self.high / self.low), 1)
        return _round_within(value, width, self, position)

    def get_position(self, value: float) -> float:
        return math.log(value / self.low) / math.log(self.high / self.low) if value > 0 else -math.inf


class LinearRange(Range):
    """Values that are searched evenly."""

    def __init__(self, low: float, high: float) -> None:
        if not -math.inf < low < high < math.inf:
            raise InputError(f"LinearRange requires finite low < high, got low={low}, high={high}")
        super().__init__(low, high)

    def get_value(self, position: float) -> float:
        return _round_within(
            self.low + (self.high - self.low) * position, self.high - self.low, self, position
        )

    def get_position(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _round_within(value: float, width: float, axis: Range, position: float) -> float:
    """Round to a hundredth of `width`'s decade, but not past an end of `axis`, which may be a bound of the setting."""
    value = float(round(value, 2 - math.floor(math.log10(width))))
    return float(min(max(value, axis.low), axis.high)) if 0 <= position <= 1 else value


@dataclass(frozen=True)
class Choice:
    """A discrete set of values. Each one that is not a float requires its own compilation."""

    options: tuple[Any, ...]

    def get_value(self, position: float) -> Any:
        return self.options[min(int(position * len(self.options)), len(self.options) - 1)]

    def get_position(self, value: Any) -> float:
        return (self.options.index(value) + 0.5) / len(self.options) if value in self.options else 0.5


SearchSpace = dict[str, Range | Choice]


def describe_search_space(space: SearchSpace) -> dict[str, Values]:
    """Return `space` as it is stored in a tuning record."""
    described = {
        name: vars(axis) | ({"scale": "linear"} if isinstance(axis, LinearRange) else {})
        for name, axis in space.items()
    }
    return json.loads(json.dumps(described))


def setting(
    default: T,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    search: Range | Choice | None = None,
    location: bool = False,
    model_dependent: bool = False,
) -> T:
    """Declare a dataclass field with the values it allows and the range that the tuner searches.

    A `location` is a path to a task's files. A run is identified by their content, not by the path.
    A `model_dependent` setting has no effect on some models, so `fsbench check` does not require one.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    metadata: Values = {"bounds": {k: v for k, v in bounds.items() if v is not None}}
    metadata |= {"search": search, "location": location, "model_dependent": model_dependent}
    return dataclasses.field(default=default, metadata=metadata)


def get_setting_names(owner: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(owner)]


def get_setting_values(owner: Any) -> Values:
    return {name: getattr(owner, name) for name in get_setting_names(owner)}


def get_location_settings(owner: Any) -> Values:
    return {name: getattr(owner, name) for name in get_setting_names(owner) if is_location(type(owner), name)}


def is_location(cls: type, name: str) -> bool:
    return bool(_get_inherited_metadata(cls, name, "location"))


def get_protocol_settings(task: Any) -> Values:
    """Return the task's settings, excluding its locations."""
    return {
        name: value
        for name, value in get_setting_values(task).items()
        if name not in get_location_settings(task)
    }


def get_bounds(cls: type, name: str) -> Values:
    return _get_inherited_metadata(cls, name, "bounds") or {}


def _get_inherited_metadata(cls: type, name: str, key: str) -> Any:
    """An overriding field such as `epochs: int = 5` inherits the metadata of the field that it overrides."""
    declared = (vars(base).get("__dataclass_fields__", {}).get(name) for base in cls.__mro__)
    return next((f.metadata[key] for f in declared if f and f.metadata.get(key)), None)


def build_from_settings(cls: type[T], values: Mapping[str, Any], prefix: str) -> T:
    """Instantiate `cls` from its defaults and `values`, which are typed or else text from the command line.

    Error messages name a setting as `prefix`.NAME.
    """
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, cls))}
    for name in values:
        if name not in fields:
            raise make_unknown_name_error("setting", f"{prefix}.{name}", (f"{prefix}.{f}" for f in fields))
    types = typing.get_type_hints(cls)
    converted = {}
    for name, field in fields.items():
        value = values.get(name, field.default)
        if value is dataclasses.MISSING:
            raise InputError(f"{prefix}.{name} has no default: give it with --set {prefix}.{name}=VALUE")
        value = converted[name] = _convert_value(f"{prefix}.{name}", value, types[name])
        for relation, bound in get_bounds(cls, name).items():
            if not _RELATIONS[relation](value, bound):
                raise InputError(f"{prefix}.{name} must be {relation} {bound:.12g}, got {value:.12g}")
    return cls(**converted)


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    if annotation is str:
        return str(value).strip()
    if annotation is bool or typing.get_origin(annotation) is Literal:
        options = {str(option).lower(): option for option in typing.get_args(annotation)} or _BOOLEANS
        if (label := str(value).strip().lower()) not in options:
            raise make_unknown_name_error(f"value for {name}:", str(value), options)
        return options[label]
    if annotation not in (int, float):
        raise InputError(f"{name} is declared as {annotation}; it must be int, float, bool, str or Literal")
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (annotation is int and not number.is_integer()):
        expected = "an integer" if annotation is int else "a finite number"
        raise InputError(f"{name} must be {expected}, got {value!r}")
    return annotation(number)
