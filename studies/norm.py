from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import seaborn as sns
from fsbench_tasks.mnist import SmallMnist
from matplotlib.figure import Figure

from fsbench import Study, Tree, analytic, cross_entropy, empirical_ntk, rkhs_norm, setting, stratified

from .wide import apply_scaled_layer

_CONTEXT_SIZES = (1, 2, 5, 10, 20, 50, 100)
_SUBSET_COUNT = 200
_BATCH_SIZE, _STEP_COUNT = 50, 600
_RIDGE = 1e-4
_WHOLE_SAMPLE_LABEL = "analytic, whole sample"


class ScaledLeNet(nn.Module):
    """The tasks' LeNet in the NTK parameterization, so that its NTK has the scale of the analytic NTK."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, padding, pool_size in ((6, "SAME", 2), (16, "VALID", 2), (120, "VALID", 1)):
            x = nn.relu(apply_scaled_layer(nn.Conv, features, x, kernel_size=(5, 5), padding=padding))
            x = nn.avg_pool(x, (pool_size, pool_size), strides=(pool_size, pool_size))
        x = nn.relu(apply_scaled_layer(nn.Dense, 84, x.reshape(len(x), -1)))
        return apply_scaled_layer(nn.Dense, 10, x)


@dataclass(frozen=True, kw_only=True)
class Norm(Study):
    """Figure 4: the RKHS norm on a context set (Equation 16) against that on the whole sample (Equation 15).

    f is a LeNet trained on a sample of MNIST. For each context size, fᵀK⁻¹f is averaged over 200 random subsets,
    under the trained network's empirical NTK and under LeNet's analytic NTK. The analytic values show how much
    of the difference is due to subsampling alone.
    """

    examples: int = setting(1000, at_least=10, at_most=5000)
    seed: int = setting(0, at_least=0, at_most=2**32 - 1)

    def measure(self, out: Path) -> pd.DataFrame:
        rng, pool = np.random.default_rng(self.seed), SmallMnist().training_data()
        images, labels = pool.take(stratified(pool.y, rng.permutation(len(pool.y)), self.examples))
        x, model = (images / 255).astype(np.float32), ScaledLeNet()
        variables = _train_network(model, x, labels, rng)
        values = np.asarray(model.apply(variables, x), np.float64)
        analytic_kernel = analytic.analytic_ntk(analytic.lenet(), x)[None]
        kernels = {
            "empirical": np.asarray(empirical_ntk(model, variables, x), np.float64),
            "analytic": analytic_kernel,
        }

        whole_sample_norm = compute_subset_norm(analytic_kernel, values, np.arange(len(x)))
        rows = [{"kernel": _WHOLE_SAMPLE_LABEL, "points": len(x), "norm": whole_sample_norm}]
        for size in (size for size in _CONTEXT_SIZES if size < len(x)):
            subsets = [rng.choice(len(x), size, replace=False) for _ in range(_SUBSET_COUNT)]
            for name, kernel in kernels.items():
                mean = np.mean([compute_subset_norm(kernel, values, subset) for subset in subsets])
                rows.append({"kernel": f"{name}, context set", "points": size, "norm": mean})
        return pd.DataFrame(rows).assign(per_point=lambda data: data["norm"] / data["points"])

    def draw(self, data: pd.DataFrame, figure: Figure) -> None:
        is_whole_sample = data["kernel"] == _WHOLE_SAMPLE_LABEL
        labels = {"norm": "squared norm", "per_point": "squared norm per point"}
        for axes, (column, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
            sns.lineplot(data[~is_whole_sample], x="points", y=column, hue="kernel", marker="o", ax=axes)
            whole_sample_value = data.loc[is_whole_sample, column].item()
            axes.axhline(whole_sample_value, color="crimson", linestyle="--", label=_WHOLE_SAMPLE_LABEL)
            axes.set(xscale="log", yscale="log", xlabel="context size", ylabel=label)
            axes.legend(fontsize="small")
        figure.suptitle(f"LeNet fitted to {self.examples} MNIST images")


def compute_subset_norm(kernel: np.ndarray, values: np.ndarray, subset: np.ndarray) -> float:
    """Return Σ_c f_cᵀ K_c⁻¹ f_c on the indices `subset`, for `values` (n, O) and `kernel` (O, n, n) or (1, n, n)."""
    block = np.broadcast_to(kernel[:, subset[:, None], subset], (values.shape[1], len(subset), len(subset)))
    with jax.enable_x64(True):
        return float(_compute_rkhs_norm(block, values[subset]))


_compute_rkhs_norm = jax.jit(lambda kernel, values: rkhs_norm(kernel, values, "per_class", _RIDGE))


def _train_network(model: nn.Module, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Tree:
    optimizer = optax.sgd(0.3, momentum=0.9)

    @jax.jit
    def train_step(variables: Tree, optimizer_state: Any, x: jax.Array, y: jax.Array) -> tuple[Tree, Any]:
        gradient = jax.grad(lambda v: cross_entropy(model.apply(v, x), y).mean())(variables)  # type: ignore[arg-type]
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(variables, updates), optimizer_state

    variables = jax.jit(model.init)(jax.random.key(rng.integers(2**31)), x[:1])
    optimizer_state = optimizer.init(variables)
    for indices in rng.integers(len(x), size=(_STEP_COUNT, _BATCH_SIZE)):
        variables, optimizer_state = train_step(variables, optimizer_state, x[indices], y[indices])
    return variables
