"""The options of `fsbench leaderboard` that select and highlight methods and tasks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..records.schema import RunRecord
from ..utils.errors import InputError, make_unknown_name_error


@dataclass(frozen=True)
class Focus:
    """Names as records have them. An empty `methods` or `tasks` selects all."""

    methods: frozenset[str] = frozenset()
    tasks: frozenset[str] = frozenset()
    highlighted: frozenset[str] = frozenset()

    @classmethod
    def resolve(
        cls,
        records: Collection[RunRecord],
        methods: Iterable[str],
        tasks: Iterable[str],
        highlighted: Iterable[str],
    ) -> "Focus":
        """Raise `InputError` for a name that none of the selected records has."""
        focus = cls(tasks=resolve_stored_names("task", tasks, {run.task for run in records}))
        stored_methods = {run.method for run in records if focus.includes(run)}
        selected = resolve_stored_names("method", methods, stored_methods)
        highlights = resolve_stored_names("method", highlighted, stored_methods)
        return cls(selected and selected | highlights, focus.tasks, highlights)

    def includes(self, run: RunRecord) -> bool:
        return run.method in (self.methods or [run.method]) and run.task in (self.tasks or [run.task])


def resolve_stored_names(kind: str, items: Iterable[str], stored_names: Collection[str]) -> frozenset[str]:
    """Return the stored names that comma-separated lists mean, in any letter case. `B+A` means `A+B`."""
    aliases = {"+".join(reversed(name.split("+"))).lower(): name for name in stored_names}
    aliases |= {name.lower(): name for name in stored_names}
    names, resolved = [part.strip() for item in items for part in item.split(",")], set()
    if names and not any(names):
        raise InputError(f"no {kind} is named; choose from: {', '.join(sorted(stored_names))}")
    for name in filter(None, names):
        if name.lower() not in {*aliases, "all"}:
            raise make_unknown_name_error(f"stored {kind}", name, stored_names)
        resolved |= (
            set(stored_names)
            if name.lower() == "all"
            else {name if name in stored_names else aliases[name.lower()]}
        )
    return frozenset(resolved)
