import functools
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from fsbench import KernelRidge, Study, Tree, analytic, ntk_penalty, setting

from .wide import apply_scaled_layer

_INPUT_DIMENSION, _TEST_SIZE = 8, 200


class WideMlp(nn.Module):
    """Two hidden ReLU layers in the NTK parameterization. At infinite width, the NTK is that of `analytic.mlp(2)`."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (self.width, self.width):
            x = nn.relu(apply_scaled_layer(nn.Dense, features, x))
        return apply_scaled_layer(nn.Dense, 1, x)


class CentredMlp(nn.Module):
    """(g₁ − g₂) / √2 for two copies of `WideMlp`. With equal weights it is zero, and has the NTK of one copy."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return (WideMlp(self.width, name="plus")(x) - WideMlp(self.width, name="minus")(x)) / np.sqrt(2)


@dataclass(frozen=True, kw_only=True)
class Theorem1(Study):
    """A wide ReLU MLP under squared loss and the NTK penalty approaches kernel ridge regression.

    Gradient descent minimizes meanₙ (f(xₙ) − yₙ)² + strength · f(X)ᵀ Θ(X, X)⁻¹ f(X), with the empirical Θ of
    each step, for inputs on the unit sphere. The gap is the root mean square difference from Equation 10 at
    test inputs, divided by the root mean square of that solution. The control is the same network without the
    penalty. The theorem requires f ≈ 0 at initialization; `CentredMlp` makes it exactly 0.
    """

    #: The maximum width. The measured widths are the powers of two from 8 up to this value.
    widest: int = setting(1024, at_least=8, at_most=8192)
    examples: int = setting(16, at_least=2, at_most=256)
    strength: float = setting(0.02, above=0)
    steps: int = setting(400, at_least=1, at_most=1_000_000)
    seeds: int = setting(5, at_least=1, at_most=1000)

    def measure(self, out: Path) -> pd.DataFrame:
        widths = [2**power for power in range(3, self.widest.bit_length())]
        return pd.DataFrame(
            row for width in widths for seed in range(self.seeds) for row in self.measure_gaps(width, seed)
        )

    def measure_gaps(self, width: int, seed: int) -> list[dict[str, object]]:
        rng = np.random.default_rng(seed)
        points = rng.normal(size=(self.examples + _TEST_SIZE, _INPUT_DIMENSION)).astype(np.float32)
        x, x_test = np.split(points / np.linalg.norm(points, axis=1, keepdims=True), [self.examples])
        y = np.sin(3 * x[:, :1]) + x[:, 1:2]
        target = KernelRidge(analytic.mlp(2), x, y).predict(x_test, self.strength)
        # Half the largest stable learning rate: the objective's curvature is 2 (λ / N + strength) for eigenvalue λ.
        max_eigenvalue = np.linalg.eigvalsh(analytic.analytic_ntk(analytic.mlp(2), x))[-1]
        learning_rate = 0.5 / (max_eigenvalue / len(x) + self.strength)
        rows: list[dict[str, object]] = []
        for name, strength in (("NTK penalty", self.strength), ("no penalty", 0.0)):
            predictions = _train_and_predict(
                width, self.steps, jax.random.key(seed), x, y, strength, learning_rate, x_test
            )
            gap = np.linalg.norm(predictions - target) / np.linalg.norm(target)
            rows.append({"training": name, "width": width, "seed": seed, "gap": gap})
        return rows

    def summarize(self, data: pd.DataFrame) -> pd.DataFrame:
        """Return the mean gaps, which are not finite if a seed diverged, and the number of diverged runs."""
        means = data.groupby(["width", "training"])["gap"].agg(lambda gaps: gaps.mean(skipna=False)).unstack()
        return means.assign(diverged=(~np.isfinite(data["gap"])).groupby(data["width"]).sum()).reset_index()

    def draw(self, data: pd.DataFrame, figure: Figure) -> None:
        axes, is_diverged = figure.subplots(), ~np.isfinite(data["gap"])
        complete = data[~is_diverged.groupby([data["width"], data["training"]]).transform("any")]
        sns.lineplot(complete, x="width", y="gap", hue="training", marker="o", errorbar=("pi", 100), ax=axes)
        axes.set(xscale="log", yscale="log", ylabel="relative gap to kernel ridge regression")
        axes.set_title(
            f"Theorem 1: mean and range over {self.seeds} seeds"
            + f"; points with diverged runs ({is_diverged.sum()}) are omitted" * bool(is_diverged.any())
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train_and_predict(
    width: int,
    steps: int,
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    strength: float,
    learning_rate: float,
    x_test: jax.Array,
) -> jax.Array:
    model, initial_params = CentredMlp(width), WideMlp(width).init(key, x)["params"]

    def compute_objective(variables: Tree) -> jax.Array:
        loss = jnp.mean((jnp.asarray(model.apply(variables, x)) - y) ** 2)
        return loss + strength * ntk_penalty(model, variables, x, ridge=1e-6)

    def train_step(_: int, variables: Tree) -> Tree:
        return optax.tree.add_scale(variables, -learning_rate, jax.grad(compute_objective)(variables))

    variables = jax.lax.fori_loop(
        0, steps, train_step, {"params": {"plus": initial_params, "minus": initial_params}}
    )
    return jnp.asarray(model.apply(variables, x_test))
