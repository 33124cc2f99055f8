"""The built-in tasks with small synthetic data. They override only the public task interface."""

import functools
from importlib import metadata

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from fsbench import Data

STAGE_COUNT = 3
# Two steps per epoch on 20 examples, so that the shuffle and the padding of the last batch affect the loss.
SCHEDULE = {"epochs": 2, "batch_size": 12}


def load_builtin_classes(group):
    """The classes in this distribution's entry point `group`, by name."""
    entry_points = metadata.distribution("fsbench").entry_points.select(group=group)
    return {entry_point.name: entry_point.load() for entry_point in entry_points}


METHOD_CLASSES = load_builtin_classes("fsbench.methods")
TASK_CLASSES = load_builtin_classes("fsbench.tasks")


def generate_images(count, shape, class_count, seed):
    """uint8 images: the mean of a fixed pattern per class and uniform noise."""
    labels = np.arange(count, dtype=np.int32) % class_count
    patterns = np.random.RandomState(0).randint(256, size=(class_count, *shape))
    noise = np.random.RandomState(seed).randint(256, size=(count, *shape))
    return Data(((patterns[labels] + noise) // 2).astype(np.uint8), labels)


def generate_targets(count, seed):
    x = np.random.RandomState(seed).standard_normal((count, 6)).astype(np.float32)
    return Data(x, 5 + 3 * x[:, 0] + x[:, 1] ** 2)


def generate_sequences(count, seed):
    """Residue codes (count, 32), of which the last 12 are padding, with alternating labels."""
    codes = np.random.RandomState(seed).randint(20, size=(count, 32)).astype(np.uint8)
    codes[:, 20:] = 20
    return Data(codes, np.arange(count, dtype=np.int32) % 2)


def generate_problems(task, final):
    return {str(seed): (generate_sequences(8, seed), generate_sequences(4, 10 + seed)) for seed in (1, 2)}


def get_parameter_shapes(task):
    inputs = jax.eval_shape(task.prepare, task.test_data().x)
    return jax.eval_shape(task.kernel_network().init, jax.random.key(0), inputs)["params"]


def generate_weights(task):
    """Random parameters for every layer but the head, as `pretrained` returns them."""
    shapes, rng = get_parameter_shapes(task), np.random.RandomState(0)

    def sample_parameter(path, leaf):
        scale = leaf.shape[0] ** -0.5 if leaf.ndim == 2 else 0.1
        return ((path[-1].key == "scale") + scale * rng.standard_normal(leaf.shape)).astype(np.float32)

    return jax.tree.map_with_path(sample_parameter, {name: shapes[name] for name in shapes.keys() - {"head"}})


def generate_batch_norm_parameters(task):
    """Scales and biases that make ResNet-18 well conditioned, as `pretrained` returns them.

    Biases of 3 standard deviations, with alternating signs, leave few ReLU inputs near 0, where the gradient
    is discontinuous. A small scale at the end of each residual branch limits the growth of rounding error.
    """
    parameters = {}
    for (*layer, name), leaf in flatten_dict(get_parameter_shapes(task)).items():
        if name == "scale":
            scale = np.full(leaf.shape, 0.05 if layer[-1] == "BatchNorm_1" else 0.25, np.float32)
            parameters[*layer, "scale"] = scale
            parameters[*layer, "bias"] = scale * np.resize(np.float32([3, -3]), leaf.shape)
    return unflatten_dict(parameters)


def define_data(shape, training_count=20, test_count=3, class_count=10):
    return {
        "training_data": lambda task: generate_images(training_count, shape, class_count, seed=3),
        "test_data": lambda task: generate_images(test_count, shape, class_count, seed=2),
    }


def define_split_data(shape):
    return define_data(shape, 20 * STAGE_COUNT, 2 * STAGE_COUNT, 2 * STAGE_COUNT) | {"stages": STAGE_COUNT}


def define_permuted_data(shape):
    return define_data(shape) | {"stages": STAGE_COUNT}


def define_mixer(name):
    sizes = {"image_size": 16, "patch_size": 4, "block_count": 1}
    sizes |= {"width": 24, "token_mlp_width": 8, "channel_mlp_width": 40}
    architecture = TASK_CLASSES[name].architecture._replace(**sizes)
    return define_data((8, 8, 3)) | {"architecture": architecture, "pretrained": generate_weights}


def define_small_data(shape, class_count=10):
    # With `micro_batch_size` at the batch size, training is unchanged and scoring pads to 6 examples, not 500.
    return define_data(shape, 30, class_count=class_count) | {"micro_batch_size": SMALL_DATA["batch_size"]}


def create_damped_adam(task, learning_rate, steps):
    """Adam with epsilon 1e-3.

    At its anchor, a function-space penalty's gradient is rounding error, and it is the only gradient on the
    heads of earlier stages. With the default epsilon of 1e-8, Adam scales it up to a full step.
    """
    return optax.adam(learning_rate, eps=1e-3)


DIGIT, MNIST, CIFAR = (64,), (28, 28, 1), (6, 6, 3)
MEMORY = {"memory_size": 4}
SMALL_DATA = {"size": 10, "batch_size": 6}
MIXER = {"precision": "float32"}
PROTEINS = {"epochs": 1, "batch_size": 100}

FOR_METHODS = {"optimizer": create_damped_adam, "learning_rate": 3e-3}
RESNET = define_small_data(CIFAR) | {"pretrained": generate_batch_norm_parameters}
REGRESSION = {
    "preprocessing": {},
    "training_data": lambda task: generate_targets(22, seed=3),
    "test_data": lambda task: generate_targets(3, seed=2),
}
IMAGE_PREPROCESSING = {"classes": list("0123456789"), "channels": {"mean": [120] * 3, "deviation": [60] * 3}}
# The properties that would query tensorflow-datasets.
TFDS = define_small_data(MNIST, class_count=7) | {"classes": 7, "pool_size": 30, "uses_lenet": True}

#: By name: the entry point, the overridden class attributes, and the settings that replace `SCHEDULE`.
SYNTHETIC_TASKS = {
    "supervised": ("digits", define_data(DIGIT, 22) | FOR_METHODS, {}),
    "multi_head": ("split_digits", define_split_data(DIGIT) | FOR_METHODS, MEMORY | {"width": 16}),
    "single_head": ("permuted_digits", define_permuted_data(DIGIT) | FOR_METHODS, MEMORY | {"width": 16}),
    "regression": ("uci_yacht", REGRESSION | FOR_METHODS, {"width": 16}),
    "digits": ("digits", define_data(DIGIT, 22), {}),
    "split_digits": ("split_digits", define_split_data(DIGIT), MEMORY),
    "permuted_digits": ("permuted_digits", define_permuted_data(DIGIT), MEMORY),
    "split_mnist": ("split_mnist", define_split_data(MNIST), MEMORY),
    "split_mnist_single_head": ("split_mnist_single_head", define_split_data(MNIST), MEMORY),
    "split_mnist_domain": ("split_mnist_domain", define_split_data(MNIST), MEMORY),
    "split_fashion": ("split_fashion", define_split_data(MNIST), MEMORY),
    "permuted_mnist": ("permuted_mnist", define_permuted_data(MNIST), MEMORY),
    "mnist_10": ("mnist_N", define_small_data(MNIST), SMALL_DATA),
    "mnist_100_authors": ("mnist_100_authors", define_small_data(MNIST), {"batch_size": 6, "epochs": 1}),
    "cifar10_10": ("cifar10_N", RESNET, SMALL_DATA | {"epochs": 1}),
    "cifar10_10_aug": ("cifar10_N_aug", RESNET, SMALL_DATA | {"epochs": 1}),
    "cifar10_10_narrow": ("cifar10_N_narrow", RESNET, SMALL_DATA | {"epochs": 1}),
    "finetune_cifar10_10": ("finetune_cifar10_N", RESNET, SMALL_DATA | {"epochs": 1, "image_size": 32}),
    "mnist1d": ("mnist1d", define_data((40,), 22), {}),
    **{name: (name, REGRESSION, {}) for name in ("uci_concrete", "uci_energy", "uci_yacht")},
    "file": ("file", define_data(CIFAR, 22) | {"preprocessing": IMAGE_PREPROCESSING}, {}),
    # A batch of 12 is two micro-batches of 5 and a remainder.
    "mixer_cifar10": ("mixer_cifar10", define_mixer("mixer_cifar10"), MIXER | {"micro_batch_size": 5}),
    "mixer_cifar100": ("mixer_cifar100", define_mixer("mixer_cifar100"), MIXER | {"gelu": "exact"}),
    "tfds": ("tfds", TFDS, SMALL_DATA | {"dataset": "synthetic"}),
    "scop": ("scop", {"problems": generate_problems}, PROTEINS),
    "scop_astral": ("scop_astral", {"problems": generate_problems}, PROTEINS),
    "scop_astral_reduced": ("scop_astral_reduced", {"problems": generate_problems}, PROTEINS),
}


@functools.cache
def build_task(name):
    """The task `name` of `SYNTHETIC_TASKS`. It is cached, so that cases share compiled programs."""
    entry_point, attributes, settings = SYNTHETIC_TASKS[name]
    return type(name, (TASK_CLASSES[entry_point],), attributes)(**SCHEDULE | settings)
