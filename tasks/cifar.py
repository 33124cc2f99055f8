"""CIFAR-10 and CIFAR-100 (Krizhevsky), and the small-data tasks on CIFAR-10."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fsbench import Data, DataFiles, Task, setting

from .resnet import MAX_RESNET_BATCH_SIZE, ResNet18
from .scenarios import SmallData

_CIFAR10_CHECKSUMS = {
    "data_batch_1": "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
    "data_batch_2": "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
    "data_batch_3": "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
    "data_batch_4": "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
    "data_batch_5": "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
    "test_batch": "8e2eb146ae340b09e24670f29cabc6326dba54da8789dab6768acf480273f65b",
}
_CIFAR10_PATH_TEMPLATE = "cifar-10-batches-bin/{}.bin"
CIFAR10 = DataFiles(
    "cifar10",
    {_CIFAR10_PATH_TEMPLATE.format(batch): checksum for batch, checksum in _CIFAR10_CHECKSUMS.items()},
    ("https://www.cs.toronto.edu/~kriz/",),
    archive="cifar-10-binary.tar.gz",
)
CIFAR100 = DataFiles(
    "cifar100",
    {
        "cifar-100-binary/train.bin": "f31298fc616915fa142368359df1c4ca2ae984d6915ca468b998a5ec6aeebf29",
        "cifar-100-binary/test.bin": "d8b1e6b7b3bee4020055f0699b111f60b1af1e262aeb93a0b659061746f8224a",
    },
    CIFAR10.mirrors,
    archive="cifar-100-binary.tar.gz",
)
_MAX_SHIFT = 4
_LISTED_SIZES = (1000, 5000, 10000)
_EXAMPLE_DATA = Data(np.zeros((10, 32, 32, 3), np.uint8), np.arange(10))


def _parse_records(content: bytes, label_byte_count: int) -> Data:
    """Parse binary records: `label_byte_count` label bytes, then 1024 bytes each of red, green and blue.

    The last label byte is the class.
    """
    rows = np.frombuffer(content, np.uint8).reshape(-1, label_byte_count + 3 * 32 * 32)
    images = rows[:, label_byte_count:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Data(np.ascontiguousarray(images), rows[:, label_byte_count - 1].astype(np.int32))


def flip_randomly(x: jax.Array, key: jax.Array) -> jax.Array:
    """Flip each image of `x` (n, height, width, channels) horizontally with probability 0.5."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


class Cifar10Data(Task):
    """32×32 colour images of ten classes."""

    classes = 10
    files: ClassVar[DataFiles] = CIFAR10

    @property
    def training_file_count(self) -> int:
        """The number of 10,000-image files, out of five, that form the training pool."""
        return 5

    def example_data(self) -> Data:
        return _EXAMPLE_DATA

    def training_data(self) -> Data:
        return self._read_batches([f"data_batch_{index + 1}" for index in range(self.training_file_count)])

    def test_data(self) -> Data:
        return self._read_batches(["test_batch"])

    def _read_batches(self, batch_names: list[str]) -> Data:
        content = b"".join(self.files.read(_CIFAR10_PATH_TEMPLATE.format(name)) for name in batch_names)
        return _parse_records(content, label_byte_count=1)


class Cifar100Data(Task):
    """32×32 colour images with the 100 fine labels."""

    classes = 100
    files: ClassVar[DataFiles] = CIFAR100

    def example_data(self) -> Data:
        return _EXAMPLE_DATA

    def training_data(self) -> Data:
        return self._read_split("train")

    def test_data(self) -> Data:
        return self._read_split("test")

    def _read_split(self, split: str) -> Data:
        return _parse_records(self.files.read(f"cifar-100-binary/{split}.bin"), label_byte_count=2)


@dataclass(frozen=True, kw_only=True)
class SmallCifar10(SmallData, Cifar10Data):
    """N CIFAR-10 images, ResNet-18. N can be at most 50000."""

    batch_size: int = setting(256, at_least=1, at_most=MAX_RESNET_BATCH_SIZE)

    pattern = r"cifar10_(?P<size>[1-9][0-9]{0,8})"
    listed = tuple(f"cifar10_{size}" for size in _LISTED_SIZES)
    pool_size = 50_000
    max_gradient_norm: ClassVar[float | None] = None

    def network(self) -> nn.Module:
        return self.kernel_network().clone(tiled=True)

    def kernel_network(self) -> nn.Module:
        return ResNet18(self.classes, use_running_average=False)

    @property
    def training_file_count(self) -> int:
        return 1 if self.size <= 5000 else super().training_file_count

    def prepare(self, x: jax.Array) -> jax.Array:
        """Normalize uint8 pixels to approximately zero mean and unit variance."""
        return (super().prepare(x) - 0.5) / 0.25


@dataclass(frozen=True, kw_only=True)
class NarrowCifar10(SmallCifar10):
    """N CIFAR-10 images, ResNet-18 with an eighth of its channels.

    It keeps the depth and the paper's batch norm, and is small enough to tune on a CPU.
    """

    batch_size: int = 50
    width: int = setting(8, at_least=1, at_most=256)

    pattern = f"{SmallCifar10.pattern}_narrow"
    listed = ("cifar10_1000_narrow",)
    caveat = "A reduced form of the paper's Figure 1b: a narrow ResNet-18, and smaller batches."

    def network(self) -> nn.Module:
        # Winograd tiles gain nothing at so few channels.
        return self.kernel_network()

    def kernel_network(self) -> nn.Module:
        return super().kernel_network().clone(width=self.width)


class AugmentedCifar10(SmallCifar10):
    """N CIFAR-10 images with random shifts and flips, ResNet-18."""

    pattern = f"{SmallCifar10.pattern}_aug"
    listed = tuple(f"cifar10_{size}_aug" for size in _LISTED_SIZES)

    def augment(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """Shift each image by up to 4 pixels per axis, padding with grey, then apply a random horizontal flip."""
        shift_key, flip_key = jax.random.split(key)
        offsets = jax.random.randint(shift_key, (len(x), 2), 0, 2 * _MAX_SHIFT + 1)
        padded = jnp.pad(x, ((0, 0), (_MAX_SHIFT, _MAX_SHIFT), (_MAX_SHIFT, _MAX_SHIFT), (0, 0)))
        crop = jax.vmap(lambda image, offset: jax.lax.dynamic_slice(image, (*offset, 0), x.shape[1:]))
        return flip_randomly(crop(padded, offsets), flip_key)
