"""Tasks on MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf)."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import numpy as np

from fsbench import Data, DataFiles, Task

from .networks import LeNet
from .scenarios import PermutedPixels, SmallData, SplitClasses

MNIST = DataFiles(
    "mnist",
    {
        "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
    ("https://storage.googleapis.com/cvdf-datasets/mnist/", "https://ossci-datasets.s3.amazonaws.com/mnist/"),
)
FASHION = DataFiles(
    "fashion_mnist",
    {
        "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
    ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
)


class MnistData(Task):
    """Images in the IDX format, whose headers are skipped, since the checksums already verify them.

    The data set has 60,000 training and 10,000 test images of 28×28 grey pixels, in ten classes.
    """

    files: ClassVar[DataFiles] = MNIST

    def example_data(self) -> Data:
        return Data(np.zeros((10, 28, 28, 1), np.uint8), np.arange(10))

    def training_data(self) -> Data:
        return self._read_split("train")

    def test_data(self) -> Data:
        return self._read_split("t10k")

    def _read_split(self, split: str) -> Data:
        images = np.frombuffer(self.files.read(f"{split}-images-idx3-ubyte"), np.uint8, offset=16)
        labels = np.frombuffer(self.files.read(f"{split}-labels-idx1-ubyte"), np.uint8, offset=8)
        return Data(images.reshape(-1, 28, 28, 1), labels.astype(np.int32))


@dataclass(frozen=True, kw_only=True)
class SplitMnist(SplitClasses, MnistData):
    """Five pairs of MNIST digits, one head each, 2×256 MLP."""

    width: int = 256


@dataclass(frozen=True, kw_only=True)
class SplitMnistSingleHead(SplitMnist):
    """Five pairs of MNIST digits on one ten-way head, 2×256 MLP."""

    memory_size: int = 200

    classes = 10
    multi_head = False
    class_incremental = True


@dataclass(frozen=True, kw_only=True)
class SplitMnistDomain(SplitMnist):
    """Five pairs of MNIST digits on one shared head, which tells even from odd, 2×256 MLP."""

    memory_size: int = 200

    multi_head = False


class SplitFashion(SplitMnist):
    """Five pairs of Fashion-MNIST classes, one head each, 2×256 MLP."""

    files = FASHION


@dataclass(frozen=True, kw_only=True)
class PermutedMnist(PermutedPixels, MnistData):
    """Ten pixel permutations of MNIST, one head, 2×100 MLP."""

    memory_size: int = 200

    stages = 10


class SmallMnist(SmallData, MnistData):
    """N MNIST images, LeNet. N can be at most 60000."""

    pattern = r"mnist_(?P<size>[1-9][0-9]{0,8})"
    listed = tuple(f"mnist_{size}" for size in (100, 300, 1000, 3000, 10000, 50000))
    pool_size = 60_000

    def network(self) -> nn.Module:
        return self.kernel_network().clone(tiled=True)

    def kernel_network(self) -> nn.Module:
        return LeNet(self.classes)
