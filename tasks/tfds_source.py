"""Reading an image-classification data set with tensorflow-datasets (TFDS), from the user's TFDS data directory."""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsbench import Data, InputError, import_extra

MNIST_IMAGE_SIZE, CIFAR_IMAGE_SIZE = 28, 32
_TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Source:
    """A prepared data set. 28×28 images keep their size, and all others are resized to 32×32."""

    builder: Any
    image_key: str
    label_key: str

    @property
    def classes(self) -> int:
        return len(self._labels)

    @functools.cached_property
    def _labels(self) -> np.ndarray:
        """The labels that occur, in order. A data set may declare more: emnist/letters declares 37 for 26."""
        _, tfds = _import_libraries()
        labels: list[np.ndarray] = []
        for split in filter(None, ("train", self._test_split)):
            examples = self.builder.as_dataset(
                split=split, decoders={self.image_key: tfds.decode.SkipDecoding()}
            )
            labels += examples.map(lambda example: example[self.label_key]).batch(4096).as_numpy_iterator()
        return np.unique(np.concatenate(labels))

    @property
    def image_size(self) -> int:
        shape = self.builder.info.features[self.image_key].shape
        return (
            MNIST_IMAGE_SIZE if tuple(shape[:2]) == (MNIST_IMAGE_SIZE, MNIST_IMAGE_SIZE) else CIFAR_IMAGE_SIZE
        )

    @property
    def pool_size(self) -> int:
        return len(self._partition_train_split()[0])

    def training_data(self) -> Data:
        return self._read_split("train").take(self._partition_train_split()[0])

    def test_data(self) -> Data:
        if self._test_split:
            return self._read_split(self._test_split)
        return self._read_split("train").take(self._partition_train_split()[1])

    @functools.cached_property
    def _test_split(self) -> str | None:
        """The name of the first labelled split of test and validation, or None. TFDS gives withheld labels as −1."""
        for split in ("test", "validation"):
            if split in self.builder.info.splits:
                first = next(self._get_dataset(split).take(1).as_numpy_iterator(), None)
                if first is not None and first[self.label_key] >= 0:
                    return split
        return None

    def _partition_train_split(self) -> list[np.ndarray]:
        """Return indices into the train split: the training pool, and the test set if no other split provides one."""
        example_count = self.builder.info.splits["train"].num_examples
        test_count = 0 if self._test_split else round(_TEST_FRACTION * example_count)
        # RandomState is stable across NumPy versions. The seed differs from that of the validation split.
        order = np.random.RandomState(1).permutation(example_count)
        return [np.sort(indices) for indices in np.split(order, [example_count - test_count])]

    def _get_dataset(self, split: str) -> Any:
        return self.builder.as_dataset(split=split, shuffle_files=False)

    def _read_split(self, split: str) -> Data:
        tf, _ = _import_libraries()

        def convert_example(example: dict[str, Any]) -> tuple[Any, Any]:
            image = tf.image.resize(
                example[self.image_key], (self.image_size, self.image_size), antialias=True
            )
            return tf.saturate_cast(tf.round(image), tf.uint8), tf.cast(example[self.label_key], tf.int32)

        pairs = self._get_dataset(split).map(
            convert_example, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
        )
        images, labels = map(np.concatenate, zip(*pairs.batch(1024).as_numpy_iterator(), strict=True))
        if labels.min() < 0:
            raise InputError(f"the {split} split of {self.builder.info.name} has examples without a label")
        return Data(images, np.searchsorted(self._labels, labels).astype(np.int32))


def load_source(name: str) -> Source:
    """Return the data set `name`. TFDS downloads and prepares it first if necessary."""
    return _load_cached_source(name, os.environ.get("TFDS_DATA_DIR"))


@functools.cache
def _load_cached_source(name: str, data_directory: str | None) -> Source:
    _, tfds = _import_libraries()
    try:
        # TFDS prints progress to stdout, which is reserved for the `--json` output.
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=data_directory)
            image_key, label_key = _find_feature_keys(builder.info)
            if not builder.is_prepared():
                builder.download_and_prepare()
    except InputError:
        raise
    except tfds.core.DatasetNotFoundError as error:
        searched_directory = data_directory or tfds.core.constants.DATA_DIR
        raise InputError(
            f"{name!r} is neither in the TFDS catalogue nor prepared in {searched_directory}"
        ) from error
    except Exception as error:  # The data set's builder code runs here, and may raise any exception.
        raise InputError(f"TFDS cannot prepare {name}: {' '.join(str(error).split())[:400]}") from error
    if "train" not in builder.info.splits:
        raise InputError(f"{name} has no train split, only {', '.join(builder.info.splits)}")
    return Source(builder, image_key, label_key)


def _find_feature_keys(info: Any) -> tuple[str, str]:
    """Return the image and label feature names: the supervised keys, or else the only feature of each type."""
    _, tfds = _import_libraries()
    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    keys = []
    for feature_type in (tfds.features.Image, tfds.features.ClassLabel):
        matching_keys = [key for key, feature in features.items() if isinstance(feature, feature_type)]
        matching_keys = [key for key in matching_keys if key in (info.supervised_keys or ())] or matching_keys
        if len(matching_keys) != 1:
            raise InputError(
                f"{info.name} is not an image-classification set: it has {len(matching_keys)} {feature_type.__name__} "
                f"features, expected 1, among {', '.join(features)}"
            )
        keys += matching_keys
    if (dtype := np.dtype(features[keys[0]].np_dtype)) != np.uint8:
        raise InputError(f"{info.name} has {dtype} images, expected uint8")
    return keys[0], keys[1]


@functools.cache
def _import_libraries() -> tuple[Any, Any]:
    """Import and return tensorflow and tensorflow_datasets."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf, tfds = (import_extra(name, "tfds") for name in ("tensorflow", "tensorflow_datasets"))
    # Keep TensorFlow from allocating GPU memory that JAX needs. This fails if TensorFlow is already initialized.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    return tf, tfds
