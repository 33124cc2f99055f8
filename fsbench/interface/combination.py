"""Two methods as one, `A+B`. Each part keeps its own settings, state and random keys."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..utils.errors import InputError
from ..utils.formatting import Values, prefix_names
from .layers import Layer
from .memory import count_stored_examples
from .method import Method, Step, Update
from .network import Batch, Network, Tree
from .settings import SearchSpace, get_bounds, get_setting_names, get_setting_values
from .stage import Stage, Trainer
from .task import Task

#: At most one part may override each of these.
_EXCLUSIVE_HOOKS = ("loss", "learn", "predict", "adapt", "build_optimizer", "compute_gradient")
#: These are valid whatever the trained parameters stand for.
_PARAMETER_AGNOSTIC_HOOKS = ("wrap_layer", "transform_gradient", "build_optimizer")
_HOOKS = (
    *_EXCLUSIVE_HOOKS,
    *("start", "penalty", "wrap_layer", "transform_gradient", "after_step", "end_stage", "get_diagnostics"),
)
#: Folded into the keys of the part that does not keep its own. It is far from any index of a split or a layer.
_SECOND_STREAM = 2**30 + 1
_SHARED_SETTING = "learning_rate"


class Combination(Method):
    """The base of the classes that `combine_methods` returns. The state is a dict of each part's, by name."""

    part_classes: ClassVar[dict[str, type[Method]]]
    #: The part that receives the same random keys as when it runs alone.
    key_owner: ClassVar[str]

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)
        # Unlike `parts`, this calls the constructors, which may validate.
        vars(self)["parts"] = {
            name: cls(**self._get_part_values(name)) for name, cls in self.part_classes.items()
        }

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and get_setting_values(other) == get_setting_values(self)

    def __hash__(self) -> int:
        return hash((type(self), *get_setting_values(self).values()))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts.values()))

    @functools.cached_property
    def parts(self) -> dict[str, Method]:
        parts = {name: object.__new__(cls) for name, cls in self.part_classes.items()}
        for name, part in parts.items():
            vars(part).update(self._get_part_values(name))
        return parts

    @classmethod
    def defaults(cls, task: Task) -> Values:
        values: Values = {}
        own_rates = []
        for name, part in cls.part_classes.items():
            defaults = {
                key: task.method_defaults[key]
                for key in task.method_defaults
                if key in get_setting_names(part)
            }
            defaults = {_SHARED_SETTING: part.learning_rate} | part.defaults(task) | defaults
            if (rate := defaults.pop(_SHARED_SETTING)) != task.learning_rate:
                own_rates.append((not _overrides(part, "build_optimizer"), rate))
            values |= prefix_names(defaults, f"{name}.")
        return values | {_SHARED_SETTING: min(own_rates)[1] if own_rates else task.learning_rate}

    @classmethod
    def search_space(cls, task: Task) -> SearchSpace:
        """Both parts' spaces. A part's own range of learning rates takes precedence over the task's."""
        space: SearchSpace = {}
        rates = []
        for name, part in cls.part_classes.items():
            axes = dict(part.search_space(task))
            if axis := axes.pop(_SHARED_SETTING, None):
                rates.append(((axis == task.learning_rates, not _overrides(part, "build_optimizer")), axis))
            space |= prefix_names(axes, f"{name}.")
        return space | ({_SHARED_SETTING: min(rates, key=lambda rate: rate[0])[1]} if rates else {})

    def declines(self, task: Task) -> str | None:
        reasons = (
            f"for {name}, {reason}" for name, part in self.parts.items() if (reason := part.declines(task))
        )
        return "; ".join(reasons) or None

    def start(self, stage: Stage, params: Tree) -> tuple[Tree, Tree]:
        results = {
            name: part.start(self._view_stage(stage, name), params) for name, part in self.parts.items()
        }
        changing = [name for name, (new, _) in results.items() if not _is_same_tree(new, params)]
        if len(changing) > 1:
            raise _make_conflict_error(self.part_classes, "both change the initial parameters in `start`")
        for name in changing:
            (other,) = self.parts.keys() - {name}
            if jax.tree.map(jnp.shape, results[name][0]) != jax.tree.map(jnp.shape, params):
                _require_parameter_agnostic(self.part_classes, name)
            params = results[name][0]
            # An anchor must be taken from the parameters that training starts from.
            results[other] = self.parts[other].start(self._view_stage(stage, other), params)
        return params, {name: state for name, (_, state) in results.items()}

    def learn(self, stage: Stage, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        result = self._call_training_hook("learn", stage, params, state)
        if stage.index == 0 and not stage.curves and not self.overrides("adapt"):
            reason = f"{self._find_owner('learn')} does not call `stage.fit`, so the other has no effect"
            raise _make_conflict_error(self.part_classes, reason)
        return result

    def adapt(self, stage: Stage, params: Tree, state: Tree, head: int) -> tuple[Tree, Tree]:
        return self._call_training_hook("adapt", stage, params, state, head)

    def end_stage(self, stage: Stage, params: Tree, state: Tree) -> Tree:
        state = {
            n: part.end_stage(self._view_stage(stage, n), params, state[n]) for n, part in self.parts.items()
        }
        budget = stage.task.stages * stage.task.memory_size
        if (
            stage.task.continual
            and not self.exceeds_budget
            and (count := count_stored_examples(state)) > budget
        ):
            raise _make_conflict_error(
                self.part_classes,
                f"together they store {count} distinct examples after stage {stage.index + 1}, "
                f"but stages × task.memory_size allows {budget}",
            )
        return state

    def loss(self, step: Step) -> jax.Array:
        name = self._find_owner("loss")
        return self.parts[name].loss(self.get_part_step(name, step))

    def penalty(self, step: Step) -> jax.Array:
        return jnp.asarray(sum(part.penalty(own_step) for part, own_step in list_penalty_terms(self, step)))

    def wrap_layer(self, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any], key: jax.Array) -> Any:
        for name, part in reversed(self.parts.items()):
            call = functools.partial(_wrap_call, part, layer, call, self._get_part_key(name, key))
        return call(x)

    def build_optimizer(self, learning_rate: float, step_count: Any) -> Any:
        return self.parts[self._find_owner("build_optimizer")].build_optimizer(learning_rate, step_count)

    def compute_gradient(self, step: Step, gradient_fn: Callable[..., Tree]) -> Tree:
        name = self._find_owner("compute_gradient")
        return self.parts[name].compute_gradient(self.get_part_step(name, step), gradient_fn)

    def transform_gradient(self, gradient: Tree) -> Tree:
        for part in self.parts.values():
            gradient = part.transform_gradient(gradient)
        return gradient

    def after_step(self, step: Step, update: Update) -> Tree:
        return {
            name: part.after_step(self.get_part_step(name, step), update) for name, part in self.parts.items()
        }

    def get_diagnostics(self, step: Step) -> dict[str, jax.Array]:
        return {
            f"{name}.{key}": value
            for name, part in self.parts.items()
            for key, value in part.get_diagnostics(self.get_part_step(name, step)).items()
        }

    def predict(self, net: Network, params: Tree, state: Tree, batch: Batch, key: jax.Array) -> jax.Array:
        name = self._find_owner("predict")
        return self.parts[name].predict(net, params, state[name], batch, key)

    def export_model(self, net: Network, params: Tree, state: Tree) -> tuple[Network, Tree, Tree]:
        if not self.overrides("predict"):
            return net, params, None
        name = self._find_owner("predict")
        net, params, own_state = self.parts[name].export_model(net, params, state[name])
        return net, params, {name: own_state}

    def get_part_step(self, name: str, step: Step) -> Step:
        """Return `step` with the state and the key of one part. It shares the logits of `step`."""
        state = None if step.state is None else step.state[name]
        return dataclasses.replace(step, state=state, key=self._get_part_key(name, step.key))

    def _get_part_key(self, name: str, key: jax.Array) -> jax.Array:
        return key if name == self.key_owner else jax.random.fold_in(key, _SECOND_STREAM)

    def _get_part_values(self, name: str) -> Values:
        keys = get_setting_names(self.part_classes[name])
        return {key: getattr(self, key if key == _SHARED_SETTING else f"{name}.{key}") for key in keys}

    def _find_owner(self, hook: str) -> str:
        return next(name for name, part in self.parts.items() if part.overrides(hook))

    def _view_stage(self, stage: Stage, name: str) -> Stage:
        """Return a copy of `stage` with the part's own generator, which draws what it would if the part ran alone."""
        view = copy.copy(stage)
        view.rng = vars(stage).setdefault(f"{name}.rng", copy.deepcopy(stage.rng))
        view.run = _PartTrainer(stage.run, self.part_classes, name)
        return view

    def _call_training_hook(
        self, hook: str, stage: Stage, params: Tree, state: Tree, *arguments: Any
    ) -> tuple[Tree, Tree]:
        """Call the part that has `hook`, with a stage whose `fit` takes that part's state and trains both."""
        name = self._find_owner(hook)
        view = self._view_stage(stage, name)
        view.run = trainer = _PartTrainer(stage.run, self.part_classes, name, state)
        params, own_state = getattr(self.parts[name], hook)(view, params, state[name], *arguments)
        stage.net, stage.data = view.net, view.data
        return params, trainer.state | {name: own_state}


