"""Fine-tuning an ImageNet MLP-Mixer B/16 on CIFAR (Chen et al., Section 5.2)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fsbench import Task, setting

from .cifar import Cifar10Data, Cifar100Data, flip_randomly
from .mixer_network import B16, Architecture, Gelu, Mixer
from .mixer_weights import GOOGLE_CHECKPOINT_URL, REPOSITORY, read_weights
from .pretrained_weights import locate_weights

_MAX_WARMUP_STEPS = 500
_MIN_CROP_AREA, _MAX_CROP_ASPECT_RATIO = 0.08, 4 / 3


@dataclass(frozen=True, kw_only=True)
class MixerFineTuning(Task):
    """Fine-tunes all weights of a pretrained Mixer, with a new zero-initialized head.

    Appendix 4.2 specifies only SGD with learning rate 0.01 and momentum 0.9. The warm-up, cosine decay, clipping
    and augmentation follow Google's fine-tuning recipe; the batch size and number of epochs are fsbench's choice.
    """

    epochs: int = 30
    batch_size: int = setting(128, at_least=1, at_most=4096)
    #: The path of a .safetensors or .npz file. If empty, timm's checkpoint is downloaded from Hugging Face.
    weights: str = setting("", location=True)
    micro_batch_size: int = setting(32, at_least=1, at_most=1024)  # type: ignore[misc]
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    #: Google trained the weights of both formats with the tanh approximation. timm uses the exact GELU.
    gelu: Gelu = "tanh"

    architecture: ClassVar[Architecture] = B16
    learning_rate = 0.01
    # The kernel costs one backward pass per point and class. Chen et al. use only its diagonal.
    method_defaults: ClassVar[Mapping[str, Any]] = {"context_size": 2, "kernel": "diagonal"}
    data_parallel = True
    max_gradient_norm = 1.0

    @property
    def trains_on_validation(self) -> bool:
        return True

    def network(self) -> nn.Module:
        use_bfloat16 = _has_native_bfloat16() if self.precision == "auto" else self.precision == "bfloat16"
        dtype = jnp.bfloat16 if use_bfloat16 else jnp.float32
        return Mixer(self.architecture, self.classes, self.gelu, dtype)

    def kernel_network(self) -> nn.Module:
        return self.network().clone(dtype=jnp.float32)

    def pretrained(self) -> Mapping[str, Any]:
        path = locate_weights(self.weights, REPOSITORY, GOOGLE_CHECKPOINT_URL)
        params = read_weights(path, self.architecture)
        return {name: layer_params for name, layer_params in params.items() if name != "head"}

    def prepare(self, x: jax.Array) -> jax.Array:
        """Scale uint8 pixels to [−1, 1] and resize bilinearly to the network's input size."""
        image_size = self.architecture.image_size
        return jax.image.resize(2 * super().prepare(x) - 1, (len(x), image_size, image_size, 3), "bilinear")

    def augment(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """Resize a random crop of each image to full size, then apply a random horizontal flip."""
        crop_key, flip_key = jax.random.split(key)
        return flip_randomly(jax.vmap(_sample_resized_crop)(x, jax.random.split(crop_key, len(x))), flip_key)

    def optimizer(self, learning_rate: float, steps: jax.Array) -> optax.GradientTransformation:
        """SGD with linear warm-up for 500 steps (at most a tenth of `steps`), followed by cosine decay."""
        warmup_steps = jnp.clip(steps // 10, 1, _MAX_WARMUP_STEPS)

        # Optax's schedules require a static learning rate, which would cost each trial a compilation.
        def compute_learning_rate(count: Any) -> jax.Array:
            decay_fraction = jnp.maximum(count - warmup_steps, 0) / jnp.maximum(steps - warmup_steps, 1)
            cosine_factor = (1 + jnp.cos(jnp.pi * decay_fraction)) / 2
            return learning_rate * jnp.minimum((count + 1) / warmup_steps, cosine_factor)

        return optax.sgd(compute_learning_rate, momentum=0.9)


class MixerCifar10(MixerFineTuning, Cifar10Data):
    """CIFAR-10, fine-tuning an ImageNet MLP-Mixer B/16."""


class MixerCifar100(MixerFineTuning, Cifar100Data):
    """CIFAR-100, fine-tuning an ImageNet MLP-Mixer B/16."""


def _has_native_bfloat16() -> bool:
    """Return whether the device is a TPU, or an NVIDIA GPU of compute capability 8 or higher."""
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major.isdigit() and int(major) >= 8)


def _sample_resized_crop(image: jax.Array, key: jax.Array) -> jax.Array:
    """Resize a random crop with 8% to 100% of the area and aspect ratio 3/4 to 4/3, clipped to the image."""
    area_key, aspect_key, corner_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, minval=_MIN_CROP_AREA)
    log_aspect = math.log(_MAX_CROP_ASPECT_RATIO) * jax.random.uniform(aspect_key, minval=-1)
    relative_size = jnp.minimum(jnp.sqrt(area * jnp.exp(jnp.array([log_aspect, -log_aspect]))), 1)
    corner = jax.random.uniform(corner_key, (2,)) * (1 - relative_size) * jnp.array(image.shape[:2])
    return jax.image.scale_and_translate(
        image, image.shape, (0, 1), 1 / relative_size, -corner / relative_size, "linear"
    )
