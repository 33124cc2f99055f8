"""Small versions of the Mixer tasks, with random weights. The file is also loaded with `--plugin`."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from fsbench_tasks.cifar import Cifar10Data
from fsbench_tasks.mixer import MixerFineTuning
from fsbench_tasks.mixer_network import Architecture, Mixer

from fsbench import Data
from fsbench.plugins.registry import Registry, build_method
from fsbench.training.experiment import build_first_stage
from fsbench.training.splits import load_final_split

SMALL_ARCHITECTURE = Architecture(
    image_size=16, patch_size=4, width=24, block_count=1, token_mlp_width=8, channel_mlp_width=40
)


@functools.cache
def make_random_weights(architecture=SMALL_ARCHITECTURE, outputs=7):
    """Return parameters under Google's names, in `Mixer`'s shapes. All are random, so swapped tensors are detected."""
    image = np.zeros((1, architecture.image_size, architecture.image_size, 3), np.float32)
    shapes = jax.eval_shape(Mixer(architecture, outputs).init, jax.random.key(0), image)["params"]
    rng = np.random.default_rng(0)

    def sample_parameter(name, shape):
        scale = shape[0] ** -0.5 if len(shape) == 2 else 0.1
        return name.endswith("scale") + np.float32(scale) * rng.standard_normal(shape, np.float32)

    return {name: sample_parameter(name, leaf.shape) for name, leaf in flatten_dict(shapes, sep="/").items()}


def make_google_tensors(architecture=SMALL_ARCHITECTURE):
    """Return the random parameters in the layout of Google's checkpoints."""
    weights, patch_size = make_random_weights(architecture), architecture.patch_size
    return weights | {"stem/kernel": weights["stem/kernel"].reshape(patch_size, patch_size, 3, -1)}


class SmallMixerCifar(MixerFineTuning, Cifar10Data):
    """A small Mixer on 10,000 CIFAR-10 images, initialized from the file `weights`."""

    architecture = SMALL_ARCHITECTURE
    training_file_count = 1


@dataclass(frozen=True, kw_only=True)
class SmallMixerNoise(MixerFineTuning):
    """A small Mixer on random images. The head is also random, so that the first step updates every weight."""

    epochs: int = 2
    batch_size: int = 22

    architecture = SMALL_ARCHITECTURE
    classes = 7
    learning_rate = 0.1

    def pretrained(self):
        return unflatten_dict(make_random_weights(), sep="/")

    def training_data(self):
        return Data(
            np.random.default_rng(0).integers(256, size=(44, 8, 8, 3), dtype=np.uint8), np.arange(44) % 7
        )

    test_data = training_data


def init_mixer_stage(method_name, task, checkpoints=None):
    """Return the first stage and initial parameters for the method `method_name`, with its defaults for `task`."""
    method = build_method(Registry().load("method", method_name), task, {})
    stage, params = build_first_stage(method, task, load_final_split(task), 0)
    stage.run.checkpoints = checkpoints or stage.run.checkpoints
    return stage, params


@functools.cache
def train_mixer(method_name, **settings):
    """Train one stage. Returns each parameter's change, the loss and penalty per epoch, and the device count."""
    stage, before = init_mixer_stage(method_name, SmallMixerNoise(**settings))
    after, _ = stage.fit(before, None)
    pairs = zip(jax.tree.leaves(after), jax.tree.leaves(before), strict=True)
    change = np.concatenate([np.ravel(np.asarray(new) - np.asarray(old)) for new, old in pairs])
    return {
        "change": change,
        "curve": stage.curves[0],
        "device_count": len(jax.tree.leaves(after)[0].devices()),
    }
