"""The task interface: data, network and training protocol."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..utils.formatting import Values
from .data_files import DataFiles
from .likelihoods import CategoricalLikelihood, GaussianLikelihood, Likelihood
from .settings import LogRange, setting


class Data(NamedTuple):
    """Examples on the host: inputs (n, ...) as stored, and integer labels or real targets (n,)."""

    x: np.ndarray
    y: np.ndarray

    def take(self, indices: np.ndarray) -> "Data":
        return Data(self.x[indices], self.y[indices])


def stratified(labels: np.ndarray, preference: np.ndarray, count: int) -> np.ndarray:
    """Select `count` indices, round-robin over classes and in the order of `preference` within a class."""
    ordered = labels[preference]
    class_rank = np.zeros(len(ordered), int)
    for label in np.unique(ordered):
        class_rank[ordered == label] = np.arange(np.sum(ordered == label))
    return preference[np.argsort(class_rank, kind="stable")[:count]]


@dataclass(frozen=True, kw_only=True)
class Task:
    """A sequence of stages learned by one network. A supervised task has one stage.

    Fields are the settings that `--set task.KEY=V` changes; class variables fix the scenario.
    A subclass defines `network`, `training_data` and `test_data`, and `classes` or a `GaussianLikelihood`.
    """

    epochs: int = setting(10, at_least=1, at_most=100_000)
    batch_size: int = setting(128, at_least=1, at_most=100_000)

    #: Increment it when results stop being comparable with earlier ones.
    version: ClassVar[int] = 1
    stages: ClassVar[int] = 1
    #: Whether each stage has a head of its own. The network then has `stages * classes` outputs.
    multi_head: ClassVar[bool] = False
    #: Whether each stage has classes of its own on one head, so that the stage index leaks the label.
    class_incremental: ClassVar[bool] = False
    #: Examples per stage that a method may store in a continual task. A subclass may declare it as a setting.
    memory_size = 40
    learning_rate: ClassVar[float] = 1e-3
    #: Unless a subclass or the user sets `epochs`, it is raised until a stage has this many steps on average.
    min_step_count: ClassVar[int] = 600
    #: Overrides the defaults of the method settings with these names, in every method that has them.
    method_defaults: ClassVar[Mapping[str, Any]] = {}
    #: For each of `extra_metrics`, whether its "max" (the default) or its "min" is best.
    metric_directions: ClassVar[Mapping[str, Literal["max", "min"]]] = {}
    #: Printed with every table of this task's numbers: a reduced protocol, or stand-in data.
    caveat: ClassVar[str] = ""
    #: Examples per gradient-accumulation step. 0 disables accumulation.
    micro_batch_size: ClassVar[int] = 0
    #: Whether each batch is divided among all local devices.
    data_parallel: ClassVar[bool] = False
    #: If set, each gradient is clipped to this global norm before any optimizer receives it.
    max_gradient_norm: ClassVar[float | None] = None
    #: What `fsbench data` shows and fetches for this task.
    files: ClassVar[DataFiles | None] = None
    #: Whether its data comes with the installed packages and loads at once, so that `fsbench check` uses it.
    bundled: ClassVar[bool] = False
    #: For a family of tasks: a regular expression for their names, whose named groups are settings,
    #: and the names that `fsbench list` shows.
    pattern: ClassVar[str | None] = None
    listed: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def defaults(cls, named: Values) -> Values:
        """Defaults for one member of a family, given the settings in its name (as text)."""
        return {}

    @property
    def likelihood(self) -> Likelihood:
        """A subclass assigns `GaussianLikelihood()` for regression."""
        return CategoricalLikelihood()

    @property
    def is_regression(self) -> bool:
        return isinstance(self.likelihood, GaussianLikelihood)

    @property
    def classes(self) -> int:
        """Outputs per head, which a subclass assigns. Regression has one."""
        if self.is_regression:
            return 1
        raise NotImplementedError(f"{type(self).__name__} does not define classes")

    @property
    def metric(self) -> str:
        """The metric that tables rank and the tuner selects by. A subclass may assign another."""
        return self.likelihood.metric

    @cached_property
    def preprocessing(self) -> Values:
        """JSON data that is derived from the training data, and that `encode`, `prepare` or `network` depends on."""
        return {}

    @property
    def model_key(self) -> str:
        """What `network` and `prepare` depend on besides the settings. Tasks share compilations only if it is equal."""
        return ""

    @property
    def learning_rates(self) -> LogRange | None:
        """Where the tuner's search starts. A subclass may assign a range, or None if its protocol fixes the rate."""
        return LogRange(*(float(f"{factor * self.learning_rate:.3g}") for factor in (0.03, 10)))

    @property
    def continual(self) -> bool:
        return self.stages > 1

    @property
    def trains_on_validation(self) -> bool:
        """Whether final runs, unlike tuning trials, also train on the validation split."""
        return self.continual

    def network(self) -> Any:
        """A Linen or NNX module from prepared inputs (n, ...) to logits."""
        raise NotImplementedError(f"{type(self).__name__} does not define network()")

    def kernel_network(self) -> Any:
        """The same network for kernels and per-example gradients, which need float32."""
        return self.network()

    def pretrained(self) -> Mapping[str, Any]:
        """Nested arrays that replace the initial parameters, or batch statistics, of the same names."""
        return {}

    def problems(self, final: bool) -> Mapping[str, tuple[Data, Data]]:
        """For a collection of independent problems: (training, test) data by problem name.

        It replaces `training_data` and `test_data`. A run trains on each problem from scratch and averages the
        metrics. The problems for tuning (`final` is False) and for final runs must be disjoint.
        """
        return {}

    def training_data(self) -> Data:
        """The training pool, from which the engine takes the validation data."""
        raise NotImplementedError(f"{type(self).__name__} does not define training_data()")

    def test_data(self) -> Data:
        """The test set. The tuner never calls this."""
        raise NotImplementedError(f"{type(self).__name__} does not define test_data()")

    def describe_data(self) -> list[str]:
        """Lines that `run` and `tune` print before training, such as what was inferred from a file."""
        return []

    def encode(self, raw_inputs: Any) -> np.ndarray:
        """Inputs in the user's own form to stored inputs, on the host. Saved models call it."""
        return np.asarray(raw_inputs)

    def example_data(self) -> Data:
        """Data of the shapes and dtypes of the training data. A stand-in lets methods inspect the model offline."""
        problems = self.problems(False)
        return next(iter(problems.values()))[0] if problems else self.training_data()

    def get_groups(self, pool: Data) -> np.ndarray:
        """A value for each example of the training pool. Validation splits never separate equal values."""
        return np.arange(len(pool.y))

    def subset(self, data: Data, rng: np.random.Generator) -> Data:
        """The part of the training data that one seed uses."""
        return data

    def view(self, data: Data, stage: int, rng: np.random.Generator) -> Data:
        """The examples of `data` for `stage`. `rng` has the same state for training, validation and test data."""
        return data

    def prepare(self, x: jax.Array) -> jax.Array:
        """Stored inputs to network inputs, on the device: float32, with uint8 pixels scaled to [0, 1].

        Unless a task overrides this, it is rejected if only some of its inputs are uint8, or if they are too
        small to be pixels.
        """
        return x.astype(jnp.float32) / (255 if x.dtype == jnp.uint8 else 1)

    def augment(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """A random transformation of a prepared training batch, on the device."""
        return x

    def extra_metrics(self, log_probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Further metrics, from log-probabilities (n, classes), or in regression from predicted targets (n,)."""
        return {}

    def optimizer(self, learning_rate: float, steps: Any) -> optax.GradientTransformation:
        """The optimizer for a stage of `steps` steps. Each stage starts a fresh one.

        Both arguments are traced if that works, so that stages and trials share a compilation.
        """
        return optax.adam(learning_rate)
