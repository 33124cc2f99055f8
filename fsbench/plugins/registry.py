"""Finding methods and tasks by name: installed entry points, files given with `--plugin`, and class objects."""

import inspect
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from ..interface.combination import combine_methods
from ..interface.method import Method
from ..interface.settings import build_from_settings, get_setting_names, is_location
from ..interface.task import Task
from ..records.schema import MINIMIZED_METRICS
from ..utils.errors import InputError, format_exception, make_unknown_name_error
from ..utils.formatting import Values
from .combination import combine_codes
from .loading import PluginCode, import_entry_point, import_file, inspect_class, prepare_imports
from .source import BUILTIN_PACKAGES

Kind = Literal["method", "task"]
_BASE_CLASSES: dict[Kind, type] = {"method": Method, "task": Task}
_LOSS_NAME = re.compile(
    r"(?i)(?!neg).*(loss|error|(?<![a-z])(r?mse|mae|ece)(?![a-z])|nll|brier|perplexity|regret)"
)


@dataclass(frozen=True)
class Plugin:
    """A method or task class under the name that selected it."""

    name: str
    cls: Any
    code: PluginCode
    #: Settings that are part of the name, as `size` is of `mnist_100`.
    name_settings: Values = field(default_factory=dict)
    #: The two methods of a combination.
    parts: tuple["Plugin", ...] = ()

    @property
    def summary(self) -> str:
        # A dataclass without a docstring is given its signature as one.
        first_line = inspect.cleandoc(self.cls.__doc__ or "").partition("\n")[0]
        return "" if first_line.startswith(f"{self.cls.__name__}(") else first_line


