"""The results reported in the paper. They are shown for comparison and never ranked."""

import functools
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources

PAPER = "Chen et al., A Neural Tangent Kernel Perspective on Function-Space Regularization in Neural Networks"


@dataclass(frozen=True)
class ReportedColumn:
    """One column of one of the paper's tables."""

    tasks: list[str]
    source: str
    #: The cell text by method name, as printed in the paper.
    values: dict[str, str]
    #: The equivalent fsbench metric. A column without one has a `heading`.
    metric: str = ""
    heading: str = ""
    #: A second fsbench metric, if the paper's definition is ambiguous.
    or_metric: str = ""
    #: The paper's name for each method whose name differs.
    names: dict[str, str] = field(default_factory=dict)


def get_reported_columns(task: str) -> list[ReportedColumn]:
    return [c for c in _load_columns() if any(fnmatchcase(task, pattern) for pattern in c.tasks)]


@functools.cache
def _load_columns() -> list[ReportedColumn]:
    text = resources.files("fsbench.report").joinpath("reported.toml").read_text(encoding="utf-8")
    return [ReportedColumn(**column) for column in tomllib.loads(text)["column"]]
