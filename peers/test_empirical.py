"""The empirical kernel against neural-tangents', on the same weights and inputs: values, speed and memory."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pytest
from exchange import measure_min_seconds
from flax.traverse_util import flatten_dict
from fsbench_tasks.networks import LeNet, Mlp
from fsbench_tasks.resnet import ResNet18

from fsbench import empirical_ntk

FORMS = ["per_class", "full", "trace", "diagonal"]
IMPLEMENTATIONS = ["STRUCTURED_DERIVATIVES", "JACOBIAN_CONTRACTION", "NTK_VECTOR_PRODUCTS"]
VOCABULARY_SIZE = 100


class Transformer(nn.Module):
    """Two pre-norm blocks of width 64 with four heads."""

    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.normal(0.1), (tokens.shape[1], 64))
        x = nn.Embed(VOCABULARY_SIZE, 64)(tokens) + positions
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))
            x += nn.Dense(64)(hidden)
        return nn.Dense(10)(x.mean(axis=1))


NETWORKS = {
    "mlp": (Mlp((256, 256), outputs=10), (784,)),
    "lenet": (LeNet(), (28, 28, 1)),
    "resnet18": (ResNet18(), (32, 32, 3)),
    "transformer": (Transformer(), (32,)),
}


class SpeedCase(NamedTuple):
    network: str
    #: The lengths of x, and of x2 if there is one.
    counts: tuple[int, ...]
    repeats: int
    #: How many of `IMPLEMENTATIONS` to time. The others need every Jacobian row of 11 million parameters, or a
    #: pass for each of 100,000 pairs.
    implementation_count: int = 3

    def __str__(self):
        return f"{self.network}, {' × '.join(map(str, self.counts))} inputs"


SPEED_CASES = [
    SpeedCase("mlp", (10,), 300),
    SpeedCase("lenet", (10,), 50),
    SpeedCase("resnet18", (10,), 5, 1),
    SpeedCase("transformer", (10,), 10),
    SpeedCase("lenet", (100, 1000), 3, 2),
]


def make_arguments(network, counts):
    """Return the model, its variables and its inputs by keyword. Constant initial values are perturbed."""
    (model, shape), rng = NETWORKS[network], np.random.default_rng(0)

    def draw_inputs(count):
        values = rng.uniform(size=(count, *shape)).astype(np.float32)
        return (VOCABULARY_SIZE * values).astype(np.int32) if network == "transformer" else values

    def perturb_leaf(leaf):
        return leaf + rng.uniform(-0.1, 0.1, leaf.shape).astype(np.float32) if leaf.ndim == 1 else leaf

    inputs = dict(zip(("x", "x2"), jax.device_put(list(map(draw_inputs, counts))), strict=False))
    return model, jax.tree.map(perturb_leaf, jax.jit(model.init)(jax.random.key(0), inputs["x"][:1])), inputs


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("counts", "forms"), [((4,), FORMS), ((2, 3), FORMS[:2])], ids=["square", "cross"])
def test_values_agree(network, counts, forms, run_peer):
    model, variables, inputs = make_arguments(network, counts)
    # A few of ResNet-18's ReLU inputs are within float32 rounding of 0, and each sign changes the kernel by 1e-4.
    if use_float64 := network == "resnet18":
        variables, inputs = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (variables, inputs))
    expected = run_peer(
        "nt_empirical.py", network=network, forms=forms, **inputs, **flatten_dict(variables, sep="/")
    )
    for form in forms:
        with jax.enable_x64(use_float64):
            actual = np.asarray(empirical_ntk(model, variables, outputs=form, **inputs))
        assert actual.shape == expected[form].shape
        error = np.abs(actual - expected[form]).max() / np.abs(expected[form]).max()
        print(f"{network} {form}: relative error {error:.1e}")
        assert error < 1e-5


@pytest.mark.parametrize("case", SPEED_CASES, ids=str)
def test_twice_as_fast_as_the_fastest_implementation(case, run_peer, report_timing):
    model, variables, inputs = make_arguments(case.network, case.counts)
    peer_seconds = run_peer(
        "nt_empirical.py",
        network=case.network,
        forms=[],
        implementations=IMPLEMENTATIONS[: case.implementation_count],
        repeats=case.repeats,
        **inputs,
        **flatten_dict(variables, sep="/"),
    )["seconds"]
    kernel = jax.jit(partial(empirical_ntk, model))
    seconds = measure_min_seconds(lambda: kernel(variables, **inputs).block_until_ready(), case.repeats)
    fastest = IMPLEMENTATIONS[peer_seconds.argmin()].lower()
    assert report_timing(f"empirical {case} ({fastest})", seconds, peer_seconds.min()) >= 2


@pytest.mark.parametrize("case", SPEED_CASES, ids=str)
@pytest.mark.parametrize("max_bytes", [2**28, 2**32])
def test_memory_is_within_max_bytes_at_ten_times_the_size(case, max_bytes):
    """XLA allocates its buffers at compile time, so the kernel need not run."""
    model, variables, inputs = make_arguments(case.network, [10 * count for count in case.counts])
    kernel = jax.jit(partial(empirical_ntk, model, max_bytes=max_bytes))
    memory = kernel.lower(variables, **inputs).compile().memory_analysis()
    print(f"10 × {case}: {memory.temp_size_in_bytes / max_bytes:.0%} of {max_bytes} bytes")
    assert memory.temp_size_in_bytes <= max_bytes
