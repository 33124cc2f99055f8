"""What the site says about a method or a task. Reports read these files, and never load a plugin."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ..utils.filesystem import slugify
from .discovery import get_published_directory
from .schema import FORMAT, Model
from .storage import compute_digest, read_record

Kind = Literal["method", "task"]


class SettingDescription(Model):
    default: str
    #: The range in which a search starts, or "".
    search: str


class Description(Model):
    """All of it is plain text."""

    format: int = FORMAT
    kind: Kind
    name: str
    #: For a family of tasks, the regular expression of their names.
    pattern: str = ""
    display_name: str = ""
    full_name: str = ""
    paragraphs: list[str] = []
    #: In LaTeX.
    equation: str = ""
    citation: str = ""
    bibtex: str = ""
    settings: dict[str, SettingDescription] = {}
    #: For a method, why it declines a task, by the task's name.
    declines: dict[str, str] = {}
    #: For a task, its data, network and training, by topic.
    facts: dict[str, str] = {}


class Catalog(Model):
    """The built-in plugins and the findings. Only this file, which ships with fsbench, supplies markup to pages."""

    format: int = FORMAT
    descriptions: list[Description] = []
    #: The MathML of each built-in method's equation, by its LaTeX.
    equations: dict[str, str] = {}
    findings_html: str = ""

    def get_description(self, kind: Kind, name: str) -> Description:
        """Return the plugin's own description, else its family's, else one that is made of its parts'."""
        candidates = [description for description in self.descriptions if description.kind == kind]
        matches = [d for d in candidates if d.name == name]
        if matches := matches or [d for d in candidates if d.pattern and re.fullmatch(d.pattern, name)]:
            return matches[-1]
        if kind == "task" or len(part_names := name.split("+")) != 2:
            return Description(kind=kind, name=name)
        first, second = (self.get_description(kind, part) for part in part_names)
        return Description(
            kind=kind,
            name=name,
            display_name=" + ".join(part.display_name or part.name for part in (first, second)),
            paragraphs=[
                f"{first.name} and {second.name} at once, tuned together.",
                *first.paragraphs,
                *second.paragraphs,
            ],
            citation="; ".join(filter(None, (first.citation, second.citation))),
            declines=first.declines | second.declines,
        )


def get_catalog_path() -> Path:
    return get_published_directory().with_name("catalog.json")


def get_description_path(output_directory: Path, kind: Kind, name: str) -> Path:
    return output_directory / "descriptions" / f"{kind}-{slugify(name)}-{compute_digest(name)[:8]}.json"


def read_catalog(output_directories: Iterable[Path] = ()) -> Catalog:
    """Return the built-in catalog, with the descriptions that `run` stored in `output_directories`."""
    catalog = read_record(get_catalog_path(), Catalog)
    paths = (
        path for root in output_directories for path in sorted((root / "descriptions").glob("[!.]*.json"))
    )
    # A pattern from a result directory is never evaluated.
    own = [read_record(path, Description).model_copy(update={"pattern": ""}) for path in paths]
    return catalog.model_copy(update={"descriptions": catalog.descriptions + own})