class Registry:
    """All methods and tasks. Each is imported on request, so one that fails to load does not affect the others."""

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        #: One line for each plugin that was skipped because it failed to load.
        self.load_errors: list[str] = []
        self._sources: dict[Kind, dict[str, list[Any]]] = {kind: {} for kind in _BASE_CLASSES}
        for kind, sources in self._sources.items():
            for entry in metadata.entry_points(group=f"fsbench.{kind}s"):
                sources.setdefault(entry.name.lower(), []).append(entry)
        self._file_errors: list[str] = []
        #: The class and code of each entry point that is loaded, and of each other class.
        self._codes: dict[Any, tuple[Any, PluginCode]] = {}
        paths = list(dict.fromkeys(Path(path).resolve() for path in files))
        prepare_imports(paths)
        for file in paths:
            if not file.is_file():
                raise InputError(f"the plugin file {file} does not exist")
            try:
                self._add_file(file)
            except (Exception, SystemExit) as error:
                self._file_errors.append(f"the plugin file {file} does not load: {format_exception(error)}")
        self.load_errors += self._file_errors

    def load(self, kind: Kind, name: str, other_names: Iterable[str] = ()) -> Plugin:
        """Load the plugin called `name`. If there is none, the error may also suggest one of `other_names`."""
        given_name, name = name, name.lower()
        if name in self._sources[kind]:
            plugin = self._load_source(kind, name)
            if not getattr(plugin.cls, "pattern", None):
                return plugin
        if kind == "method" and "+" in name:
            return self._load_combination(name)
        names = {*self._sources[kind], *other_names}
        if kind == "task":
            for family in self.load_families():
                names = names - {family.name} | set(family.cls.listed)
                if match := re.fullmatch(family.cls.pattern, given_name, re.IGNORECASE):
                    return _build_family_member(family, match)
        # The name is most likely in the file that failed, and then that failure is the cause.
        raise (
            InputError(self._file_errors[0])
            if self._file_errors
            else make_unknown_name_error(kind, name, names)
        )

    def load_all(self, kind: Kind) -> list[Plugin]:
        """Every plugin that loads, with each family of tasks as its listed members."""
        plugins = []
        for plugin in self._load_valid(kind):
            family = getattr(plugin.cls, "pattern", None)
            plugins += [self.load(kind, name) for name in plugin.cls.listed] if family else [plugin]
        return plugins

    def load_families(self) -> list[Plugin]:
        """The tasks that have a `pattern` of names."""
        return [plugin for plugin in self._load_valid("task") if plugin.cls.pattern]

    def select(self, kind: Kind, items: Iterable[str | type]) -> list[Plugin]:
        """The plugins for classes and names. A name may be a comma-separated list or `all`. Repeats count once."""
        names = [item if isinstance(item, str) else self.add_class(kind, item) for item in items]
        selected: dict[str, Plugin] = {}
        for name in filter(None, (part.strip() for listed in names for part in listed.split(","))):
            for plugin in self.load_all(kind) if name.lower() == "all" else [self.load(kind, name)]:
                if selected.setdefault(plugin.name, plugin).name_settings != plugin.name_settings:
                    raise InputError(f"two {kind}s have the name {plugin.name!r}; rename one of their files")
        if not selected:
            raise InputError(f"no {kind} is named; `fsbench list` shows them all")
        return list(selected.values())

    def add_class(self, kind: Kind, cls: type) -> str:
        """Make `cls` loadable, and return its name. A built-in class stays the built-in plugin."""
        name = get_class_name(kind, cls)
        if pattern := getattr(cls, "pattern", None):
            raise InputError(
                f"{cls.__name__} is a family of tasks; pass a name that matches its pattern={pattern!r}, "
                "or a subclass with pattern = None"
            )
        sources = self._sources[kind].get(name, [])
        others = [source for source in sources if not _refers_to(source, cls)]
        # A user's class replaces its own entry point, which would load the file and not the class in memory.
        if len(others) == len(sources) or cls.__module__.partition(".")[0] not in BUILTIN_PACKAGES:
            self._sources[kind][name] = [*others, cls]
        return name

    def load_file_plugins(self) -> list[tuple[Kind, Plugin]]:
        """The plugins that the files define, all of which must load."""
        for message in self._file_errors:
            raise InputError(message)
        plugins = []
        for kind, sources in self._sources.items():
            for name in (n for n, origins in sources.items() if any(map(inspect.isclass, origins))):
                family = getattr(self._load_source(kind, name).cls, "listed", ())
                plugins.append((kind, self.load(kind, family[0] if family else name)))
        return plugins

    def _load_combination(self, name: str) -> Plugin:
        """`A+B` and `B+A` are one plugin. Its name is alphabetical, with built-in methods without a penalty last."""
        names = [part.strip() for part in name.split("+")]
        if len(names) != 2 or names[0] == names[1] or not all(names):
            raise InputError(
                f"a combination must name two different methods, as in ntk+dropout, got {name!r}"
            )
        first, second = sorted(
            (self.load("method", part) for part in names),
            key=lambda plugin: (plugin.code.is_builtin and plugin.cls.penalty is Method.penalty, plugin.name),
        )
        module = (second if first.code.is_builtin else first).cls.__module__
        cls = combine_methods((first.name, first.cls), (second.name, second.cls), module=module)
        return Plugin(
            f"{first.name}+{second.name}", cls, combine_codes(first.code, second.code), parts=(first, second)
        )

    def _load_valid(self, kind: Kind) -> list[Plugin]:
        plugins = []
        for name in self._sources[kind]:
            try:
                plugins.append(self._load_source(kind, name))
            except InputError as error:
                if str(error) not in self.load_errors:
                    self.load_errors.append(str(error))
        return plugins

    def _load_source(self, kind: Kind, name: str) -> Plugin:
        source, *duplicates = sources = self._sources[kind][name]
        if duplicates:
            origins = " and ".join(map(self._format_origin, sources))
            raise InputError(f"the {kind} {name!r} is defined twice, in {origins}; rename one")
        try:
            if source not in self._codes:
                is_class = inspect.isclass(source)
                self._codes[source] = (
                    (source, inspect_class(source)) if is_class else import_entry_point(source)
                )
            cls, code = self._codes[source]
            _validate_class(cls, _BASE_CLASSES[kind])
        except (Exception, SystemExit) as error:
            raise InputError(f"the {kind} {name!r} does not load: {format_exception(error)}") from error
        return Plugin(name, cls, code)

    def _format_origin(self, source: Any) -> str:
        if not inspect.isclass(source):
            return source.value
        file = self._codes[source][1].file if source in self._codes else None
        return str(file or f"{source.__module__}:{source.__qualname__}")

    def _add_file(self, file: Path) -> None:
        codes = import_file(file)
        self._codes |= {cls: (cls, code) for cls, code in codes.items()}
        defined = [
            (kind, cls)
            for cls in codes
            for kind, base in _BASE_CLASSES.items()
            if issubclass(cls, base) and not cls.__name__.startswith("_")
        ]
        if not defined:
            raise InputError("it defines no subclass of fsbench.Method or fsbench.Task")
        for kind, cls in defined:
            self._sources[kind].setdefault(_derive_name(cls), []).append(cls)


