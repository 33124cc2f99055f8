"""From a selection to stored rows, and from each row to the request that runs it again."""

from collections.abc import Iterable
from typing import NamedTuple

from ..execution.options import Selection
from ..interface.settings import get_setting_names
from ..plugins.registry import Kind, Registry, get_class_name
from ..records.schema import RunRecord
from ..report.focus import resolve_stored_names
from ..report.statistics import Row, protocols
from ..utils.errors import InputError, make_unknown_name_error
from ..utils.formatting import prefix_names


class StoredRow(NamedTuple):
    row: Row
    #: The row's method, task and settings, with the user's plugins and overrides.
    selection: Selection


def get_reproducible_runs(row: Row) -> list[RunRecord]:
    """Return the runs that finished or diverged. A crash is not a result."""
    return [run for run in row.runs if run.status != "failed"]


def select_stored_rows(records: Iterable[RunRecord], selection: Selection) -> list[StoredRow]:
    """Return the rows of the selected methods on the selected tasks.

    An override applies to every selected method or task that has a setting of that name.
    """
    rows = [row for table in protocols(records) for row in table if get_reproducible_runs(row)]
    registry = Registry(selection.plugins)
    given_names = _resolve_task_names(registry, selection.tasks)
    rows = _filter_rows(_filter_rows(rows, "task", given_names), "method", selection.methods)
    method_classes = {registry.add_class("method", c): c for c in selection.methods if isinstance(c, type)}
    task_classes = {registry.add_class("task", c): c for c in selection.tasks if isinstance(c, type)}
    setting_names = [_list_setting_names(registry, row.latest) for row in rows]
    known_names = {name.lower() for names in setting_names for name in names}
    for name in selection.overrides:
        if name.lower() not in known_names:
            raise make_unknown_name_error("setting", name, known_names)
    overrides = {name.lower(): value for name, value in selection.overrides.items()}

    def build_selection(run: RunRecord, names: list[str]) -> Selection:
        stored = prefix_names(run.settings.method, "method.") | prefix_names(run.protocol.changed, "task.")
        # A setting that the plugin no longer has is dropped. The comparison shows whether it mattered.
        settings = {name: stored[name] for name in names if name in stored}
        settings |= {name: overrides[name.lower()] for name in names if name.lower() in overrides}
        # A combination can name a class only if that is selected too. The row's own method comes last.
        methods = [
            *(method_classes[name] for name in run.method.split("+") if name in method_classes),
            run.method,
        ]
        plugins = {
            "methods": methods,
            "tasks": task_classes.get(run.task) or given_names.get(run.task, run.task),
        }
        return Selection.build(selection.model_dump() | plugins | {"settings": settings})

    return [
        StoredRow(row, build_selection(row.latest, names))
        for row, names in zip(rows, setting_names, strict=True)
    ]


def list_names(kind: Kind, items: Iterable[str | type]) -> list[str]:
    """Return the names in `items`, each of which is a class, a comma-separated list or `all`."""
    lists = (item if isinstance(item, str) else get_class_name(kind, item) for item in items)
    return [name for listed in lists for part in listed.split(",") if (name := part.strip())]


def _resolve_task_names(registry: Registry, items: Iterable[str | type]) -> dict[str, str]:
    """Return each name as given, by the name in its records. They differ in a location's directory."""
    given_names = {}
    for name in list_names("task", items):
        try:
            given_names[registry.load("task", name).name] = name
        except InputError:
            given_names[name] = name
    return given_names


def _filter_rows(rows: list[Row], kind: Kind, items: Iterable[str | type]) -> list[Row]:
    if not rows:
        raise InputError("no stored run on test data has finished or diverged")
    names = resolve_stored_names(
        kind, list_names(kind, items) or [""], {getattr(row.latest, kind) for row in rows}
    )
    return [row for row in rows if getattr(row.latest, kind) in names]


def _list_setting_names(registry: Registry, run: RunRecord) -> list[str]:
    classes = {"method": registry.load("method", run.method).cls, "task": registry.load("task", run.task).cls}
    return [f"{kind}.{name}" for kind, cls in classes.items() for name in get_setting_names(cls)]
