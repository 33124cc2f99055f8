"""The network of the protein tasks."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class ProteinCnn(nn.Module):
    """Three 1-D convolutions and a dense layer (Section 5.3): one-hot (n, length, 20) → (n, outputs).

    The paper specifies no sizes. Each convolution here has 32 filters of width 5, then ReLU and max pooling:
    by 4, by 4, and over all remaining positions (400 → 100 → 25 → 1). `length` must be a multiple of 16.
    """

    outputs: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # ReLU commutes with max pooling and is cheaper after it. With 20 or more channels, XLA's native
        # convolution is three times faster on CPU than the im2col product that LeNet uses.
        x = nn.relu(_max_pool_by_four(nn.Conv(32, (5,))(x)))
        x = nn.relu(_max_pool_by_four(nn.Conv(32, (5,))(x)))
        x = nn.relu(nn.Conv(32, (5,))(x).max(axis=1))
        return nn.Dense(self.outputs)(x)


def _max_pool_by_four(x: jax.Array) -> jax.Array:
    """Max-pool windows of 4 with `jnp.where`. The gradient of `max` is slower, because it is split among ties."""

    def select_max(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(a >= b, a, b)

    a, b, c, d = jnp.split(x.reshape(len(x), -1, 4 * x.shape[-1]), 4, axis=-1)
    return select_max(select_max(a, b), select_max(c, d))
