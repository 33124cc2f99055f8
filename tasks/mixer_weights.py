"""Loading pretrained `Mixer` parameters from timm's safetensors or Google's npz format."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fsbench import InputError

from .mixer_network import Architecture, Mixer
from .pretrained_weights import find_tensor_problem, load_tensors

REPOSITORY = "timm/mixer_b16_224.goog_in21k_ft_in1k"
GOOGLE_CHECKPOINT_URL = "https://storage.googleapis.com/mixer_models/imagenet1k/Mixer-B_16.npz"
_TIMM_TO_GOOGLE = {
    r"^stem\.proj": "stem",
    r"^norm\.": "pre_head_layer_norm.",
    r"^blocks\.": "MixerBlock_",
    r"norm1": "LayerNorm_0",
    r"norm2": "LayerNorm_1",
    r"mlp_(token|channel)s": r"\1_mixing",
    r"fc1": "Dense_0",
    r"fc2": "Dense_1",
    r"(?i)(norm(_\d)?)\.weight$": r"\1.scale",
    r"weight$": "kernel",
    r"\.": "/",
}


def read_weights(path: Path, architecture: Architecture) -> dict[str, Any]:
    """Return all parameters of a Mixer of `architecture` as nested float32 arrays. The head may have any size."""
    tensors = load_tensors(path, _TIMM_TO_GOOGLE)
    patch_size, width = architecture.patch_size, architecture.width
    shapes = _get_parameter_shapes(architecture, outputs=np.size(tensors.get("head/bias", 0)))
    expected_shapes = shapes | {"stem/kernel": (patch_size, patch_size, 3, width)}
    # The head is optional, since fine-tuning replaces it.
    if problem := find_tensor_problem(tensors, expected_shapes, optional=("head/kernel", "head/bias")):
        raise InputError(f"{path} does not match this task's Mixer architecture: {problem}")
    flat_params = {
        name: np.ascontiguousarray(t, np.float32).reshape(shapes[name]) for name, t in tensors.items()
    }
    return unflatten_dict(flat_params, sep="/")


def _get_parameter_shapes(architecture: Architecture, outputs: int) -> dict[str, tuple[int, ...]]:
    image = jax.ShapeDtypeStruct((1, architecture.image_size, architecture.image_size, 3), jnp.float32)
    variables = jax.eval_shape(Mixer(architecture, outputs).init, jax.random.key(0), image)
    return {name: leaf.shape for name, leaf in flatten_dict(variables["params"], sep="/").items()}
