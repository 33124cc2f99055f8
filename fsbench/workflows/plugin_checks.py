"""`fsbench check`: the checks of a user's methods and tasks. The built-in plugins' tests run the same ones."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..interface.task import Task
from ..plugins.registry import Kind, Plugin, Registry, build_task
from ..utils.compilation_cache import enable_compilation_cache
from .check_runs import Checker, CheckResult, clear_caches
from .method_checks import check_method
from .task_checks import check_task, check_task_trains


def check_file(
    file: Path, tasks: Sequence[str | type] = (), plugin_files: Iterable[Path] = ()
) -> Iterator[CheckResult]:
    """Check the plugins in `file`. Its methods also run on `tasks`, or else on the tasks in `plugin_files`."""
    registry = Registry([file, *plugin_files])
    subjects = [pair for pair in registry.load_file_plugins() if pair[1].code.file == file.resolve()]
    return check_plugins(subjects, registry, _select_tasks(registry, tasks))


def check_class(
    cls: type, tasks: Sequence[str | type] = (), plugin_files: Iterable[Path] = ()
) -> Iterator[CheckResult]:
    """Check a subclass of `Method` or `Task`. The other parameters are those of `check_file`."""
    registry = Registry(plugin_files)
    other_tasks = _select_tasks(registry, tasks)
    kind: Kind = "task" if issubclass(cls, Task) else "method"
    return check_plugins([(kind, registry.select(kind, [cls])[0])], registry, other_tasks)


def _select_tasks(registry: Registry, tasks: Sequence[str | type]) -> list[Plugin]:
    defined = [plugin for kind, plugin in registry.load_file_plugins() if kind == "task"]
    return registry.select("task", tasks) if tasks else defined


def check_plugins(
    subjects: Sequence[tuple[Kind, Plugin]], registry: Registry, other_tasks: Iterable[Plugin] = ()
) -> Iterator[CheckResult]:
    """Check each of `subjects`. The methods also run on its tasks and on `other_tasks`, if those train."""
    enable_compilation_cache()
    clear_caches()
    own_tasks = {plugin.name: plugin for kind, plugin in subjects if kind == "task"}
    user_tasks = {}
    for name, plugin in ({plugin.name: plugin for plugin in other_tasks} | own_tasks).items():
        if (yield from check_task(plugin) if name in own_tasks else check_task_trains(plugin, Checker())):
            user_tasks[name] = build_task(plugin, {})
    for kind, plugin in subjects:
        if kind == "method":
            yield from check_method(plugin, registry, user_tasks)
