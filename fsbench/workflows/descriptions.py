"""Describing methods and tasks for the site, from their classes."""

import contextlib
import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

from ..execution.pairs import Decline, MethodTaskPair
from ..interface.method import Method
from ..interface.settings import Choice, LogRange
from ..interface.task import Task
from ..plugins.registry import Plugin
from ..records.descriptions import Description, SettingDescription, get_description_path
from ..records.storage import read_record, write_record
from ..utils.errors import InputError


def store_descriptions(pairs: list[MethodTaskPair], declines: list[Decline], output_directory: Path) -> None:
    """Describe what the built-in catalog cannot: the user's own plugins, and tasks that report on their data."""
    tasks = {pair.task_plugin.name: (pair.task_plugin, pair.task) for pair in pairs}
    descriptions = [
        describe_task(*entry)
        for entry in tasks.values()
        if not entry[0].code.is_builtin or entry[1].describe_data()
    ]
    methods = {part.name: part for pair in pairs for part in pair.method_plugin.parts or [pair.method_plugin]}
    for plugin in (plugin for plugin in methods.values() if not plugin.code.is_builtin):
        reasons = {decline.task: decline.reason for decline in declines if decline.method == plugin.name}
        # Earlier commands tried other tasks.
        with contextlib.suppress(InputError):
            earlier = read_record(get_description_path(output_directory, "method", plugin.name), Description)
            reasons = {
                task: reason for task, reason in earlier.declines.items() if task not in tasks
            } | reasons
        descriptions.append(describe_method(plugin, reasons))
    for description in descriptions:
        write_record(get_description_path(output_directory, description.kind, description.name), description)


def describe_method(plugin: Plugin, declines: dict[str, str]) -> Description:
    cls = plugin.cls
    names: dict[str, Any] = {
        name: str(vars(cls).get(name, "")) for name in ("display_name", "full_name", "equation")
    }
    return Description(
        kind="method",
        name=plugin.name,
        **names,
        paragraphs=_list_paragraphs(cls, Method) if plugin.code.is_builtin else _split_docstring(cls),
        citation=cls.citation,
        bibtex=_find_bibtex(plugin),
        settings={
            field.name: SettingDescription(
                default="" if field.default is dataclasses.MISSING else str(field.default),
                search=_format_axis(field.metadata.get("search")),
            )
            for field in dataclasses.fields(cls)
            if field.name != "learning_rate"
        },
        declines=declines,
    )


def describe_task(plugin: Plugin, task: Task | None) -> Description:
    """Without `task`, describe only what the class tells, for a family that needs data to be built."""
    facts = {}
    if task:
        outputs = f"{task.classes} classes" + " on each head" * task.multi_head
        facts["Target"] = "One real number" if task.is_regression else outputs
        if remarks := task.describe_data():
            facts["Inferred from the file"] = "; ".join(remarks)
    if files := plugin.cls.files:
        names = dict.fromkeys(files.archive or files.remote_paths.get(name, name) for name in files.checksums)
        facts["Download"] = (
            f"{', '.join(names)} from {files.mirrors[0]}, on first use or by: fsbench data fetch {files.name}"
        )
    paragraphs = (
        _list_paragraphs(plugin.cls, Task) if plugin.code.is_builtin else _split_docstring(plugin.cls)
    )
    return Description(kind="task", name=plugin.name, paragraphs=paragraphs, facts=facts)


def _split_docstring(cls: type) -> list[str]:
    text = inspect.cleandoc(vars(cls).get("__doc__") or "")
    # A dataclass without a docstring is given its signature as one.
    is_signature = text.startswith(f"{cls.__name__}(")
    return [
        " ".join(paragraph.split())
        for paragraph in text.split("\n\n")
        if paragraph.strip() and not is_signature
    ]


def _list_paragraphs(cls: type, base: type) -> list[str]:
    """Return the docstring of `cls`, then the details of its bases, whose summary lines describe other plugins."""
    inherited = (
        text for owner in cls.__mro__[1 : cls.__mro__.index(base)] for text in _split_docstring(owner)[1:]
    )
    return [*_split_docstring(cls), *inherited]


def _format_axis(axis: object) -> str:
    if isinstance(axis, Choice):
        return ", ".join(map(str, axis.options))
    scale = "logarithmic" if isinstance(axis, LogRange) else "linear"
    return "{low:g} to {high:g}, ".format(**vars(axis)) + scale if axis else ""


def _find_bibtex(plugin: Plugin) -> str:
    """Return the entry whose title is part of the citation, from references.bib beside the method's source file."""
    if (
        plugin.code.class_path
        or not (path := Path(inspect.getfile(plugin.cls)).with_name("references.bib")).is_file()
    ):
        return ""
    for entry in re.split(r"(?m)^(?=@)", path.read_text(encoding="utf-8-sig", errors="replace")):
        title = re.search(r'(?im)\btitle\s*=\s*[{"](.+)[}"]', entry)
        if title and re.sub("[{}]", "", title[1]).lower() in plugin.cls.citation.lower():
            return entry.strip()
    return ""
