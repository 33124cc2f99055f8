"""The examples in the manual work.

A page's blocks run in order in an empty directory. A block whose first line is `# NAME.py` or `# NAME.toml` is saved
under that name, a `python` block is executed, and each `$ fsbench` line of a `console` block is run. Commands in
`sh` blocks need a download, a cluster or hours, so only their options and names are checked.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
import typer.main

import fsbench as api
from fsbench import cli
from fsbench.plugins.registry import Registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def parse_commands(text):
    lines = re.findall(r"(?:^|\$ |/|^\w+=\S+ )fsbench (.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, fsbench):
    namespace = {}
    for language, text in list_code_blocks(page):
        if file := re.match(r"# (\w+\.(?:py|toml))\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "console":
            for arguments in parse_commands(text):
                result = fsbench("", *arguments)
                assert result.exit_code == 0, (arguments, result)
        elif language == "sh":
            for name, *arguments in parse_commands(text):
                options = typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params
                for kind in ("method", "task"):
                    if options.get(f"{kind}s") and not options.get("plugins"):
                        assert Registry().select(kind, options[f"{kind}s"])


def test_the_tutorials_summary_shows_a_diverged_seed(monkeypatch, capsys):
    runs = pd.DataFrame({"method": ["none"] * 2 + ["smoothing"] * 2, "accuracy": [0.5, 0.7, 0.9, None]})
    monkeypatch.setattr("fsbench.run", lambda *arguments, **options: runs)
    exec(list_code_blocks(ROOT / "docs" / "tutorial.md")[-1][1], {})
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["none", "2", "2", "0.6"], ["smoothing", "2", "1", "NaN"]]


@pytest.mark.slow
def test_the_readmes_first_command_compares_methods_without_a_download(fsbench, monkeypatch):
    monkeypatch.setenv("FSBENCH_DATA", "empty")
    result = fsbench("", *parse_commands(list_code_blocks(PAGES[0])[0][1])[0])
    assert result.exit_code == 0
    assert result.stdout.count("shipped tuning") >= 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_have_existing_targets(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"(?m)^::: .*\.(\w+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    # Type aliases have no docstring, and `analytic` has a page of its own.
    assert set(api.__all__) - set(listed) == {"KernelForm", "SearchSpace", "Tree", "analytic"}


def test_the_manual_builds_into_the_site_with_search_and_no_broken_link(fsbench):
    command = [
        sys.executable,
        "-m",
        "mkdocs",
        "build",
        "-q",
        "-f",
        ROOT / "mkdocs.yml",
        "-d",
        Path("site/manual").resolve(),
    ]
    subprocess.run(command, check=True)
    assert fsbench("leaderboard --published --task digits").exit_code == 0
    assert 'href="manual/index.html"' in Path("site/index.html").read_text(encoding="utf-8")
    assert "one row for each run" in Path("site/manual/search/search_index.json").read_text(encoding="utf-8")
    texts = {page.resolve(): page.read_text(encoding="utf-8") for page in Path("site").rglob("*.html")}
    for page, text in texts.items():
        assert not re.search(r'src="http|<link [^>]*href="http', text), page
        for link in set(re.findall(r'(?:href|src)="(?!https?:|data:|/)([^"]+)"', text)):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or f'id="{anchor}"' in texts[target]), (page.name, link)
