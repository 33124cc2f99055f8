"""The published pages, and the tables in the manual, match the published records."""

import functools
import re
import zlib
from pathlib import Path
from statistics import fmean, median

import pytest

from fsbench import records
from fsbench.execution.options import DEFAULT_TRIAL_COUNT, Selection
from fsbench.execution.pairs import build_pairs
from fsbench.execution.settings_resolution import resolve_settings
from fsbench.interface.data_files import get_data_directory
from fsbench.interface.settings import get_setting_values
from fsbench.plugins.registry import Registry
from fsbench.records.descriptions import read_catalog
from fsbench.report.metric_formats import get_format
from fsbench.report.reported import get_reported_columns
from fsbench.report.site import MANIFEST_NAME, write_leaderboard
from fsbench.report.statistics import paired_difference, protocols
from fsbench.tuning.tuner import count_trials
from fsbench.workflows.catalog import build_catalog

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "leaderboard"


@functools.cache
def read_published_runs():
    return records.read_runs([PUBLISHED])


@functools.cache
def get_rows():
    return {
        (row.latest.task, row.latest.method): row
        for table in protocols(read_published_runs())
        for row in table
    }


def test_the_pages_match_the_records(tmp_path):
    write_leaderboard(read_published_runs(), tmp_path)
    generated_paths = {path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")}
    assert generated_paths >= {
        path.relative_to(PUBLISHED)
        for part in ("tasks", "methods", "tables", "figures")
        for path in (PUBLISHED / part).iterdir()
    }
    # A figure's bytes and size depend on the release of Matplotlib.
    size_pattern = re.compile(r'(width|height)="[\d.]+"')
    for path in generated_paths:
        assert (PUBLISHED / path).exists()
        if path.parts[0] not in ("figures", MANIFEST_NAME):
            stored, rebuilt = (
                size_pattern.sub("", (f / path).read_text(encoding="utf-8")) for f in (PUBLISHED, tmp_path)
            )
            assert stored == rebuilt, (
                f"{path} is outdated: run `fsbench leaderboard leaderboard --out leaderboard`"
            )


def test_every_record_is_in_a_row():
    assert sum(len(row.runs) for row in get_rows().values()) == len(read_published_runs())


def get_location_overrides(run):
    """Return the task settings that locate a run's data files, each in a subdirectory of FSBENCH_DATA."""
    overrides = {}
    for setting, name in run.locations.items():
        paths = sorted(get_data_directory().glob(f"*/{name}"))
        if not paths:
            pytest.skip(f"needs {name} in a subdirectory of FSBENCH_DATA")
        overrides[f"task.{setting}"] = paths[0]
    return overrides


@pytest.mark.parametrize("task", sorted(directory.name for directory in (PUBLISHED / "runs").iterdir()))
def test_every_row_ran_the_winner_of_the_shipped_search(task, tmp_path):
    latest = {method: row.latest for (row_task, method), row in get_rows().items() if row_task == task}
    selection = Selection(methods=list(latest), tasks=task, settings=get_location_overrides(latest["none"]))
    pairs, _ = build_pairs(Registry(), selection)
    assert len(pairs) == len(latest)
    for pair in pairs:
        run, resolved = latest[pair.method_plugin.name], resolve_settings(pair, tmp_path)
        assert run.settings_source == resolved.source == "shipped tuning"
        assert run.settings.method == get_setting_values(resolved.method)
        assert run.tuning.model_dump().items() <= resolved.tuning.model_dump().items()
        assert run.tuning.trials == 12 or resolved.budget == (count_trials(pair, DEFAULT_TRIAL_COUNT), 1)
        assert run.method_version == pair.method_plugin.cls.version


def test_the_catalog_matches_the_plugins_and_the_findings():
    stored, rebuilt = read_catalog(), build_catalog(ROOT / "docs" / "findings.md")
    # The MathML depends on the release of its converter.
    assert stored.equations.keys() == rebuilt.equations.keys()
    assert stored.model_dump(exclude={"equations"}) == rebuilt.model_dump(exclude={"equations"}), (
        "run `python -m fsbench.workflows.catalog docs/findings.md`"
    )
    for method in (description for description in stored.descriptions if description.kind == "method"):
        assert method.display_name and method.full_name and method.equation, method.name
        assert bool(method.bibtex) == bool(method.citation), method.name


def test_the_findings_give_the_differences_from_the_reported_figures():
    text, tasks = (
        (ROOT / "docs" / "findings.md").read_text(encoding="utf-8"),
        ("split_mnist", "permuted_mnist"),
    )
    for method in get_reported_columns(tasks[0])[0].values:
        reported = (float(get_reported_columns(task)[0].values[method].split()[0]) for task in tasks)
        measured = (100 * fmean(get_rows()[task, method].get_values("accuracy")) for task in tasks)
        cells = (
            f"{ours:.2f} − {theirs} = {ours - theirs:+.2f}"
            for ours, theirs in zip(measured, reported, strict=True)
        )
        assert f"| `{method}` | {' | '.join(cells)} |" in text


def test_the_records_and_tunings_leave_the_wheel_under_10_mb():
    paths = [*(PUBLISHED / "runs").rglob("*.json"), *(ROOT / "methods" / "tuned").rglob("*.json")]
    # A wheel deflates each file and lists its name three times. The rest of it takes under 1 MB.
    assert sum(len(zlib.compress(path.read_bytes())) + 400 for path in paths) < 9e6


def test_no_row_hides_a_collapsed_seed():
    for (task, method), row in get_rows().items():
        assert row.is_complete, (task, method)
        if (metric := row.latest.protocol.metric) == "rmse":
            assert max(row.get_values(metric)) < 2 * median(row.get_values(metric)), (task, method)
        elif metric == "accuracy":
            assert min(row.get_values(metric)) > 0.75 * median(row.get_values(metric)), (task, method)


def format_cell(task, label):
    """Return a table's cell for a label such as `ntk` or, for a paired difference, `ntk` − `map`."""
    named_rows = [get_rows().get((task, method)) for method in re.findall(r"`([\w+]+)`", label)]
    if None in named_rows:
        return ""
    metric = named_rows[0].latest.protocol.metric
    if len(named_rows) == 1:
        return get_format(metric).format_sample(named_rows[0].get_values(metric))
    return get_format(metric).format_interval(*paired_difference(*named_rows, metric)[:2], sign="+")


@pytest.mark.parametrize(
    ("page", "heading"),
    [("README.md", "Method"), ("docs/findings.md", "Difference"), ("docs/replication.md", "Method")],
)
def test_the_manual_quotes_the_records(page, heading):
    tables = re.findall(
        rf"^\| {heading} \| `.*\n(?:\|.*\n)+", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE
    )
    assert tables
    for table in tables:
        (_, *tasks), _, *lines = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for label, *cells in lines:
            assert cells == [format_cell(task.strip("`"), label) for task in tasks], label
