"""`python -m fsbench.workflows.catalog docs/findings.md` writes `catalog.json` beside the published runs.

It holds what the site needs from the built-in plugins and from the findings. It requires the `docs` extra.
"""

import re
import sys
from pathlib import Path

from ..execution.pairs import find_decline_reason
from ..plugins.registry import Registry, build_method, build_task
from ..records.descriptions import Catalog, get_catalog_path
from ..records.storage import write_record
from ..utils.errors import import_extra
from .descriptions import describe_method, describe_task


def build_catalog(findings_path: Path) -> Catalog:
    registry = Registry()
    task_plugins = [plugin for plugin in registry.load_all("task") if plugin.code.is_builtin]
    tasks = {plugin.name: build_task(plugin, {}) for plugin in task_plugins}
    descriptions = [
        describe_task(plugin, tasks[plugin.name]) for plugin in task_plugins if not plugin.name_settings
    ]
    for family in (family for family in registry.load_families() if family.code.is_builtin):
        member = tasks[family.cls.listed[0]] if family.cls.listed else None
        descriptions.append(describe_task(family, member).model_copy(update={"pattern": family.cls.pattern}))
    # Methods inspect a model through `example_data`, which needs no download if the task defines a stand-in.
    inspectable = {
        name: task
        for name, task in tasks.items()
        if task.bundled or "example_data" in _list_overrides(type(task))
    }
    methods = []
    for plugin in (plugin for plugin in registry.load_all("method") if plugin.code.is_builtin):
        reasons = {
            name: find_decline_reason(build_method(plugin, task, {}), task)
            for name, task in inspectable.items()
        }
        methods.append(describe_method(plugin, {name: reason for name, reason in reasons.items() if reason}))
    convert = import_extra("latex2mathml.converter", "docs").convert
    return Catalog(
        descriptions=methods + descriptions,
        equations={m.equation: convert(m.equation, display="block") for m in methods if m.equation},
        findings_html=_render_findings(findings_path.read_text(encoding="utf-8")),
    )


def _list_overrides(cls: type) -> set[str]:
    return {
        name for owner in cls.__mro__ if not owner.__module__.startswith("fsbench.") for name in vars(owner)
    }


def _render_findings(text: str) -> str:
    """Convert the page's Markdown, with its links made relative to the site's root."""
    text = re.sub(r"\]\(([\w-]+)\.md", r"](manual/\1.html", text)
    text = text.replace("../leaderboard/leaderboard.md", "index.html").replace(
        "../leaderboard/studies/", "figures/study-"
    )
    html = import_extra("markdown", "docs").markdown(text, extensions=["tables", "fenced_code", "toc"])
    region = '<div class="scroll" tabindex="0" role="region" aria-label="Table"><table>'
    return html.replace("<table>", region).replace("</table>", "</table></div>")


if __name__ == "__main__":
    write_record(get_catalog_path(), build_catalog(Path(sys.argv[1])))
