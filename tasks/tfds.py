"""Small-data tasks on any image-classification data set of tensorflow-datasets."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from fsbench import Data, InputError

from .networks import LeNet
from .resnet import MAX_RESNET_BATCH_SIZE, ResNet18
from .scenarios import SmallData
from .tfds_source import MNIST_IMAGE_SIZE, load_source


@dataclass(frozen=True, kw_only=True)
class SmallTfds(SmallData):
    """1000 images of a tensorflow-datasets set: LeNet if they are 28×28, and otherwise ResNet-18."""

    #: The name passed to `tfds.builder`: NAME[/CONFIG][:VERSION].
    dataset: str

    pattern = r"tfds:(?P<dataset>\w+(?:/[\w.-]+)?(?::[\d.*]+)?)"
    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < self.classes:
            raise InputError(
                f"task.size is {self.size}, but must be at least the number of classes, {self.classes}"
            )
        if not self.uses_lenet and self.batch_size > MAX_RESNET_BATCH_SIZE:
            raise InputError(
                f"task.batch_size must be at most {MAX_RESNET_BATCH_SIZE} for ResNet-18, got {self.batch_size}"
            )

    @classmethod
    def defaults(cls, named: dict[str, Any]) -> dict[str, Any]:
        size = {"size": min(cls.size, load_source(named["dataset"]).pool_size)}
        return size | super().defaults(size)

    @property
    def classes(self) -> int:  # type: ignore[override]
        return load_source(self.dataset).classes

    @property
    def pool_size(self) -> int:  # type: ignore[override]
        return load_source(self.dataset).pool_size

    @property
    def uses_lenet(self) -> bool:
        return load_source(self.dataset).image_size == MNIST_IMAGE_SIZE

    @property
    def max_gradient_norm(self) -> float | None:  # type: ignore[override]
        return super().max_gradient_norm if self.uses_lenet else None

    def network(self) -> nn.Module:
        return self.kernel_network().clone(tiled=True)

    def kernel_network(self) -> nn.Module:
        return LeNet(self.classes) if self.uses_lenet else ResNet18(self.classes, use_running_average=False)

    def training_data(self) -> Data:
        return load_source(self.dataset).training_data()

    def test_data(self) -> Data:
        return load_source(self.dataset).test_data()
