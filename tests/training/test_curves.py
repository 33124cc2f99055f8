"""The training curves in records, as a DataFrame and in TensorBoard's event files."""

import json
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_methods.none import Plain
from harness import get_cached_split, run_batched
from tensorboardX.proto.event_pb2 import Event
from toys import Blobs, ManyBlobs, RolledBlobs

import fsbench as api
from fsbench import Data, Method
from fsbench.records import read_runs
from fsbench.training import checkpoints, curves
from fsbench.training.checkpoints import Checkpoints
from fsbench.training.curves import CurveRecorder
from fsbench.training.experiment import start_run, train_and_evaluate
from fsbench.training.splits import Problem, Split

#: 6 steps in each epoch, so 300 steps in 3 calls to the device.
TASK = Blobs(epochs=50)
COUNTER_PLUGIN = """
import jax.numpy as jnp
from fsbench import Method, setting
from dataclasses import dataclass

@dataclass(frozen=True)
class Counter(Method):
    limit: float = setting(1e9)

    def penalty(self, step):
        return jnp.where(step.count < self.limit, 0.0, jnp.inf)

    def get_diagnostics(self, step):
        return {"count": step.count}
"""


class Counter(Method):
    def penalty(self, step):
        return step.count.astype(float)

    def get_diagnostics(self, step):
        return {"loss": self.loss(step), "count": step.count, "infinite": jnp.inf}


@pytest.fixture(autouse=True)
def score_after_every_call(monkeypatch):
    monkeypatch.setattr(curves, "SCORED_FRACTION", 10)


def record_run(method, task=TASK, seed=0, split=None, checkpoints=None, **options):
    split = split or get_cached_split(task)
    return train_and_evaluate(method, task, split, seed, checkpoints, recorder=CurveRecorder(**options))


def get_scores(result):
    return {p.step: p.validation for p in result.curves.list_points() if p.validation is not None}


def read_events(directory):
    """Return {tag: {step: value}}. A frame is a uint64 length, its CRC, an event and its CRC."""
    (path,) = Path(directory).iterdir()
    content, series = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            series.setdefault(value.tag, {})[event.step] = value.simple_value
    return series


def test_points_hold_mean_terms_and_the_diagnostics_of_their_last_step():
    result = record_run(Counter())
    steps = np.arange(4, 301, 4)
    assert result.curves.step == list(steps)
    assert result.curves.penalty == list(steps - 2.5)
    assert result.curves.diagnostics["count"] == list(steps - 1)
    assert result.curves.diagnostics["infinite"] == [None] * 75
    assert np.mean(result.curves.diagnostics["loss"]) == pytest.approx(np.mean(result.curves.loss), rel=0.2)
    assert list(get_scores(result)) == [128, 256, 300]


def test_curves_change_no_result_and_a_second_seed_compiles_nothing(compilations):
    expected = train_and_evaluate(Plain(), TASK, get_cached_split(TASK), 1).metrics
    record_run(Counter())
    compilations.clear()
    assert record_run(Plain(), seed=1).metrics == expected
    assert record_run(Counter(), seed=1).metrics == expected
    assert compilations == []


def test_the_number_of_scores_follows_from_the_example_counts(monkeypatch):
    # 4,800 examples are trained on, and each score takes a chunk of 500.
    for fraction, steps in [(0.25, [128, 300]), (0.01, [300])]:
        monkeypatch.setattr(curves, "SCORED_FRACTION", fraction)
        assert list(get_scores(record_run(Plain()))) == steps


def test_curves_do_not_depend_on_test_data():
    train, test, validation = get_cached_split(TASK).first_problem
    poisoned = Split({"": Problem(train, Data(-100 * test.x, (test.y + 1) % 3), validation)}, "test", {})
    result, expected = record_run(Plain(), split=poisoned), record_run(Plain())
    assert result.metrics != expected.metrics
    assert result.curves == expected.curves and len(get_scores(result)) == 3
    assert not {*map(bytes, validation.x)} & {*map(bytes, train.x)}


