import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

import fsbench
from fsbench import InputError, Study, setting


@dataclass(frozen=True, kw_only=True)
class Cost(Study):
    """Table 4: time per training step and peak memory, for each gradient-trained method on one task.

    Each method is measured by `fsbench.measure_step_cost` in a new process, under its default settings. Memory
    is the device's peak, or on a CPU the process's, libraries and data included. The paper uses ResNet-18, which
    is `task=cifar10_1000`.
    """

    task: str = "mnist_1000"
    methods: str = "all"
    #: Steps in each timing. 0 selects 128, or 1 on a CPU for a model of over 2 million parameters.
    steps: int = setting(0, at_least=0, at_most=100_000)

    def inputs(self, output_directory: Path) -> list[dict[str, Any]]:
        pairs = fsbench.list_pairs(self.methods, self.task, out=output_directory)
        # The timings use default settings, so a new tuning must not invalidate them.
        return [pair for pair in pairs if "learning_rate" in pair.pop("settings")]

    def measure(self, output_directory: Path) -> pd.DataFrame:
        rows = []
        for pair in self.inputs(output_directory):
            label = f"{pair['method']!r} on {pair['task']!r}"
            print(f"Timing {label}", file=sys.stderr)
            command = [sys.executable, "-P", "-m", __name__, pair["method"], pair["task"], str(self.steps)]
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode:
                cause = process.stderr.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
                raise InputError(f"cannot time {label}: {cause}")
            rows += json.loads(process.stdout)
        if not rows:
            raise InputError(f"study.methods={self.methods} names no method that takes training steps")
        data = pd.DataFrame(rows)
        if "map" in set(data["method"]):
            data["relative_to_map"] = (
                data["ms_per_step"] / data.loc[data["method"] == "map", "ms_per_step"].item()
            )
        return data.sort_values("ms_per_step")

    def summarize(self, data: pd.DataFrame) -> pd.DataFrame:
        return data.drop(columns="device")

    def draw(self, data: pd.DataFrame, figure: Figure) -> None:
        labels = {"ms_per_step": "milliseconds per step", "peak_mb": "peak memory, MB"}
        for axes, (column, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
            sns.barplot(data, x=column, y="method", ax=axes)
            axes.set(xlabel=label, ylabel="")
        figure.suptitle(f"Cost on {data['task'].iloc[0]}. {data['device'].iloc[0]}")


if __name__ == "__main__":
    method, task, steps = sys.argv[1:]
    print(fsbench.measure_step_cost(method, task, steps=int(steps)).to_json(orient="records"))
