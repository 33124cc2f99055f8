"""The study interface: an experiment outside the leaderboard, which produces a table of data and a figure."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Study:
    """Fields are the settings that `--set KEY=V` changes. Studies are the entry points `fsbench.studies`."""

    def inputs(self, output_directory: Path, /) -> Any:
        """JSON data that identifies what `measure` reads, other than its own code. It may raise InputError."""
        return None

    def measure(self, output_directory: Path, /) -> "pd.DataFrame":
        """The data. Store any runs under `output_directory`, so that an interrupted study resumes."""
        raise NotImplementedError

    def summarize(self, data: "pd.DataFrame") -> "pd.DataFrame":
        """The table to print."""
        return data

    def draw(self, data: "pd.DataFrame", figure: "Figure") -> None:
        raise NotImplementedError
