"""What a task's model is like, found by tracing it once. Methods inspect this, then adapt or decline."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..utils.errors import InputError
from . import conditioning
from .adapters import make_adapter
from .layers import Layer, LayerKind, get_layer_kind, hook_layers, intercept_calls
from .task import Data, Task


class Model:
    """A task's model, for stored inputs of one shape and dtype."""

    def __init__(self, task: Task, example_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.task, self.adapter = task, make_adapter(task)
        stored = jax.ShapeDtypeStruct((conditioning.CONDITIONING_SIZE, *example_shape), dtype)
        self._keeps_integers = False
        try:
            self._trace_evaluation(stored)
        except (TypeError, ValueError, IndexError) as error:
            # An embedding takes no floats, which the default `prepare` gives.
            self._keeps_integers = type(task).prepare is Task.prepare and np.issubdtype(dtype, np.integer)
            if isinstance(error, InputError) or not self._keeps_integers:
                raise
            self._trace_evaluation(stored)
        #: The collections of the state that training updates. The others are constants.
        self.updated_collections = self._find_updated_collections() if jax.tree.leaves(self.state) else []
        #: The most calls that one of `conditioned_paths` has in a forward pass.
        self.slot_count = int(jax.jit(self._count_slots)()) if self._may_reuse_batch_norm else 1

    @property
    def has_float_inputs(self) -> bool:
        return jnp.issubdtype(self.inputs.dtype, jnp.floating)

    @property
    def has_modes(self) -> bool:
        """Whether a forward pass in training can differ from one in evaluation."""
        return bool(self.adapter.has_flags or self.adapter.stream_names or self.updated_collections)

    def prepare(self, x: jax.Array) -> jax.Array:
        """`Task.prepare`, except that by default integers stay integers for a model that takes no floats."""
        return x.astype(jnp.int32) if self._keeps_integers else self.task.prepare(x)

    def map_params(self, function: Callable[[Any], Any], tree: Any) -> Any:
        """Apply `function` to each part of `tree` that has the structure of the parameters, such as their variance."""
        return jax.tree.map(
            lambda node: function(node) if self.is_params(node) else node, tree, is_leaf=self.is_params
        )

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def is_params(self, tree: Any) -> bool:
        return jax.tree.structure(tree) == jax.tree.structure(self.params)  # type: ignore[operator]

    def _trace_evaluation(self, stored: jax.ShapeDtypeStruct) -> None:
        #: The shapes and dtypes of a batch of prepared inputs, of the parameters and of the state.
        self.inputs = jax.eval_shape(lambda x: self.prepare(x), stored)
        self.params, self.state = self.adapter.get_shapes(self.inputs)
        self.layer_kinds: set[LayerKind] = set()
        #: Whether a layer other than the first takes floats, which are then hidden units.
        self.has_hidden_layers = False
        #: The shape of the last layer's input, or None if that layer is inside a transformation such as `scan`.
        self.feature_shape: tuple[int, ...] | None = None
        #: The paths of the batch norm layers that are in training mode even during evaluation.
        self.conditioned_paths: list[tuple[str, ...]] = []
        self._may_reuse_batch_norm = False

        def evaluate(params: Any, state: Any, x: jax.Array) -> Any:
            self._outer_trace = core.get_opaque_trace_state()
            with intercept_calls(self._record_normalization), hook_layers(self._record_layer):
                return self.adapter.apply(params, state, x, jax.random.key(0), is_training=False)[0]

        program, outputs = jax.make_jaxpr(evaluate, return_shape=True)(self.params, self.state, self.inputs)
        expected = (stored.shape[0], self.task.classes * (self.task.stages if self.task.multi_head else 1))
        if (actual := jax.tree.map(lambda output: output.shape, outputs)) != expected:
            raise InputError(f"the task's network returns shape {actual}, expected {expected}")
        used, differentiated = (_find_ancestors(program.jaxpr, barrier) for barrier in ("", "stop_gradient"))
        variables = program.jaxpr.invars[: len(jax.tree.leaves(self.params))]
        #: For each leaf of the parameters, whether it affects the outputs only through `stop_gradient`.
        self.frozen_leaves = [variable in used - differentiated for variable in variables]
        #: False for integer inputs, and for inputs that affect the outputs only through `stop_gradient`.
        self.has_input_gradient = self.has_float_inputs and program.jaxpr.invars[-1] in differentiated

    def _record_layer(self, layer: Layer, x: jax.Array, call: Callable[[jax.Array], Any]) -> Any:
        self.layer_kinds.add(layer.kind)
        self.has_hidden_layers |= not layer.is_first and layer.kind != "embedding"
        self.feature_shape = jnp.shape(x) if core.get_opaque_trace_state() == self._outer_trace else None
        return call(x)

    def _record_normalization(self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        if get_layer_kind(module) == "normalization":
            self.layer_kinds.add("normalization")
            if hasattr(module, "momentum") and conditioning.uses_batch_statistics(module, args, kwargs):
                if not isinstance(module, nn.Module):
                    raise InputError(
                        "an nnx.BatchNorm is called with use_running_average=False even in evaluation; "
                        "remove that argument, so that its mode can be switched"
                    )
                is_transformed = core.get_opaque_trace_state() != self._outer_trace
                self._may_reuse_batch_norm |= is_transformed or module.path in self.conditioned_paths
                self.conditioned_paths.append(module.path)
        return call(*args, **kwargs)

    def _find_updated_collections(self) -> list[str]:
        # Without a flag, no batch norm layer is switched, and conditioning replaces the others' statistics.
        if self.conditioned_paths and not self.adapter.has_flags and self.state.keys() == {"batch_stats"}:
            return []
        names = []

        def train(params: Any, state: Any, x: jax.Array) -> None:
            for name, new in self.adapter.apply(params, state, x, jax.random.key(0), is_training=True)[
                1
            ].items():
                # `sow` appends to its collection at each call, so that collection is an output and not a state.
                if jax.tree.structure(new) == jax.tree.structure(state[name]):  # type: ignore[operator]
                    names.extend(
                        [name] * (not jax.tree.all(jax.tree.map(lambda a, b: a is b, new, state[name])))
                    )

        jax.eval_shape(train, self.params, self.state, self.inputs)
        return names

    def _count_slots(self) -> jax.Array:
        params, state, x = jax.tree.map(jnp.zeros_like, (self.params, self.state, self.inputs))
        state = state | {"batch_stats": conditioning.add_slots(state["batch_stats"], 1)}
        with conditioning.condition_layers(self.conditioned_paths, is_recording=True):
            _, state = self.adapter.apply(params, state, x, jax.random.key(0), is_training=False)
        return conditioning.count_calls(state["batch_stats"])


def get_model(task: Task, example_shape: tuple[int, ...], dtype: np.dtype) -> Model:
    return _build_model(task, example_shape, dtype, task.model_key)


def inspect_model(task: Task) -> Model:
    """Return the task's `Model`. This loads its training data, unless `Task.example_data` stands in for that."""
    return _inspect_model(task, task.model_key)


def clear_models() -> None:
    _build_model.cache_clear()
    _inspect_model.cache_clear()


@functools.lru_cache(maxsize=64)
def _build_model(task: Task, example_shape: tuple[int, ...], dtype: np.dtype, model_key: str) -> Model:
    return Model(task, example_shape, dtype)


@functools.lru_cache(maxsize=64)
def _inspect_model(task: Task, model_key: str) -> Model:
    hooks = ("example_data", "training_data", "problems")
    overriding = next(cls for cls in type(task).__mro__ if vars(cls).keys() & set(hooks))
    # A subclass that replaces the data also replaces the stand-in that it would inherit.
    data = task.example_data() if "example_data" in vars(overriding) else Task.example_data(task)
    x = np.asarray(task.view(Data(*map(np.asarray, data)), 0, np.random.default_rng(0))[0])
    return get_model(task, x.shape[1:], x.dtype)


def _find_ancestors(jaxpr: core.Jaxpr, barrier: str, outputs: Sequence[Any] | None = None) -> set[core.Var]:
    """Return the variables that `outputs` depend on, other than through the primitive named `barrier`."""
    variables = {
        atom for atom in (jaxpr.outvars if outputs is None else outputs) if isinstance(atom, core.Var)
    }
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name != barrier and variables.intersection(equation.outvars):
            inputs = _find_used_inputs(
                equation, barrier, [output in variables for output in equation.outvars]
            )
            variables.update(atom for atom in inputs if isinstance(atom, core.Var))
    return variables


def _find_used_inputs(equation: core.JaxprEqn, barrier: str, is_live: list[bool]) -> Iterable[Any]:
    """Return the inputs that the live outputs depend on, looking into the body of `jit`, `remat` and `scan`."""
    primitives = core.primitives
    if equation.primitive not in (primitives.jit_p, primitives.remat_p, primitives.scan_p):
        return equation.invars
    (body,) = core.jaxprs_in_params(equation.params)
    # A carry that is not live after the last iteration can be live after an earlier one.
    outputs = None if equation.primitive is primitives.scan_p else list(compress(body.outvars, is_live))
    ancestors = _find_ancestors(body, barrier, outputs)
    return compress(equation.invars, (variable in ancestors for variable in body.invars))
