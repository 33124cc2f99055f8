"""Helpers that call a method's hooks directly, without the training loop."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsbench import Step
from fsbench.training.experiment import build_first_stage, train_and_evaluate
from fsbench.training.run_batching import interleave, run_to_completion
from fsbench.training.splits import get_stage_data, load_final_split

get_cached_split = functools.cache(load_final_split)


def init_first_stage(method, task, seed=0):
    """Return the first stage, and the parameters and state from `method.start`."""
    stage, params = build_first_stage(method, task, get_cached_split(task), seed)
    return stage, *method.start(stage, params)


def get_next_stage(stage):
    """Return the stage after `stage`, with its own training data."""
    data = get_stage_data(
        stage.task, get_cached_split(stage.task).problems[""].train, stage.index + 1, stage.run.seed
    )
    return dataclasses.replace(stage, index=stage.index + 1, data=data, curves=[])


def make_step(stage, params, state, batch=None, count=0):
    """Build a `Step`. The default batch is the stage's first 16 examples."""
    batch = stage.take(np.arange(16)) if batch is None else batch
    return Step(stage.net, params, state, batch, jax.random.key(0), jnp.int32(count), jnp.int32(stage.size))


def evaluate_penalty(stage, params, state, batch=None, count=0):
    """Return the penalty and its gradient with respect to `params`."""
    method = stage.run.method

    def compute_penalty(params):
        return method.penalty(make_step(stage, params, state, batch, count))

    return jax.jit(jax.value_and_grad(compute_penalty))(params)


def perturb_params(params, scale=0.1, seed=0):
    """Add Gaussian noise with standard deviation `scale` to every parameter."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda p: p + scale * rng.normal(size=p.shape).astype(p.dtype), params)


def flatten_tree(tree):
    """Concatenate all leaves into one float64 vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def compute_dense_jacobian(fn, params):
    """Return ∂fn/∂θ as one array (n, outputs, parameters), with parameters ordered as in `flatten_tree`."""
    leaves = jax.tree.leaves(jax.jit(jax.jacobian(fn))(params))
    return np.concatenate([np.reshape(leaf, (*leaf.shape[:2], -1)) for leaf in leaves], -1).astype(np.float64)


def require_data_files(files, *names):
    """Skip the test unless the named files, by default all of `files`, are in the data directory."""
    if not all(files.locate(name) for name in names or files.checksums):
        pytest.skip(f"needs {files.name} in FSBENCH_DATA")


def run_without_timing(method, task, seed=0, checkpoints=None):
    """Return the measurements of one run, without `timing`, which is not deterministic."""
    result = train_and_evaluate(method, task, get_cached_split(task), seed, checkpoints)
    return result.model_copy(update={"timing": None})


def run_batched(runs):
    """Return the results of `runs`, each from `start_run`, trained together where the backend allows."""
    return run_to_completion(interleave(runs))
