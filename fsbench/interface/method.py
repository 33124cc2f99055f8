"""The method interface: a frozen dataclass of settings, with pure hooks and explicit state."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..utils.formatting import Values
from .layers import Layer
from .network import Batch, Network, Tree
from .settings import SearchSpace, get_setting_names, get_setting_values, setting
from .stage import Stage
from .task import Task


@dataclass
class Step:
    """The inputs of one training step. Its arrays are traced."""

    #: In training mode inside `Method.loss`, and in evaluation mode in every other hook.
    net: Network
    params: Tree
    state: Tree
    batch: Batch
    #: A new key at every step, from the method's random stream.
    key: jax.Array
    #: Steps already taken in this stage.
    count: jax.Array
    #: Examples being trained on in this stage, N.
    examples: jax.Array
    #: `net` in training mode. The default is `net` itself.
    training_net: Network | None = None
    #: Holds `head_logits` once they are computed. Copies of this step share it.
    _cache: list[jax.Array] = dataclasses.field(default_factory=list)

    @property
    def logits(self) -> jax.Array:
        """The outputs on the batch in training mode, (B, classes). The loss and the penalty share one pass."""
        return self.net.select_own_heads(self.head_logits, self.batch)

    @property
    def head_logits(self) -> jax.Array:
        """The outputs of every head, (B, heads, classes), from the same pass as `logits`."""
        if not self._cache:
            self._cache.append((self.training_net or self.net).compute_head_logits(self.params, self.batch))
        return self._cache[0]

    def logits_on(self, extra: Batch) -> jax.Array:
        """The outputs on other examples, in evaluation mode.

        If the modes do not differ, they share the batch's forward pass, which saves a second one. Inside a
        transformation of your own, such as `vmap` or `grad`, call `net` instead.
        """
        net = self.net.in_evaluation_mode()
        if self._cache or net.model.has_modes or (self.training_net or self.net).wrap_layer:
            return net(self.params, extra)
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.batch, extra)
        batch_logits, logits = jnp.split(net.compute_head_logits(self.params, joined), [len(self.batch.y)])
        self._cache.append(batch_logits)
        return net.select_own_heads(logits, extra)


class Update(NamedTuple):
    """The result of one optimizer step."""

    #: The change that the optimizer made to the parameters.
    change: Tree
    #: Returns the gradient of `loss` alone, without the penalty, from before the change.
    loss_gradient: Callable[[], Tree]
    #: The collections of `Network.state` that training updates, such as running statistics, after the step.
    model_state: Tree = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """A regularizer. Training minimizes `loss + penalty`; most methods define only `penalty`.

    Fields are the settings that `--set method.KEY=V` changes. A method is a pytree whose float
    settings are its leaves, so a whole search compiles once. Hooks that take a `Step`, and `predict`,
    therefore see floats as traced values and cannot branch on them in Python. Hooks that take a
    `Stage` are ordinary Python; `@jax.jit` works on any helper method that they call.
    """

    learning_rate: float = setting(1e-3, above=0)

    citation: ClassVar[str] = ""
    #: For the site and for LaTeX tables, and not inherited: a name such as "SAM", the same in full, and its equation.
    display_name: ClassVar[str] = ""
    full_name: ClassVar[str] = ""
    equation: ClassVar[str] = ""
    #: Increment it when results or tuned settings stop being comparable with earlier ones.
    version: ClassVar[int] = 1
    #: Whether `predict` must know each example's stage even where the task has a single head.
    needs_stage: ClassVar[bool] = False
    #: Settings under which this method is plain training, or None if there are none.
    neutral: ClassVar[Values | None] = {"strength": 0.0}
    #: For a method with an `end_stage`: whether the penalty's gradient is zero at the stage's final parameters.
    anchored: ClassVar[bool] = True
    #: Whether `predict` is compiled. If not, it is ordinary Python, and the state may be any object.
    traced_prediction: ClassVar[bool] = True
    #: Whether it stores more examples, or takes more steps, than a task allows on purpose. Such rows are never ranked.
    exceeds_budget: ClassVar[bool] = False
    #: Settings that tables print beside the method's name.
    shown: ClassVar[tuple[str, ...]] = ()
    #: Under gradient accumulation, the penalty is computed on the first micro-batch only. If True, it is
    #: a mean over the batch, and is computed on every micro-batch.
    penalty_averages_batch: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten_method, _unflatten_method)

    @classmethod
    def defaults(cls, task: Task) -> Values:
        """Defaults that depend on the task. They override the fields' defaults."""
        inherited = cls.__dataclass_fields__["learning_rate"] is Method.__dataclass_fields__["learning_rate"]
        return {"learning_rate": task.learning_rate} if inherited else {}

    @classmethod
    def search_space(cls, task: Task) -> SearchSpace:
        """What the tuner varies: every setting declared with `search=`, and the learning rate."""
        space = {f.name: f.metadata["search"] for f in dataclasses.fields(cls) if f.metadata.get("search")}
        if "learning_rate" in get_setting_names(cls) and (rates := task.learning_rates):
            space.setdefault("learning_rate", rates)
        return space

    def overrides(self, hook: str) -> bool:
        """Whether this method has its own version of the hook named `hook`."""
        return getattr(type(self), hook) is not getattr(Method, hook)

    def declines(self, task: Task) -> str | None:
        """The reason why this method does not apply to `task`, or None."""
        return None

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Tree]:
        """The parameters to train and the initial state, given the network's initial parameters.

        State that keeps its shapes from stage to stage compiles once.
        """
        return params, None

    def learn(self, stage: Stage, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Learn one stage. An override may call `stage.fit` on part of the data, or not at all."""
        return stage.fit(params, state)

    def loss(self, step: Step) -> jax.Array:
        """The data term: the loss of the task's likelihood, averaged over the batch."""
        return step.net.task.likelihood.compute_losses(step.logits, step.batch.y).mean()

    def penalty(self, step: Step) -> jax.Array:
        """The scalar added to the loss, strength included."""
        return jnp.zeros(())

    def wrap_layer(self, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any], key: jax.Array) -> Any:
        """The output of a weighted layer in training mode. `call(x)` runs the layer, and `key` is this call's own."""
        return call(x)

    def build_optimizer(self, learning_rate: float, step_count: Any) -> optax.GradientTransformation | None:
        """The optimizer for one call of `stage.fit`, or None for the task's."""
        return None

    def compute_gradient(self, step: Step, gradient_fn: Callable[..., Tree]) -> Tree:
        """The gradient to step along.

        `gradient_fn(params=step.params, batch=step.batch)` is that of loss plus penalty. Only the default
        arguments update running statistics, and give the loss that is recorded.
        """
        return gradient_fn()

    def get_diagnostics(self, step: Step) -> dict[str, jax.Array]:
        """Scalars by name, to store with the curves."""
        return {}

    def transform_gradient(self, gradient: Tree) -> Tree:
        """What the optimizer receives, given the gradient of loss plus penalty."""
        return gradient

    def after_step(self, step: Step, update: Update) -> Tree:
        """The state after a step. `step.params` are those from before it."""
        return step.state

    def end_stage(self, stage: Stage, params: Tree, state: Tree) -> Tree:
        """The state after a stage, whose data is unavailable afterwards."""
        return state

    def adapt(self, stage: Stage, params: Tree, state: Tree, head: int) -> tuple[Tree, Tree]:
        """A temporary copy with which to score one head after `stage`."""
        return params, state

    def predict(self, net: Network, params: Tree, state: Tree, batch: Batch, key: jax.Array) -> jax.Array:
        """Outputs (n, classes) for examples of one stage, whose labels are set to zero.

        They are logits or log-probabilities, or in regression the standardized target.
        """
        return net(params, batch)

    def export_model(self, net: Network, params: Tree, state: Tree) -> tuple[Network, Tree, Tree]:
        """The arguments of `predict` for `--save weights`, as arrays. They need not hold what only training uses."""
        return net, params, state if self.overrides("predict") else None


def _flatten_method(method: Method) -> tuple[list[Any], Any]:
    values = get_setting_values(method)
    fixed = {name: value for name, value in values.items() if isinstance(value, int | str)}
    traced = {name: value for name, value in values.items() if name not in fixed}
    return list(traced.values()), (type(method), tuple(fixed.items()), tuple(traced))


def _unflatten_method(structure: Any, leaves: Any) -> Method:
    cls, fixed, traced = structure
    # Bypasses __init__, whose validation cannot run on traced values.
    method = object.__new__(cls)
    vars(method).update(fixed, **dict(zip(traced, leaves, strict=True)))
    return method
