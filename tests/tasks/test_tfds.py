"""The `tfds:NAME` tasks. All but the first test need the real library, which `tox -e tfds` installs."""

import functools
import sys

import numpy as np
import pytest
from fsbench_tasks import tfds_source
from fsbench_tasks.networks import LeNet
from fsbench_tasks.resnet import ResNet18

from fsbench import InputError
from fsbench.plugins.registry import Registry, build_task
from fsbench.training.splits import load_final_split, load_tuning_split


def test_without_the_extra_the_error_gives_the_install_command(fsbench, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(
        tfds_source, "_import_libraries", functools.cache(tfds_source._import_libraries.__wrapped__)
    )
    fsbench("run --method none --task tfds:mnist").assert_input_error("tfds:mnist", 'pip install ".[tfds]"')


def make_bars(count, seed):
    """Return 28×28 noise images, in which class c has a bright horizontal bar in the c-th third."""
    images = np.random.default_rng(seed).integers(100, size=(count, 28, 28, 1), dtype=np.uint8)
    for index, image in enumerate(images):
        image[9 * (index % 3) :][:9] += 150
    return [{"image": image, "label": index % 3} for index, image in enumerate(images)]


def make_swatches(ids, labelled=True):
    """Return single-colour images of various sizes, whose red channel is their id."""
    return [
        {
            "photo": np.full((20 + n % 30, 50, 3), (n, 0, 255), np.uint8),
            "coarse": 0,
            "fine": n % 12 if labelled else -1,
        }
        for n in ids
    ]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A TFDS data directory with several data sets prepared by the library itself."""
    tfds = pytest.importorskip("tensorflow_datasets", reason="needs the tfds extra: run `tox -e tfds`")
    data_directory, image, label = (
        tmp_path_factory.mktemp("tfds"),
        tfds.features.Image,
        tfds.features.ClassLabel,
    )

    def define_builder(dataset, features, supervised_keys=None, registered=False, **splits):
        class LocalBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=not registered):
            name = dataset
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    supervised_keys=supervised_keys,
                )

            def _split_generators(self, manager):
                return {split: self._generate_examples(examples) for split, examples in splits.items()}

            def _generate_examples(self, examples):
                yield from enumerate(examples)

        return LocalBuilder

    def prepare_dataset(*arguments, **splits):
        define_builder(*arguments, **splits)(data_dir=data_directory).download_and_prepare()

    grey_features = {"image": image(shape=(28, 28, 1)), "label": label(num_classes=3)}
    colour_features = {"photo": image(), "coarse": label(num_classes=2), "fine": label(num_classes=12)}
    colour_keys = ("photo", "fine")
    prepare_dataset("bars", grey_features, train=make_bars(90, 0), test=make_bars(31, 1))
    define_builder(
        "bars_unprepared", grey_features, registered=True, train=make_bars(90, 0), test=make_bars(31, 1)
    )
    gapped = [example | {"label": 2 * example["label"] + 1} for example in make_bars(60, 0)]
    prepare_dataset("bars_gapped", grey_features | {"label": label(num_classes=37)}, train=gapped)
    prepare_dataset("bars_untrained", grey_features, test=make_bars(3, 1))
    prepare_dataset("swatches", colour_features, colour_keys, train=make_swatches(range(60)))
    prepare_dataset("swatches_ambiguous", colour_features, train=make_swatches(range(3)))
    prepare_dataset(
        "swatches_withheld",
        colour_features,
        colour_keys,
        train=make_swatches(range(30)),
        validation=make_swatches(range(30, 40)),
        test=make_swatches(range(40, 50), labelled=False),
    )
    prepare_dataset(
        "words",
        {"text": tfds.features.Text(), "label": label(num_classes=2)},
        train=[{"text": "a", "label": 0}],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(data_directory))
        yield data_directory


def build_tfds_task(name, **settings):
    return build_task(Registry().load("task", f"tfds:{name}"), settings)


def verify_swatch_ids(data):
    """Check the images and labels from `make_swatches`, and return their sorted ids."""
    assert data.x.shape[1:] == (32, 32, 3) and (data.x[..., 1:] == (0, 255)).all()
    np.testing.assert_array_equal(data.y, data.x[:, 0, 0, 0] % 12)
    return sorted(data.x[:, 0, 0, 0].tolist())


def test_28_by_28_images_are_read_unchanged(data_directory):
    task = build_tfds_task("bars:1.0.0")
    assert (task.classes, task.size, task.epochs, type(task.network())) == (3, 90, 600, LeNet)
    for data, expected in ((task.training_data(), make_bars(90, 0)), (task.test_data(), make_bars(31, 1))):
        actual = sorted((image.tobytes(), label) for image, label in zip(*data, strict=True))
        assert actual == sorted((example["image"].tobytes(), example["label"]) for example in expected)
    assert load_tuning_split(task).checksum == load_tuning_split(task).checksum


def test_only_the_classes_that_occur_get_an_output(data_directory):
    task = build_tfds_task("bars_gapped")
    images, labels = task.training_data()
    assert task.classes == 3
    np.testing.assert_array_equal(
        labels, images[:, :27].reshape(len(labels), 3, -1).mean(axis=2).argmax(axis=1)
    )


def test_without_a_test_split_a_fifth_is_held_out(data_directory):
    task = build_tfds_task("swatches")
    assert (task.classes, task.size, type(task.network())) == (12, 48, ResNet18)
    train, test, _ = load_final_split(task).problems[""]
    assert len(test.y) == 12 and sorted(verify_swatch_ids(train) + verify_swatch_ids(test)) == list(range(60))


def test_validation_split_is_the_test_set_if_test_labels_are_withheld(data_directory):
    train, test, _ = load_final_split(build_tfds_task("swatches_withheld")).problems[""]
    assert (verify_swatch_ids(train), verify_swatch_ids(test)) == (list(range(30)), list(range(30, 40)))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("barz", {}, "'barz' is neither in the TFDS catalogue nor prepared in"),
        ("words", {}, "not an image-classification set: it has 0 Image features"),
        ("swatches_ambiguous", {}, "2 ClassLabel features"),
        ("bars_untrained", {}, "no train split, only test"),
        ("bars", {"size": 91}, "task.size is 91, but must be at most the training pool's 90 images"),
        ("swatches", {"size": 11}, "task.size is 11, but must be at least the number of classes, 12"),
    ],
)
def test_unsupported_data_sets_are_rejected(data_directory, name, settings, cause):
    with pytest.raises(InputError, match=cause):
        build_tfds_task(name, **settings)


def test_a_run_prepares_the_data_set_and_learns_it(data_directory, fsbench):
    settings = "--set task.size=30 --set task.epochs=60"
    (record,) = fsbench(f"run --method ntk --task tfds:bars_unprepared --seeds 1 --json {settings}").json
    assert (record["scored"], record["metrics"]["accuracy"]) == ([31], 1.0)
    assert (data_directory / "bars_unprepared" / "1.0.0" / "dataset_info.json").is_file()