@dataclasses.dataclass
class _PartTrainer:
    """The `Trainer` of one part. Its `fit` takes and returns that part's state, and trains with both."""

    run: Trainer
    part_classes: dict[str, type[Method]]
    name: str
    #: The state of both parts, or None in a hook that cannot return it.
    state: Tree = None
    seed: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.seed = self.run.seed

    def fit(
        self, stage: Stage, params: Tree, state: Tree, source: Batch | None, indices: np.ndarray, epochs: int
    ) -> tuple[Tree, Tree]:
        if self.state is None:
            reason = f"{self.name} calls `stage.fit` outside `learn` and `adapt`"
            raise _make_conflict_error(self.part_classes, reason)
        if not stage.net.model.is_params(params):
            _require_parameter_agnostic(self.part_classes, self.name)
        params, self.state = self.run.fit(
            stage, params, self.state | {self.name: state}, source, indices, epochs
        )
        return params, self.state[self.name]


def list_penalty_terms(method: Method, step: Step) -> list[tuple[Method, Step]]:
    """Return the methods whose penalties add up to that of `method`, each with its own step."""
    if not isinstance(method, Combination):
        return [(method, step)]
    return [(part, method.get_part_step(name, step)) for name, part in method.parts.items()]


@functools.cache
def combine_methods(*named_classes: tuple[str, type[Method]], module: str = __name__) -> type[Combination]:
    """Return the class that combines two (name, class) pairs, or raise `InputError` if they conflict.

    Its settings are `learning_rate` and each other setting of a part as NAME.KEY. `module` locates shipped tunings.
    """
    parts = dict(named_classes)
    _require_compatible(parts)
    first, second = parts.values()
    fields, annotations = {}, {}
    for name, part in parts.items():
        for field in map(copy.copy, dataclasses.fields(part)):
            if (key := field.name) != _SHARED_SETTING:
                field.name = f"{name}.{key}"
                field.metadata = MappingProxyType(field.metadata | {"bounds": get_bounds(part, key)})
                fields[field.name], annotations[field.name] = field, typing.get_type_hints(part)[key]
    neutral = [
        prefix_names(cls.neutral, f"{name}.") for name, cls in parts.items() if cls.neutral is not None
    ]
    # The engine skips the work for a hook that a method does not override. These two keep the state and the budget.
    unused_hooks = {hook for hook in _HOOKS if not any(_overrides(cls, hook) for cls in parts.values())}
    members = {hook: getattr(Method, hook) for hook in unused_hooks - {"start", "end_stage"}} | {
        "__module__": module,
        # `dataclass` rejects these names, which are not identifiers.
        "__dataclass_fields__": Method.__dataclass_fields__ | fields,
        "__annotations__": annotations,
        "part_classes": parts,
        "key_owner": max(parts, key=lambda name: _rank_key_use(parts[name])),
        "citation": "; ".join(dict.fromkeys(filter(None, (first.citation, second.citation)))),
        "version": 1000 * first.version + second.version,
        "needs_stage": first.needs_stage or second.needs_stage,
        "exceeds_budget": first.exceeds_budget or second.exceeds_budget,
        "neutral": neutral[0] | neutral[1] if len(neutral) == 2 else None,
        "anchored": all(cls.anchored and _overrides(cls, "end_stage") for cls in parts.values()),
        "traced_prediction": first.traced_prediction and second.traced_prediction,
        "shown": tuple(
            dict.fromkeys(k if k == _SHARED_SETTING else f"{n}.{k}" for n in parts for k in parts[n].shown)
        ),
    }
    return type("+".join(parts), (Combination,), members)


