"""The Mixer's network, weight files and protocol. peers/test_timm.py compares the full-size network with timm."""

import dataclasses
import math
from types import SimpleNamespace

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from fsbench_tasks.mixer import MixerCifar10, MixerCifar100
from fsbench_tasks.mixer_network import B16, Mixer
from fsbench_tasks.mixer_weights import REPOSITORY, read_weights
from harness import compute_dense_jacobian
from safetensors.numpy import save_file
from scipy.special import erf
from small_mixer import (
    SMALL_ARCHITECTURE,
    SmallMixerCifar,
    SmallMixerNoise,
    make_google_tensors,
    make_random_weights,
)

from fsbench import InputError, Method, empirical_ntk
from fsbench.interface.settings import get_setting_values
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.optimizer import OptimizerBuilder

TIMM_LAYERS = {
    "stem.proj": "stem",
    "blocks.0.norm1": "MixerBlock_0/LayerNorm_0",
    "blocks.0.mlp_tokens.fc1": "MixerBlock_0/token_mixing/Dense_0",
    "blocks.0.mlp_tokens.fc2": "MixerBlock_0/token_mixing/Dense_1",
    "blocks.0.norm2": "MixerBlock_0/LayerNorm_1",
    "blocks.0.mlp_channels.fc1": "MixerBlock_0/channel_mixing/Dense_0",
    "blocks.0.mlp_channels.fc2": "MixerBlock_0/channel_mixing/Dense_1",
    "norm": "pre_head_layer_norm",
    "head": "head",
}
IMAGES = np.random.default_rng(0).normal(size=(3, 16, 16, 3)).astype(np.float32)


def make_timm_tensors():
    google, tensors = make_google_tensors(), {}
    for timm_name, google_name in TIMM_LAYERS.items():
        weight = google[f"{google_name}/scale" if "norm" in timm_name else f"{google_name}/kernel"]
        weight = np.einsum("hwio->oihw", weight) if google_name == "stem" else weight.T
        tensors |= {
            f"{timm_name}.weight": np.ascontiguousarray(weight),
            f"{timm_name}.bias": google[f"{google_name}/bias"],
        }
    return tensors


def compute_reference_logits(w, x, gelu):
    """Compute the logits in NumPy from Google-format tensors `w`, by Equation 1 of Tolstikhin et al."""

    def apply_layer_norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}/scale"] + w[f"{name}/bias"]

    def apply_dense(name, x):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def apply_mlp(name, x):
        return apply_dense(
            f"MixerBlock_0/{name}/Dense_1", gelu(apply_dense(f"MixerBlock_0/{name}/Dense_0", x))
        )

    patches = [x[:, i : i + 4, j : j + 4] for i in range(0, 16, 4) for j in range(0, 16, 4)]
    x = np.einsum("tnhwi,hwio->nto", np.float64(patches), w["stem/kernel"]) + w["stem/bias"]
    x = x + apply_mlp("token_mixing", apply_layer_norm("MixerBlock_0/LayerNorm_0", x).mT).mT
    x = x + apply_mlp("channel_mixing", apply_layer_norm("MixerBlock_0/LayerNorm_1", x))
    return apply_dense("head", apply_layer_norm("pre_head_layer_norm", x).mean(1))


def test_b16_has_the_published_parameter_count():
    image = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    leaves = jax.tree.leaves(jax.eval_shape(Mixer(B16, 1000).init, jax.random.key(0), image))
    assert (len(leaves), sum(leaf.size for leaf in leaves)) == (150, 59_880_472)


@pytest.mark.parametrize(
    ("form", "gelu"),
    [
        ("tanh", lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ("exact", lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    ],
)
def test_logits_match_reference_for_both_weight_formats(tmp_path, form, gelu):
    np.savez(tmp_path / "google.npz", **make_google_tensors())
    save_file(make_timm_tensors(), tmp_path / "timm.safetensors")
    apply = jax.jit(SmallMixerNoise(gelu=form, precision="float32").network().apply)
    for path in tmp_path.iterdir():
        with jax.default_matmul_precision("highest"):
            logits = apply({"params": read_weights(path, SMALL_ARCHITECTURE)}, IMAGES)
        np.testing.assert_allclose(
            logits, compute_reference_logits(make_google_tensors(), IMAGES, gelu), atol=5e-6
        )


def test_the_diagonal_kernel_is_exact_in_small_blocks():
    # With few tokens and wide layers, the NTK computation contracts token positions pairwise, as for B/16.
    architecture = SMALL_ARCHITECTURE._replace(patch_size=8)
    model, params = Mixer(architecture, 7), unflatten_dict(make_random_weights(architecture), sep="/")
    jacobian = compute_dense_jacobian(lambda p: model.apply({"params": p}, IMAGES), params)
    kernel = empirical_ntk(model, {"params": params}, IMAGES, "diagonal", max_bytes=2e5)
    np.testing.assert_allclose(kernel, np.square(jacobian).sum(-1).T, rtol=1e-4)


def test_the_default_weights_come_from_the_hugging_face_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"cannot download the pretrained weights.*--set task.weights=FILE"):
        MixerCifar10().pretrained()

    repository_directory, revision = tmp_path / f"models--{REPOSITORY.replace('/', '--')}", "0" * 40
    (repository_directory / "snapshots" / revision).mkdir(parents=True)
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs" / "main").write_text(revision)
    save_file(make_timm_tensors(), repository_directory / "snapshots" / revision / "model.safetensors")
    expected = {name: tensor for name, tensor in make_random_weights().items() if not name.startswith("head")}
    np.testing.assert_equal(flatten_dict(SmallMixerCifar().pretrained(), sep="/"), expected)
    with pytest.raises(InputError, match="does not match this task's Mixer architecture"):
        MixerCifar10().pretrained()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stem/bias": None}, "stem/bias is missing"),
        ({"MixerBlock_1/LayerNorm_0/bias": np.zeros(24)}, "MixerBlock_1/LayerNorm_0/bias is unexpected"),
        ({"stem/kernel": np.zeros((24, 3, 4, 4))}, r"shape \(24, 3, 4, 4\), expected \(4, 4, 3, 24\)"),
        ({"stem/bias": np.full(24, np.nan)}, "stem/bias must contain only finite"),
        ({"stem/bias": np.zeros(24, np.int8)}, "stem/bias must contain only finite"),
        ({"stem/bias": np.array([{}])}, "unreadable.*allow_pickle"),
    ],
)
def test_invalid_tensors_are_rejected(tmp_path, change, cause):
    np.savez(
        tmp_path / "w.npz", **{k: v for k, v in (make_google_tensors() | change).items() if v is not None}
    )
    with pytest.raises(InputError, match=cause):
        read_weights(tmp_path / "w.npz", SMALL_ARCHITECTURE)


