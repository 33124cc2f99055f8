"""The authors' recipe against Pillow's resizing and Haiku's initializer."""

import jax
import numpy as np
import pytest
from fsbench_methods.none import Plain
from fsbench_tasks.mnist_authors import AuthorsMnist
from PIL import Image
from scipy.stats import truncnorm

from fsbench.plugins.registry import Registry, build_method


def test_inputs_match_the_authors_transform_up_to_its_rounding():
    images = np.random.default_rng(0).integers(0, 256, (2, 28, 28), np.uint8)
    resized = np.stack(
        [Image.fromarray(image).resize((32, 32), Image.Resampling.BILINEAR) for image in images]
    )
    actual = AuthorsMnist().prepare(images[..., None])[..., 0]
    np.testing.assert_allclose(actual, (resized / 255 - 0.1307) / 0.3081, atol=1.01 / 255 / 0.3081)


def test_weights_have_haikus_deviation():
    weights = AuthorsMnist().network().kernel_init(jax.random.key(0), (5, 5, 16, 120))
    assert weights.std() == pytest.approx(truncnorm.std(-2, 2) / 20, rel=0.01)


def test_the_learning_rate_is_fixed_and_the_methods_take_the_authors_defaults():
    task = AuthorsMnist()
    ntk, dropout = (build_method(Registry().load("method", name), task, {}) for name in ("ntk", "dropout"))
    assert Plain.search_space(task) == {}
    assert (ntk.learning_rate, ntk.absolute_ridge, dropout.layers, dropout.strength) == (
        0.01,
        1,
        "dense",
        0.15,
    )
