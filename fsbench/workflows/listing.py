"""What `fsbench list` and `fsbench data` show."""

import dataclasses
import re
from collections import defaultdict
from typing import Any

from ..interface.data_files import DataFiles, get_data_directory
from ..plugins.registry import Plugin, Registry
from ..report.tables import Table
from ..utils.errors import InputError
from ..utils.formatting import format_values

#: Matches a named group up to the last `)` before the next named group, which includes nested groups.
_NAMED_GROUP = re.compile(r"\(\?P<(\w+)>(?:(?!\(\?P<).)*\)")


def build_listing(registry: Registry) -> dict[str, list[Any]]:
    methods = [
        _describe_plugin(p) | {"citation": p.cls.citation, "needs_stage": p.cls.needs_stage}
        for p in registry.load_all("method")
    ]
    tasks = [
        _describe_plugin(p)
        | {"stages": p.cls.stages, "multi_head": p.cls.multi_head, "data": getattr(p.cls.files, "name", None)}
        for p in registry.load_all("task")
    ]
    patterns = [family.cls.pattern for family in registry.load_families()]
    families = [_NAMED_GROUP.sub(lambda group: group[1].upper(), pattern) for pattern in patterns]
    return {"methods": methods, "tasks": tasks, "families": families, "problems": registry.load_errors}


def build_listing_tables(listing: dict[str, list[Any]]) -> list[Table]:
    def build_row(heading: str, entry: dict[str, Any]) -> dict[str, str]:
        return {
            heading: entry["name"],
            "What it is": entry["summary"],
            "Settings": format_values(entry["settings"]),
        }

    methods = [build_row("Method", entry) for entry in listing["methods"]]
    tasks = [build_row("Task", entry) | {"Download": entry["data"] or "none"} for entry in listing["tasks"]]
    note = "These are the untuned defaults, and a task may replace some. `fsbench run` says what it uses."
    families = f"Any task of these forms works too: {', '.join(listing['families'])}."
    return [Table("Methods", methods, [note]), Table("Tasks", tasks, [families])]


def select_data_sets(registry: Registry, names: list[str]) -> dict[DataFiles, list[str]]:
    """The data sets that `names` (data sets or tasks; none means all) refer to, each with its tasks."""
    task_names: dict[DataFiles, list[str]] = defaultdict(list)
    for plugin in registry.load_all("task"):
        if plugin.cls.files:
            task_names[plugin.cls.files].append(plugin.name)
    by_name = {files.name: files for files in task_names}
    requested_names = [part.strip().lower() for name in names for part in name.split(",")]
    if not requested_names or "all" in requested_names:
        return task_names
    selected = [
        by_name.get(name) or registry.load("task", name, other_names=by_name).cls.files
        for name in requested_names
    ]
    if not any(selected):
        raise InputError(f"{', '.join(requested_names)} needs no download")
    return {files: task_names[files] for files in selected if files}


def build_data_table(selected: dict[DataFiles, list[str]]) -> Table:
    """Each file's state. The table's notes are the errors of the corrupt ones."""
    rows, errors = [], []
    for files, tasks in selected.items():
        for index, name in enumerate(files.checksums):
            state = "missing"
            if files.locate(name):
                try:
                    state = files.verify(name)
                except InputError as error:
                    state = "corrupt"
                    errors.append(str(error))
            task_list = "" if index else ", ".join(tasks)
            rows.append({"File": f"{files.name}/{name}", "State": state, "Tasks": task_list})
    return Table(f"Data in {get_data_directory()}", rows, errors)


def _describe_plugin(plugin: Plugin) -> dict[str, Any]:
    fields = (f for f in dataclasses.fields(plugin.cls) if f.name not in plugin.name_settings)
    defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in fields}
    defaults |= plugin.cls.defaults(plugin.name_settings) if plugin.name_settings else {}
    return {
        "name": plugin.name,
        "version": plugin.cls.version,
        "summary": plugin.summary,
        "settings": defaults,
    }
