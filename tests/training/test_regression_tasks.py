"""Regression through `GaussianLikelihood`: its metrics, its units, and every method on it."""

from dataclasses import dataclass

import flax.linen as nn
import numpy as np
import pytest
from fsbench_methods.none import Plain
from harness import get_cached_split, run_without_timing
from scipy import stats

import fsbench
from fsbench import Data, GaussianLikelihood, InputError, Method, Task, cross_entropy
from fsbench.plugins.registry import Registry, build_method
from fsbench.report.metric_formats import get_format
from fsbench.training.splits import load_final_split

METHODS = {plugin.name: plugin for plugin in Registry().load_all("method")}
CONTINUAL_METHODS = {
    "ewc",
    "si",
    "vcl",
    "fromp",
    "frcl",
    "replay",
    "sfsvi",
    "lwf",
    "derpp",
    "agem",
    "sfr",
    "joint",
}


@dataclass(frozen=True)
class Plane(Task):
    epochs: int = 300
    batch_size: int = 90
    unit: float = 1.0

    likelihood = GaussianLikelihood()
    learning_rate = 0.03

    def network(self):
        return nn.Dense(1)

    def training_data(self):
        return self.sample_points(100, 0)

    def test_data(self):
        return self.sample_points(70, 1)

    def sample_points(self, count, seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(count, 3)).astype(np.float32)
        return Data(x, self.unit * (1e6 + x @ [3, -2, 1] + rng.normal(size=count)))


class HiddenPlane(Plane):
    def network(self):
        return nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(1)])


@pytest.mark.parametrize("unit", [1.0, 1e-5])
def test_metrics_are_those_of_least_squares_in_the_targets_units(unit):
    train, test, validation = get_cached_split(Plane(unit=unit)).first_problem
    weights = np.linalg.lstsq(np.c_[train.x, np.ones(90)], train.y)[0]
    errors, held_out_errors = (np.c_[x, np.ones(len(x))] @ weights - y for x, y in (test, validation))
    noise = np.sqrt(np.mean(held_out_errors**2))
    expected = {"rmse": np.sqrt(np.mean(errors**2)), "nll": -stats.norm.logpdf(errors, scale=noise).mean()}
    assert run_without_timing(Plain(learning_rate=0.03), Plane(unit=unit)).metrics == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"none"}))
def test_every_method_changes_the_result_or_declines(name):
    task = HiddenPlane(epochs=40)
    method = build_method(METHODS[name], task, {})
    assert bool(method.declines(task)) == (name in {*CONTINUAL_METHODS, "label_smoothing"})
    if not method.declines(task):
        rmse, plain_rmse = (
            run_without_timing(m, task).metrics["rmse"] for m in (method, Plain(learning_rate=0.03))
        )
        assert rmse < 0.8 * task.test_data().y.std() and rmse != plain_rmse


def test_tuning_minimizes_the_rmse_and_the_site_shows_it(tmp_path):
    options = {"settings": {"task.epochs": 20}, "out": tmp_path}
    trials = fsbench.tune("none", Plane, trials=3, **options)
    assert trials.loc[trials["winner"], "rmse"].item() == trials["rmse"].min() < trials["rmse"].max()
    runs = fsbench.run("none", Plane, seeds=2, **options)
    assert "accuracy" not in runs and runs["rmse"].notna().all()
    assert fsbench.load_curves(tmp_path)["validation_rmse"].notna().any()
    assert fsbench.verify("none", Plane, tmp_path)["Verdict"].tolist() == ["identical"]
    fsbench.leaderboard(tmp_path, out=tmp_path / "site")
    assert "| RMSE |" in (tmp_path / "site" / "leaderboard.md").read_text()


def test_cross_entropy_on_a_regression_task_is_an_error():
    class Classifier(Method):
        def loss(self, step):
            return cross_entropy(step.logits, step.batch.y).mean()

    with pytest.raises(TypeError, match="always 0 on a regression task"):
        run_without_timing(Classifier(), Plane())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"stages": 2}, "one stage and one output"),
        ({"classes": 3}, "one stage and one output"),
        (
            {"likelihood": fsbench.CategoricalLikelihood(), "classes": 2},
            r"set likelihood = GaussianLikelihood\(\)",
        ),
        (
            {"test_data": lambda _: Data(np.ones((2, 3)), np.array([1, np.nan]))},
            "targets that are not finite",
        ),
    ],
)
def test_invalid_regression_tasks_are_refused(members, message):
    with pytest.raises(InputError, match=message):
        load_final_split(type("Invalid", (Plane,), members)())


@pytest.mark.parametrize(
    ("mean", "half_width", "expected"),
    [(4.8213, 0.2, "4.821 ± 0.200"), (0.000123, 0.00001, "0.000123 ± 0.000010"), (0.0, None, "0.000")],
)
def test_a_small_rmse_keeps_three_significant_digits(mean, half_width, expected):
    assert get_format("rmse").format_interval(mean, half_width) == expected
