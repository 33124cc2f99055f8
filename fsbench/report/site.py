"""Writing the leaderboard's pages, tables and figures to one directory."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..records.descriptions import Catalog, get_catalog_path, read_catalog
from ..records.schema import RunRecord
from ..records.storage import compute_digest
from ..utils.errors import InputError
from ..utils.filesystem import require_writable, slugify
from ..utils.garbage_collection import defer_full_collections
from ..utils.manifest import Manifest
from . import charts, overview, pages, tables
from .csv_export import render_csv
from .figures import draw_charts
from .focus import Focus
from .latex import render_latex
from .paper_tables import build_paper_tables, render_bibliography, render_paper_table
from .render import render_markdown
from .summary import ProtocolSummary, summarize_protocols
from .supersession import get_protocol_key
from .tables import Table

MANIFEST_NAME = ".fsbench-site.sha256"
#: If this exists when the site is written, the pages link to the manual.
MANUAL_INDEX = "manual/index.html"
_SUFFIXES = ("bib", "css", "csv", "js", "md", "tex")
_TOP_LEVEL_NAMES = ("index.html", "findings.html", *(f"leaderboard.{suffix}" for suffix in _SUFFIXES))
_DIRECTORIES = ("tasks", "methods", "tables", "figures")
_GENERATED_NAME_PATTERN = re.compile(
    r"\w+/(?P<stem>.+?)(\.html|(-other|-reported)?\.(csv|md|tex)|\.png|-(size|stages|cost|strength|setting-.+)\.(svg|pdf))"
)


@defer_full_collections()
def write_leaderboard(
    records: Iterable[RunRecord],
    output_directory: Path,
    catalog: Catalog | None = None,
    focus: Focus | None = None,
) -> None:
    """Write the site, and remove its outdated pages. Its bytes do not depend on the order of `records`.

    If a file that fsbench did not write would be replaced, raise `InputError` and change nothing.
    """
    if not (summaries := summarize_protocols(records, focus)):
        raise InputError("nothing to rank: at least one run record must have scored_on='test', and none has")
    has_manual = (output_directory / MANUAL_INDEX).is_file()
    # Render every file before writing any, so that a rendering error cannot leave a mix of old and new pages.
    files = {
        name: content.encode(errors="replace") if isinstance(content, str) else content
        for name, content in _render_files(
            summaries, catalog or read_catalog(), focus or Focus(), has_manual
        ).items()
    }
    Manifest(output_directory / MANIFEST_NAME).write_files(files, _list_generated_names(output_directory))


def require_site_writable(
    task_names: Iterable[str], method_names: Iterable[str], output_directory: Path
) -> None:
    """Raise `InputError` if any page or figure that a site of these tasks can have could not be written."""
    stems = set(map(_make_file_stem, method_names))
    for name in task_names:
        # A family's name has N for the training size, which may be any number in the task's name.
        families = (f"{name[: size.start()]}N{name[size.end() :]}" for size in re.finditer(r"\d+", name))
        stems |= set(map(_make_file_stem, (name, *families)))
    # The placeholders make the manifest check the subdirectories themselves.
    names = [*_TOP_LEVEL_NAMES, *(f"{directory}/*" for directory in _DIRECTORIES)]
    for name, stem in _list_generated_names(output_directory).items():
        if stems & {stem, re.sub(r"-[0-9a-f]{8}$", "", stem)} or stem.startswith(("overview-", "study-")):
            names.append(name)
    Manifest(output_directory / MANIFEST_NAME).require_replaceable(names)
    require_writable(output_directory)


def _render_files(
    summaries: list[ProtocolSummary], catalog: Catalog, focus: Focus, has_manual: bool
) -> dict[str, str | bytes]:
    stems = _assign_file_stems({summary: summary.task for summary in summaries})
    sections, families = overview.build_sections(summaries), charts.group_families(summaries)
    family_stems = _assign_file_stems({family[0]: str(family[0].family) for family in families})
    figure_specs = [(family, family_stems[family[0]], charts.build_size_chart(family)) for family in families]
    figure_specs += [([s], stems[s], chart) for s in summaries for chart in charts.build_task_charts(s)]
    built_in_names = [d.name for d in read_catalog().descriptions if d.kind == "method"]
    drawings = draw_charts([chart for _, _, chart in figure_specs], built_in_names, focus.highlighted)

    files: dict[str, str | bytes] = {"leaderboard.csv": render_csv(summaries)}
    figures = []
    for (chart_summaries, stem, chart), drawing in zip(figure_specs, drawings, strict=True):
        path = f"figures/{stem}-{chart.kind}"
        files |= {f"{path}.svg": drawing.svg, f"{path}.pdf": drawing.pdf}
        figures.append(pages.FigureFile(chart_summaries, chart, path, drawing.width, drawing.height))

    for name in re.findall(r"figures/study-([\w-]+\.png)", catalog.findings_html):
        files[f"figures/study-{name}"] = (get_catalog_path().parent / "studies" / name).read_bytes()

    runs = [run for summary in summaries for run in summary.runs]
    # Beside the whole published leaderboard, a built-in method gets a page even if it has no results.
    lists_all = any(run.is_published for run in runs) and focus == Focus(highlighted=focus.highlighted)
    method_stems = _assign_method_stems({run.method for run in runs} | set(built_in_names * lists_all))
    downloads = _render_downloads(sections, stems, catalog)
    all_tables = [table for group in downloads.values() for table in group.tables]
    files |= {name: text for group in downloads.values() for name, text in group.files.items()}
    files |= {"leaderboard.md": render_markdown(all_tables), "leaderboard.tex": render_latex(all_tables)}
    files["leaderboard.bib"] = render_bibliography({run.method for run in runs}, catalog)
    context = pages.SiteContext(sections, stems, method_stems, figures, downloads, catalog, has_manual)
    return files | pages.render_pages(context)


def _render_downloads(
    sections: list[overview.Section], stems: dict[ProtocolSummary, str], catalog: Catalog
) -> dict[object, pages.Downloads]:
    """Return the tables and files of each section, by its title, and then of each protocol."""

    def render_group(
        stem: str,
        summaries: list[ProtocolSummary],
        shown: list[Table | None],
        fragments: dict[str, Table | None],
    ) -> pages.Downloads:
        files = {
            f"tables/{stem}.csv": render_csv(summaries),
            f"tables/{stem}.md": render_markdown(filter(None, shown)),
        }
        for suffix, table in fragments.items():
            if table:
                files[f"tables/{stem}{suffix}.tex"] = render_paper_table(table, stem + suffix, catalog)
        return pages.Downloads(list(filter(None, shown)), files)

    downloads: dict[object, pages.Downloads] = {}
    for section in sections:
        stem = f"overview-{_make_file_stem(re.sub(r':? ', '-', section.title))}"
        scores, ranks = tables.build_overview_table(section), tables.build_aggregate_table(section)
        downloads[section.title] = render_group(
            stem, section.summaries, [scores, ranks], {"": scores, "-ranks": ranks}
        )
    for summary, stem in stems.items():
        reported = tables.build_reported_table(summary)
        fragments = dict(zip(("", "-other"), build_paper_tables(summary), strict=False)) | {
            "-reported": reported
        }
        downloads[summary] = render_group(
            stem, [summary], [*tables.build_published_tables(summary), reported], fragments
        )
    return downloads


def _list_generated_names(directory: Path) -> dict[str, str]:
    """Return the existing paths that have the form of a task's page or figure, each with its file stem."""
    names = (f"{part}/{path.name}" for part in _DIRECTORIES for path in (directory / part).glob("*"))
    return {name: match["stem"] for name in names if (match := _GENERATED_NAME_PATTERN.fullmatch(name))}


def _make_file_stem(name: str) -> str:
    return slugify(name)[:50].lower()


def _assign_method_stems(names: set[str]) -> dict[str, str]:
    """A name that is not a plain file name gets a hash, which keeps it apart from any other."""
    stems = {name: "+".join(map(_make_file_stem, name.split("+", 1))) for name in sorted(names)}
    return {
        name: stem if stem == name else f"{stem}-{compute_digest(name)[:8]}" for name, stem in stems.items()
    }


def _assign_file_stems(names: dict[ProtocolSummary, str]) -> dict[ProtocolSummary, str]:
    """A task's default protocol gets no hash suffix, so that its URL is stable when other results are added."""
    stems = {summary: _make_file_stem(name) for summary, name in names.items()}
    stem_counts = Counter(stem for summary, stem in stems.items() if not summary.changed_settings)
    for summary, stem in stems.items():
        if summary.changed_settings or stem_counts[stem] > 1:
            stems[summary] = f"{stem}-{compute_digest(get_protocol_key(summary.latest))[:8]}"
    return stems
