"""From the names and settings of a selection to the pairs of method and task to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..interface.combination import Combination
from ..interface.method import Method
from ..interface.settings import SearchSpace, get_protocol_settings, get_setting_names
from ..interface.task import Task
from ..plugins.registry import Plugin, Registry, build_method, build_task
from ..records.provenance import compute_engine_hash, get_library_versions
from ..records.schema import CodeHashes, PairIdentity, SelectionRule, TaskProtocol
from ..training.splits import Split, compute_min_epochs, load_final_split, load_trial_split, load_tuning_split
from ..utils.console import log_message
from ..utils.errors import InputError, format_exception, make_unknown_name_error
from ..utils.formatting import Values
from .input_history import InputVersion
from .options import Selection, collect_overrides

T = TypeVar("T")


@dataclass
class TaskData:
    """The splits of a task, which its pairs share. Each is loaded and validated on first use."""

    plugin: Plugin
    task: Task
    #: The value of `epochs` that the size of the data implies, if the task leaves that setting to the engine.
    implied_epochs: int | None = None

    @cached_property
    def final(self) -> Split:
        return _call_plugin(self.plugin, load_final_split, self.task)

    @cached_property
    def tuning(self) -> Split:
        return _call_plugin(self.plugin, load_tuning_split, self.task)

    @cached_property
    def trials(self) -> Split:
        return _call_plugin(self.plugin, load_trial_split, self.task)

    def get_split(self, scored_on: str) -> Split:
        return self.final if scored_on == "test" else self.trials

    def find_tuning_split(self) -> Split | None:
        """Return None for a data set that is too small to tune on. It can still be run."""
        try:
            return self.tuning
        except InputError:
            return None


@dataclass(frozen=True)
class MethodTaskPair:
    method_plugin: Plugin
    task_plugin: Plugin
    task: Task
    data: TaskData
    #: The method settings that the user fixed.
    method_overrides: Values
    #: What a user's plugin reads besides its source, once `identification` has determined it.
    method_inputs: InputVersion | None = None
    task_inputs: InputVersion | None = None
    #: Which of a search's selections to run, or None for the one that the search was made for.
    rule: SelectionRule | None = None

    def __str__(self) -> str:
        return f"{self.method_plugin.name} on {self.task_plugin.name}"

    def build_method(self, values: Values) -> Method:
        """Return the method with the settings `values`. `method_overrides` take precedence."""
        return build_method(self.method_plugin, self.task, values | self.method_overrides)

    @property
    def task_overrides(self) -> Values:
        """The task settings that differ from their defaults. Any of them makes this a separate protocol."""
        defaults = {name: getattr(type(self.task), name, None) for name in get_setting_names(self.task)}
        defaults |= self.task.defaults(self.task_plugin.name_settings)
        defaults["epochs"] = self.data.implied_epochs or defaults["epochs"]
        return {
            name: value
            for name, value in get_protocol_settings(self.task).items()
            if value != defaults[name] and name not in self.task_plugin.name_settings
        }

    @property
    def search_space(self) -> SearchSpace:
        """The method's search space, without the settings that the user fixed."""
        space = self.method_plugin.cls.search_space(self.task)
        return {name: axis for name, axis in space.items() if name not in self.method_overrides}

    @property
    def identity(self) -> PairIdentity:
        method, task = self.method_plugin, self.task_plugin
        return PairIdentity(
            method=method.name,
            method_version=method.cls.version,
            task=task.name,
            task_version=task.cls.version,
            code=CodeHashes(
                engine=compute_engine_hash(),
                method=method.code.hash,
                task=task.code.hash,
                method_inputs=self.method_inputs.id if self.method_inputs else None,
                task_inputs=self.task_inputs.id if self.task_inputs else None,
            ),
        )

    @property
    def input_versions(self) -> list[InputVersion]:
        return [version for version in (self.method_inputs, self.task_inputs) if version]

    @property
    def libraries(self) -> dict[str, str]:
        return get_library_versions(
            self.method_plugin.code.sources.libraries | self.task_plugin.code.sources.libraries
        )

    @property
    def protocol(self) -> TaskProtocol:
        return TaskProtocol(
            changed=self.task_overrides,
            stages=self.task.stages,
            multi_head=self.task.multi_head,
            metric=self.task.metric,
            caveat=self.task.caveat,
            minimized=[name for name, direction in self.task.metric_directions.items() if direction == "min"],
            is_regression=self.task.is_regression,
        )


