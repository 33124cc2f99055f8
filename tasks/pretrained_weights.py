"""Downloading, reading and validating the tensors of a pretrained network."""

import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from fsbench import InputError, import_extra


def locate_weights(path: str, repository: str, alternative: str = "") -> Path:
    """Return `path` or, if it is empty, the checkpoint in the Hugging Face cache, downloaded if necessary."""
    if path:
        return Path(path).expanduser()
    huggingface_hub = import_extra("huggingface_hub", "pretrained")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The HTTP client's exceptions share no base class with huggingface_hub's.
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise InputError(
            f"cannot download the pretrained weights {repository} from Hugging Face ({reason}). Download its "
            f"model.safetensors, {f'or {alternative}, ' * bool(alternative)}and pass --set task.weights=FILE"
        ) from error


def load_tensors(path: Path, renamings: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Return the tensors of an npz file as they are, or those of timm's safetensors in Flax's axis order.

    `renamings` maps regular expressions to replacements, which are applied in order to timm's names.
    """
    import safetensors.numpy

    if not path.is_file():
        raise InputError(f"the weights file {path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = safetensors.numpy.load_file(path)
            return dict(_convert_timm_tensor(*item, renamings) for item in tensors.items())
        if path.suffix.lower() == ".npz":
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except (
        OSError,
        EOFError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"the weights file {path} is truncated or unreadable ({error})") from error
    raise InputError(
        f"the weights file {path} must have suffix .safetensors (timm) or .npz (Google); "
        "pickled weights are not supported"
    )


def find_tensor_problem(
    tensors: Mapping[str, np.ndarray],
    expected_shapes: Mapping[str, tuple[int, ...]],
    optional: Collection[str] = (),
) -> str | None:
    """Describe the first tensor that is missing, unexpected, of another shape or not finite."""
    for name in dict.fromkeys([*(name for name in expected_shapes if name not in optional), *tensors]):
        if name not in tensors:
            return f"the tensor {name} is missing"
        if name not in expected_shapes:
            return f"the tensor {name} is unexpected"
        if tensors[name].shape != expected_shapes[name]:
            return f"{name} has shape {tensors[name].shape}, expected {expected_shapes[name]}"
        if not jnp.issubdtype(tensors[name].dtype, jnp.floating) or not np.isfinite(tensors[name]).all():
            return f"{name} must contain only finite floating-point values"
    return None


def _convert_timm_tensor(
    name: str, tensor: np.ndarray, renamings: Mapping[str, str]
) -> tuple[str, np.ndarray]:
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name)
    # PyTorch stores (out, in, height, width) and (out, in); Flax (height, width, in, out) and (in, out).
    return name, tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
