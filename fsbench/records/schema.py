"""The fields of run records and tuning records. docs/records.md describes each."""

from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator

FORMAT: Final = 2
#: The inputs of a user's plugin in a record of format 1, whose code hash has another definition too.
UNKNOWN_INPUTS = "unknown"
MINIMIZED_METRICS = ("nll", "rmse", "calibration_error", "forgetting")

T = TypeVar("T")
#: A field that is left out of the JSON when it is None.
Omissible = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
SettingValue = bool | int | float | str | None
Settings = dict[str, SettingValue]
Status = Literal["ok", "diverged", "failed"]
#: The task's ranked metric with ties broken by NLL, or NLL alone as in the paper.
SelectionRule = Literal["score", "nll"]
#: A trial's (strength, validation score), which JSON stores as a list.
TrialPoint = Annotated[
    tuple[SettingValue, float | None],
    BeforeValidator(lambda pair: tuple(pair) if type(pair) is list else pair),
]


class Model(BaseModel):
    # Unknown fields are kept, so that rewriting a record loses nothing.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class CodeHashes(Model):
    engine: str
    method: str
    task: str
    #: The version of what a user's plugin reads besides its source. None for a built-in one.
    method_inputs: Omissible[str] = None
    task_inputs: Omissible[str] = None


class Device(Model):
    """A device, with the options that change its arithmetic."""

    platform: str
    kind: str
    float64: bool
    matmul_precision: str
    xla_flags: str


class PairIdentity(Model):
    """The method, the task and their code."""

    format: int = FORMAT
    method: str
    method_version: int
    task: str
    task_version: int
    code: CodeHashes


class RunSettings(Model):
    method: Settings
    task: Settings


class RunIdentity(PairIdentity):
    """Everything that determines a run's result. Its hash is the record's `key`."""

    seed: int
    scored_on: Literal["validation", "test"]
    settings: RunSettings
    data_checksum: str
    libraries: dict[str, str]
    device: Device


class TaskProtocol(Model):
    #: The task settings that differ from their defaults.
    changed: Settings
    stages: int
    multi_head: bool
    metric: str
    caveat: str
    #: The task's own metrics of which a lower value is better.
    minimized: list[str] = Field([], exclude_if=lambda names: not names)
    is_regression: bool = Field(False, exclude_if=lambda is_regression: not is_regression)

    def get_sign(self, metric: str) -> int:
        """Return −1 if a lower value of `metric` is better, and otherwise 1."""
        return -1 if metric in (*MINIMIZED_METRICS, *self.minimized) else 1


class TuningSummary(Model):
    """The search that selected a run's settings."""

    rule: SelectionRule
    seeds: list[int]
    on_edge: list[str]
    validation: dict[str, float]
    changed: Settings
    #: The number of trials that did not crash.
    trials: int
    history: list[TrialPoint]
    #: The search's `pinned` and `created`, which format 1 did not store.
    pinned: Omissible[Settings] = None
    created: Omissible[str] = None
    #: The runs of finalists on further seeds that did not crash.
    reruns: int = Field(0, exclude_if=lambda count: not count)
    folds: int = Field(1, exclude_if=lambda count: count == 1)
    #: For each searched setting other than `strength`, its value in each trial of `history`.
    trial_settings: dict[str, list[SettingValue]] = Field({}, exclude_if=lambda columns: not columns)

    @property
    def run_count(self) -> int:
        return self.trials * len(self.seeds) + self.reruns


class StageSummary(Model):
    first_loss: float
    last_loss: float
    last_penalty: float


class TrainingSummary(Model):
    steps: int
    #: None for a stage without training steps. A collection of problems has no stages.
    stages: Omissible[list[StageSummary | None]] = None


class StorageCost(Model):
    """What a method keeps in addition to one network."""

    examples: int
    bytes: int


class CurvePoint(NamedTuple):
    """One point of `Curves`. A value is None if it was not computed or is not finite."""

    #: The steps completed in the run, without those of `adapt`.
    step: int
    stage: int
    loss: float | None
    penalty: float | None
    validation: float | None
    diagnostics: dict[str, float | None]

    def get_series(self, metric: str) -> dict[str, float | None]:
        """Return the values by their names in tables and logs. `metric` is the task's ranked metric."""
        series = {"loss": self.loss, "penalty": self.penalty, f"validation_{metric}": self.validation}
        return series | {f"diagnostics.{name}": value for name, value in self.diagnostics.items()}