class Decline(NamedTuple):
    """A method's reason for not running on a task."""

    method: str
    task: str
    reason: str

    def __str__(self) -> str:
        return f"{self.method} declines {self.task}: {self.reason}"


def build_pairs(registry: Registry, selection: Selection) -> tuple[list[MethodTaskPair], list[Decline]]:
    """Return each method on each task that it accepts, and the reason for each pair that is skipped.

    An override applies to every selected method or task that has a setting of that name.
    """
    plugins = {
        "method": registry.select("method", selection.methods),
        "task": registry.select("task", selection.tasks),
    }
    for message in registry.load_errors:
        log_message(f"Skipped: {message}")
    overrides = resolve_overrides(plugins, selection.overrides)

    def select_overrides(kind: str, plugin: Plugin) -> Values:
        values = {}
        for key, names in _list_setting_keys(kind, plugin).items():
            if key in overrides:
                if len(names) > 1:
                    options = " or ".join(f"{kind}.{name}" for name in names)
                    raise InputError(f"{key} is ambiguous for {plugin.name}; set {options}")
                if names[0] in values:
                    raise InputError(f"{kind}.{names[0]} is set twice, also as {key}; set it once")
                values[names[0]] = overrides[key]
        return values

    pairs, declines = [], []
    for task_plugin in plugins["task"]:
        data = _call_plugin(task_plugin, _build_task_data, task_plugin, select_overrides("task", task_plugin))
        task = data.task
        for plugin in plugins["method"]:
            values = select_overrides("method", plugin)
            method = _call_plugin(plugin, build_method, plugin, task, values)
            if reason := _call_plugin(plugin, find_decline_reason, method, task):
                declines.append(Decline(plugin.name, task_plugin.name, reason))
            else:
                typed_values = {name: getattr(method, name) for name in values}
                pairs.append(
                    MethodTaskPair(
                        plugin, task_plugin, task, data, typed_values, rule=getattr(selection, "rule", None)
                    )
                )
    if not pairs:
        raise InputError("; ".join(map(str, declines)))
    return pairs, declines


def _build_task_data(plugin: Plugin, values: Values) -> TaskData:
    task = build_task(plugin, values)
    is_inherited = task.__dataclass_fields__["epochs"] is Task.__dataclass_fields__["epochs"]
    if not is_inherited or "epochs" in task.defaults(plugin.name_settings) | plugin.name_settings:
        return TaskData(plugin, task)
    epochs = max(Task.epochs, compute_min_epochs(task))
    return TaskData(plugin, build_task(plugin, {"epochs": epochs} | values), epochs)


def find_decline_reason(method: Method, task: Task) -> str | None:
    if not (reason := method.declines(task)) and method.needs_stage and task.class_incremental:
        return "it needs each example's stage, which leaks the label in a class-incremental task"
    return reason


def _call_plugin(plugin: Plugin, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and convert any exception to an `InputError` that starts with the plugin's name."""
    try:
        return function(*arguments)
    except InputError as error:
        raise type(error)(f"{plugin.name}: {error}") from error
    except Exception as error:
        raise InputError(f"{plugin.name}: {format_exception(error)}") from error


def resolve_overrides(plugins: dict[str, list[Plugin]], overrides: Values) -> Values:
    """Return `overrides` under the names that `plugins`, given by kind, declare."""
    known = {key for kind in plugins for plugin in plugins[kind] for key in _list_setting_keys(kind, plugin)}
    return collect_overrides(overrides.items(), lambda name: _resolve_setting_name(name, known))


def _list_setting_keys(kind: str, plugin: Plugin) -> dict[str, list[str]]:
    """Return the settings that each key of `--set` can mean. A combination's A.KEY may be given as KEY."""
    names = get_setting_names(plugin.cls)
    keys = {f"{kind}.{name}": [name] for name in names}
    if issubclass(plugin.cls, Combination):
        for name in (name for name in names if "." in name):
            keys.setdefault(f"{kind}.{name.rpartition('.')[2]}", []).append(name)
    return keys


def _resolve_setting_name(name: str, known_names: set[str]) -> str:
    for known in sorted(known_names, key=lambda known: known != name):
        if known.lower() == name.lower():
            return known
    raise make_unknown_name_error("setting", name, known_names)
