"""`fsbench check` on plugins with typical mistakes."""

from pathlib import Path

import pytest

import fsbench as api
from fsbench.training import checkpoints

METHOD_TEMPLATE = """
from dataclasses import dataclass
import jax
import jax.numpy as jnp
from fsbench import LogRange, Method, setting

@dataclass(frozen=True)
class Mine(Method):
    strength: float = setting(0.1, search=LogRange(1e-3, 1))
    {extra}

    def declines(self, task):
        return None if task.multi_head else "not checked here"

    def penalty(self, step):
        {penalty}
"""
ANCHOR_HOOKS = """
    def start(self, stage, params):
        return params, params

    def end_stage(self, stage, params, state):
        return params

    def compute_change(self, step):
        return step.logits - step.net(step.state, step.batch)
"""


@pytest.mark.parametrize(
    ("extra", "penalty", "phrase"),
    [
        ("", "return self.strength * jax.lax.stop_gradient(step.logits).var()", "the penalty does nothing"),
        ("", "return self.strength * step.logits**2", "must return a scalar, got shape (32, 2)"),
        ("", "return 0.01 * step.logits.var()", "multiplied by the strength?"),
        (
            "",
            "return step.logits.var() if self.strength > 0 else 0",
            "use jnp.where and jax.numpy (mine.py, line 16",
        ),
        ("power: int = 2", "return self.strength * step.logits.var()", "the setting 'power' is ignored"),
        (
            ANCHOR_HOOKS,
            "return self.strength * jnp.linalg.norm(self.compute_change(step))",
            "NaN or infinite at the initial",
        ),
        (
            ANCHOR_HOOKS,
            "return self.strength * jnp.mean((self.compute_change(step) - 1) ** 2)",
            "max |penalty gradient| at the previous stage's final parameters",
        ),
    ],
    ids=["no gradient", "array", "unscaled", "tracer", "ignored", "nan", "gradient at anchor"],
)
def test_check_explains_mistakes_in_a_method(fsbench, extra, penalty, phrase):
    Path("mine.py").write_text(METHOD_TEMPLATE.format(extra=extra, penalty=penalty))
    result = fsbench("check mine.py")
    assert result.exit_code == 1
    assert phrase in result.stdout


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("x[1500:], y[1500:]", "x[1000:], y[1000:]", "of the 1000 test inputs are also in the training"),
        ("x[1500:], y[1500:]", "x[1000:].astype(float), y[1000:]", "of the 1000 test inputs are also"),
        ("Data(x[:1500],", "Data(x[:1500] + np.random.rand(),", "fixed seed"),
        ("nn.relu,", "lambda h: h - h.mean(axis=0),", "depend on the rest of its batch"),
        ("nn.Dense(self.classes)", "nn.Dense(3)", "returns shape (20, 3), expected (20, 2)"),
    ],
    ids=["leak", "leak in another dtype", "unseeded", "batch", "outputs"],
)
def test_check_explains_mistakes_in_a_task(fsbench, old, new, phrase):
    fsbench("new task mine")
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
    assert phrase in fsbench("check mine.py").stdout


@pytest.mark.parametrize(
    ("hook", "phrase"),
    [
        ("def start(self, stage, params): return params, next(COUNTER)", "the inputs of `stage.fit` differ"),
        (
            "traced_prediction = False\n"
            "    def predict(self, net, params, state, batch, key): return next(COUNTER) * net(params, batch)",
            "after resuming, expected",
        ),
    ],
    ids=["state", "prediction"],
)
def test_check_explains_a_method_that_does_not_resume(fsbench, hook, phrase):
    source = METHOD_TEMPLATE.format(extra=hook, penalty="return self.strength * step.logits.var()")
    Path("mine.py").write_text(f"{source}\nCOUNTER = iter(range(1, 1000))")
    stdout = fsbench("check mine.py").stdout
    assert "FAIL mine on split_digits: resumes from a checkpoint" in stdout
    assert phrase in stdout and "keep no state in global variables" in stdout


