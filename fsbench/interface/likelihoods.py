"""What a network's outputs mean: the loss, the valid targets and the metrics of classification and regression."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from . import metrics

#: Of the noise, in standardized units. It keeps the NLL finite if the calibration examples are fitted exactly.
_MIN_NOISE_DEVIATION = 1e-6


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """−log softmax(logits)[label] for each example: (n, classes) and (n,) to (n,)."""
    if logits.shape[-1] == 1 and jnp.issubdtype(labels.dtype, jnp.floating):
        raise TypeError(
            "cross_entropy is always 0 on a regression task; use task.likelihood.compute_losses, "
            "or decline the task if task.is_regression"
        )
    is_label = labels[:, None] == jnp.arange(logits.shape[-1])
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(axis=-1)


class TargetScale(NamedTuple):
    """Methods train on (target − mean) / deviation. The default leaves class labels unchanged."""

    mean: float = 0.0
    deviation: float = 1.0

    def standardize(self, targets: np.ndarray) -> np.ndarray:
        return targets if self == TargetScale() else (targets.astype(float) - self.mean) / self.deviation


class Likelihood(ABC):
    """`Task.likelihood`. Outputs are the network's, (n, classes). Predictions are what metrics and users receive."""

    #: The metric that is ranked unless the task names another.
    metric: ClassVar[str]
    #: Of `Batch.y`.
    target_dtype: ClassVar[Any]

    @abstractmethod
    def compute_losses(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Return each example's loss, (n,), for standardized `targets`."""

    @abstractmethod
    def fit_scale(self, targets: np.ndarray) -> TargetScale:
        """Return the scale of a run's training targets."""

    @abstractmethod
    def convert_outputs(self, outputs: np.ndarray, scale: TargetScale) -> np.ndarray:
        """Return the predictions for float64 `outputs`."""

    @abstractmethod
    def compute_metrics(
        self, predictions: np.ndarray, targets: np.ndarray, get_noise: Callable[[], float]
    ) -> dict[str, float]:
        """`get_noise()` returns the noise's standard deviation in the target's units."""


@dataclass(frozen=True)
class CategoricalLikelihood(Likelihood):
    """Classification: targets are integer labels, outputs are logits, and predictions are log-probabilities."""

    metric = "accuracy"
    target_dtype = np.int32

    def compute_losses(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return cross_entropy(outputs, targets)

    def fit_scale(self, targets: np.ndarray) -> TargetScale:
        return TargetScale()

    def convert_outputs(self, outputs: np.ndarray, scale: TargetScale) -> np.ndarray:
        return log_softmax(outputs, axis=1)

    def compute_metrics(
        self, predictions: np.ndarray, targets: np.ndarray, get_noise: Callable[[], float]
    ) -> dict[str, float]:
        functions = metrics.accuracy, metrics.nll, metrics.calibration_error
        return {function.__name__: function(predictions, targets) for function in functions}


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """Regression on one real target, with a noise level that does not depend on the input.

    The loss is ½ (f − y)² for the standardized target y. Predictions, (n,), and metrics are in the target's units.
    """

    metric = "rmse"
    target_dtype = np.float32

    def compute_losses(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return (outputs[:, 0] - targets) ** 2 / 2

    def fit_scale(self, targets: np.ndarray) -> TargetScale:
        return TargetScale(float(targets.mean(dtype=np.float64)), float(targets.std(dtype=np.float64)) or 1.0)

    def convert_outputs(self, outputs: np.ndarray, scale: TargetScale) -> np.ndarray:
        return scale.mean + scale.deviation * outputs[:, 0]

    def compute_metrics(
        self, predictions: np.ndarray, targets: np.ndarray, get_noise: Callable[[], float]
    ) -> dict[str, float]:
        nll = metrics.gaussian_nll(predictions, targets, get_noise())
        return {"rmse": metrics.rmse(predictions, targets), "nll": nll}


def estimate_noise(outputs: np.ndarray, standardized_targets: np.ndarray, scale: TargetScale) -> float:
    """Return the maximum-likelihood standard deviation of the residuals, in the target's units."""
    return scale.deviation * max(metrics.rmse(outputs[:, 0], standardized_targets), _MIN_NOISE_DEVIATION)
