"""Which examples a run trains on and which it is scored on."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from ..interface.task import Data, Task
from ..utils.errors import InputError
from ..utils.rng import make_rng
from .input_validation import has_default_prepare, require_pixel_range, require_same_scale, validate_values

VALIDATION_FRACTION = 0.1
#: A smaller validation split is replaced by as many of `FOLD_COUNT` folds as it takes to score this many examples.
MIN_SCORED_COUNT = 500
FOLD_COUNT = 5
_CALIBRATION_FRACTION, _MAX_CALIBRATION_COUNT = 0.05, 1000
#: The loss and penalty of every step of a stage are held in memory, and written to each checkpoint.
_MAX_STEP_COUNT = 10_000_000


class Problem(NamedTuple):
    train: Data
    scored: Data
    #: Passed to methods for calibration. Continual tasks and collections have none.
    validation: Data | None = None


@dataclass(frozen=True)
class Split:
    """A task's data and pretrained weights: its inputs other than code and settings."""

    #: By name. A task that is not a collection has one, whose name is empty.
    problems: Mapping[str, Problem]
    scored_on: Literal["validation", "test"]
    pretrained: Mapping[str, Any]

    @property
    def is_collection(self) -> bool:
        return "" not in self.problems

    @property
    def first_problem(self) -> Problem:
        return next(iter(self.problems.values()))

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        arrays = [array for problem in self.problems.values() for data in problem for array in data or ()]
        for array in arrays + [weights for _, weights in sorted(flatten_dict(self.pretrained).items())]:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.hexdigest()


def load_tuning_split(task: Task) -> Split:
    """Split the training pool 90/10 into training and validation data. Test data is never loaded.

    It identifies a search's data, and serves checks and timings. Trials are scored on `load_trial_split`.
    """
    problems = _load_collection(task, final=False)
    if not problems:
        pool = _validate_data(task, task.training_data(), "training")
        train, validation = _hold_out_validation(task, pool)
        problems = {"": Problem(train, validation, None if task.continual else validation)}
    return _validate_split(task, Split(problems, "validation", task.pretrained()))


def load_trial_split(task: Task) -> Split:
    """The data of tuning runs: one problem for each fold. What a method may calibrate on is never scored."""
    problems = _load_collection(task, final=False)
    if not problems:
        pool = _validate_data(task, task.training_data(), "training")
        folds = _list_folds(pool.y, _get_groups(task, pool))
        for index, (train, scored) in enumerate(folds):
            count = (
                0
                if task.continual
                else min(math.ceil(_CALIBRATION_FRACTION * len(pool.y)), _MAX_CALIBRATION_COUNT)
            )
            parts = [pool.take(np.sort(indices)) for indices in (train[count:], scored, train[:count])]
            name = f"fold {index + 1}" if len(folds) > 1 else ""
            problems[name] = Problem(parts[0], parts[1], parts[2] if count else None)
    return _validate_split(task, Split(problems, "validation", task.pretrained()))


def compute_min_epochs(task: Task) -> int:
    """Return the fewest epochs that give the stages of a final run `task.min_step_count` steps on average."""
    problems = _load_collection(task, final=False)
    pools = [problem.train for problem in problems.values()]
    if not pools:
        pool = _validate_data(task, task.training_data(), "training")
        pools = [pool if task.trains_on_validation else _hold_out_validation(task, pool)[0]]
    subsets = [select_training_subset(task, Problem(pool, pool), 0) for pool in pools]
    sizes = [
        len(get_stage_data(task, subset, stage, 0).y) for subset in subsets for stage in range(task.stages)
    ]
    return math.ceil(task.min_step_count / max(fmean(math.ceil(size / task.batch_size) for size in sizes), 1))


def load_final_split(task: Task) -> Split:
    """Load training and test data. The validation split is held out unless the task trains on it."""
    problems = _load_collection(task, final=True)
    if not problems:
        pool = _validate_data(task, task.training_data(), "training")
        train, validation = (pool, None) if task.trains_on_validation else _hold_out_validation(task, pool)
        problems = {"": Problem(train, _validate_data(task, task.test_data(), "test"), validation)}
    return _validate_split(task, Split(problems, "test", task.pretrained()))


def get_stage_data(task: Task, data: Data, stage: int, seed: int) -> Data:
    return Data(*task.view(data, stage, make_rng(seed, "data", stage)))


def select_training_subset(task: Task, problem: Problem, seed: int) -> Data:
    return Data(*task.subset(problem.train, make_rng(seed, "subset")))


def _load_collection(task: Task, final: bool) -> dict[str, Problem]:
    return {
        name: Problem(
            _validate_data(task, train, f"{name} training"), _validate_data(task, test, f"{name} test")
        )
        for name, (train, test) in task.problems(final).items()
    }


def _get_groups(task: Task, pool: Data) -> np.ndarray:
    """Return the group of each example, (n,), numbered from 0."""
    groups = np.asarray(task.get_groups(pool))
    if groups.shape != pool.y.shape:
        raise InputError(
            f"get_groups must return one value for each of {len(pool.y)} examples, got {groups.shape}"
        )
    return np.unique(groups, return_inverse=True)[1]


def _hold_out_validation(task: Task, pool: Data) -> tuple[Data, Data]:
    train, validation = _split_indices(_get_groups(task, pool))
    return pool.take(np.sort(train)), pool.take(np.sort(validation))


def _find_oversized_groups(groups: np.ndarray) -> np.ndarray:
    """Return a mask of the groups that are always trained on, since one of them would dominate a validation score."""
    sizes = np.bincount(groups)
    return sizes > max(VALIDATION_FRACTION * len(groups) / 2, 2 * np.median(sizes) if len(sizes) else 0)