class Curves(Model):
    """The points of a run by column. A validation score or diagnostics that no point has are left out."""

    step: list[int]
    stage: list[int]
    loss: list[float | None]
    penalty: list[float | None]
    validation: Omissible[list[float | None]] = None
    diagnostics: dict[str, list[float | None]] = Field({}, exclude_if=lambda columns: not columns)

    @classmethod
    def from_points(cls, points: list[CurvePoint]) -> Self:
        columns: dict[str, Any] = dict(zip(CurvePoint._fields, zip(*points, strict=True), strict=True))
        names = dict.fromkeys(name for point in points for name in point.diagnostics)
        columns["diagnostics"] = {name: [point.diagnostics.get(name) for point in points] for name in names}
        if all(point.validation is None for point in points):
            del columns["validation"]
        return cls(**columns)

    def list_points(self) -> list[CurvePoint]:
        scores = self.validation or [None] * len(self.step)
        rows = zip(self.step, self.stage, self.loss, self.penalty, scores, strict=True)
        return [
            CurvePoint(*row, {name: column[index] for name, column in self.diagnostics.items()})
            for index, row in enumerate(rows)
        ]

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        for column in (self.stage, self.loss, self.penalty, self.validation, *self.diagnostics.values()):
            if column is not None and len(column) != len(self.step):
                raise ValueError(f"a column has {len(column)} values, but step has {len(self.step)}")
        return self


class Measurements(Model):
    """The result of training and evaluation. A run that diverged or failed has empty `metrics`."""

    metrics: dict[str, FiniteFloat]
    scored: Omissible[list[int]] = None
    training: Omissible[TrainingSummary] = None
    stored: Omissible[StorageCost] = None
    #: Whether the run stored more examples, or took more steps, than its task allows.
    over_budget: bool = Field(False, exclude_if=lambda is_over: not is_over)
    accuracy_matrix: Omissible[list[list[float | None]]] = None
    problems: Omissible[dict[str, float]] = None
    timing: Omissible[dict[str, float]] = None
    curves: Omissible[Curves] = None


class Probe(Model):
    """The values of a few training steps under a run's settings, which `verify` compares."""

    seed: int
    #: For each call of `Stage.fit`, the value at each step.
    losses: list[list[FiniteFloat]]
    penalties: list[list[FiniteFloat]]
    #: For each stage, on a sample of the scored data after the last step. None if the probe diverged.
    nll: list[FiniteFloat] | None


def get_timestamp() -> str:
    """Return the current UTC time in a form whose lexicographic order is chronological."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class MethodPart(Model):
    """A user's method in a combination."""

    version: int
    code: str
    #: As in `RunRecord.plugin_classes`.
    class_path: Omissible[str] = None


class RunRecord(Measurements, RunIdentity):
    key: str
    #: For display only. `tuning` and `overridden` hold the same facts as data.
    settings_source: str
    tuning: TuningSummary | None
    #: Whether the user replaced any of the tuned or default method settings.
    overridden: bool
    shown: list[str]
    citation: str
    plugin_files: list[str]
    #: "MODULE.NAME" under "method" or "task", for each that was passed to Python as a class.
    plugin_classes: dict[str, str] = Field({}, exclude_if=lambda classes: not classes)
    #: For a combination, the parts that are not built in, by name.
    method_parts: dict[str, MethodPart] = Field({}, exclude_if=lambda parts: not parts)
    locations: dict[str, str]
    protocol: TaskProtocol
    needs_stage: bool
    status: Status
    error: Omissible[str] = None
    traceback: Omissible[str] = None
    seconds: float
    cpu_seconds: float
    batched: int
    #: Whether other workers used the same GPU, so that `seconds` includes their work.
    shared_device: bool = Field(False, exclude_if=lambda is_shared: not is_shared)
    probe: Omissible[Probe] = None
    created: str
    #: These two are not stored in the record. `discovery` sets them on reading.
    confirmed: str = Field("", exclude=True)
    is_published: bool = Field(False, exclude=True)

    @property
    def last_used(self) -> str:
        """When a command last computed or reused this run."""
        return max(self.created, self.confirmed)

    @property
    def took_steps(self) -> bool:
        """Whether the run trained by gradient steps. One that diverged stores no count, and is assumed to have."""
        return self.status == "diverged" or bool(self.training and self.training.steps)

    @property
    def tuning_time(self) -> str:
        return (self.tuning.created or self.created) if self.tuning else ""

    @model_validator(mode="after")
    def _validate_finished_run(self) -> Self:
        if self.status == "ok":
            required = ["rmse"] if self.protocol.is_regression else ["accuracy", "calibration_error"]
            for name in (*required, "nll", self.protocol.metric):
                if name not in self.metrics:
                    raise ValueError(f"metrics.{name} is required when status is 'ok'")
            if not 0 <= self.metrics.get("accuracy", 0) <= 1:
                raise ValueError(f"metrics.accuracy must be from 0 to 1, got {self.metrics['accuracy']}")
            if self.stored is None:
                raise ValueError("stored is required when status is 'ok'")
        return self


