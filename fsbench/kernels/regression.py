"""Regression with any kernel matrix: the posterior of a Gaussian process, and gradient flow on the squared loss."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from .forms import Axes, get_axes

_AXES_BY_RANK = {2: get_axes("trace"), 3: get_axes("per_class"), 4: get_axes("full")}


class Posterior(NamedTuple):
    mean: np.ndarray
    #: Shaped like `mean`.
    variance: np.ndarray
    #: In the form of `test_test_kernel`, or None if that was only a diagonal.
    covariance: np.ndarray | None


def kernel_regression(
    train_kernel: ArrayLike,
    test_kernel: ArrayLike,
    targets: ArrayLike,
    ridge: float = 0.0,
    *,
    absolute_ridge: float = 0.0,
    time: ArrayLike | None = None,
    test_test_kernel: ArrayLike | None = None,
    nngp: tuple[ArrayLike, ArrayLike] | None = None,
) -> Any:
    """The prediction A y at m test inputs, for A = K* K̃⁻¹ (I − exp(−K̃ · time / targets.size)).

    K̃ = K + (ridge · mean(diag K) + absolute_ridge) · I. It is computed in NumPy's float64. If K̃ is singular, its
    pseudo-inverse is used.

    Args:
        train_kernel: K: (n, n) for all outputs alike, (O, n, n) for each output, or (n, O, n, O).
        test_kernel: K*, in the same form, with test inputs in the rows: (m, n), (O, m, n) or (m, O, n, O).
        targets: y, (n,) or (n, ...) with O entries for each example.
        time: Learning rate × steps of gradient descent from f = 0 on ½ mean((f − y)²), in the limit of small steps.
            None is infinite time. The axes of an array of times lead those of the results.
        test_test_kernel: The prior covariance of the test outputs, in the same form, or its diagonal, (m,) or (O, m).
            With it, the result is a `Posterior`: that of a Gaussian process whose noise variance is the ridge.
        nngp: The NNGP's (train_kernel, test_kernel). With it, and the NNGP as `test_test_kernel`, the covariance is
            that of randomly initialized networks trained under the NTK K (Lee et al., 2019).

    Returns:
        The mean, (m, ...) like `targets`, or a `Posterior`.
    """
    y, train = _convert_array("targets", targets), _convert_array("train_kernel", train_kernel)
    if y.ndim == 0 or train.ndim not in _AXES_BY_RANK:
        raise ValueError(
            f"targets must be (n, ...) and train_kernel have 2 to 4 axes, got {y.shape} and {train.shape}"
        )
    axes, (n, output_count) = _AXES_BY_RANK[train.ndim], y.reshape(len(y), -1).shape
    m = np.shape(test_kernel)[axes.subscripts.index("i")] if np.ndim(test_kernel) == train.ndim else 0
    kernel = _convert_to_matrices("train_kernel", train, axes, n, n, output_count)
    cross = _convert_to_matrices("test_kernel", test_kernel, axes, m, n, output_count)
    if nngp is not None and test_test_kernel is None:
        raise ValueError("nngp affects only the covariance, which requires test_test_kernel")
    for name, value in (("ridge", ridge), ("absolute_ridge", absolute_ridge)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {value}")
    times = np.asarray(math.inf if time is None else time, np.float64)
    if not (times >= 0).all():
        raise ValueError(f"time must be at least 0, got {times}")

    epsilon = _get_epsilon(train_kernel)
    if np.abs(kernel - kernel.mT).max() > math.sqrt(epsilon) * np.abs(kernel).max():
        raise ValueError("train_kernel must be symmetric")
    diagonals = np.einsum("bii->bi", kernel)
    jitter = ridge * diagonals.mean(axis=1) + absolute_ridge
    is_regular = bool((jitter > epsilon * diagonals.sum(axis=1)).all())
    diagonals += jitter[:, None]
    solver = _Solver(kernel, times.ravel() / y.size, epsilon, is_regular)

    columns = y.reshape(n, -1)
    columns = {"ij": columns[None], "oij": columns.T[..., None], "iojp": columns.reshape(1, -1, 1)}[
        axes.subscripts
    ]

    def arrange_outputs(values: np.ndarray) -> np.ndarray:
        values = values.swapaxes(1, 2) if axes.subscripts == "oij" else values
        return values.reshape(*times.shape, m, *y.shape[1:])

    means = cross @ solver.solve(columns)
    if test_test_kernel is None:
        return arrange_outputs(means)
    if nngp is not None:
        kernel = _convert_to_matrices("nngp[0]", nngp[0], axes, n, n, output_count)
    weights = solver.solve(cross.mT).mT
    if nngp is not None:
        cross = _convert_to_matrices("nngp[1]", nngp[1], axes, m, n, output_count)
    # The covariance changes by A P Aᵀ − A P*ᵀ − P* Aᵀ, for the prior covariances P and P*.
    halves = weights @ kernel / 2 - cross
    covariance = None
    if np.ndim(test_test_kernel) == train.ndim:
        prior = _convert_to_matrices("test_test_kernel", test_test_kernel, axes, m, m, output_count)
        change = halves @ weights.mT
        covariance = (prior + change + change.mT).reshape(*times.shape, *np.shape(test_test_kernel))
        variances = np.einsum("bii->bi", prior)
    else:
        variances = _convert_array("test_test_kernel", test_test_kernel)
        expected = (m,) if train.ndim == 2 else (output_count, m)
        if variances.shape != expected:
            shapes = f"{axes.get_shape(m, output_count)} or {expected}"
            raise ValueError(f"test_test_kernel must have shape {shapes}, got {variances.shape}")
        variances = (variances.T if axes.pairs_outputs else variances).reshape(cross.shape[:2])
    variances = np.maximum(variances + 2 * (halves * weights).sum(axis=-1), 0)
    variances = np.broadcast_to(variances[..., None], means.shape).copy()
    return Posterior(arrange_outputs(means), arrange_outputs(variances), covariance)


class _Solver:
    """Applies K⁻¹ (I − exp(−K t)) for each t of `times` (T,) and each of `matrices` (B, n, n)."""

    def __init__(self, matrices: np.ndarray, times: np.ndarray, epsilon: float, is_regular: bool) -> None:
        self.factors = None
        # A Cholesky factor costs a tenth of an eigendecomposition, but needs a ridge above the rounding error.
        if is_regular and times.shape == (1,) and times[0] == math.inf:
            try:
                self.factors = [scipy.linalg.cho_factor(matrix, check_finite=False) for matrix in matrices]
            except np.linalg.LinAlgError as error:
                raise ValueError(f"train_kernel must be positive semi-definite: {error}") from error
            return
        eigenvalues, self.eigenvectors = np.linalg.eigh(matrices)
        largest = eigenvalues[:, -1:]
        if (eigenvalues < -math.sqrt(epsilon) * np.abs(largest)).any():
            raise ValueError(
                f"train_kernel must be positive semi-definite, got the eigenvalue {eigenvalues.min():.3g}"
            )
        is_positive = eigenvalues > epsilon * math.sqrt(matrices.shape[1]) * largest
        eigenvalues = np.where(is_positive, eigenvalues, 1)
        self.gains = -np.expm1(-eigenvalues * times[:, None, None]) / eigenvalues * is_positive

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """(B, n, k) → (T, B, n, k)."""
        if self.factors:
            return np.stack(list(map(scipy.linalg.cho_solve, self.factors, columns)))[None]
        return self.eigenvectors @ (self.gains[..., None] * (self.eigenvectors.mT @ columns))


def _get_epsilon(array: ArrayLike) -> float:
    """The relative rounding error of a kernel, which limits the eigenvalues that it resolves."""
    return float(np.finfo(np.float32 if getattr(array, "dtype", None) == np.float32 else np.float64).eps)


def _convert_array(name: str, value: ArrayLike) -> np.ndarray:
    if (
        np.iscomplexobj(value)
        or not (array := np.array(value, np.float64)).size
        or not np.isfinite(array).all()
    ):
        raise ValueError(f"{name} must be non-empty, real and finite")
    return array


def _convert_to_matrices(
    name: str, kernel: ArrayLike, axes: Axes, row_count: int, column_count: int, output_count: int
) -> np.ndarray:
    """Return a copy of `kernel` as a stack of independent matrices."""
    array, expected = _convert_array(name, kernel), axes.get_shape(row_count, output_count, column_count)
    if array.shape != expected:
        shape = (
            str(expected)
            if row_count
            else str(axes.get_shape(-1, output_count, column_count)).replace("-1", "m")
        )
        raise ValueError(f"{name} must have shape {shape} to match targets, got {array.shape}")
    return (
        array.reshape(1, row_count * output_count, -1)
        if axes.pairs_outputs
        else array.reshape(-1, *expected[-2:])
    )