def test_check_reports_a_task_whose_checkpoint_cannot_be_restored(fsbench, monkeypatch):
    def raise_type_error(buffer, expected):
        raise TypeError("unsupported dtype")

    monkeypatch.setattr(checkpoints, "_decode_leaf", raise_type_error)
    fsbench("new task mine")
    assert "optimizer state raises TypeError: unsupported dtype" in fsbench("check mine.py").stdout


USER_METHODS = """
from dataclasses import dataclass
import optax
from fsbench import LogRange, Method, setting

class _ToysOnly(Method):
    def declines(self, task):
        return "it is not a toy" if task.bundled else None
"""
FAULTY_METHODS = """
@dataclass(frozen=True)
class Faulty(_ToysOnly):
    strength: float = 0.1
    power: int = 2
    scale: float = 1.0

    def penalty(self, step):
        return (0.01 + self.strength) * step.logits.var()

class Crashing(_ToysOnly):
    def penalty(self, step):
        return step.logits

class EmbeddingsOnly(_ToysOnly):
    def wrap_layer(self, layer, x, call, key):
        return 2 * call(x) if layer.kind == "embedding" else call(x)

class SameGradient(_ToysOnly):
    def compute_gradient(self, step, gradient_fn):
        return gradient_fn()

class OwnOptimizer(_ToysOnly):
    def build_optimizer(self, learning_rate, step_count):
        return optax.sgd(learning_rate)
"""
WARM_UP_TASK = """
from toys import Blobs

@dataclass(frozen=True)
class WarmUp(Blobs):
    epochs: int = 40

    def optimizer(self, learning_rate, steps):
        return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, 100, steps))

class Scaled(_ToysOnly):
    def wrap_layer(self, layer, x, call, key):
        return 2 * call(x)
"""


@pytest.mark.slow
def test_check_reports_every_mistake_once(fsbench, toys):
    Path("mine.py").write_text(USER_METHODS + FAULTY_METHODS)
    results = api.check("mine.py", tasks="blobs,linear_blobs", plugins="toys.py").dropna()
    expected = [
        ("faulty on blobs", "the tuner would never vary it"),
        ("faulty on blobs", "multiplied by the strength?"),
        ("faulty", "'power' is ignored"),
        ("faulty", "'scale' is ignored"),
        ("crashing on blobs", "must return a scalar"),
        ("embeddings_only on blobs", "`wrap_layer` changes no layer"),
        ("same_gradient on blobs", "the same as with `none`"),
    ]
    assert list(results.subject) == [subject for subject, _ in expected]
    assert all(phrase in failure for (_, phrase), failure in zip(expected, results.failure, strict=True))


def test_check_accepts_a_long_warm_up_and_a_method_for_the_users_task_alone(fsbench, toys):
    Path("mine.py").write_text(USER_METHODS + WARM_UP_TASK)
    result = fsbench("check mine.py")
    assert result.exit_code == 0, result
    assert "ok   scaled on warm_up: differs from no regularizer" in result.stdout


def test_check_reports_a_broken_task_once_and_not_for_each_method(fsbench, toys):
    Path("mine.py").write_text(USER_METHODS + WARM_UP_TASK.replace("epochs: int = 40", "classes = 'three'"))
    stdout = fsbench("check mine.py").stdout
    assert stdout.count("FAIL warm_up") == 1 and "scaled on warm_up" not in stdout


@pytest.mark.parametrize("name", ["nnx_dropout", "nnx_transformer"])
def test_check_accepts_nnx_models_with_tokens_dropout_and_running_statistics(fsbench, name):
    Path("model_zoo.py").write_text((Path(__file__).parents[1] / "models" / "model_zoo.py").read_text())
    task = f"import model_zoo\nclass Zoo(type(model_zoo.TASKS[{name!r}])): pass\n"
    Path("mine.py").write_text(USER_METHODS + task + WARM_UP_TASK[WARM_UP_TASK.index("class Scaled") :])
    result = fsbench("check mine.py")
    assert result.exit_code == 0, result
