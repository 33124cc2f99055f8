"""Selecting and highlighting rows, LaTeX fragments, and the pages of methods."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from report.synthetic import MARKUP_TEXT, make_runs
from report.test_site import compile_latex, needs_latex, read_text

from fsbench.records import read_runs
from fsbench.records.descriptions import read_catalog
from fsbench.report.focus import Focus
from fsbench.report.latex import render_fragment
from fsbench.report.paper_tables import render_paper_table
from fsbench.report.site import write_leaderboard
from fsbench.report.tables import Table

PUBLISHED = Path(__file__).parents[2] / "leaderboard"
PLUGIN = f"""
from fsbench import LogRange, Method, setting
from dataclasses import dataclass

@dataclass(frozen=True)
class Mine(Method):
    {MARKUP_TEXT!r}
    radius: float = setting(0.1, search=LogRange(0.01, 1))
    display_name = full_name = equation = citation = {MARKUP_TEXT!r}

    def declines(self, task):
        return "it needs <one> stage" if task.continual else None

    def penalty(self, step):
        return self.radius * (step.logits**2).mean()
"""


def compile_in_one_column(site, directory):
    """Compile every fragment of `site` in a column of 3.25 inches, with the bibliography. Return the log."""
    inputs = "".join(f"{read_text(path)}\\clearpage\n" for path in sorted(site.glob("tables/*.tex")))
    preamble = r"\documentclass{article}\usepackage{booktabs}\setlength{\textwidth}{3.25in}\setlength{\textheight}{9in}"
    ending = r"\setlength{\hsize}{9in}\bibliographystyle{plain}\bibliography{leaderboard}\end{document}"
    (directory / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}{ending}")
    shutil.copy(site / "leaderboard.bib", directory)
    log = compile_latex("paper.tex", directory)
    bibtex = subprocess.run(["bibtex", "paper"], cwd=directory, capture_output=True, text=True)
    assert bibtex.returncode == 0 and "Warning" not in bibtex.stdout, bibtex.stdout
    compile_latex("paper.tex", directory)
    return log


@needs_latex
def test_every_published_fragment_fits_one_column_and_its_citations_resolve(tmp_path):
    log = compile_in_one_column(PUBLISHED, tmp_path)
    assert "Overfull" not in log and "Float too large" not in log
    fragment = read_text(PUBLISHED / "tables" / "split_mnist.tex")
    assert all(
        text in fragment for text in (r"\label{tab:split_mnist}", "S-FSVI & 99.48", r"\cite{zenke2017si}")
    )


def test_columns_that_do_not_fit_continue_below():
    fragment = render_fragment(Table("T", [{"Method": "a"} | {f"c{i}": f"{i}" * 14 for i in range(5)}]), "t")
    assert re.findall(r"(?m)^Method & (.*) ", fragment) == ["c0 & c1", "c2 & c3", "c4"]


def test_a_combination_has_the_display_names_and_citations_of_its_parts():
    fragment = render_paper_table(Table("T", [{"Method": "ntk+sam (x=1)"}]), "t", read_catalog())
    assert (
        r"NTK + SAM (x=1) \\" in fragment and r"NTK~\cite{chen2022ntk}, SAM~\cite{foret2021sam}" in fragment
    )


def test_a_selection_names_what_it_leaves_out_and_keeps_each_methods_colour(fsbench):
    result = fsbench("leaderboard --published --method NONE,ewc --task split_mnist --highlight si")
    assert result.exit_code == 0 and "Not shown, and not in the ranks: frcl" in result.stdout
    assert {path.stem for path in Path("site").glob("*/*.html")} == {"split_mnist", "none", "ewc", "si"}
    assert re.findall(r"@\w+\{(\w+)", read_text(Path("site/leaderboard.bib"))) == [
        "kirkpatrick2017ewc",
        "zenke2017si",
    ]
    fragment = read_text(Path("site/tables/split_mnist.tex"))
    assert r"\textbf{SI}" in fragment and "Not shown" in fragment
    assert 'id="row-si" class="highlighted"' in read_text(Path("site/tasks/split_mnist.html"))
    selected, complete = (
        set(re.findall(r"<use [^>]*fill: (#\w{6})", read_text(root / "figures" / "split_mnist-cost.svg")))
        for root in (Path("site"), PUBLISHED)
    )
    assert (len(selected), len(complete)) == (3, 10) and selected < complete
    fsbench("leaderboard --published --method ewk").assert_input_error("Did you mean 'ewc'")


def test_a_selection_does_not_bring_back_superseded_runs(tmp_path):
    def make_row(method, code, created):
        hashes = {"engine": "e", "method": "m", "task": code, "task_inputs": "i"}
        return make_runs(method, [0.5, 0.6], code=hashes, created=created)

    records = make_row("a", "old", "2026-01") + make_row("b", "new", "2026-02")
    with pytest.raises(ValueError, match="nothing to rank"):
        write_leaderboard(records, tmp_path, focus=Focus(methods=frozenset("a")))


def test_a_plugin_gets_a_page_from_its_docstring_as_text(fsbench, toys, tmp_path):
    Path("mine.py").write_text(PLUGIN, encoding="utf-8")
    options = f"{toys} --plugin mine.py --method mine --task blobs,rolled_blobs"
    assert [fsbench(line).exit_code for line in (f"tune {options} --trials 3", f"run {options}")] == [0, 0]
    Path("mine.py").unlink()
    assert fsbench("leaderboard results").exit_code == 0
    page, task_page = read_text(Path("site/methods/mine.html")), read_text(Path("site/tasks/blobs.html"))
    assert "<img" not in page and page.count("&lt;img src=x") >= 4 and "<math" not in page
    for text in (
        "0.01 to 1, logarithmic",
        "radius, log scale",
        "<code>rolled_blobs</code>: it needs &lt;one&gt; stage",
    ):
        assert text in page
    assert "Three Gaussian clusters" in task_page and "blobs-setting-radius.svg" in task_page
    (run,) = read_runs([Path("results")])
    loss_path = re.search(
        r'(?s)aria-label="Loss against step".*?class="(?:line|markers)" d="([^"]*)"', task_page
    )[1]
    assert len(re.findall("[ML]", loss_path)) == len(run.curves.step)
    if shutil.which("pdflatex"):
        compile_in_one_column(Path("site"), tmp_path)
