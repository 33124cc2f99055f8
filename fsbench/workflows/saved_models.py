"""Loading a model that `--save weights` stored."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..execution.runner import get_saved_directory
from ..interface.settings import build_from_settings, get_setting_names
from ..interface.task import Data
from ..plugins.registry import Plugin, Registry
from ..records.discovery import read_runs
from ..records.schema import RunRecord
from ..training.evaluation import get_prediction_keys
from ..training.input_validation import require_same_scale
from ..training.saved_outputs import FILE_NAMES, restore_predictors
from ..training.splits import get_stage_data
from ..training.tree_files import read_tree
from ..utils.errors import InputError
from ..utils.formatting import Values, format_values, prefix_names


class SavedModel:
    """A trained model. Calling it on raw inputs gives log-probabilities (n, classes), or in regression targets (n,).

    Attributes:
        record: The run's record.
        path: The safetensors file.
        task: The task, whose `preprocessing` is the saved one.
        variables: The variables for Flax, as NumPy arrays by collection.
        noise: In regression, the standard deviation of a prediction's error, in the target's units.
    """

    def __init__(self, record: RunRecord, path: Path, method: Plugin, task: Plugin) -> None:
        self.record, self.path = record, path
        self.task = _build_plugin(task, task.name_settings | record.settings.task, "task")
        saved = read_tree(path)
        self.variables = {name: collection for name, collection in saved.items() if name != "fsbench"}
        self._details = saved["fsbench"]
        self.noise: float | None = self._details["noise"]
        trained_method = _build_plugin(method, record.settings.method, "method")
        self._predictors, self._scale = restore_predictors(saved, trained_method, self.task)

    def __call__(self, raw_inputs: Any, stage: int | None = None) -> np.ndarray:
        """Predict. `stage`, counted from 0, is required if the task has several heads or the method needs it."""
        task, first = self.task, self._predictors[0]
        if stage is None and task.continual and (task.multi_head or first.method.needs_stage):
            raise InputError(
                f"{self.record.method} on {self.record.task} needs the inputs' stage, as in stage=0"
            )
        if (stage := stage or 0) not in range(task.stages):
            raise InputError(f"stage must be from 0 to {task.stages - 1}, got {stage}")
        x, shape, dtype = (
            task.encode(raw_inputs),
            self._details["input_shape"],
            np.dtype(self._details["input_dtype"]),
        )
        if x.shape[1:] != shape or not len(x):
            raise InputError(
                f"the inputs must have shape (n, {', '.join(map(str, shape))}) with n > 0, got {x.shape}"
            )
        require_same_scale(task, {"the training data": dtype, "the argument": x.dtype})
        predictor = self._predictors[stage % len(self._predictors)]
        chunks = predictor.split_inputs(x, stage, get_prediction_keys(self.record.seed, stage))
        return task.likelihood.convert_outputs(predictor.compute_outputs(chunks), self._scale)

    def select_stage(self, data: Data, stage: int) -> Data:
        """Return the examples of `data` as `stage` presented them in this run: selected, relabelled or permuted."""
        return get_stage_data(self.task, data, stage, self.record.seed)


def load_saved_model(
    output_directory: Path,
    method: str | type,
    task: str | type,
    seed: int,
    settings: Values,
    plugin_files: Iterable[Path],
    problem: str | None,
) -> SavedModel:
    """Load the weights of the matching run that a command used last."""
    registry = Registry(plugin_files)
    (*_, method_plugin), (*_, task_plugin) = (
        registry.select("method", [method]),
        registry.select("task", [task]),
    )
    subject = f"{method_plugin.name} on {task_plugin.name} with seed={seed}"
    subject += f" and {format_values(settings)}" * bool(settings)

    def is_match(run: RunRecord) -> bool:
        stored = prefix_names(run.settings.method, "method.") | prefix_names(run.settings.task, "task.")
        is_pair = (run.method, run.task, run.seed) == (method_plugin.name, task_plugin.name, seed)
        return is_pair and run.status != "failed" and settings.items() <= stored.items()

    if not (runs := list(filter(is_match, read_runs([output_directory / "runs"])))):
        raise InputError(f"{output_directory} has no run of {subject}")
    run = max(runs, key=lambda run: run.last_used)
    if run.status != "ok":
        raise InputError(f"the last run of {subject} {run.status}, so it has no weights: {run.error}")
    directory, problems = get_saved_directory(output_directory, run), list(run.problems or ())
    if (problems or problem is not None) and problem not in problems:
        raise InputError(f"problem must be {f'one of {problems}' if problems else None}, got {problem!r}")
    directory = directory / f"problem{problems.index(str(problem))}" if problems else directory
    if not (path := directory / FILE_NAMES["weights"]).is_file():
        raise InputError(f"the last run of {subject} has no weights; repeat its command with --save weights")
    return SavedModel(run, path, method_plugin, task_plugin)


def _build_plugin(plugin: Plugin, values: Values, kind: str) -> Any:
    """A setting that the plugin has lost is dropped. The check outputs show whether it mattered."""
    names = get_setting_names(plugin.cls)
    return build_from_settings(plugin.cls, {name: values[name] for name in names if name in values}, kind)
