"""The command line, or the Python call, that reproduces a row."""

import shlex

from ..records.schema import RunRecord
from ..utils.formatting import Values, prefix_names
from .statistics import Row


def build_command(row: Row) -> str:
    """Set every method setting explicitly, so that a later tuning or default cannot change the result."""
    run, seed_count = row.latest, row.runs[-1].seed + 1
    settings = prefix_names(run.settings.method, "method.")
    settings |= prefix_names(run.protocol.changed | run.locations, "task.")
    if run.plugin_classes:
        return _build_python_call(run, seed_count, settings)
    arguments = ["--method", run.method, "--task", run.task, "--seeds", str(seed_count)]
    for file in dict.fromkeys(run.plugin_files):
        arguments += ["--plugin", file]
    for name, value in settings.items():
        arguments += ["--set", f"{name}={value}"]
    return shlex.join(["fsbench", "run", *arguments])


def _build_python_call(run: RunRecord, seed_count: int, settings: Values) -> str:
    """The command line cannot load a class object, and its name might select another plugin there."""
    method, task = (
        run.plugin_classes.get(kind, "").rpartition(".")[2] or repr(getattr(run, kind))
        for kind in ("method", "task")
    )
    class_paths = dict.fromkeys(run.plugin_classes.values())
    if part_paths := [part.class_path for part in run.method_parts.values() if part.class_path]:
        # A combination can name a class only if that is selected too.
        method = f"[{', '.join(path.rpartition('.')[2] for path in part_paths)}, {run.method!r}]"
        class_paths |= dict.fromkeys(part_paths)
    plugins = f", plugins={[*dict.fromkeys(run.plugin_files)]}" if run.plugin_files else ""
    return (
        f"fsbench.run({method}, {task}, seeds={seed_count}, settings={settings}{plugins})"
        f"  # In Python, with {' and '.join(class_paths)} as defined for this run."
    )