def test_the_last_score_uses_predict_and_the_current_running_statistics():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(3)(nn.BatchNorm(use_running_average=not train)(5 + 3 * x))

    class NormalizedBlobs(Blobs):
        metric = "nll"

        def network(self):
            return Network()

    class Tempered(Method):
        def predict(self, net, params, state, batch, key):
            return net(params, batch) / 2

    train, _, validation = get_cached_split(TASK).first_problem
    split = Split({"": Problem(train, validation, validation)}, "test", {})
    result = record_run(Tempered(), NormalizedBlobs(), split=split)
    assert result.curves.validation[-1] == pytest.approx(result.metrics["nll"], rel=1e-3)


def test_a_continual_run_has_no_validation_score_and_no_steps_of_adapt():
    class Adapted(Method):
        def adapt(self, stage, params, state, head):
            return stage.fit(params, state)

    result = record_run(Adapted(), RolledBlobs())
    assert result.curves.validation is None
    assert result.curves.step == list(range(1, 64)) and result.training.steps == 126
    assert result.curves.stage == [0] * 21 + [1] * 21 + [2] * 21


class LateState(Method):
    traced_prediction = False

    def learn(self, stage, params, state):
        return stage.fit(params, state)[0], 1.0

    def predict(self, net, params, state, batch, key):
        return np.random.normal(size=(len(batch.y), 3)) * state


class LateScale(Method):
    traced_prediction = False

    def end_stage(self, stage, params, state):
        return 1.0

    def predict(self, net, params, state, batch, key):
        return np.asarray(batch.x)[:, :3] * (state or 0.0)


@pytest.mark.parametrize("method", [LateState(), LateScale()])
def test_a_method_that_cannot_predict_during_fit_has_no_validation_score(method):
    result = record_run(method)
    assert result.curves.validation is None and len(result.curves.loss) == 75
    assert result.metrics == train_and_evaluate(method, TASK, get_cached_split(TASK), 0).metrics


def test_several_fits_share_100_points():
    class ThreeFits(Method):
        def learn(self, stage, params, state):
            for _ in range(3):
                params, state = stage.fit(params, state)
            return params, state

    result = record_run(ThreeFits())
    assert 90 <= len(result.curves.step) <= 100 and result.curves.step[-1] == 900
    assert len(get_scores(result)) == 9


@pytest.mark.parametrize("value", [1.0, {"norms": np.ones(2)}, {"name": "text"}, {0: 1.0}])
def test_diagnostics_must_be_scalars_by_name(value):
    @dataclass(frozen=True)
    class Invalid(Method):
        def get_diagnostics(self, step):
            return value

    with pytest.raises(TypeError, match="get_diagnostics must return"):
        record_run(Invalid())


@pytest.mark.parametrize(
    ("task", "interrupt_at_call"), [(TASK, 2), (ManyBlobs(epochs=50), 4)], ids=["fit", "collection"]
)
def test_a_resumed_run_has_and_streams_the_same_curves(task, interrupt_at_call, tmp_path, monkeypatch):
    save_if_due, calls, points = Checkpoints.save_if_due, [], []

    def save_and_interrupt(*arguments):
        calls.append(save_if_due(*arguments))
        if len(calls) == interrupt_at_call:
            raise KeyboardInterrupt

    expected = record_run(Counter(), task).curves
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Checkpoints, "save_if_due", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        record_run(Counter(), task, checkpoints=Checkpoints(tmp_path))
    result = record_run(Counter(), task, checkpoints=Checkpoints(tmp_path), write_point=points.append)
    assert result.curves == expected and points == expected.list_points()
    assert len(calls) == result.training.steps // 100


