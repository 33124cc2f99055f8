"""A model whose examples interact is refused, whatever the operation. Any other gives the explicit J Jᵀ."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsbench_tasks.resnet import ResNet18
from jax.experimental.ode import odeint
from kernels.explicit_jacobian import (
    assert_close,
    compute_jacobian,
    compute_kernel,
    run_compiled,
    sample_normal,
)

from fsbench import empirical_ntk, squared_gradients, tangent_kernel
from fsbench.kernels.empirical.independence import check_independence
from fsbench.kernels.empirical.jacobian import Jacobian

pytestmark = pytest.mark.slow

PARAMS = {"weight": sample_normal(2, 3).astype(np.float32), "gate": np.float32(0)}
X = sample_normal(12, 2, seed=1).astype(np.float32)
mix_tangents, mix_cotangents = jax.custom_jvp(lambda y: y), jax.custom_vjp(lambda y: y)
mix_tangents.defjvps(lambda tangent, *_: 2 * tangent - tangent[0])
mix_cotangents.defvjp(lambda y: (y, None), lambda _, cotangent: (jnp.roll(cotangent, 1, axis=0),))
INTERACTIONS = {
    "indexing": lambda y, _: y - y[0],
    "roll": lambda y, _: jnp.roll(y, 1, axis=0),
    "loop_carry": lambda y, _: jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(3), y)[1],
    "reshape_for_transpose": lambda y, _: y.reshape(3, -1).T,
    "shift_by_padding": lambda y, _: jax.lax.pad(y, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "pooling": lambda y, _: nn.avg_pool(y, (3,), padding="SAME"),
    "fourier": lambda y, _: jnp.fft.fft(y, axis=0).real,
    "batch_index": lambda y, _: y * jnp.arange(1, len(y) + 1)[:, None],
    "batch_size": lambda y, _: y / len(y),
    "zero_gate": lambda y, gate: y + gate * y[0],
    "in_the_gradient_only": lambda y, _: y + y[0] - jax.lax.stop_gradient(y[0]),
    "in_a_tangent_rule": lambda y, _: mix_tangents(y),
    "in_a_cotangent_rule": lambda y, _: mix_cotangents(y),
    "late_in_the_batch": lambda y, _: y.at[11:].add(y[0]),
    "beside_masked_logit": lambda y, _: jnp.where(jnp.arange(3) == 0, -1e9, y - y[0]),
}
ROW_WISE = {
    "own_index": lambda y, _: y * y[jnp.arange(len(y)), y.argmax(axis=1)][:, None],
    "loop_over_features": lambda y, _: jax.lax.scan(lambda a, b: (jnp.tanh(a + b),) * 2, y[:, 0], y.T)[1].T,
    "merged_batch_axis": lambda y, _: jnp.tanh(y.reshape(-1)).reshape(y.shape),
    "ode": lambda y, gate: jax.vmap(
        lambda row: odeint(lambda z, _, g: jnp.tanh(z + g), row, jnp.array([0.0, 1.0]), gate)[-1]
    )(y),
}


def make_function(transform):
    return lambda params, x: transform(x @ params["weight"], params["gate"])


@pytest.mark.parametrize("name", INTERACTIONS)
def test_an_interaction_gives_nan_under_jit(name):
    fn = make_function(INTERACTIONS[name])
    results = run_compiled(lambda p: (tangent_kernel(fn, p, X), squared_gradients(fn, p, X)), PARAMS)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(results))


def test_an_interaction_raises_outside_jit():
    model = nn.Sequential([nn.Dense(3), lambda y: y - y[0]])
    with pytest.raises(ValueError, match="examples interact"):
        empirical_ntk(model, {"params": {"layers_0": {"kernel": PARAMS["weight"], "bias": np.ones(3)}}}, X)


@pytest.mark.parametrize("name", ROW_WISE)
def test_independent_examples_give_the_explicit_kernel(name):
    fn = make_function(ROW_WISE[name])
    expected = run_compiled(lambda p: compute_kernel(compute_jacobian(fn, p, X), "full"), PARAMS)
    assert_close(run_compiled(lambda p: tangent_kernel(fn, p, X, "full"), PARAMS), expected, 1e-4)


def test_a_resnet_needs_no_numerical_comparison():
    model, x = ResNet18(3, use_running_average=True), jnp.zeros((2, 8, 8, 3))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert (
        jax.eval_shape(
            lambda v: check_independence(model.apply, v, [x], Jacobian(model.apply, v, x).program), variables
        )
        is None
    )