def _require_compatible(parts: dict[str, type[Method]]) -> None:
    for name, cls in parts.items():
        if _SHARED_SETTING not in get_setting_names(cls):
            raise _make_conflict_error(parts, f"{name} takes no training steps")
    if hooks := [hook for hook in _EXCLUSIVE_HOOKS if all(_overrides(cls, hook) for cls in parts.values())]:
        raise _make_conflict_error(parts, f"both replace {', '.join(f'`{hook}`' for hook in hooks)}")
    for name, cls in parts.items():
        # A method needs all three to train something other than the network's parameters.
        if all(_overrides(cls, hook) for hook in ("start", "loss", "predict")):
            _require_parameter_agnostic(parts, name)


def _require_parameter_agnostic(parts: dict[str, type[Method]], replacing: str) -> None:
    (other,) = parts.keys() - {replacing}
    if hooks := [h for h in _HOOKS if h not in _PARAMETER_AGNOSTIC_HOOKS and _overrides(parts[other], h)]:
        raise _make_conflict_error(
            parts,
            f"{replacing} replaces the network's parameters with its own, "
            f"but {other} expects the network's in {', '.join(f'`{hook}`' for hook in hooks)}",
        )


def _make_conflict_error(parts: dict[str, type[Method]], reason: str) -> InputError:
    return InputError(f"{' and '.join(parts)} cannot be combined: {reason}")


def _overrides(cls: type[Method], hook: str) -> bool:
    return getattr(cls, hook) is not getattr(Method, hook)


def _rank_key_use(cls: type[Method]) -> tuple[bool, ...]:
    """Rank how likely `cls` is to draw random numbers. The parts' keys are independent whichever ranks higher."""
    codes = (getattr(member, "__code__", None) for base in cls.__mro__ for member in vars(base).values())
    reads_key = any("key" in code.co_names for code in codes if code)
    return reads_key and _overrides(cls, "loss"), _overrides(cls, "wrap_layer"), reads_key


def _is_same_tree(first: Tree, second: Tree) -> bool:
    leaves, structure = jax.tree.flatten(first)
    return structure == jax.tree.structure(second) and all(  # type: ignore[operator]
        a is b or jnp.array_equal(a, b) for a, b in zip(leaves, jax.tree.leaves(second), strict=True)
    )


def _wrap_call(
    part: Method, layer: Layer, call: Callable[[jax.Array], Any], key: jax.Array, x: jax.Array
) -> Any:
    return part.wrap_layer(layer, x, call, key)
