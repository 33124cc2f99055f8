"""The reference for the kernel tests: the materialized Jacobian of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

SUBSCRIPTS = {
    "per_class": "iok,jok->oij",
    "full": "iok,jpk->iojp",
    "trace": "iok,jok->ij",
    "diagonal": "iok,iok->oi",
}
FORMS = list(SUBSCRIPTS)


def run_compiled(function, *args):
    """Compile without LLVM's optimizations, which take far longer than these tiny programs run."""
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})(*args)


def flatten_tree(tree):
    return ravel_pytree(tree)[0]


def compute_jacobian(fn, params, x):
    """The Jacobian of `fn(params, x)` as (n, O, parameter count)."""
    leaves = jax.tree.leaves(jax.jacrev(fn)(params, x))
    return jnp.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=-1)


def compute_kernel(rows, form, weights=None):
    return jnp.einsum(SUBSCRIPTS[form], rows if weights is None else rows * flatten_tree(weights), rows)


def sample_uniform_like(tree, seed=0, low=-1.0, dtype=np.float64):
    """Uniform entries everywhere, since the zeros and ones of initializers would mask errors."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.uniform(low, 1, leaf.shape).astype(dtype), tree)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def convert_to_function(model, x, dtype=np.float64):
    """Convert a Flax model to (fn, random params), with `fn(params, x)` as `tangent_kernel` takes it."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    fixed = sample_uniform_like(
        {name: tree for name, tree in shapes.items() if name != "params"}, low=0.5, dtype=dtype
    )
    params = sample_uniform_like(shapes["params"], dtype=dtype)
    return lambda params, x: model.apply({**fixed, "params": params}, x), params


def assert_close(actual, expected, tolerance=1e-11):
    """Assert equal shapes, and errors of at most `tolerance` times the largest expected entry."""
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        scale = np.abs(np.asarray(expected_leaf)).max()
        assert actual_leaf.shape == expected_leaf.shape
        assert 0 < scale < np.inf
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale)
