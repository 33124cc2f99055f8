"""The region that a search covers. It starts as the declared space, and grows by a fixed rule."""

import math
import typing
from collections.abc import Callable, Collection

import numpy as np

from ..interface.method import Method
from ..interface.settings import Choice, Range, SearchSpace, describe_search_space
from ..interface.task import Task
from ..utils.errors import InputError
from ..utils.formatting import Values

#: As fractions of the declared range: a best trial this close to an end extends that end by so much.
GROWTH_MARGIN, GROWTH_STEP = 0.2, 0.25
#: A winner this close to an end of the final range is flagged.
EDGE_MARGIN = 0.05
_BISECTION_COUNT = 12


class SearchRegion:
    """Maps settings to positions, in which each declared range is [0, 1].

    `is_valid(values)` says whether the method accepts `values` beside its defaults.
    """

    def __init__(
        self, space: SearchSpace, integer_names: Collection[str], is_valid: Callable[[Values], bool]
    ) -> None:
        self.space, self._integer_names, self._is_valid = space, integer_names, is_valid
        #: The lowest and the highest position of each axis, (2, axes).
        self.limits = np.outer([0.0, 1.0], np.ones(len(space)))
        self.is_choice = np.array([isinstance(axis, Choice) for axis in space.values()], bool)

    def get_values(self, position: np.ndarray) -> Values:
        return {name: self._get_value(name, float(p)) for name, p in zip(self.space, position, strict=True)}

    def get_position(self, values: Values) -> np.ndarray:
        """A value outside the region, as a default may be, gets the nearest position inside."""
        return np.clip([axis.get_position(values[name]) for name, axis in self.space.items()], *self.limits)

    def grow_around(self, best: Values) -> None:
        """Extend each end that is within `GROWTH_MARGIN` of `best`, as far as the method accepts."""
        for index, (name, position) in enumerate(zip(self.space, self.get_position(best), strict=True)):
            for side, direction in enumerate((-1, 1)):
                limit = self.limits[side, index]
                if not self.is_choice[index] and abs(position - limit) < GROWTH_MARGIN:
                    self.limits[side, index] = self._find_limit(name, limit, limit + direction * GROWTH_STEP)

    def list_edge_settings(self, values: Values) -> list[str]:
        is_edge = (np.abs(self.limits - self.get_position(values)) <= EDGE_MARGIN).any(
            axis=0
        ) & ~self.is_choice
        return [name for name, flag in zip(self.space, is_edge, strict=True) if flag]

    def describe(self) -> dict[str, Values]:
        """Return the current ranges as they are stored in a tuning record."""
        described = describe_search_space(self.space)
        for name, (low, high) in zip(self.space, self.limits.T.tolist(), strict=True):
            if isinstance(self.space[name], Range):
                described[name] |= {"low": self._get_value(name, low), "high": self._get_value(name, high)}
        return described

    def _get_value(self, name: str, position: float) -> float:
        axis = self.space[name]
        value = axis.get_value(position)
        if name not in self._integer_names or not isinstance(axis, Range):
            return value
        is_declared = 0 <= position <= 1
        return (
            min(max(round(value), math.ceil(axis.low)), math.floor(axis.high))
            if is_declared
            else round(value)
        )

    def _find_limit(self, name: str, accepted: float, candidate: float) -> float:
        """Return `candidate` if the method accepts its value, or else the furthest accepted position, by bisection."""
        rejected = candidate
        for _ in range(_BISECTION_COUNT):
            if self._is_valid({name: self._get_value(name, candidate)}):
                accepted = candidate
            else:
                rejected = candidate
            if accepted == rejected:
                break
            candidate = (accepted + rejected) / 2
        return accepted


def build_region(space: SearchSpace, build_method: Callable[[Values], Method], task: Task) -> SearchRegion:
    """Return the declared region, or raise `InputError` if `build_method` rejects the values at its ends."""

    def is_valid(values: Values) -> bool:
        try:
            return not build_method(values).declines(task)
        except (InputError, ValueError, AssertionError):  # A plugin's `__post_init__` may raise any of these.
            return False

    types = typing.get_type_hints(type(build_method({})))
    region = SearchRegion(space, [name for name in types if types[name] is int], is_valid)
    for position in region.limits:
        build_method(region.get_values(position))
    return region
