"""Reading a suite: a TOML file that names methods, tasks, seeds and a tuning budget."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, StrictBool

from ..execution.options import (
    DEFAULT_TRIAL_COUNT,
    Names,
    Options,
    Paths,
    Selection,
    collect_overrides,
    parse_overrides,
    split_commas,
)
from ..execution.pairs import resolve_overrides
from ..plugins.registry import Registry
from ..records.schema import SelectionRule
from ..utils.errors import InputError, make_unknown_name_error
from ..utils.formatting import Values

_SHIPPED_DIRECTORY = Path(__file__).parent / "suites"
_GROUP_KEYS = {"methods", "tasks", "seeds", "trials", "select", "set"}


class Group(Selection):
    #: 0 disables tuning.
    trial_count: int = Field(DEFAULT_TRIAL_COUNT, alias="trials", strict=True, ge=0, le=1000)
    rule: SelectionRule | None = Field(None, alias="select")


class _TopLevel(Options):
    """The keys that a group cannot have."""

    plugins: Paths = ()
    published: StrictBool = False
    studies: Names = ()
    group: list[dict[str, Any]] = Field([{}], min_length=1)


class Suite(NamedTuple):
    groups: list[Group]
    #: Whether the leaderboard includes the published records.
    published: bool
    #: Each study's name and settings.
    studies: list[tuple[str, Values]]


def read_suite(name: str) -> Suite:
    """Read the suite in the file `name`, or else the shipped one of that name."""
    shipped = {path.stem: path for path in _SHIPPED_DIRECTORY.glob("*.toml")}
    path = Path(name) if Path(name).is_file() else shipped.get(name.lower())
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped suite ({', '.join(sorted(shipped))})")
    try:
        return _build_suite(tomllib.loads(text := path.read_text(encoding="utf-8-sig")), path.parent)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        hint = "; replace the file's no-break spaces (U+00A0) with spaces" * ("\xa0" in text)
        raise InputError(f"{path}: {error}{hint}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def select_tasks(suite: Suite, task_names: list[str]) -> Suite:
    """Return the part of `suite` that is on these tasks, without its studies."""
    registry = Registry(suite.groups[0].plugins)
    # A plugin's name does not always load it again: that of `file:PATH` lacks the directory.
    given_names = filter(None, split_commas(task_names))
    selected = {registry.load("task", name).name: name for name in given_names}
    names_by_group = [[plugin.name for plugin in registry.select("task", g.tasks)] for g in suite.groups]
    available = {name for names in names_by_group for name in names}
    for name in selected:
        if name not in available:
            raise make_unknown_name_error("task of the suite", name, available)
    groups = [
        group.model_copy(update={"tasks": tasks})
        for group, names in zip(suite.groups, names_by_group, strict=True)
        if (tasks := tuple(selected[name] for name in names if name in selected))
    ]
    return Suite(groups, suite.published, [])


def _build_suite(table: Values, directory: Path) -> Suite:
    table = _normalize_keys(table, _GROUP_KEYS | set(_TopLevel.model_fields))
    top_table = {key: table.pop(key) for key in _TopLevel.model_fields if key in table}
    top = _TopLevel.build(top_table, {"group": "[[group]]"})
    shared_overrides, groups = _flatten_overrides(table.pop("set", {})), []
    for group in (_normalize_keys(group, _GROUP_KEYS) for group in top.group):
        overrides = _flatten_overrides(group.pop("set", {}))
        derived = {"settings": overrides, "plugins": [directory / path for path in top.plugins]}
        keywords = {"seeds": 5} | table | group | derived
        overrides = _merge_overrides(shared_overrides, Group.build(keywords, {"settings": "set"}))
        groups.append(Group.build(keywords | {"settings": overrides}, {"settings": "set"}))
    studies = [(words[0], parse_overrides(words[1:])) for line in top.studies if (words := line.split())]
    return Suite(groups, top.published, studies)


def _merge_overrides(shared_overrides: Values, group: Group) -> Values:
    """Return the outer settings, overridden by those of `group` in any letter case."""
    merged = shared_overrides | group.overrides
    if len({name.lower() for name in merged}) == len(merged):
        return merged
    # The plugins resolve the names, since one may declare two settings that differ only in letter case.
    registry = Registry(group.plugins)
    plugins = {
        "method": registry.select("method", group.methods),
        "task": registry.select("task", group.tasks),
    }
    return resolve_overrides(plugins, shared_overrides) | resolve_overrides(plugins, group.overrides)


def _normalize_keys(table: Values, known_keys: set[str]) -> Values:
    normalized = {key.lower(): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise InputError(f"keys must differ in more than letter case, got {', '.join(table)}")
    for key in normalized.keys() - known_keys:
        raise make_unknown_name_error("key", key, known_keys)
    return normalized


def _flatten_overrides(table: Any, prefix: str = "") -> Values:
    """TOML parses `task.epochs = 5` as nested tables, and `"task.epochs" = 5` as one key."""
    if not isinstance(table, dict):
        raise InputError(f"set must be a table, as in set = {{ task.epochs = 5 }}, got {table!r}")
    items: list[tuple[str, Any]] = []
    for key, value in table.items():
        name = prefix + key
        items += _flatten_overrides(value, f"{name}.").items() if isinstance(value, dict) else [(name, value)]
    return collect_overrides(items)
