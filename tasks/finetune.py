"""Fine-tuning timm's ImageNet ResNet-18 on a few CIFAR-10 images."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fsbench import Data, InputError, setting

from .cifar import SmallCifar10
from .pretrained_weights import find_tensor_problem, load_tensors, locate_weights
from .resnet import ResNet18

REPOSITORY = "timm/resnet18.a1_in1k"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TEST_SIZE = 2000
_TIMM_TO_FLAX = {
    **{rf"^layer{index // 2 + 1}\.{index % 2}": f"ResidualBlock_{index}" for index in range(8)},
    **{f"conv{index + 1}": f"Conv_{index}" for index in range(2)},
    **{f"bn{index + 1}": f"BatchNorm_{index}" for index in range(2)},
    r"downsample\.0": "Conv_2",
    r"downsample\.1": "BatchNorm_2",
    r"^fc": "Dense_0",
    r"(BatchNorm_\d)\.weight$": r"\1.scale",
    r"weight$": "kernel",
    r"^(?!.*running_)": "params.",
    r"^(.*)running_": r"batch_stats.\1",
    r"\.": "/",
}


def read_resnet_weights(path: Path) -> dict[str, Any]:
    """Return the variables of `ResNet18` with the ImageNet stem, from timm's file. The head may have any size."""
    tensors = {
        name: t
        for name, t in load_tensors(path, _TIMM_TO_FLAX).items()
        if not name.endswith("num_batches_tracked")
    }
    network = ResNet18(np.size(tensors.get("params/Dense_0/bias", 0)), imagenet_stem=True)
    variables = jax.eval_shape(
        network.init, jax.random.key(0), jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    )
    shapes = {name: leaf.shape for name, leaf in flatten_dict(variables, sep="/").items()}
    if problem := find_tensor_problem(
        tensors, shapes, optional=[name for name in shapes if "Dense_0" in name]
    ):
        raise InputError(f"{path} does not match timm's ResNet-18: {problem}")
    return unflatten_dict({name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}, sep="/")


@dataclass(frozen=True, kw_only=True)
class FineTuneCifar10(SmallCifar10):
    """N CIFAR-10 images, fine-tuning an ImageNet ResNet-18.

    It asks the question of the paper's Table 1 at a size that a CPU can afford. All weights of timm/resnet18.a1_in1k
    (Wightman et al.) are trained, with a new head that starts at zero and with batch norm's statistics frozen. Images
    are enlarged to `image_size`, and the test set is the first 2,000 of CIFAR-10's 10,000 test images.
    """

    epochs: int = 6
    batch_size: int = 25
    image_size: int = setting(64, at_least=32, at_most=512)
    #: The path of timm's model.safetensors. If empty, it is downloaded from Hugging Face.
    weights: str = setting("", location=True)

    pattern = f"finetune_{SmallCifar10.pattern}"
    listed = ("finetune_cifar10_200",)
    caveat = (
        "A reduced form of the paper's Table 1: ResNet-18 on few, small images, scored on 2,000 test images."
    )
    learning_rate = 0.03
    max_gradient_norm = 1.0
    # The kernel costs one backward pass per point and class. Chen et al. fine-tune with these settings too.
    method_defaults: ClassVar[Mapping[str, Any]] = {"context_size": 2}

    @classmethod
    def defaults(cls, named: dict[str, Any]) -> dict[str, Any]:
        return {}

    def kernel_network(self) -> nn.Module:
        return ResNet18(self.classes, imagenet_stem=True)

    def pretrained(self) -> Mapping[str, Any]:
        variables = read_resnet_weights(locate_weights(self.weights, REPOSITORY))
        variables["params"]["Dense_0"] = {"kernel": np.zeros((512, self.classes), np.float32)}
        return variables

    def test_data(self) -> Data:
        return super().test_data().take(np.arange(_TEST_SIZE))

    def prepare(self, x: jax.Array) -> jax.Array:
        """Standardize uint8 pixels as ImageNet's were, and resize them bilinearly."""
        standardized = (x.astype(jnp.float32) / 255 - jnp.array(_MEAN)) / jnp.array(_DEVIATION)
        return jax.image.resize(standardized, (len(x), self.image_size, self.image_size, 3), "bilinear")
