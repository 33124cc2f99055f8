"""Kernel ridge regression under the analytic NTK. One eigendecomposition is reused for all ridge values."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from .analytic import Layer, analytic_ntk

MAX_LANDMARKS = 4096
_CHUNK_SIZE = 4096  # Rows of K(X, Z), between training inputs and landmarks, that are in memory at a time.


class KernelRidge:
    """f(·) = K(·, X) (K(X, X) + ζN·I)⁻¹ Y, the minimizer of (1/N) Σ ‖f(xₙ) − yₙ‖² + ζ ‖f‖² (Equation 10).

    With N ≤ `max_landmarks` this is exact. Otherwise f is restricted to the span of K(·, Z), where the landmarks
    Z are `max_landmarks` training inputs sampled with `seed`, and is still fitted to all N examples (Nyström):
    f(·) = K(·, Z) (K(Z, X) K(X, Z) + ζN·K(Z, Z))⁻¹ K(Z, X) Y.

    The constructor computes the training kernel and diagonalizes it in float64, so that either formula
    becomes f(·) = K(·, Z) B (Λ + ζN)⁻¹ C with Λ diagonal, and each further ζ costs two matrix products.

    Args:
        layers: The infinitely wide network, as for `analytic_ntk`.
        x: N training inputs.
        y: Their targets, (N, outputs). For classification, one-hot rows minus their mean, 1 / outputs.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        x: ArrayLike,
        y: ArrayLike,
        *,
        max_landmarks: int = MAX_LANDMARKS,
        seed: int = 0,
    ) -> None:
        inputs, targets = np.asarray(x), np.asarray(y, dtype=np.float64)
        if targets.ndim != 2 or targets.shape[:1] != inputs.shape[:1]:
            raise ValueError(f"y must be (N, outputs) for x of shape {inputs.shape}, got {targets.shape}")
        if not np.isfinite(targets).all():
            raise ValueError(f"y must be finite, got {np.sum(~np.isfinite(targets))} NaN or infinite entries")
        if max_landmarks < 1:
            raise ValueError(f"max_landmarks must be at least 1, got {max_landmarks}")
        self.layers = tuple(layers)
        self.exact = len(inputs) <= max_landmarks
        self._train_size = len(inputs)
        self._kernel_cache: dict[tuple, np.ndarray] = {}
        landmark_indices = np.sort(np.random.default_rng(seed).permutation(len(inputs))[:max_landmarks])
        self.landmarks = inputs[landmark_indices]

        landmark_kernel = analytic_ntk(self.layers, self.landmarks)
        eigenvalues, eigenvectors = _compute_positive_eigenpairs(landmark_kernel)
        if self.exact:
            self._eigenvalues, self._basis = eigenvalues, eigenvectors
            self._coordinates = eigenvectors.T @ targets
            return

        # Regress on the features K(·, Z) K(Z, Z)^(-1/2). Forming K(Z, X) K(X, Z) first would be cheaper,
        # but would square the condition number.
        whitening = eigenvectors / np.sqrt(eigenvalues)
        gram = np.diag(eigenvalues)
        moments = (eigenvectors * np.sqrt(eigenvalues)).T @ targets[landmark_indices]
        other_indices = np.delete(np.arange(len(inputs)), landmark_indices)
        for start in range(0, len(other_indices), _CHUNK_SIZE):
            chunk = other_indices[start : start + _CHUNK_SIZE]
            features = analytic_ntk(self.layers, inputs[chunk], self.landmarks) @ whitening
            gram += features.T @ features
            moments += features.T @ targets[chunk]
        self._eigenvalues, rotation = _compute_positive_eigenpairs(gram)
        self._basis = whitening @ rotation
        self._coordinates = rotation.T @ moments

    def predict(self, x: ArrayLike, ridge: float) -> np.ndarray:
        """f(x) for ζ = `ridge`, as a float64 array (n, outputs). ζ = 0 gives the minimum-norm least-squares fit.

        The kernel between each distinct `x` and the landmarks is computed once, and cached for the lifetime
        of this object, at 8 bytes per entry.
        """
        weights, inputs = self.compute_weights(ridge), np.ascontiguousarray(x)
        key = (inputs.shape, inputs.dtype.str, hashlib.sha256(inputs.tobytes()).digest())
        if key not in self._kernel_cache:
            self._kernel_cache[key] = analytic_ntk(self.layers, inputs, self.landmarks)
        return self._kernel_cache[key] @ weights

    def compute_weights(self, ridge: float) -> np.ndarray:
        """W (landmarks, outputs) such that f(·) = K(·, `landmarks`) W for ζ = `ridge`."""
        if not 0 <= ridge < math.inf:
            raise ValueError(f"ridge must be finite and at least 0, got {ridge}")
        return self._basis @ (
            self._coordinates / (self._eigenvalues + float(ridge) * self._train_size)[:, None]
        )


def _compute_positive_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors, without the numerically zero eigenvalues that duplicate inputs cause."""
    eigenvalues, eigenvectors = scipy.linalg.eigh(matrix, driver="evd")
    positive = eigenvalues > eigenvalues.max(initial=0) * len(matrix) * np.finfo(np.float64).eps
    return eigenvalues[positive], eigenvectors[:, positive]
