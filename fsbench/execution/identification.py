"""Determines the `InputVersion` of each user's plugin in a pair. A built-in plugin reads nothing but its data."""

import dataclasses
from pathlib import Path
from typing import Any

from ..interface.method import Method
from ..interface.settings import get_protocol_settings, get_setting_values
from ..plugins.registry import Plugin
from ..records.provenance import compute_engine_hash, get_device, get_library_versions
from ..records.storage import compute_digest
from ..training.probe import Unregularized, compute_fingerprint
from .input_history import InputVersion, confirm_input_version, find_input_version
from .pairs import MethodTaskPair


def estimate_inputs(pair: MethodTaskPair, output_directory: Path) -> MethodTaskPair:
    """Return `pair` with the versions that its logged reads agree with, without training or writing."""

    def find_version(plugin: Plugin) -> InputVersion | None:
        scope_directory = _get_scope_directory(pair, plugin, output_directory)
        return None if plugin.code.is_builtin else find_input_version(plugin.code, scope_directory)

    return dataclasses.replace(
        pair, method_inputs=find_version(pair.method_plugin), task_inputs=find_version(pair.task_plugin)
    )


class InputIdentifier:
    """Probes each user's task once, and each user's method once on each task."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._versions: dict[Path, InputVersion] = {}

    def identify(self, pair: MethodTaskPair) -> MethodTaskPair:
        # Every method gets the same probe of a task, so that their runs agree on its version.
        task_inputs = self._confirm(
            pair, pair.task_plugin, Unregularized(learning_rate=pair.task.learning_rate), []
        )
        task_identity = [pair.task_plugin.code.hash, task_inputs and task_inputs.id]
        method_inputs = self._confirm(pair, pair.method_plugin, pair.build_method({}), task_identity)
        return dataclasses.replace(pair, method_inputs=method_inputs, task_inputs=task_inputs)

    def _confirm(
        self, pair: MethodTaskPair, plugin: Plugin, method: Method, context: list[Any]
    ) -> InputVersion | None:
        if plugin.code.is_builtin:
            return None
        directory = _get_scope_directory(pair, plugin, self._output_directory)
        if directory not in self._versions:
            # `tune` and `run` probe on the same split, so that a change between the two is detected.
            split = pair.data.find_tuning_split() or pair.data.final
            context = [*context, get_setting_values(method), get_protocol_settings(pair.task), split.checksum]
            context += [
                compute_engine_hash(),
                get_library_versions(plugin.code.sources.libraries),
                get_device(),
            ]
            self._versions[directory] = confirm_input_version(
                plugin.code,
                directory,
                compute_digest(context),
                lambda: compute_fingerprint(method, pair.task, split),
            )
        return self._versions[directory]


def _get_scope_directory(pair: MethodTaskPair, plugin: Plugin, output_directory: Path) -> Path:
    scope = [plugin is pair.task_plugin, plugin.name, plugin.code.hash, pair.task_plugin.name]
    return output_directory / "inputs" / compute_digest(scope)
