"""How many workers `--jobs auto` starts."""

import os
from collections.abc import Sequence

from ..interface.model import inspect_model
from ..kernels.backend import get_backend
from ..records.provenance import count_cores
from ..training.loop import MAX_SMALL_PARAMETER_COUNT
from ..training.splits import Split, select_training_subset
from .pairs import MethodTaskPair

#: Starting workers costs about 3 seconds, which only work of this estimated length repays.
MIN_SECONDS = 12.0
_COMPILATION_SECONDS, _SECONDS_PER_EXAMPLE = 3.0, 2e-5
#: Each worker has a thread for every core, since the rounding of its results depends on their number.
_MAX_WORKER_COUNT = 8
_WORKER_BYTES = 2 * 2**30


def choose_worker_count(pending: Sequence[tuple[MethodTaskPair, Split, int]]) -> int:
    """Return 1 unless workers would finish sooner. `pending` has each pair with its data and its runs to compute."""
    for pair, _, _ in pending:
        if pair.method_plugin.code.class_path or pair.task_plugin.code.class_path or pair.task.data_parallel:
            return 1
    seconds, data_bytes = 0.0, 0
    for pair, split, run_count in pending:
        task, problem = pair.task, split.first_problem
        example_count = len(select_training_subset(task, problem, 0).y) * task.epochs * len(split.problems)
        seconds += _COMPILATION_SECONDS + _SECONDS_PER_EXAMPLE * example_count * run_count
        data_bytes = max(data_bytes, problem.train.x.nbytes * len(split.problems))
    if seconds < MIN_SECONDS or get_backend().batches_runs or not hasattr(os, "sysconf"):
        return 1
    # A large model occupies all cores, and may need most of the memory.
    if any(inspect_model(pair.task).parameter_count > MAX_SMALL_PARAMETER_COUNT for pair, _, _ in pending):
        return 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(count_cores(), _MAX_WORKER_COUNT, memory_bytes // (_WORKER_BYTES + 6 * data_bytes)))
