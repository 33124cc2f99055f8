"""Speed and memory of the empirical kernel: per class, 10 outputs, and 10 points unless stated."""

import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_tasks.networks import LeNet, Mlp
from fsbench_tasks.resnet import ResNet18

from fsbench.kernels.empirical.kernel import empirical_ntk

MLP = Mlp((256, 256), outputs=10)
MNIST, CIFAR = (28, 28, 1), (32, 32, 3)


def make_variables_and_inputs(model, shape, example_count=10):
    x = jax.random.uniform(jax.random.key(1), (example_count, *shape))
    return jax.jit(model.init)(jax.random.key(0), x), x


def compute_implicit_ntk(model, variables, x):
    """Section 3.1 of the paper: Θ = d[J Jᵀ v]/dvᵀ, a Jacobian-vector product of a vector-Jacobian product."""

    def fn(params):
        return model.apply({**variables, "params": params}, x)

    values, pullback = jax.vjp(fn, variables["params"])

    def multiply_by_kernel(v):
        return jax.jvp(fn, (variables["params"],), pullback(v))[1]

    return jnp.einsum("iojo->oij", jax.jacfwd(multiply_by_kernel)(values))


def make_blocking_call(kernel, model, variables, x):
    """Compile `kernel` and return a function that runs it and blocks until the result is ready."""
    compiled = jax.jit(partial(kernel, model)).lower(variables, x).compile()
    return lambda: compiled(variables, x).block_until_ready()


def test_mlp_is_20_times_faster_than_the_implicit_method(benchmark):
    arguments = MLP, *make_variables_and_inputs(MLP, MNIST)
    layerwise, implicit = (
        make_blocking_call(empirical_ntk, *arguments),
        make_blocking_call(compute_implicit_ntk, *arguments),
    )
    np.testing.assert_allclose(benchmark(layerwise), implicit(), rtol=1e-4)
    layerwise_seconds, implicit_seconds = (
        min(timeit.repeat(call, number=1, repeat=100)) for call in (layerwise, implicit)
    )
    benchmark.extra_info["speed_up"] = implicit_seconds / layerwise_seconds
    print(f"layer by layer {layerwise_seconds * 1e3:.2f} ms, implicit {implicit_seconds * 1e3:.2f} ms")
    assert implicit_seconds >= 20 * layerwise_seconds


@pytest.mark.parametrize(
    ("model", "shape"), [(LeNet(), MNIST), (ResNet18(), CIFAR)], ids=["lenet", "resnet18"]
)
def test_convolutional_kernel(benchmark, model, shape):
    call = make_blocking_call(empirical_ntk, model, *make_variables_and_inputs(model, shape))
    assert np.isfinite(benchmark(call)).all()


@pytest.mark.parametrize(("example_count", "output_count"), [(100, 10), (100, 100), (1000, 10)])
def test_resnet18_fits_in_8_gb(example_count, output_count):
    """XLA allocates buffers statically at compile time, so the kernel need not run."""
    model, x = ResNet18(output_count), jax.ShapeDtypeStruct((example_count, *CIFAR), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    memory = jax.jit(partial(empirical_ntk, model)).lower(variables, x).compile().memory_analysis()
    total_bytes = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    print(f"{example_count} points, {output_count} outputs: {total_bytes / 1e9:.2f} GB")
    assert total_bytes < 8e9