def test_batched_runs_have_the_curves_of_single_ones(emulate_accelerator):
    singles, widths = [record_run(Counter(), seed=seed) for seed in range(2)], emulate_accelerator()
    runs = [
        start_run(Counter(), TASK, get_cached_split(TASK), seed, recorder=CurveRecorder())
        for seed in range(2)
    ]
    for batched, single in zip(run_batched(runs), singles, strict=True):
        assert set(widths) == {2} and batched.curves.validation == single.curves.validation
        assert batched.curves.loss == pytest.approx(single.curves.loss, rel=5e-3)
        assert batched.curves.diagnostics["count"] == single.curves.diagnostics["count"]
        assert get_scores(batched) == get_scores(single)


def test_records_tables_and_event_files_hold_the_same_curves(fsbench, toys):
    Path("counter.py").write_text(COUNTER_PLUGIN)
    line = f"run {toys} --plugin counter.py --method counter --task blobs --json"
    (stored,) = fsbench(line).json
    assert not Path("results/tensorboard").exists()
    assert fsbench(f"{line} --log tensorboard").json == [stored]
    assert fsbench(f"{line} --log tensorboard").json == [stored]
    (diverged,) = fsbench(f"{line} --log tensorboard --set method.limit=5").json
    assert diverged["status"] == "diverged" and diverged["curves"]["step"] == [1, 2, 3, 4, 5]
    assert len(read_runs([Path("results")])) == 2

    frame = api.load_curves("results")
    series = ["loss", "penalty", "validation_accuracy", "diagnostics.count"]
    assert list(frame) == ["method", "task", "seed", "key", "step", "stage", *series]
    for record in (stored, diverged):
        name = f"runs/blobs/counter-seed0-{record['key']}"
        (text,) = (t for t in Path(f"results/{name}.json").read_text().splitlines() if '"curves"' in t)
        assert json.loads(f"{{{text}}}") == {"curves": record["curves"]}
        rows, events = (
            frame[frame["key"] == record["key"]].set_index("step"),
            read_events(f"results/tensorboard/{name}"),
        )
        assert list(rows["loss"]) == record["curves"]["loss"]
        for column in ("stage", *series):
            assert events.get(column, {}) == pytest.approx(rows[column].dropna().to_dict())


def test_trials_stream_their_curves_and_store_none(fsbench, toys):
    assert fsbench(f"tune {toys} --method none --task blobs --trials 1 --log tensorboard").exit_code == 0
    (directory,) = Path("results/tensorboard/trials/blobs").iterdir()
    assert list(read_events(directory)["validation_accuracy"]) == [15]
    assert "curves" not in json.loads(Path(f"results/trials/blobs/{directory.name}.json").read_text())


def test_workers_receive_the_log_option(fsbench, toys, monkeypatch):
    def raise_log_option(module, requests, options, worker_count):
        raise api.InputError(f"log={requests[0].log}")

    monkeypatch.setattr("fsbench.workflows.session.dispatch_requests", raise_log_option)
    result = fsbench(f"run {toys} --method none --task blobs --jobs 2 --log tensorboard")
    result.assert_input_error("log=tensorboard")


def test_a_missing_tensorboard_extra_is_reported_before_training(fsbench, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    fsbench("run --method none --task digits --log tensorboard").assert_input_error(
        'pip install ".[tensorboard]"'
    )
    assert not Path("results").exists()


def test_a_predict_that_caches_in_its_state_is_not_affected_by_validation_scores():
    class CachesOffset(Method):
        traced_prediction = False

        def start(self, stage, params):
            return params, {}

        def predict(self, net, params, state, batch, key):
            logits = net(params, batch)
            return logits - state.setdefault("offset", logits[:1])

    recorded, plain = (
        train_and_evaluate(CachesOffset(), TASK, get_cached_split(TASK), 0, recorder=recorder)
        for recorder in (CurveRecorder(), None)
    )
    assert recorded.curves.validation and recorded.metrics == plain.metrics