def _build_family_member(family: Plugin, match: re.Match[str]) -> Plugin:
    """A location in a name keeps its letter case. The name has only its last part, so records hold no directory."""
    name, settings = (
        match.string.lower(),
        {key: text and text.lower() for key, text in match.groupdict().items()},
    )
    for key in filter(partial(is_location, family.cls), settings):
        start, end = match.span(key)
        name, settings[key] = name[:start] + Path(os.path.abspath(match[key])).name + name[end:], match[key]  # noqa: PTH100
    return Plugin(name, family.cls, family.code, settings)


def get_class_name(kind: Kind, cls: type) -> str:
    """Return the name of the entry point of `cls`, or else the name that it would have in a plugin file."""
    if not issubclass(cls, base := _BASE_CLASSES[kind]):
        raise InputError(f"the {kind} {cls.__name__} is not a subclass of fsbench.{base.__name__}")
    entries = metadata.entry_points(group=f"fsbench.{kind}s")
    return next((entry.name.lower() for entry in entries if _refers_to(entry, cls)), _derive_name(cls))


def _derive_name(cls: type) -> str:
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
    return vars(cls).get("name", snake_case).lower()


def _refers_to(source: Any, cls: type) -> bool:
    """Return whether `source`, a class or an entry point, is `cls`, without importing anything."""
    if inspect.isclass(source):
        return source is cls
    target = getattr(sys.modules.get(source.module), source.attr or "", None)
    # After an edit, the entry point's module may have been imported again.
    return target is cls or (source.module, source.attr) == (cls.__module__, cls.__qualname__)


def build_task(plugin: Plugin, values: Values) -> Task:
    for name in plugin.name_settings.keys() & values.keys():
        if not is_location(plugin.cls, name):
            raise InputError(f"task.{name} is part of the name {plugin.name!r}; change it there")
    _validate_metric_directions(plugin.cls)
    defaults = plugin.cls.defaults(plugin.name_settings)
    return build_from_settings(plugin.cls, defaults | plugin.name_settings | values, "task")


def build_method(plugin: Plugin, task: Task, values: Values) -> Method:
    names = get_setting_names(plugin.cls)
    task_defaults = {name: value for name, value in task.method_defaults.items() if name in names}
    return build_from_settings(plugin.cls, plugin.cls.defaults(task) | task_defaults | values, "method")


def _validate_metric_directions(cls: type[Task]) -> None:
    for name, direction in cls.metric_directions.items():
        if direction not in ("max", "min"):
            raise InputError(f"metric_directions[{name!r}] must be 'max' or 'min', got {direction!r}")
    metric = str(cls.metric)
    if _LOSS_NAME.match(metric) and metric not in (*MINIMIZED_METRICS, *cls.metric_directions):
        raise InputError(
            f'metric={metric!r} would be maximized; add metric_directions = {{{metric!r}: "min"}}, or "max"'
        )


def _validate_class(cls: Any, base: type) -> None:
    """Raise TypeError for declarations under which a setting would be silently ignored."""
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise TypeError(f"{cls!r} is not a subclass of fsbench.{base.__name__}")
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        annotated = inspect.get_annotations(owner)
        declares_settings = any("ClassVar" not in str(annotation) for annotation in annotated.values())
        if declares_settings and "__dataclass_fields__" not in vars(owner):
            raise TypeError(f"{owner.__name__} declares settings, so it needs @dataclass(frozen=True)")
        for name in (set(get_setting_names(cls)) & vars(owner).keys()) - annotated.keys():
            if any(name in inspect.get_annotations(parent) for parent in owner.__mro__):
                raise TypeError(f"{owner.__name__}.{name} is a setting, so it needs a type annotation")
