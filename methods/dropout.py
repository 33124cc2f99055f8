from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fsbench import Layer, LogRange, Method, Task, inspect_model, setting


@dataclass(frozen=True, kw_only=True)
class Dropout(Method):
    """Dropout on hidden units; the strength is the dropout rate.

    In training, each input of every dense, convolution or recurrent layer except the model's first layer is zeroed
    with probability `strength`, and the other inputs are scaled by 1 / (1 − strength). All iterations of a `scan`
    share one mask, as in Gal and Ghahramani's dropout for recurrent networks.
    """

    strength: float = setting(0.15, at_least=0, below=1, search=LogRange(0.02, 0.8))
    #: With `dense`, only the inputs of dense layers are dropped.
    layers: Literal["all", "dense"] = setting("all", model_dependent=True)

    display_name = "Dropout"
    full_name = "Dropout"
    equation = r"\tilde{h} = \frac{m \odot h}{1 - \lambda}, \quad m_i \sim \mathrm{Bernoulli}(1 - \lambda)"
    citation = "Srivastava et al. 2014, Dropout: A Simple Way to Prevent Neural Networks from Overfitting"

    def declines(self, task: Task) -> str | None:
        if inspect_model(task).has_hidden_layers:
            return None
        return "it needs a Flax dense, convolution or recurrent layer after the first, whose inputs it drops"

    def wrap_layer(self, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any], key: jax.Array) -> Any:
        if layer.is_first or layer.kind == "embedding" or (self.layers == "dense" and layer.kind != "dense"):
            return call(x)
        keep_mask = jax.random.uniform(key, x.shape) >= self.strength
        return call(jnp.where(keep_mask, x / (1 - self.strength), 0))
