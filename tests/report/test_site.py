"""The files that `write_leaderboard` writes."""

import csv
import html
import re
import shutil
import subprocess
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from report.synthetic import MARKUP_TEXT, make_run, make_runs

from fsbench.report.latex import escape_latex, render_latex
from fsbench.report.metric_formats import sanitize_text
from fsbench.report.site import MANIFEST_NAME, write_leaderboard
from fsbench.report.tables import Table
from fsbench.utils.errors import InputError

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")


def read_files(directory):
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def read_text(path):
    return path.read_text(encoding="utf-8")


def read_csv_rows(site):
    with (site / "leaderboard.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def compile_latex(source, directory):
    """Compile `source`, assert that pdflatex succeeds, and return its log."""
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", source]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    return result.stdout


def test_link_targets_equal_the_written_files(site):
    assert [path.name for path in site.parent.iterdir()] == ["site"]
    link_targets = {(site / MANIFEST_NAME).resolve()}
    for page in site.rglob("*.html"):
        links = set(re.findall(r'(?:href|src)="([^"]*)"', read_text(page))) - {"data:,"}
        for path, _, anchor in (unquote(link).partition("#") for link in links):
            link_targets.add(target := (page.parent / path if path else page).resolve())
            assert not anchor or f'id="{anchor}"' in read_text(target), (page, path, anchor)
    assert link_targets == {path.resolve() for path in site.rglob("*") if path.is_file()}


def test_each_figure_kind_is_written_as_svg_and_pdf(site):
    for name in ("d_n-size", "split_mnist-stages", "split_mnist-cost", "split_mnist-strength"):
        pdf = (site / "figures" / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    svg_texts = set(ElementTree.parse(site / "figures" / "split_mnist-strength.svg").getroot().itertext())
    assert {"Accuracy % (validation)", "ntk"} <= svg_texts and "ewc" not in svg_texts


def test_output_is_deterministic_and_preserves_existing_files(site, site_records, tmp_path):
    user_files = {"runs/a.json": b"{}", "figures/mine.pdf": b"mine", "tasks/notes.html": b"mine"}
    for name, content in user_files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    write_leaderboard(site_records[::-1] * 2, tmp_path)
    assert read_files(tmp_path) == read_files(site) | user_files


def test_warnings_accompany_scores_in_every_format(site):
    (page,), (figure,) = site.glob("tasks/scop_astral*"), site.glob("figures/scop_astral*.svg")
    excerpts = [
        read_text(page),
        read_text(figure),
        str([row for row in read_csv_rows(site) if row["task"] == "scop_astral"]),
    ]
    for name, separator in (
        ("index.html", "<h2>"),
        ("leaderboard.md", "## "),
        ("leaderboard.tex", "\\caption"),
    ):
        text = re.sub(r'data-content="[^"]*"', "", read_text(site / name))
        excerpts += [part for part in text.split(separator) if "0.550" in part]
    assert len(excerpts) == 3 + 1 + 3 + 3
    excerpts += map(read_text, [*site.glob("tables/scop_astral*"), site / "methods" / "ntk.html"])
    for excerpt in excerpts:
        assert all(
            phrase in excerpt for phrase in ("Stand-in data.", "task.fasta=astral.fa", "task.epochs=3")
        )


def test_csv_contains_unscaled_numbers(site):
    rows = {row["method"]: row for row in read_csv_rows(site) if row["task"] == "split_mnist"}
    expected = {"mean": 0.91, "half_width": 0.04968275, "n": 3, "difference": 0.1, "time_ratio": 12}
    expected |= {"difference_half_width": 0.02484138, "nll.mean": 0.09, "rank_best": 1, "reported": 0.993}
    assert {name: float(rows["ntk"][name]) for name in expected} == pytest.approx(expected)
    assert float(rows["ewc"]["difference"]) == pytest.approx(-0.29 / 3)
    assert [rows["vcl"][name] for name in ("n", "diverged", "rank_best")] == ["2", "1", ""]
    assert [rows["mine"][name] for name in ("missing", "time_ratio", "reported")] == ["1", "", ""]


def test_names_are_escaped_in_csv(site):
    (row,) = (row for row in read_csv_rows(site) if row["method"] == f"'{MARKUP_TEXT}")
    assert not any(value.startswith(("=", "+", "-", "@")) for value in row.values())


def test_names_are_escaped_in_markdown(site):
    rendered = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(read_text(site / "leaderboard.md"))
    )
    tags = {"h1", "h2", "p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", rendered)) == tags
    assert sanitize_text(MARKUP_TEXT) in map(html.unescape, re.findall("<td>(.*)</td>", rendered))
    assert "<td><strong>91.00 ± 4.97</strong></td>" in rendered


def test_names_are_escaped_in_figures(site):
    svg_texts = [
        text for path in site.glob("figures/*.svg") for text in ElementTree.parse(path).getroot().itertext()
    ]
    assert any(
        line.startswith("=1+1 <img src=x onerror=alert(1)> *a* [b](c) | `d` $e^{$") for line in svg_texts
    )


def test_latex_special_characters_are_escaped():
    assert escape_latex("a_b 5% -0.5 ± 1 x--y é λ 核") == (
        r"a\_b 5\% $-$0.5 $\pm$ 1 x-{}-y \'{e} $\lambda$ {[}U+6838{]}"
    )


@needs_latex
def test_latex_compiles(site, tmp_path):
    assert "Overfull" not in compile_latex(site / "leaderboard.tex", tmp_path)
    assert r"& \textbf{91.00 $\pm$ 4.97} & 3 & +10.00 $\pm$ 2.48 &" in read_text(site / "leaderboard.tex")


@needs_latex
def test_latex_compiles_with_many_tables_and_any_character(tmp_path):
    characters = sanitize_text(
        "".join(map(chr, [*range(32, 0x250), *range(0x370, 0x400), *range(0x2010, 0x2030)]))
    )
    tables = [Table("A", [{"Method": "a"}] * 20)] * 80
    (tmp_path / "all.tex").write_text(
        render_latex([Table("B", [{"Method": "b"}], [characters]), *tables]), "ascii"
    )
    compile_latex("all.tex", tmp_path)


def test_tasks_with_equal_slugs_get_separate_pages(tmp_path):
    names = ("tfds:a", "tfds_a", "TFDS_A", "b")
    diverged = [run for name in names for run in make_runs("none", [None], task=name)]
    write_leaderboard([*diverged, make_run(task="b", score=None, changed={"epochs": 1})], tmp_path)
    pages = {path.name.lower() for path in tmp_path.glob("tasks/*")}
    assert len(pages) == 5 and "b.html" in pages


def test_validation_only_records_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="nothing to rank"):
        write_leaderboard([make_run(scored_on="validation")], tmp_path / "site")
    assert not list(tmp_path.iterdir())
