"""Networks and loaders compared with timm: the Mixer on random weights, and ResNet-18 on its real ones."""

import jax
import numpy as np
import pytest
from exchange import TORCH
from fsbench_tasks.finetune import REPOSITORY, FineTuneCifar10, read_resnet_weights
from fsbench_tasks.mixer import MixerCifar10
from fsbench_tasks.mixer_network import B16
from fsbench_tasks.mixer_weights import read_weights
from fsbench_tasks.pretrained_weights import locate_weights

X = np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def timm(run_peer, tmp_path_factory):
    path = tmp_path_factory.mktemp("timm") / "random_mixer_b16.safetensors"
    yield run_peer("timm_peer.py", TORCH, path=str(path), x=X) | {"params": read_weights(path, B16)}
    path.unlink()


@pytest.mark.parametrize("gelu", ["exact", "tanh"])
def test_logits_agree(timm, gelu):
    model = MixerCifar10(gelu=gelu, precision="float32").network().clone(outputs=1000)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(model.apply)({"params": timm["params"]}, X)
    error, gelu_difference = np.abs(logits - timm[gelu]).max(), np.abs(timm["exact"] - timm["tanh"]).max()
    print(
        f"{gelu}: largest error {error:.1e}, spread {timm[gelu].std():.2f}, the GELUs differ by {gelu_difference:.1e}"
    )
    assert error < 1e-4 < gelu_difference


def test_pixel_scaling_matches(timm):
    pixel = np.array([0, 100, 255], np.uint8)
    prepared = MixerCifar10().prepare(np.broadcast_to(pixel, (1, 32, 32, 3)))
    np.testing.assert_allclose(prepared[0, 0, 0], (pixel / 255 - timm["mean"]) / timm["std"], atol=1e-6)


def test_pretrained_resnet_gives_the_logits_of_timm_from_stored_pixels(run_peer):
    task, path = FineTuneCifar10(), locate_weights("", REPOSITORY)
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    expected = run_peer("timm_resnet_peer.py", TORCH, path=str(path), pixels=pixels, size=task.image_size)[
        "logits"
    ]
    for network in (task.network(), task.kernel_network()):
        with jax.default_matmul_precision("highest"):
            logits = jax.jit(network.clone(outputs=1000).apply)(
                read_resnet_weights(path), task.prepare(pixels)
            )
        print(f"largest error {np.abs(logits - expected).max():.1e}, spread {expected.std():.2f}")
        np.testing.assert_allclose(logits, expected, atol=5e-4)
