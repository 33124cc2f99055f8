"""With `none`, each model trains as it does in a plain Flax loop."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from fsbench_methods.map import WeightDecay
from fsbench_methods.none import Plain
from harness import flatten_tree, init_first_stage
from model_zoo import CLASSES, TASKS, NnxNorm, ZooTask

from fsbench import InputError, Method, cross_entropy, inspect_model

#: How each Linen model's author calls it, where that takes more than the inputs.
CALLS = {
    "train_flag": lambda model, variables, x, train, **k: model.apply(variables, x, train, **k),
    "training_field": lambda model, variables, x, train, **k: model.clone(training=train).apply(
        variables, x, **k
    ),
}
CONDITIONED = ("masked_norm", "scanned_norm", "tied_norm")


def compute_loss(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train_linen(name, params, state, x, y):
    task, call = (
        TASKS[name],
        CALLS.get(name, lambda model, variables, x, train, **k: model.apply(variables, x, **k)),
    )
    model, optimizer = task.network(), task.optimizer(task.learning_rate, task.epochs)

    @jax.jit
    def take_step(params, state, optimizer_state):
        def compute_objective(params):
            logits, updates = call(model, {"params": params, **state}, x, True, mutable=list(state))
            return compute_loss(logits, y), updates

        gradient, state = jax.grad(compute_objective, has_aux=True)(params)
        change, optimizer_state = optimizer.update(gradient, optimizer_state, params)
        return optax.apply_updates(params, change), state, optimizer_state

    carry = params, state, optimizer.init(params)
    for _ in range(task.epochs):
        carry = take_step(*carry)
    return carry[0], call(model, {"params": carry[0], **carry[1]}, x, False, mutable=list(state))[0]


def train_nnx(name, x, y):
    task = TASKS[name]
    model = task.network()
    optimizer = nnx.Optimizer(model, task.optimizer(task.learning_rate, task.epochs), wrt=nnx.Param)
    take_step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: compute_loss(m(x), y))(m)))
    for _ in range(task.epochs):
        take_step(model, optimizer)
    model.eval()
    return nnx.state(model, nnx.Param), model(x)


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if not task.is_random])
def test_parameters_and_predictions_match_a_plain_loop(name):
    # The one batch is also the conditioning set, so a conditioned layer sees the statistics of a plain loop.
    stage, params, _ = init_first_stage(Plain(learning_rate=TASKS[name].learning_rate), TASKS[name])
    is_nnx, (x, y) = name.startswith("nnx"), jax.device_put(stage.data)
    expected_params, expected_logits = (
        train_nnx(name, x, y) if is_nnx else train_linen(name, params, stage.net.state, x, y)
    )
    trained, _ = stage.fit(params, None)
    assert np.abs(flatten_tree(trained) - flatten_tree(params)).max() > 1e-3
    np.testing.assert_allclose(flatten_tree(trained), flatten_tree(expected_params), atol=2e-5)
    logits = stage.net(trained, stage.take(np.arange(3)))
    np.testing.assert_allclose(logits, expected_logits[:3], atol=2e-4)
    assert bool(stage.net.model.conditioned_paths) == (name in CONDITIONED)


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.is_random])
def test_a_random_model_draws_new_noise_at_each_step_and_none_in_evaluation(name):
    stage, params, _ = init_first_stage(Plain(learning_rate=1e-30), TASKS[name])
    stage.fit(params, None, indices=np.zeros(20, int))
    assert len(set(stage.curves[0][:, 0])) == 3
    logits = stage.net(params, stage.take(np.zeros(3, int)))
    np.testing.assert_allclose(logits[1:], logits[:-1], atol=1e-6)


def test_training_with_dropout_matches_a_plain_loop_that_has_the_same_keys():
    class Replayed(Method):
        def loss(self, step):
            rngs = step.net.model.adapter._split_key(step.net.key)
            logits = step.net.task.network().apply(
                {"params": step.params}, step.batch.x, deterministic=False, rngs=rngs
            )
            return compute_loss(logits, step.batch.y)

    runs = [init_first_stage(method, TASKS["deterministic_flag"]) for method in (Plain(), Replayed())]
    actual, expected = (flatten_tree(stage.fit(params, None)[0]) for stage, params, _ in runs)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


class OwnLoss(Method):
    def loss(self, step):
        return cross_entropy(step.net(step.params, step.batch), step.batch.y).mean()


class MappedLoss(Method):
    def loss(self, step):
        return jax.vmap(lambda _: cross_entropy(step.net(step.params, step.batch), step.batch.y))(
            jnp.zeros(2)
        ).mean()


class OtherPasses(Method):
    """It trains as `none` does, beside passes over other inputs."""

    def penalty(self, step):
        other = step.batch._replace(x=step.batch.x + 5)
        return 0 * (step.logits_on(other) + step.net(step.params, other)).sum()

    def compute_gradient(self, step, gradient_fn):
        return optax.tree.add_scale(
            gradient_fn(), 0, gradient_fn(batch=step.batch._replace(x=step.batch.x + 5))
        )


@pytest.mark.parametrize(
    "method", [OwnLoss(), MappedLoss(), OtherPasses()], ids=lambda method: type(method).__name__
)
def test_only_the_training_batch_updates_running_statistics(method):
    def train(method):
        stage, params, _ = init_first_stage(method, TASKS["train_flag"])
        return flatten_tree([stage.fit(params, None), stage.net.state])

    np.testing.assert_allclose(train(method), train(Plain()), atol=1e-5)


def test_pretrained_statistics_load_and_a_penalty_moves_no_frozen_parameter():
    task = TASKS["frozen_backbone"]
    stage, params, _ = init_first_stage(WeightDecay(strength=1.0, learning_rate=0.1), task)
    trained, _ = stage.fit(params, None)
    np.testing.assert_allclose(
        flatten_tree(stage.net.state), flatten_tree(task.pretrained()["batch_stats"]), rtol=1e-6
    )
    np.testing.assert_allclose(
        trained["backbone"]["kernel"], task.pretrained()["backbone"]["kernel"], rtol=1e-6
    )


def test_an_nnx_model_has_its_own_weights_under_seed_0_and_new_random_ones_under_others():
    class Loaded(ZooTask):
        def network(self):
            model = NnxNorm(nnx.Rngs(0))
            model.head.kernel[...] = jnp.ones((4, CLASSES))
            model.norm.use_running_average = True
            return model

    runs = [init_first_stage(Plain(), Loaded(), seed) for seed in (0, 1, 1)]
    first, second, repeated = (params for _, params, _ in runs)
    np.testing.assert_array_equal(first["conv"]["kernel"], Loaded().network().conv.kernel[...])
    assert (first["conv"]["kernel"] != second["conv"]["kernel"]).all()
    np.testing.assert_array_equal(flatten_tree(second), flatten_tree(repeated))
    assert (second["head"]["kernel"] == 1).all()
    stage = runs[0][0]
    stage.fit(first, None)
    assert flatten_tree(stage.net.state).tolist() == [0] * 4 + [1] * 4


def test_a_network_that_is_no_module_is_refused():
    task = dataclasses.make_dataclass(
        "Bare", [], bases=(ZooTask,), frozen=True, namespace={"network": lambda _: nn.Dense}
    )
    with pytest.raises(InputError, match="instance of a Linen or NNX module"):
        init_first_stage(Plain(), task())


@pytest.mark.parametrize("transform", [lambda cls: cls, nn.remat, nn.jit])
def test_stop_gradient_freezes_inside_a_transformation(transform):
    class Backbone(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jax.lax.stop_gradient(nn.Dense(3)(x.reshape(len(x), -1)))

    network = nn.Sequential([transform(Backbone)(), nn.Dense(CLASSES)])
    model = inspect_model(type("Task", (ZooTask,), {"network": lambda _: network})())
    assert (model.frozen_leaves, model.has_input_gradient) == ([True, True, False, False], False)