class SweepPoint(Model):
    """The runs at one point of a sweep's grid. It is passed between processes, and not stored."""

    values: Settings
    runs: list[RunRecord]
    #: Whether `values` are those that `run` would use, and where the other settings come from.
    is_centre: bool
    source: str


#: The fields of a tuning record that differ when the same search is repeated.
TIMING_FIELDS: Any = {
    "created": True,
    "trials": {"__all__": {"seconds": True, "reruns": {"__all__": {"seconds"}}}},
}


class Outcome(Model):
    """The result of one or more tuning runs. Its validation metrics are further fields, under their own names."""

    __pydantic_extra__: dict[str, float] = Field(init=False)

    status: Status
    seconds: float
    error: Omissible[str] = None

    @property
    def metrics(self) -> dict[str, float]:
        return self.__pydantic_extra__


class Trial(Outcome):
    """One point of a search, with its outcome on the search's `seeds`."""

    settings: Settings
    #: For a finalist, one for each of the search's `rerun_seeds`.
    reruns: list[Outcome] = Field([], exclude_if=lambda reruns: not reruns)


class TuningSelection(Model):
    """The settings that one rule selects."""

    #: None if no trial finished. Such a record is returned, but never stored.
    winner: Settings | None
    #: The means over all of the winner's seeds.
    validation: dict[str, float]
    on_edge: list[str]


class TuningRecord(TuningSelection, PairIdentity):
    """A search. Its own selection is that of `rule`."""

    rule: SelectionRule
    changed: Settings
    #: The method settings that the user fixed, which the search does not vary.
    pinned: Settings
    space: dict[str, dict[str, Any]]
    metric: str
    seeds: list[int]
    rerun_seeds: list[int] = []
    #: The folds of the training pool that each run trains and scores on.
    folds: int = 1
    trials: list[Trial]
    data_checksum: str
    libraries: dict[str, str]
    device: Device
    created: str
    selections: dict[SelectionRule, TuningSelection]
    #: `space` after its ranges grew.
    final_space: dict[str, dict[str, Any]]
    #: The trials that were requested. A small discrete space has fewer.
    trial_budget: int

    @property
    def failure_count(self) -> int:
        """The number of trials of which a run crashed."""
        return sum(any(o.status == "failed" for o in (trial, *trial.reruns)) for trial in self.trials)

    def select(self, rule: SelectionRule) -> Self:
        return self.model_copy(update=dict(self.selections[rule]) | {"rule": rule})

    def summarize(self) -> TuningSummary:
        scores = (trial.metrics.get(self.metric) for trial in self.trials)
        strengths = ((self.pinned | trial.settings).get("strength") for trial in self.trials)
        fields = {"rule", "seeds", "on_edge", "validation", "changed", "pinned", "created", "folds"}
        return TuningSummary(
            **self.model_dump(include=fields),
            trials=sum(trial.status != "failed" for trial in self.trials),
            reruns=sum(rerun.status != "failed" for trial in self.trials for rerun in trial.reruns),
            trial_settings={
                name: [trial.settings.get(name) for trial in self.trials]
                for name in self.space
                if name != "strength"
            },
            history=[(x, y and round(y, 5)) for x, y in zip(strengths, scores, strict=True)],
        )
