import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

import fsbench
from fsbench import InputError, Study, setting

_MAX_SIZE_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class ContextSize(Study):
    """Figure 3: the test accuracy of `ntk` against its context size.

    Every size uses the settings tuned at the default size, as in the paper. The penalty is a sum over points,
    so a larger context is also a stronger one. Size 0 is `none`, with its own tuned learning rate. The paper
    uses `mnist_50000` and `cifar10_10000` with 10 seeds; the defaults are a reduced form for a CPU.
    """

    task: str = "mnist_1000"
    sizes: str = "1,2,5,10,20"
    seeds: int = setting(5, at_least=1, at_most=1000)

    def __post_init__(self) -> None:
        sizes = self.sizes.split(",")
        if len(sizes) > _MAX_SIZE_COUNT:
            raise InputError(f"study.sizes must have at most {_MAX_SIZE_COUNT} items, got {len(sizes)}")
        if not all(re.fullmatch(r"\s*\d{1,9}\s*", size) and int(size) for size in sizes):
            raise InputError(f"study.sizes must be comma-separated integers above 0, got {self.sizes!r}")
        if len(set(map(int, sizes))) < len(sizes):
            raise InputError(f"study.sizes must not repeat a size, got {self.sizes!r}")

    def inputs(self, output_directory: Path) -> Any:
        # This raises InputError, before any training, if `ntk` does not accept the largest size on the task.
        largest = {"method.context_size": max(map(int, self.sizes.split(",")))}
        fsbench.list_pairs("ntk", self.task, settings=largest, out=output_directory)
        return fsbench.list_pairs(["none", "ntk"], self.task, out=output_directory)

    def measure(self, output_directory: Path) -> pd.DataFrame:
        # The tuning in `output_directory` applies, but these runs are excluded from its leaderboard.
        work_directory = output_directory / "studies" / "work"
        if (output_directory / "tuning").is_dir():
            shutil.copytree(output_directory / "tuning", work_directory / "tuning", dirs_exist_ok=True)
        parts = [fsbench.run("none", self.task, seeds=self.seeds, out=work_directory).assign(context_size=0)]
        if "rmse" in parts[0] and "accuracy" not in parts[0]:
            raise InputError(f"study.task must be a classification task, got {self.task}")
        for size in map(int, self.sizes.split(",")):
            runs = fsbench.run(
                "ntk", self.task, seeds=self.seeds, settings={"method.context_size": size}, out=work_directory
            )
            parts.append(runs.assign(context_size=size))
        columns = ["task", "context_size", "seed", "status", "accuracy", "nll", "settings_source"]
        return pd.concat(parts, ignore_index=True).reindex(columns=columns)

    def summarize(self, data: pd.DataFrame) -> pd.DataFrame:
        by_size = data.groupby("context_size")["accuracy"]
        return by_size.agg(
            runs="size",
            finished="count",
            mean_accuracy=lambda values: values.mean(skipna=False),
            sd=lambda values: values.std(skipna=False),
        ).reset_index()

    def draw(self, data: pd.DataFrame, figure: Figure) -> None:
        axes, percentages = figure.subplots(), data.assign(accuracy=100 * data["accuracy"])
        sns.violinplot(
            percentages, x="context_size", y="accuracy", cut=0, inner="point", density_norm="width", ax=axes
        )
        unfinished_count = data["accuracy"].isna().sum()
        axes.set(xlabel="context size (0: no regularizer)", ylabel="test accuracy %")
        axes.set_title(
            f"ntk on {self.task}, {self.seeds} seeds"
            + f"; {unfinished_count} runs did not finish" * bool(unfinished_count)
        )
