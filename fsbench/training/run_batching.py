"""Several runs as one `vmap` batch, so that a small model saturates a GPU.

A batched run is a generator. Instead of calling `Stage.fit` it yields a `Fit`, and is resumed when that is trained.
`interleave` advances several runs to their next fits, and `train_fits` stacks those. All of it runs in one thread.
"""

from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..interface.network import Batch
from ..utils.deadline import check_deadline
from ..utils.rng import get_global_states, set_global_states
from . import loop
from .fit import Fit

T = TypeVar("T")
#: A computation that yields the fits that it waits for, and returns a T.
Resumable = Generator[list[Fit], None, T]

#: The axes of `loop.Plan` in a batch. A shared step count keeps the loop's condition a scalar.
_PLAN_AXES = loop.Plan(None, 0, None, 0, 0, None, None)  # type: ignore[arg-type]
#: By signature, the number of fits whose steps fit in memory at once.
_MAX_WIDTHS: dict[Hashable, int] = {}


def get_max_run_count(parameter_count: int, data_bytes: int) -> int:
    """Return how many runs fit in memory. Each may have data of its own, and holds up to 16 copies of its weights."""
    if parameter_count > loop.MAX_SMALL_PARAMETER_COUNT:
        return 1
    return int(max(1, _get_memory_budget() // (2 * data_bytes + 64 * parameter_count)))


def split_into_groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def interleave(runs: Sequence[Resumable[T]]) -> Resumable[list[T]]:
    """Advance `runs` in turns, each with its own state of the global random generators, and return their results."""
    results: dict[int, T] = {}
    states = dict.fromkeys(range(len(runs)), get_global_states())
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(closing(run))
        while len(results) < len(runs):
            fits = []
            for index in sorted(states.keys() - results.keys()):
                set_global_states(states[index])
                try:
                    fits += next(runs[index])
                except StopIteration as stop:
                    results[index] = stop.value
                states[index] = get_global_states()
            if fits:
                yield fits
    return [results[index] for index in range(len(runs))]


def run_to_completion(run: Resumable[T]) -> T:
    """Train the fits that `run` yields, and return its result. The global random generators are left unchanged."""
    states = get_global_states()
    try:
        with closing(run):
            while True:
                train_fits(next(run))
    except StopIteration as stop:
        return stop.value
    finally:
        set_global_states(states)


def train_fits(fits: list[Fit]) -> None:
    """Train `fits` to their ends, stacking those that can share a program. An exception becomes their `error`."""
    groups = defaultdict(list)
    for fit in fits:
        if not fit.is_finished:
            leaves, structure = jax.tree.flatten(_get_arguments(fit))
            groups[(structure, *map(jax.typeof, leaves)), fit.step_count, fit.completed].append(fit)
    for (signature, *_), group in groups.items():
        try:
            if len(group) > 1 and signature not in _MAX_WIDTHS:
                _MAX_WIDTHS[signature] = _find_max_width(group[0])
            part_count = -(-len(group) // _MAX_WIDTHS.get(signature, 1))
            for part in split_into_groups(group, -(-len(group) // part_count)):
                _train_stacked(part) if len(part) > 1 else part[0].run.train(part[0])
        except Exception as error:
            for fit in group:
                fit.error = fit.error if fit.is_finished else error


def _get_arguments(fit: Fit) -> tuple[Any, ...]:
    return fit.run.method, fit.stage.net, fit.plan, fit.carry


def _find_max_width(fit: Fit) -> int:
    """From the memory that XLA plans for one run, whose program the verification probe needs anyway."""
    arguments = *_get_arguments(fit), np.zeros(fit.row_shape, np.int32), np.int32(0), np.int32(0)
    memory = loop.train_steps.jitted.lower(*arguments, raw_inputs=fit.raw_inputs).compile().memory_analysis()
    return int(
        max(1, _get_memory_budget() // max(memory.temp_size_in_bytes + memory.output_size_in_bytes, 1))
    )


def _train_stacked(fits: Sequence[Fit]) -> None:
    """The stacked state stays on the device between calls. A run that has diverged keeps its row, and is ignored."""
    source, offsets = _merge_sources([fit.plan.source for fit in fits])
    shared = {name: getattr(fits[0].plan, name) for name in ("step_count", "point_interval")}
    plans = [fit.plan._replace(source=None, **dict.fromkeys(shared)) for fit in fits]  # type: ignore[arg-type]
    method, net, plan, carry = _stack_trees(
        [(fit.run.method, fit.stage.net, plan, fit.carry) for fit, plan in zip(fits, plans, strict=True)]
    )
    plan = plan._replace(source=jax.device_put(source), **shared)
    while active := [index for index, fit in enumerate(fits) if not fit.is_finished]:
        start, stop = fits[active[0]].completed, min(fits[index].get_next_stop() for index in active)
        rows = np.zeros((len(fits), *fits[0].row_shape), np.int32)
        for index in active:
            rows[index] = fits[index].take_rows(stop) + offsets[index]
        carry, terms = train_stacked_steps(method, net, plan, carry, rows, np.int32(start), np.int32(stop))
        carries, terms = _unstack_tree(carry), np.asarray(terms)
        for index in active:
            fits[index].record_steps(stop, terms[index], carries[index])
        check_deadline()


def _merge_sources(sources: list[Batch]) -> tuple[Batch, list[int]]:
    """Concatenate the distinct ones of `sources`, and return the first row of each. Trials share a seed's data."""
    distinct: list[Batch] = []
    offsets = []
    for source in sources:
        # The labels are compared first, since they are smaller.
        matches = (
            i for i, other in enumerate(distinct) if all(map(np.array_equal, source[::-1], other[::-1]))
        )
        if (index := next(matches, len(distinct))) == len(distinct):
            distinct.append(source)
        offsets.append(index * len(source.y))
    return jax.tree.map(lambda *columns: np.concatenate(columns), *distinct), offsets


@jax.jit
def train_stacked_steps(
    method: Any, net: Any, plan: Any, carry: Any, rows: Any, start: Any, stop: Any
) -> Any:
    """`loop.train_steps` with a leading axis of runs, except on the fields that `_PLAN_AXES` shares."""
    train = jax.vmap(
        partial(loop.train_steps.function, raw_inputs=True), (0, 0, _PLAN_AXES, 0, 0, None, None)
    )
    return train(method, net, plan, carry, rows, start, stop)


@jax.jit
def _stack_trees(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _unstack_tree(tree: Any) -> list[Any]:
    width = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda leaf, row=row: leaf[row], tree) for row in range(width)]


def _get_memory_budget() -> int:
    """Return a third of the device's memory: one budget for the runs' arrays, and another for a step's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) // 3
