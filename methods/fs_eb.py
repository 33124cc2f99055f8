from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fsbench import LogRange, Stage, Step, Task, Tree, inspect_model, setting, squared_norm, whitener

from .common import SupervisedOnly, WithContext

#: Relative to the kernel's mean diagonal. In float32, large features would lose the identity to rounding.
_RIDGE = 1e-6


class InitialNetwork(NamedTuple):
    params: Tree
    model_state: Tree


@dataclass(frozen=True, kw_only=True)
class FsEb(WithContext, SupervisedOnly):
    """Function-space empirical Bayes: the RKHS norm under the initial network's features, plus weight decay.

    The penalty is (strength / 2N) Σ_c f_c(X)ᵀ K⁻¹ f_c(X) + (weight_decay / 2) ‖θ‖², for N training examples and
    K = feature_variance · (HHᵀ + 11ᵀ) + I. H holds the last layer's inputs on the context X, under the fixed
    initial weights. In the source's terms, strength = 1 / d, feature_variance = s / d and weight_decay = 1 / Nσ².
    The source draws X from transformed images. Here it is `context_size` examples of the batch, as for `ntk`.
    """

    strength: float = setting(1.0, at_least=0, search=LogRange(1e-1, 1e4))
    feature_variance: float = setting(0.01, at_least=0, search=LogRange(1e-3, 1e2))
    weight_decay: float = setting(1e-4, at_least=0, search=LogRange(1e-6, 1e-2))

    display_name = "FS-EB"
    full_name = "Function-space empirical Bayes"
    equation = (
        r"\mathcal{L} = \ell + \frac{\lambda}{2N} \sum_c f_c(X)^\top K^{-1} "
        r"f_c(X) + \frac{\delta}{2} \|\theta\|^2"
    )
    citation = (
        "Rudner et al. 2023, Function-Space Regularization in Neural Networks: A Probabilistic Perspective"
    )
    neutral: ClassVar[dict[str, Any]] = {"strength": 0.0, "weight_decay": 0.0}

    def declines(self, task: Task) -> str | None:
        if not task.continual and inspect_model(task).feature_shape is None:
            return "it needs a last Flax layer outside any transformation, whose inputs are its features"
        return super().declines(task)

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, InitialNetwork]:
        return params, InitialNetwork(params, stage.net.state)

    def penalty(self, step: Step) -> jax.Array:
        points, initial_net = self.get_batch_context(step), replace(step.net, state=step.state.model_state)
        features = (
            initial_net.get_features(step.state.params, points).reshape(len(points.y), -1).astype(float)
        )
        kernel = self.feature_variance * (jnp.matmul(features, features.T, precision="highest") + 1)
        outputs = step.logits[: self.context_size]
        # All outputs share the kernel, so their trace kernel is a multiple of it.
        factor = whitener(kernel, "trace", _RIDGE, absolute_ridge=1.0)
        norm = squared_norm(factor, outputs, "trace") / outputs.shape[1]
        decay = self.weight_decay * optax.tree.norm(step.params, squared=True)
        return (self.strength * norm / step.examples + decay) / 2
