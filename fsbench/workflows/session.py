"""Running and tuning a request. The command line, the Python API, suites and workers all use this."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..execution.dispatch import dispatch_requests
from ..execution.identification import InputIdentifier, estimate_inputs
from ..execution.options import ExecutionOptions, RunRequest, TuneRequest
from ..execution.pairs import MethodTaskPair, TaskData, build_pairs
from ..execution.runner import plan_jobs, run_pairs
from ..execution.settings_resolution import resolve_settings
from ..execution.tensorboard import require_tensorboard
from ..execution.worker_count import choose_worker_count
from ..interface.data_files import MissingDataError
from ..interface.settings import get_location_settings
from ..plugins.registry import Registry
from ..records.schema import RunRecord, TuningRecord
from ..training.run_batching import split_into_groups
from ..training.splits import Split
from ..tuning.tuner import tune_pairs
from ..utils.compilation_cache import enable_compilation_cache
from ..utils.console import log_message
from ..utils.deadline import enforce_timeout
from ..utils.errors import InputError
from ..utils.filesystem import require_writable
from ..utils.formatting import Values, prefix_names
from .descriptions import store_descriptions

R = TypeVar("R", bound=RunRequest)
WORKER_MODULE = f"{__package__}.worker"


class BenchmarkSession:
    """The pairs of method and task of a request, validated as far as is possible without loading data."""

    def __init__(self, request: RunRequest, is_worker: bool = False) -> None:
        self.request, self._is_worker, self._has_logged_remarks = request, is_worker, is_worker
        self.registry = Registry(request.plugins)
        pairs, self.declines = build_pairs(self.registry, request)
        if request.requires_workers:
            _require_loadable_by_workers(pairs)
        #: Their inputs are estimates, since only a process that trains may probe.
        self.pairs = [estimate_inputs(pair, request.output_directory) for pair in pairs]
        self.identify = InputIdentifier(request.output_directory).identify

    def load_data(self, get_split: Callable[[TaskData], Split]) -> None:
        """Load and validate a split of every task, so that an error precedes any training."""
        try:
            for pair in self.pairs:
                get_split(pair.data)
        except MissingDataError as error:
            bundled = ", ".join(p.name for p in self.registry.load_all("task") if p.cls.bundled)
            raise InputError(f"{error} These tasks need no download: {bundled}.") from error

    def run(self) -> list[RunRecord]:
        """Return one record for each pair and seed."""
        request = self.request

        def count_pending_runs(pair: MethodTaskPair) -> int:
            return sum(job.load_cached_record() is None for job in plan_jobs(pair, request))

        with enforce_timeout(request.timeout_minutes):
            self.prepare(["runs", *["saved"] * bool(request.saved_kinds)], lambda data: data.final)
            if not self._is_worker:
                store_descriptions(self.pairs, self.declines, request.output_directory)
            pending = ((pair, pair.data.final, count_pending_runs(pair)) for pair in self.pairs)
            if not (worker_count := self.count_workers(pending, len(self.pairs) * request.seed_count)):
                pairs = [*map(self.identify, self.pairs)]
                return run_pairs(pairs, request)
            # Seeds are split only to occupy all workers, since they share a compilation and, on a GPU, a batch.
            workers_per_pair = math.ceil(worker_count / len(self.pairs))
            requests = [
                build_worker_request(request, pair, first_seed=seeds[0], seeds=len(seeds))
                for pair in self.pairs
                for seeds in split_into_groups(
                    request.seeds, math.ceil(request.seed_count / workers_per_pair)
                )
            ]
            return dispatch_requests(WORKER_MODULE, requests, request, worker_count)

    def tune(self, request: TuneRequest, pairs: list[MethodTaskPair] | None = None) -> list[TuningRecord]:
        """Return one tuning record for each of `pairs`, by default all, under the budget of `request`."""
        pairs = self.pairs if pairs is None else pairs

        def count_pending_runs(pair: MethodTaskPair) -> int:
            settings, budget = (
                resolve_settings(pair, request.output_directory),
                (request.trial_count, request.seed_count),
            )
            return (
                0
                if settings.is_own and settings.is_current and settings.budget == budget
                else math.prod(budget)
            )

        with enforce_timeout(request.timeout_minutes):
            self.prepare(["trials", "tuning"], lambda data: data.tuning and data.trials)
            pending = ((pair, pair.data.trials, count_pending_runs(pair)) for pair in pairs)
            if not (worker_count := self.count_workers(pending, len(pairs))):
                return tune_pairs([*map(self.identify, pairs)], request)
            requests = [build_worker_request(request, pair) for pair in pairs]
            return dispatch_requests(WORKER_MODULE, requests, request, worker_count)

    def count_workers(self, pending: Iterable[tuple[MethodTaskPair, Split, int]], part_count: int) -> int:
        """Return the workers for work that divides into `part_count` parts, or 0 to compute in this process."""
        if self.request.requires_workers:
            return self.request.explicit_worker_count or 1
        if self.request.worker_count != "auto" or part_count == 1:
            return 0
        count = min(part_count, choose_worker_count([item for item in pending if item[2]]))
        return count if count > 1 else 0

    def _log_remarks(self) -> None:
        """Describe each task's data and the skipped pairs, once for each command."""
        if self._has_logged_remarks:
            return
        self._has_logged_remarks = True
        for name, task in {pair.task_plugin.name: pair.task for pair in self.pairs}.items():
            for line in task.describe_data():
                log_message(f"{name}: {line}")
        for decline in self.declines:
            log_message(str(decline))

    def prepare(self, directory_names: list[str], get_split: Callable[[TaskData], Split]) -> None:
        """Do all that can fail before training: create the output directories, and load the data."""
        if self.request.log:
            require_tensorboard()
        for name in directory_names + ["tensorboard"] * bool(self.request.log):
            require_writable(self.request.output_directory / name)
        enable_compilation_cache()
        self.load_data(get_split)
        self._log_remarks()


def _require_loadable_by_workers(pairs: list[MethodTaskPair]) -> None:
    for plugin in (plugin for pair in pairs for plugin in (pair.method_plugin, pair.task_plugin)):
        if plugin.code.class_path:
            raise InputError(
                f"the workers of `jobs` and `slurm` cannot load the class {plugin.code.class_path} from this "
                f"process; put it in a file, and pass the name {plugin.name!r} with plugins='FILE.py'"
            )


def list_overrides(pair: MethodTaskPair) -> Values:
    """Return the settings under which the pair's names select it again."""
    task_settings = pair.task_overrides | get_location_settings(pair.task)
    return prefix_names(pair.method_overrides, "method.") | prefix_names(task_settings, "task.")


def build_worker_request(request: R, pair: MethodTaskPair, **keywords: Any) -> R:
    """Restrict `request` to one pair, to be executed in the worker's own process."""
    return request.build(
        request.model_dump(exclude=set(ExecutionOptions.model_fields))
        | {"methods": pair.method_plugin.name, "tasks": pair.task_plugin.name}
        | {"settings": list_overrides(pair)}
        | {"plugins": [path.resolve() for path in request.plugins], "out": request.output_directory.resolve()}
        | {"log": request.log}
        | ({"save": request.saved_kinds} if request.saved_kinds else {})
        | keywords
    )
