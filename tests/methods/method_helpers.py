"""Helpers and closed forms shared by the method tests."""

import numpy as np
from harness import get_next_stage, init_first_stage, perturb_params
from scipy.special import softmax


def get_weights(params):
    """Return a dense layer's weight matrix in float64."""
    return np.asarray(params["kernel"], np.float64)


def end_two_stages(method, task):
    """Call `end_stage` on two stages, without training.

    Returns the second stage, the parameters at the end of each stage, and the final state.
    """
    stage, first_params, state = init_first_stage(method, task)
    state = method.end_stage(stage, first_params, state)
    stage, second_params = get_next_stage(stage), perturb_params(first_params, seed=1)
    return stage, first_params, second_params, method.end_stage(stage, second_params, state)


def compute_linear_fisher(data, params, kind="true"):
    """Return the mean diagonal Fisher of the linear model f = xW, in closed form."""
    p = softmax(data.x @ get_weights(params), axis=1)
    return (data.x**2).T @ (p * (1 - p) if kind == "true" else (p - np.eye(3)[data.y]) ** 2) / len(p)
