"""What a request would run and what a step of it costs, without storing any run. Studies are built on this."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import jax

from ..execution.options import RunRequest
from ..execution.settings_resolution import resolve_settings
from ..interface.model import inspect_model
from ..interface.settings import get_setting_values
from ..records.provenance import format_device, get_device
from ..training.loop import MAX_SMALL_PARAMETER_COUNT
from ..training.profiling import get_peak_memory_bytes, make_step_timer
from ..utils.errors import InputError
from .session import BenchmarkSession

_MAX_STEP_COUNT = 100_000


def describe_pairs(request: RunRequest) -> list[dict[str, Any]]:
    return [
        pair.identity.model_dump(exclude={"format"})
        | {"settings": get_setting_values(resolve_settings(pair, request.output_directory).method)}
        for pair in BenchmarkSession(request).pairs
    ]


def time_pairs(request: RunRequest, step_count: int) -> Iterator[dict[str, Any]]:
    """With `step_count=0`, time 128 steps, or 1 for a large model on a CPU, where it takes seconds."""
    if (
        isinstance(step_count, bool)
        or not isinstance(step_count, Integral)
        or not 0 <= step_count <= _MAX_STEP_COUNT
    ):
        raise InputError(f"steps must be an integer from 0 to {_MAX_STEP_COUNT}, got {step_count!r}")
    session = BenchmarkSession(request)
    session.load_data(lambda data: data.tuning)
    for pair in session.pairs:
        is_large = (
            sum(leaf.size for leaf in jax.tree.leaves(inspect_model(pair.task).params))
            > MAX_SMALL_PARAMETER_COUNT
        )
        default_count = 1 if is_large and get_device().platform == "cpu" else 128
        method = pair.build_method({})
        time_steps = make_step_timer(method, pair.task, pair.data.tuning, step_count or default_count)
        seconds = min([time_steps() for _ in range(4)][1:])
        cost = {
            "ms_per_step": 1e3 * seconds,
            "peak_mb": get_peak_memory_bytes() / 1e6,
            "device": format_device(),
        }
        yield {"task": pair.task_plugin.name, "method": pair.method_plugin.name} | cost
