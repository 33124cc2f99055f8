"""Executing a study, and storing its data, figure and provenance."""

import io
import json
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..execution.options import collect_overrides
from ..interface.settings import build_from_settings, get_setting_values
from ..interface.study import Study
from ..plugins.source import collect_sources
from ..records import FORMAT, provenance
from ..records.storage import compute_digest
from ..utils.compilation_cache import enable_compilation_cache
from ..utils.console import log_message
from ..utils.errors import make_unknown_name_error
from ..utils.filesystem import require_writable, slugify
from ..utils.formatting import Values
from ..utils.manifest import Manifest

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = (".csv", ".png", ".pdf", ".json")


class ConfiguredStudy(NamedTuple):
    name: str
    study: Study

    def get_path(self, output_directory: Path, suffix: str) -> Path:
        settings = get_setting_values(self.study).items()
        changed = (f"{name}-{value}" for name, value in settings if value != getattr(type(self.study), name))
        label = "-".join([self.name, *changed])
        if len(stem := slugify(label)) < len(label):
            stem += f"-{compute_digest(label)[:8]}"  # Truncated labels may be equal.
        return output_directory / "studies" / f"{stem}{suffix}"

    def get_manifest(self, output_directory: Path) -> Manifest:
        path = self.get_path(output_directory, ".sha256")
        return Manifest(path.with_name(f".{path.name}"))

    def list_file_names(self) -> list[str]:
        return [self.get_path(Path(), suffix).name for suffix in _SUFFIXES]

    def validate(self, output_directory: Path) -> None:
        """Raise `InputError` if the study's inputs are invalid, or it would overwrite a file of the user's."""
        self.study.inputs(output_directory)
        self.get_manifest(output_directory).require_replaceable(self.list_file_names())

    def format_provenance(self, output_directory: Path) -> str:
        """Return, as JSON, everything that determines the study's result."""
        module = type(self.study).__module__
        sources = collect_sources([(module, False)], module.partition(".")[0])
        identity = {
            "format": FORMAT,
            "study": self.name,
            "settings": get_setting_values(self.study),
            "code": {"engine": provenance.compute_engine_hash(), "study": sources.compute_hash()},
            "inputs": self.study.inputs(output_directory),
            "libraries": provenance.get_library_versions(sources.libraries),
            "device": provenance.get_device().model_dump(),
        }
        return json.dumps(identity, indent=1) + "\n"


def configure_study(name: str, overrides: Values) -> ConfiguredStudy:
    entry_points = metadata.entry_points(group="fsbench.studies")
    if name.lower() not in entry_points.names:
        raise make_unknown_name_error("study", name, entry_points.names)
    values = collect_overrides(overrides.items(), lambda key: key.lower().removeprefix("study."))
    study = build_from_settings(entry_points[name.lower()].load(), values, "study")
    return ConfiguredStudy(name.lower(), study)


def is_study_stored(configured: ConfiguredStudy, output_directory: Path) -> bool:
    path = configured.get_path(output_directory, ".json")
    is_complete = all(path.with_suffix(suffix).is_file() for suffix in _SUFFIXES)
    return is_complete and path.read_bytes() == configured.format_provenance(output_directory).encode()


def execute_study(configured: ConfiguredStudy, output_directory: Path) -> "pd.DataFrame":
    """Write the data as CSV, the figure as PNG and PDF, and the provenance as JSON. Return the summary."""
    configured.validate(output_directory)
    csv_path = configured.get_path(output_directory, ".csv")
    require_writable(csv_path.parent)
    enable_compilation_cache()
    data = configured.study.measure(output_directory)
    contents = {".csv": data.to_csv(index=False, float_format="%.6g").encode()}
    try:
        contents |= _draw_figure(configured.study, data)
        contents[".json"] = configured.format_provenance(output_directory).encode()
    finally:  # The data is stored even if drawing fails.
        files = {csv_path.with_suffix(suffix).name: content for suffix, content in contents.items()}
        configured.get_manifest(output_directory).write_files(files, configured.list_file_names())
    log_message(f"Wrote {csv_path}, with a figure as .png and .pdf")
    return configured.study.summarize(data)


def _draw_figure(study: Study, data: "pd.DataFrame") -> dict[str, bytes]:
    """Return the content of the figure's files, by suffix."""
    import seaborn as sns
    from matplotlib.figure import Figure

    png, pdf = io.BytesIO(), io.BytesIO()
    with sns.axes_style("whitegrid"), sns.color_palette("colorblind"):
        figure = Figure(figsize=(7.5, 3.8), layout="constrained")
        study.draw(data, figure)
        figure.savefig(png, format="png", dpi=130)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}
