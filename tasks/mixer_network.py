"""MLP-Mixer (Tolstikhin et al. 2021), with the parameter names of Google's checkpoints."""

from functools import partial
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Gelu = Literal["tanh", "exact"]


class Architecture(NamedTuple):
    """The dimensions of a Mixer. Images and patches are square, with sizes in pixels."""

    image_size: int
    patch_size: int
    width: int
    block_count: int
    token_mlp_width: int
    channel_mlp_width: int


B16 = Architecture(
    image_size=224, patch_size=16, width=768, block_count=12, token_mlp_width=384, channel_mlp_width=3072
)


class Mixer(nn.Module):
    """(n, image, image, 3) → float32 logits (n, outputs).

    Each patch becomes a token. A block adds a residual MLP across tokens, then one across channels, each after
    a layer norm. The zero-initialized head takes the mean of the normalized tokens. The stem is a dense layer
    on flattened patches, which equals the published convolution and avoids XLA's slow CPU gradient for it.

    `dtype` applies to the MLPs and the stem. Parameters, residuals, layer norms and the head stay float32.
    """

    architecture: Architecture
    outputs: int
    gelu: Gelu = "tanh"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        sizes = self.architecture
        grid_size = sizes.image_size // sizes.patch_size
        x = x.reshape(len(x), grid_size, sizes.patch_size, grid_size, sizes.patch_size, 3).swapaxes(2, 3)
        x = nn.Dense(sizes.width, dtype=self.dtype, name="stem")(x.reshape(len(x), grid_size**2, -1))
        x = x.astype(jnp.float32)
        for _ in range(sizes.block_count):
            x = MixerBlock(sizes, self.gelu, self.dtype)(x)
        x = _apply_layer_norm(x, name="pre_head_layer_norm").mean(axis=1)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")(x)


class MixerBlock(nn.Module):
    """Token mixing followed by channel mixing: (n, tokens, width) → (n, tokens, width)."""

    architecture: Architecture
    gelu: Gelu
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mlp = partial(MixingMlp, gelu=self.gelu, dtype=self.dtype)
        x += mlp(self.architecture.token_mlp_width, name="token_mixing")(_apply_layer_norm(x).mT).mT
        return x + mlp(self.architecture.channel_mlp_width, name="channel_mixing")(_apply_layer_norm(x))


class MixingMlp(nn.Module):
    """An MLP with one hidden layer, applied along the last axis."""

    hidden_width: int
    gelu: Gelu
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.gelu(nn.Dense(self.hidden_width, dtype=self.dtype)(x), approximate=self.gelu == "tanh")
        return nn.Dense(x.shape[-1], dtype=self.dtype)(y)


def _apply_layer_norm(x: jax.Array, name: str | None = None) -> jax.Array:
    # Flatten first: the NTK computation uses batches of 1, and XLA's CPU reductions are slow with a size-1 axis.
    return nn.LayerNorm(name=name)(x.reshape(-1, x.shape[-1])).reshape(x.shape)
