"""Whether a rerun differs from a stored run by more than rounding. docs/running.md gives the measured deviations."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from ..records.schema import Device, Probe, RunIdentity, RunRecord, StageSummary
from ..report.metric_formats import get_format
from ..report.statistics import Row


class _Tolerances(NamedTuple):
    """Relative tolerances for values in which training has not yet amplified rounding errors."""

    probe_loss: float
    probe_penalty: float
    probe_nll: float
    first_loss: float


_FLOAT32_TOLERANCES = _Tolerances(probe_loss=2e-3, probe_penalty=2e-2, probe_nll=1e-2, first_loss=2e-2)
#: An accelerator rounds the factors of a matrix product, on a GPU to the 11 bits of TF32.
_TF32_TOLERANCES = _Tolerances(probe_loss=5e-2, probe_penalty=0.3, probe_nll=5e-2, first_loss=5e-2)

#: After many steps, rounding changes a run about as much as another seed does. These apply to such values.
_DEVIATION_COUNT, _LATE_LOSS_FACTOR = 5, 2
#: A spike of the loss in the last epoch can multiply a penalty by hundreds, so this detects only one that vanishes.
_LAST_PENALTY_FACTOR = 10_000
#: A last penalty below this may underflow to 0 in a rerun.
_NEGLIGIBLE_PENALTY = 1e-6
_MIN_SCORE_TOLERANCE = 0.002
#: Fewer seeds give no estimate of the spread, so the score tolerance is at least the second value.
_MIN_SEED_COUNT, _FEW_SEEDS_SCORE_TOLERANCE = 3, 0.05
#: If two runs' test NLLs agree this closely, their predictions do too, and so must their scores.
_SAME_PREDICTIONS_TOLERANCE = 1e-6
_RESULT_FIELDS = {"status", "error", "metrics", "training", "accuracy_matrix", "problems"}


class ExpectedProbe(NamedTuple):
    probe: Probe
    device: Device


class Comparison(NamedTuple):
    verdict: str
    #: The names of the quantities that differ by more than their tolerance.
    mismatches: list[str]


def compare_runs(
    row: Row, stored: RunRecord, rerun: RunRecord, expected_probe: ExpectedProbe | None
) -> Comparison:
    """Compare `rerun` with `stored`, the run of the same seed in `row`."""
    if rerun.status == "failed":
        return Comparison("failed", [])
    for field in ("data_checksum", "task_version", "method_version"):
        if getattr(stored, field) != getattr(rerun, field):
            return Comparison(f"another {field.replace('_', ' ')}", [])
    mismatches = [name for name, is_match in _run_checks(row, stored, rerun, expected_probe) if not is_match]
    is_identical = stored.model_dump(include=_RESULT_FIELDS) == rerun.model_dump(include=_RESULT_FIELDS)
    if not mismatches and not is_identical and _must_be_identical(stored, rerun):
        mismatches = ["results of the same code and CPU"]
    if mismatches:
        return Comparison(
            "diverged" if stored.status != rerun.status == "diverged" else "different", mismatches
        )
    return Comparison("identical" if is_identical else "close", [])


def get_score_tolerance(row: Row, stored: RunRecord, rerun: RunRecord) -> float:
    """Return the largest difference of the ranked metric that rounding can cause between two finished runs."""
    metric = stored.protocol.metric
    scale = max(0.0 if get_format(metric).has_units else 1.0, abs(stored.metrics[metric]))
    is_same_nll = math.isclose(
        stored.metrics["nll"], rerun.metrics["nll"], rel_tol=_SAME_PREDICTIONS_TOLERANCE
    )
    if is_same_nll or not stored.took_steps:
        return _MIN_SCORE_TOLERANCE * scale
    scores = row.get_values(metric)
    deviations = [stdev(scores) if len(scores) > 1 else 0.0]
    if metric == "accuracy" and stored.scored:
        # On a small test set, a few seeds can agree by chance.
        accuracy = stored.metrics[metric]
        deviations.append(math.sqrt(accuracy * (1 - accuracy) / max(stored.scored)))
    minimum = _MIN_SCORE_TOLERANCE if len(scores) >= _MIN_SEED_COUNT else _FEW_SEEDS_SCORE_TOLERANCE
    return max(_DEVIATION_COUNT * max(deviations), minimum * scale)


def _must_be_identical(stored: RunRecord, rerun: RunRecord) -> bool:
    def get_identity(run: RunRecord) -> dict[str, object]:
        # The id of a plugin's inputs depends on the history of its output directory, and a rerun's is empty.
        excluded = {"code": {"method_inputs", "task_inputs"}}
        return run.model_dump(include=set(RunIdentity.model_fields), exclude=excluded)

    return rerun.device.platform == "cpu" and get_identity(stored) == get_identity(rerun)


def _run_checks(
    row: Row, stored: RunRecord, rerun: RunRecord, expected_probe: ExpectedProbe | None
) -> Iterator[tuple[str, bool]]:
    """Yield (name, whether it agrees) for each quantity that can be compared."""
    yield "settings", _have_same_settings(stored, rerun)
    if expected_probe:
        tolerances = _get_tolerances(expected_probe.device, rerun.device)
        yield "probe", _is_probe_close(expected_probe.probe, rerun.probe, tolerances)
    yield "status", stored.status == rerun.status
    if not stored.status == rerun.status == "ok":
        return
    tolerances = _get_tolerances(stored.device, rerun.device)
    yield "steps", _get_step_count(stored) == _get_step_count(rerun)
    if not stored.took_steps:
        yield "NLL", math.isclose(stored.metrics["nll"], rerun.metrics["nll"], rel_tol=tolerances.probe_loss)
    if (expected := _get_stages(stored)) and (actual := _get_stages(rerun)):
        first_losses = expected[0].first_loss, actual[0].first_loss
        yield "first loss", math.isclose(*first_losses, rel_tol=tolerances.first_loss)
        mean_losses = (fmean(abs(stage.first_loss) for stage in stages) for stages in (expected, actual))
        yield "later losses", len(expected) == 1 or _is_within_factor(*mean_losses, factor=_LATE_LOSS_FACTOR)
        penalties = [fmean(abs(stage.last_penalty) for stage in stages) for stages in (expected, actual)]
        is_negligible = max(penalties) < _NEGLIGIBLE_PENALTY
        yield "last penalties", is_negligible or _is_within_factor(*penalties, factor=_LAST_PENALTY_FACTOR)
    metric = stored.protocol.metric
    difference = abs(stored.metrics[metric] - rerun.metrics.get(metric, math.inf))
    yield "score", difference <= get_score_tolerance(row, stored, rerun)


def _have_same_settings(stored: RunRecord, rerun: RunRecord) -> bool:
    """Compare the settings that both runs have, since a release may add or remove one without a new version."""
    pairs = (stored.settings.method, rerun.settings.method), (stored.settings.task, rerun.settings.task)
    return all(old[name] == new[name] for old, new in pairs for name in old.keys() & new.keys())


def _get_tolerances(*devices: Device) -> _Tolerances:
    is_float32 = all(device.platform == "cpu" for device in devices)
    return _FLOAT32_TOLERANCES if is_float32 else _TF32_TOLERANCES


def _is_probe_close(expected: Probe, actual: Probe | None, tolerances: _Tolerances) -> bool:
    return (
        actual is not None
        and expected.seed == actual.seed
        and _compute_deviation(expected.losses, actual.losses) <= tolerances.probe_loss
        and _compute_deviation(expected.penalties, actual.penalties) <= tolerances.probe_penalty
        and _compute_deviation([expected.nll or []], [actual.nll or []]) <= tolerances.probe_nll
    )


def _compute_deviation(expected: Sequence[list[float]], actual: Sequence[list[float]]) -> float:
    """Return the largest difference as a fraction of the largest magnitude in its list, or inf for other shapes."""
    if list(map(len, expected)) != list(map(len, actual)):
        return math.inf
    deviations = (
        abs(a - b) / max(map(abs, old + new))
        for old, new in zip(expected, actual, strict=True)
        for a, b in zip(old, new, strict=True)
        if a != b
    )
    return max(deviations, default=0.0)


def _is_within_factor(*values: float, factor: float) -> bool:
    return max(values) <= factor * min(values)


def _get_step_count(run: RunRecord) -> int:
    return run.training.steps if run.training else 0


def _get_stages(run: RunRecord) -> list[StageSummary]:
    return [stage for stage in (run.training and run.training.stages) or () if stage]
