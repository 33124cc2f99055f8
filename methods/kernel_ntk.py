import functools
import hashlib
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

import jax
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from fsbench import (
    Batch,
    InputError,
    KernelRidge,
    LogRange,
    Network,
    Stage,
    Task,
    Tree,
    analytic,
    analytic_ntk,
    inspect_model,
    metrics,
    setting,
)

from .common import SupervisedOnly

_CALIBRATION_SIZE = 1000


@dataclass(frozen=True)
class KernelNtkState:
    regression: KernelRidge
    #: The factor that converts regression scores to logits.
    inverse_temperature: float

    @property
    def stored_examples(self) -> int:
        return len(self.regression.landmarks)

    @property
    def nbytes(self) -> int:
        return self.regression.landmarks.nbytes


class KernelExpansion(NamedTuple):
    """A saved model: its outputs are Θ(·, landmarks) · weights."""

    landmarks: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class KernelNtk(SupervisedOnly):
    """Kernel ridge regression under the analytic NTK of an infinitely wide network.

    f = Θ(·, X) (Θ(X, X) + strength · N · I)⁻¹ Y (Equation 10), where Y holds the centred one-hot labels, or the
    standardized targets of a regression task.
    The solution is exact up to 4,096 examples; larger sets use a Nyström approximation with 4,096 landmarks.
    Probabilities are softmax(s · f), where s minimizes the NLL of 1,000 validation examples. The paper uses
    `architecture=lenet`, whose pooling layers take minutes on a CPU; the default has two hidden dense layers.
    """

    strength: float = setting(1e-5, at_least=0, search=LogRange(1e-9, 1e-1))
    #: Of every layer. With a value near 0 the kernel is homogeneous in its inputs, which fits few features badly.
    bias_variance: float = setting(0.01, at_least=0, search=LogRange(1e-3, 10.0))
    architecture: Literal["mlp", "convnet", "lenet"] = "mlp"

    # There is no gradient descent, so a class variable replaces the inherited setting.
    learning_rate: ClassVar[float] = 0.0  # type: ignore[misc]
    display_name = "NTK regression"
    full_name = "Kernel ridge regression under the analytic NTK"
    equation = r"f(x) = \Theta(x, X) \, (\Theta(X, X) + \lambda N I)^{-1} Y"
    citation = "Arora et al. 2019, On Exact Computation with an Infinitely Wide Neural Net"
    neutral = None
    shown = ("architecture",)
    traced_prediction = False

    def declines(self, task: Task) -> str | None:
        if task.continual:
            return super().declines(task)
        if not task.is_regression and (task.trains_on_validation or type(task).problems is not Task.problems):
            return "it requires validation data for calibration, and this task holds none out"
        model = inspect_model(task)
        if other_kinds := model.layer_kinds - {"dense", "convolution"}:
            return f"it models plain dense and convolutional networks, but this one has {min(other_kinds)} layers"
        return None if model.has_float_inputs else f"it requires float inputs, got {model.inputs.dtype}"

    def learn(self, stage: Stage, params: Tree, state: None) -> tuple[Tree, KernelNtkState]:
        task, x = stage.task, stage.map(lambda batch: batch.x)
        y = (
            stage.data.y[:, None]
            if task.is_regression
            else np.eye(task.classes)[stage.data.y] - 1 / task.classes
        )
        digest = hashlib.sha256(x.tobytes() + y.tobytes()).digest()
        seed = int(stage.rng.integers(2**32))
        regression = _fit_regression(_HashableData(digest, x, y), self.architecture, self.bias_variance, seed)
        if task.is_regression:
            return params, KernelNtkState(regression, 1.0)
        if stage.validation is None:
            raise InputError(
                "kernel_ntk requires validation data for calibration, but stage.validation is None"
            )
        calibration_indices = stage.rng.permutation(len(stage.validation.y))[:_CALIBRATION_SIZE]
        calibration_data = stage.validation.take(calibration_indices)
        scores = regression.predict(
            stage.net.model.prepare(jax.device_put(calibration_data.x)), self.strength
        )
        return params, KernelNtkState(regression, fit_inverse_temperature(scores, calibration_data.y))

    def predict(  # type: ignore[override]
        self,
        net: Network,
        params: Tree,
        state: KernelNtkState | KernelExpansion,
        batch: Batch,
        key: jax.Array,
    ) -> np.ndarray:
        if isinstance(state, KernelNtkState):
            return state.inverse_temperature * state.regression.predict(batch.x, self.strength)
        layers = _build_layers(self.architecture, self.bias_variance, batch.x.shape)
        return analytic_ntk(layers, np.asarray(batch.x), state.landmarks) @ state.weights

    def export_model(
        self, net: Network, params: Tree, state: KernelNtkState
    ) -> tuple[Network, Tree, KernelExpansion]:
        weights = state.inverse_temperature * state.regression.compute_weights(self.strength)
        return net, {}, KernelExpansion(state.regression.landmarks, weights)


def fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the s > 0 that minimizes the NLL of softmax(s · scores). It changes no predicted class.

    The labels are smoothed by the weight of one example; otherwise s would diverge if every prediction is correct.
    """
    base_scale = 1 / max(float(scores.std()), 1e-30)

    def compute_nll(log_factor: float) -> float:
        log_probs = log_softmax(base_scale * np.exp(log_factor) * scores, axis=1)
        return metrics.nll(log_probs, labels) - log_probs.mean() / len(labels)

    return float(base_scale * np.exp(minimize_scalar(compute_nll, bounds=(-5, 4), method="bounded").x))


@dataclass(frozen=True)
class _HashableData:
    """Training data as a cache key: hashing and equality use only `digest`."""

    digest: bytes
    x: np.ndarray = field(compare=False)
    y: np.ndarray = field(compare=False)


def _build_layers(
    architecture: str, bias_variance: float, input_shape: tuple[int, ...]
) -> list[analytic.Layer]:
    options = {"padded": False} if architecture == "lenet" and input_shape[1:3] == (32, 32) else {}
    return [
        replace(layer, bias_variance=bias_variance)
        if isinstance(layer, analytic.Dense | analytic.Conv)
        else layer
        for layer in getattr(analytic, architecture)(**options)
    ]


# Runs that differ only in strength share their kernel matrices, one per tuning seed or fold.
@functools.lru_cache(maxsize=5)
def _fit_regression(data: _HashableData, architecture: str, bias_variance: float, seed: int) -> KernelRidge:
    try:
        return KernelRidge(
            _build_layers(architecture, bias_variance, data.x.shape), data.x, data.y, seed=seed
        )
    except ValueError as error:
        raise InputError(
            f"method.architecture={architecture} is incompatible with this task: {error}"
        ) from error