def _split_indices(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled training and validation indices, in which the examples of a group are adjacent."""
    # The same for every seed and method, so that no small subset ever contains a validation example.
    # RandomState's stream, unlike Generator's, is the same in every version of NumPy.
    order = np.random.RandomState(0).permutation(len(groups))
    first_positions = np.unique(groups[order], return_index=True)[1]
    priorities = first_positions + len(groups) * _find_oversized_groups(groups)
    order = order[np.argsort(priorities[groups[order]], kind="stable")]
    boundaries = np.r_[np.flatnonzero(np.diff(groups[order])) + 1, len(groups)]
    cut = boundaries[np.abs(boundaries - round(VALIDATION_FRACTION * len(groups))).argmin()]
    return order[cut:], order[:cut]


def _list_folds(labels: np.ndarray, groups: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each fold's training indices, shuffled, and its scored ones. No group is in both."""
    train, validation = _split_indices(groups)
    size, is_oversized = len(labels) // FOLD_COUNT, _find_oversized_groups(groups)
    if len(validation) >= MIN_SCORED_COUNT or (~is_oversized).sum() < FOLD_COUNT:
        return [(train, validation)]
    order = np.r_[validation, train]
    by_class = order[np.argsort(labels[order[: size * FOLD_COUNT]], kind="stable")]
    group_sizes, fold_sizes = np.bincount(groups), np.zeros(FOLD_COUNT, int)
    group_folds = np.full(len(group_sizes), -1)
    for group in dict.fromkeys(groups[by_class[~is_oversized[groups[by_class]]]].tolist()):
        group_folds[group] = fold = fold_sizes.argmin()
        fold_sizes[fold] += group_sizes[group]
    used_folds = np.flatnonzero(fold_sizes)[: math.ceil(MIN_SCORED_COUNT / size)]
    masks = [group_folds[groups[order]] == fold for fold in used_folds]
    # Folds of equal sizes share a compilation. Only groups make the sizes differ.
    train_count, scored_count = len(order) - fold_sizes[used_folds].max(), fold_sizes[used_folds].min()
    return [(order[~mask][:train_count], order[mask][:scored_count]) for mask in masks]


def _validate_data(task: Task, data: Data, part: str) -> Data:
    x, y = map(np.asarray, data)
    if x.dtype.hasobject:
        raise InputError(
            f"the {part} data has inputs of dtype {x.dtype}; convert them to a dense numeric array"
        )
    dtype_kinds, noun = ("iuf", "real target") if task.is_regression else ("iu", "integer label")
    if y.ndim != 1 or len(x) != len(y) or y.dtype.kind not in dtype_kinds:
        actual = f"inputs {x.shape} and {y.dtype} labels {y.shape}"
        advice = "; for regression, set likelihood = GaussianLikelihood()" * (y.dtype.kind not in dtype_kinds)
        raise InputError(f"the {part} data must have one {noun} for each input, got {actual}{advice}")
    if not np.isfinite(y).all():
        raise InputError(f"the {part} data has targets that are not finite")
    if np.issubdtype(x.dtype, np.floating) and not np.isfinite(x).all():
        raise InputError(f"the {part} data has inputs that are not finite")
    return Data(x, y)


def _validate_split(task: Task, split: Split) -> Split:
    """Raise `InputError` for invalid labels or inputs, as `subset` and `view` return them under seed 0."""
    if task.is_regression and (task.stages, task.classes) != (1, 1):
        actual = f"stages={task.stages}, classes={task.classes}"
        raise InputError(f"regression requires one stage and one output, got {actual}")
    dtypes: dict[str, np.dtype] = {}
    peaks: dict[str, int] = {}
    for name, problem in split.problems.items():
        suffix = f" of problem {name}" if name else ""
        train = select_training_subset(task, problem, 0)
        for stage in range(task.stages):
            parts = {"training": train, split.scored_on: problem.scored}
            if problem.validation and not stage:
                parts["validation"] = problem.validation
            shapes = {}
            for part, data in parts.items():
                x, labels = map(np.asarray, get_stage_data(task, data, stage, 0))
                subject = f"the {part} data of stage {stage + 1}{suffix}"
                if part in ("training", split.scored_on):
                    _validate_labels(task, labels, subject, is_training=part == "training")
                validate_values(task, x, subject, is_training=part == "training")
                dtypes[subject], shapes[part] = x.dtype, x.shape[1:]
                if has_default_prepare(task) and shapes[part] != shapes["training"]:
                    raise InputError(
                        f"{subject} has inputs of shape {shapes[part]}, but the training data has "
                        f"{shapes['training']}; reshape them, or override `prepare`"
                    )
                if part == "training" and x.dtype == np.uint8:
                    peaks[suffix] = max(peaks.get(suffix, 0), int(x.max(initial=0)))
    require_same_scale(task, dtypes)
    for suffix, peak in peaks.items():
        require_pixel_range(task, peak, f"the training data{suffix}")
    return split


def _validate_labels(task: Task, labels: np.ndarray, subject: str, is_training: bool) -> None:
    """Raise `InputError` if a stage is empty or too long, or has labels out of range."""
    if not len(labels):
        raise InputError(f"{subject} is empty")
    if not task.is_regression and (labels.min() < 0 or labels.max() >= task.classes):
        actual = f"{labels.min()} to {labels.max()}"
        raise InputError(f"{subject} has labels from {actual}, outside 0 to {task.classes - 1}")
    step_count = task.epochs * math.ceil(len(labels) / task.batch_size)
    if is_training and step_count > _MAX_STEP_COUNT:
        raise InputError(
            f"task.epochs × batches per epoch must be at most {_MAX_STEP_COUNT}, got {step_count}"
        )
