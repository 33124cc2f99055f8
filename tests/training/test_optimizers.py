"""Optax's schedules and transformations in `Task.optimizer`, and the hooks that replace parts of a step."""

from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from fsbench_methods.none import Plain
from harness import flatten_tree, init_first_stage
from toys import Blobs

from fsbench import Method

STEP_COUNT, RATE = 6, 0.05
OPTIMIZERS = {
    "warmup cosine": lambda rate, steps: optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 4, steps)),
    "linear": lambda rate, steps: optax.sgd(optax.linear_schedule(rate, 0.0, steps)),
    "piecewise": lambda rate, steps: optax.sgd(optax.piecewise_constant_schedule(rate, {steps // 2: 0.1})),
    "one cycle": lambda rate, steps: optax.sgd(optax.cosine_onecycle_schedule(steps, rate)),
    "plateau": lambda rate, steps: optax.chain(
        optax.sgd(rate), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)
    ),
    "polyak": lambda rate, steps: optax.polyak_sgd(max_learning_rate=10 * rate),
    "lbfgs": lambda rate, steps: optax.lbfgs(),
    "multi steps": lambda rate, steps: optax.MultiSteps(optax.sgd(rate), 2),
    "injected": lambda rate, steps: optax.inject_hyperparams(optax.adamw)(rate, weight_decay=0.1),
}


def define_task(**members):
    """Each epoch is one step on all 90 examples."""
    return type("Task", (Blobs,), members)(epochs=STEP_COUNT, batch_size=90)


def train(method, task):
    stage, params, state = init_first_stage(method, task)
    return flatten_tree(stage.fit(params, state)[0])


def train_plainly(task, optimizer, select_gradient=lambda gradient_fn, params: gradient_fn(params)):
    stage, params, _ = init_first_stage(Plain(), task)

    def compute_loss(params):
        logits = task.network().apply({"params": params}, stage.data.x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, stage.data.y).mean()

    @jax.jit
    def take_step(params, state):
        gradient = select_gradient(jax.grad(compute_loss), params)
        extra_args = {"value": compute_loss(params), "grad": gradient, "value_fn": compute_loss}
        change, state = optax.with_extra_args_support(optimizer).update(gradient, state, params, **extra_args)
        return optax.apply_updates(params, change), state

    state = optimizer.init(params)
    for _ in range(STEP_COUNT):
        params, state = take_step(params, state)
    return pytest.approx(flatten_tree(params), abs=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_an_optimizer_matches_a_plain_loop(name):
    task = define_task(optimizer=lambda _, *arguments: OPTIMIZERS[name](*arguments))
    assert train(Plain(learning_rate=RATE), task) == train_plainly(task, OPTIMIZERS[name](RATE, STEP_COUNT))


def test_a_static_learning_rate_follows_each_trial():
    task = define_task(optimizer=lambda _, *arguments: OPTIMIZERS["warmup cosine"](*arguments))
    train(Plain(learning_rate=RATE), task)
    assert train(Plain(learning_rate=0.2), task) == train_plainly(
        task, OPTIMIZERS["warmup cosine"](0.2, STEP_COUNT)
    )


def test_an_optimizer_that_needs_the_objective_gets_it():
    task = define_task(optimizer=lambda _, rate, steps: optax.contrib.sophia(rate))
    assert (
        np.abs(train(Plain(learning_rate=RATE), task) - train(Plain(learning_rate=1e-30), task)).max() > RATE
    )


def test_a_methods_optimizer_replaces_the_tasks_but_not_its_clipping():
    @dataclass(frozen=True)
    class AdamW(Method):
        decay: float = 0.5

        def build_optimizer(self, learning_rate, step_count):
            return optax.adamw(
                optax.cosine_decay_schedule(learning_rate, step_count), eps=1, weight_decay=self.decay
            )

    task, method = define_task(max_gradient_norm=0.1), AdamW(learning_rate=RATE)
    expected = optax.chain(optax.clip_by_global_norm(0.1), method.build_optimizer(RATE, STEP_COUNT))
    assert train(method, task) == train_plainly(task, expected)


@pytest.mark.parametrize("micro_batch_size", [0, 25])
def test_compute_gradient_implements_sam(micro_batch_size):
    def select_gradient(gradient_fn, params):
        gradient = gradient_fn(params)
        return gradient_fn(optax.tree.add_scale(params, 0.5 / optax.tree.norm(gradient), gradient))

    class Sam(Method):
        def compute_gradient(self, step, gradient_fn):
            return select_gradient(gradient_fn, step.params)

    task = define_task(micro_batch_size=micro_batch_size)
    actual = train(Sam(learning_rate=RATE), task)
    assert actual == train_plainly(task, optax.adam(RATE), select_gradient)
    assert actual != train_plainly(task, optax.adam(RATE))
