"""The code identity of a combination of two method plugins."""

from dataclasses import dataclass
from pathlib import Path

from ..records.storage import compute_digest
from .loading import PluginCode
from .source import Sources


@dataclass(frozen=True)
class CombinedCode(PluginCode):
    """It changes with the source of either part, and with anything that either reads."""

    parts: tuple[PluginCode, ...] = ()

    @property
    def plugin_files(self) -> list[Path]:
        return [file for part in self.parts for file in part.plugin_files]

    def get_read_keys(self) -> set[str]:
        return {key for part in self.parts for key in part.get_read_keys()}


def combine_codes(first: PluginCode, second: PluginCode) -> CombinedCode:
    sources = Sources(
        first.sources.files | second.sources.files,
        first.sources.hashes | second.sources.hashes,
        first.sources.libraries | second.sources.libraries,
        first.sources.lazy_imports | second.sources.lazy_imports,
    )
    fields = {name: value or getattr(second, name) for name, value in vars(first).items()}
    fields |= {
        "hash": compute_digest([first.hash, second.hash])[:16],
        "sources": sources,
        "is_builtin": first.is_builtin and second.is_builtin,
    }
    return CombinedCode(**fields, parts=(first, second))
