"""Reading CIFAR-10 and CIFAR-100, and the augmentation of `cifar10_N_aug`."""

import dataclasses
import functools
import hashlib
import http.server
import io
import tarfile
import threading

import jax
import numpy as np
import pytest
from fsbench_tasks.cifar import CIFAR10, CIFAR100, AugmentedCifar10, Cifar100Data, SmallCifar10
from harness import require_data_files

from fsbench import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
FINE_LABELS = np.array([99, 0, 41, 7, 63])


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """An archive of three training and two test images in CIFAR-100's format. The data directory is empty."""
    monkeypatch.setenv("FSBENCH_DATA", str(tmp_path / "data"))
    records = [
        bytes([19, label]) + b"".join(image[:, :, colour].tobytes() for colour in range(3))
        for image, label in zip(IMAGES, FINE_LABELS, strict=True)
    ]
    path = tmp_path / CIFAR100.archive
    with tarfile.open(path, "w:gz") as tar:
        for split, content in (("train", b"".join(records[:3])), ("test", b"".join(records[3:]))):
            member = tarfile.TarInfo(f"cifar-100-binary/{split}.bin")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def mirror(archive):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield dataclasses.replace(CIFAR100, mirrors=(f"http://127.0.0.1:{server.server_port}/",))
        server.shutdown()


def test_cifar10_matches_published_labels_and_pixels():
    require_data_files(
        CIFAR10, "cifar-10-batches-bin/data_batch_1.bin", "cifar-10-batches-bin/test_batch.bin"
    )
    train, test = SmallCifar10().training_data(), SmallCifar10().test_data()
    assert train.x.shape == test.x.shape == (10_000, 32, 32, 3)
    assert train.y[:5].tolist() == [6, 9, 9, 4, 1] and test.y[:5].tolist() == [3, 8, 8, 0, 6]
    assert train.x[0, 0, :2].tolist() == [[59, 62, 63], [43, 46, 45]]
    assert np.bincount(test.y).tolist() == [1000] * 10


@pytest.mark.parametrize(
    ("size", "expected_labels"), [(5000, [1, 1]), (5001, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5])]
)
def test_training_pool_is_the_first_file_up_to_size_5000_and_all_files_above(
    tmp_path, monkeypatch, size, expected_labels
):
    # Each file has two images, labelled with the file's number.
    contents = {
        f"cifar-10-batches-bin/data_batch_{n}.bin": 2 * (bytes([n]) + bytes(3072)) for n in range(1, 6)
    }
    (tmp_path / "cifar10" / "cifar-10-batches-bin").mkdir(parents=True)
    for name, content in contents.items():
        (tmp_path / "cifar10" / name).write_bytes(content)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    monkeypatch.setenv("FSBENCH_DATA", str(tmp_path))
    monkeypatch.setattr(SmallCifar10, "files", dataclasses.replace(CIFAR10, checksums=checksums))
    assert SmallCifar10(size=size).training_data().y.tolist() == expected_labels


def test_cifar100_reads_unpacked_files_or_downloads_and_gives_fine_labels(archive, mirror, monkeypatch):
    with tarfile.open(archive) as tar:
        checksums = {
            member.name: hashlib.sha256(tar.extractfile(member).read()).hexdigest() for member in tar
        }
        tar.extract("cifar-100-binary/test.bin", mirror.directory, filter="data")
    monkeypatch.setattr(Cifar100Data, "files", dataclasses.replace(mirror, checksums=checksums))
    np.testing.assert_equal(tuple(Cifar100Data().test_data()), (IMAGES[3:], FINE_LABELS[3:]))
    assert not (mirror.directory / archive.name).exists()
    np.testing.assert_equal(tuple(Cifar100Data().training_data()), (IMAGES[:3], FINE_LABELS[:3]))


def test_a_subset_of_cifar100_is_rejected(archive, mirror, monkeypatch):
    """The subset is rejected when extracted in the data directory, downloaded, or stored under the archive's name."""
    monkeypatch.setattr(Cifar100Data, "files", mirror)
    with pytest.raises(InputError, match=r"sent the wrong content.*Get cifar-100-binary.tar.gz"):
        Cifar100Data().training_data()
    archive.rename(mirror.directory / archive.name)
    with pytest.raises(InputError, match="wrong checksum"):
        Cifar100Data().test_data()
    with tarfile.open(mirror.directory / archive.name) as tar:
        tar.extractall(mirror.directory, filter="data")
    with pytest.raises(InputError, match=r"test\.bin is truncated or not cifar100's"):
        Cifar100Data().test_data()


def test_augmentation_produces_exactly_the_allowed_shifts_and_flips():
    image = IMAGES[0].astype(np.float32)
    padded, shifts = np.pad(image, ((4, 4), (4, 4), (0, 0))), np.ndindex(9, 9)
    allowed = {
        padded[i : i + 32, j : j + 32][:, ::direction].tobytes() for i, j in shifts for direction in (1, -1)
    }
    batch = jax.jit(AugmentedCifar10().augment)(np.tile(image, (2000, 1, 1, 1)), jax.random.key(0))
    assert {augmented.tobytes() for augmented in np.asarray(batch)} == allowed
