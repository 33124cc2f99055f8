"""The data of `mnist1d`, `split_mnist_domain` and the UCI tasks."""

import dataclasses
import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
from fsbench_tasks.mnist import SplitMnistDomain
from fsbench_tasks.mnist1d import Mnist1d
from fsbench_tasks.uci import UCI, UciConcrete, UciEnergy, UciYacht
from harness import require_data_files

from fsbench import Data


def test_mnist1d_has_its_authors_signals_and_leaves_the_global_generator_alone():
    np.random.seed(1)
    train, test = Mnist1d().training_data(), Mnist1d().test_data()
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert (train.x.shape, test.x.shape) == ((4000, 40), (1000, 40))
    assert np.bincount(np.r_[train.y, test.y]).tolist() == [500] * 10
    assert train.y[:5].tolist() == [2, 6, 4, 5, 6]


def test_split_mnist_domain_shares_two_outputs_between_stages():
    task, data = SplitMnistDomain(), Data(np.arange(10), np.arange(10))
    np.testing.assert_equal(tuple(task.view(data, 3, None)), ([6, 7], [0, 1]))
    assert (task.network().outputs, task.multi_head, task.class_incremental) == (2, False, False)


@pytest.mark.parametrize(
    ("task", "shape"), [(UciConcrete(), (1030, 8)), (UciEnergy(), (768, 8)), (UciYacht(), (308, 6))]
)
def test_uci_is_standardized_by_its_training_rows(task, shape):
    require_data_files(UCI)
    train, test = task.training_data(), task.test_data()
    assert np.r_[train.x, test.x].shape == shape and len(test.y) == round(shape[0] / 5)
    np.testing.assert_allclose([train.x.mean(axis=0), train.x.std(axis=0) - 1], 0, atol=1e-5)
    assert not {row.tobytes() for row in train.x} & {row.tobytes() for row in test.x}


def test_uci_downloads_an_uncompressed_file_from_another_path(tmp_path, monkeypatch):
    (tmp_path / "yacht" / "data").mkdir(parents=True)
    (tmp_path / "yacht" / "data" / "data.txt").write_bytes(b"1 2\n")
    monkeypatch.setenv("FSBENCH_DATA", str(tmp_path / "cache"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        checksums = {"yacht.txt": hashlib.sha256(b"1 2\n").hexdigest()}
        files = dataclasses.replace(
            UCI, mirrors=(f"http://127.0.0.1:{server.server_port}/",), checksums=checksums
        )
        assert files.read("yacht.txt") == (tmp_path / "cache" / "uci" / "yacht.txt").read_bytes() == b"1 2\n"
        server.shutdown()
