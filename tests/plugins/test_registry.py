"""Loading plugin files."""

import sys
from pathlib import Path

import pytest
from toys import Blobs

from fsbench import InputError
from fsbench.plugins.registry import Registry
from fsbench.utils.errors import format_exception


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("def broken(:\n", "SyntaxError"),
        ("x = 1\n", "defines no subclass"),
        ("from fsbench import Method\nclass Mine(Method):\n    strength: float = 1\n", "needs @dataclass"),
        ("from fsbench import Method\nclass Ntk(Method): ...\n", "defined twice"),
    ],
)
def test_an_invalid_plugin_file_is_rejected(fsbench, source, phrase):
    Path("mine.py").write_text(source)
    fsbench("check mine.py").assert_input_error(phrase)


def test_a_plugin_that_fails_to_load_does_not_affect_the_others(fsbench, toys):
    Path("broken.py").write_text("import no_such_module\n")
    result = fsbench(f"run {toys} --plugin broken.py --method none --task blobs")
    assert result.exit_code == 0
    assert "no_such_module" in result.stderr
    fsbench(f"run {toys} --plugin broken.py --method broken --task blobs").assert_input_error(
        "broken.py, line 1"
    )


@pytest.mark.parametrize("call", ["LogRange(1, 0)", "metrics.auroc50([1], [0])"])
def test_format_exception_cites_the_plugins_line_for_an_error_raised_in_the_engine(
    tmp_path, monkeypatch, call
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "mine.py"
    path.write_text(
        f"import fsbench\nclass Mine(fsbench.Method):\n    def declines(self, task):\n        fsbench.{call}\n"
    )
    with pytest.raises(InputError) as error:
        Registry([path]).load("method", "mine").cls().declines(Blobs())
    assert len(error.traceback) > 2
    assert format_exception(error.value).endswith(f" (mine.py, line 4: fsbench.{call})")