def test_invalid_weight_files_are_rejected(tmp_path):
    np.savez(tmp_path / "truncated.npz", **make_google_tensors())
    save_file(make_timm_tensors(), tmp_path / "truncated.safetensors")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    (tmp_path / "model.pth").touch()
    causes = {
        "truncated.npz": "is truncated",
        "truncated.safetensors": "is truncated",
        "model.pth": "pickled",
        "missing.npz": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            MixerCifar10(weights=str(tmp_path / name)).pretrained()


def test_method_defaults_apply_to_every_method():
    registry, task = Registry(), MixerCifar100()
    settings = {
        plugin.name: get_setting_values(build_method(plugin, task, {}))
        for plugin in registry.load_all("method")
    }
    assert {values["context_size"] for values in settings.values() if "context_size" in values} == {2}
    assert settings["ntk"]["kernel"] == "diagonal"
    assert settings["none"] == {"learning_rate": 0.01}
    assert build_method(registry.load("method", "ntk"), task, {"context_size": 5}).context_size == 5


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ({"platform": "cpu"}, jnp.float32),
        ({"platform": "gpu", "compute_capability": "7.5"}, jnp.float32),
        ({"platform": "gpu", "compute_capability": "10.0"}, jnp.bfloat16),
        ({"platform": "tpu"}, jnp.bfloat16),
    ],
)
def test_auto_precision_depends_on_the_device(monkeypatch, device, dtype):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(**device)])
    task = MixerCifar10()
    assert task.network().dtype == dtype
    assert task.kernel_network().dtype == jnp.float32
    assert dataclasses.replace(task, precision="float32").network().dtype == jnp.float32


def test_images_are_scaled_and_resized():
    ramp = np.broadcast_to(np.arange(0, 256, 8, dtype=np.uint8)[:, None], (1, 32, 32, 3))
    prepared = jax.jit(MixerCifar10().prepare)(ramp)
    source_columns = np.clip((np.arange(224) + 0.5) / 7 - 0.5, 0, 31)
    expected = np.broadcast_to((8 * source_columns / 127.5 - 1)[:, None], (1, 224, 224, 3))
    np.testing.assert_allclose(prepared, expected, atol=1e-5)


def test_crops_are_in_bounds_and_span_the_area_and_aspect_ranges():
    # The channels are the pixel's row, its column and 1, so each crop reveals its source coordinates.
    image = np.stack([*np.mgrid[:32, :32], np.ones((32, 32))], axis=-1).astype(np.float32)
    crops = np.asarray(jax.jit(MixerCifar10().augment)(np.tile(image, (500, 1, 1, 1)), jax.random.key(0)))
    np.testing.assert_allclose(crops[..., 2], 1, atol=1e-5)
    heights, widths = crops[:, 16, 16, 0] - crops[:, 15, 16, 0], crops[:, 16, 16, 1] - crops[:, 16, 15, 1]
    areas, aspects = np.abs(heights * widths), np.abs(heights / widths)
    assert 0.0799 < areas.min() < 0.1 and 0.95 < areas.max() < 1.001
    assert 0.749 < aspects.min() < 0.77 and 1.3 < aspects.max() < 1.334
    assert (heights > 0).all() and 0.42 < (widths < 0).mean() < 0.58
    np.testing.assert_allclose(crops[..., :2].mean((0, 1, 2)), 15.5, atol=0.6)


def test_learning_rate_warms_up_then_decays_and_gradients_are_clipped():
    model = SimpleNamespace(task=MixerCifar10())
    optimizer = OptimizerBuilder().build(Method(learning_rate=0.01), model, jnp.int32(10_500))

    def apply_update(state, _):
        change, state = optimizer.update(jnp.float32(-5), state)
        return state, change

    _, changes = jax.lax.scan(apply_update, optimizer.init(jnp.float32(0)), length=10_500)
    rates = changes / (10 * (1 - 0.9 ** np.arange(1, 10_501)))
    np.testing.assert_allclose(
        rates[np.array([0, 249, 499, 5500, -1])], [2e-5, 5e-3, 0.01, 5e-3, 0], atol=1e-7
    )
