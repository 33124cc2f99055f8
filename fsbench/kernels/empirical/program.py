"""A traced function as a flat list of primitive operations, which can be inspected and evaluated."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# These calls only group operations. Calls with a custom derivative rule must not be inlined.
_INLINED_PRIMITIVES = (core.primitives.jit_p, core.primitives.remat_p)


@dataclass(frozen=True, eq=False)
class Value:
    """An array in a program. Jaxpr variables cannot identify one: JAX reuses them at each call of a jitted function."""

    aval: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))


@dataclass(frozen=True, eq=False)
class Operation:
    equation: core.JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]


@dataclass(frozen=True, eq=False)
class Program:
    """The operations that `output` depends on, in order, as a function of parameter and data leaves."""

    params: tuple[Value, ...]
    data: tuple[Value, ...]
    constants: dict[Value, Any]
    operations: tuple[Operation, ...]
    output: Value

    def evaluate(
        self, params: Sequence[Any], data: Sequence[Any], apply: Callable[..., Sequence[Any]]
    ) -> dict[Value, Any]:
        """Every value of the program, with `apply(operation, *arrays)` evaluating each operation."""
        # A custom derivative rule may index a constant with a tracer, which a NumPy array does not support.
        arrays = {
            value: jnp.asarray(array) if value.shape and isinstance(array, np.ndarray) else array
            for value, array in self.constants.items()
        }
        arrays |= dict(zip(self.params + self.data, [*params, *data], strict=True))
        for operation in self.operations:
            results = apply(operation, *(arrays[value] for value in operation.inputs))
            arrays.update(zip(operation.outputs, results, strict=True))
        return arrays

    def find_dependents(self, sources: Iterable[Value]) -> list[Operation]:
        """The operations that depend on any of `sources`."""
        reached, operations = set(sources), []
        for operation in self.operations:
            if not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
                operations.append(operation)
        return operations


def flatten_outputs(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    """Wrap `fn(params, x)`, whose result is (n,) or (n, ...), to return (n, O)."""

    def call_flattened(params: Any, x: Any) -> jax.Array:
        result, batch_size = fn(params, x), len(jax.tree.leaves(x)[0])
        shape = getattr(result, "shape", None)
        # A trailing `squeeze()` also removes the axis of a single example.
        if shape is None or 0 in shape or (batch_size > 1 and shape[:1] != (batch_size,)):
            raise ValueError(
                "the model must return one array of shape (examples, ...), but for batch size "
                f"{batch_size} it returned {jax.tree.map(jnp.shape, result)}"
            )
        return result.reshape(batch_size, -1)

    return call_flattened


def trace_program(fn: Callable[[Any, Any], Any], params: Any, x: Any, batch_size: int) -> Program:
    """Trace `fn(params, x)` for `batch_size` examples, with nested `jit` and `remat` calls inlined."""
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), x)
    closed = jax.make_jaxpr(lambda *args: fn(*args))(params, batch)
    constants: dict[Value, Any] = {}
    operations: list[Operation] = []

    def add_constant(aval: Any, array: Any) -> Value:
        value = Value(aval)
        constants[value] = array
        return value

    def inline_jaxpr(callee: Any, inputs: Sequence[Value]) -> Sequence[Value]:
        jaxpr, consts = getattr(callee, "jaxpr", callee), getattr(callee, "consts", ())
        scope = {
            var: add_constant(var.aval, array) for var, array in zip(jaxpr.constvars, consts, strict=True)
        }
        scope.update(zip(jaxpr.invars, inputs, strict=True))

        def read_atom(atom: Any) -> Value:
            return add_constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else scope[atom]

        for equation in jaxpr.eqns:
            operands = tuple(map(read_atom, equation.invars))
            if equation.primitive in _INLINED_PRIMITIVES:
                results = inline_jaxpr(equation.params["jaxpr"], operands)
            else:
                results = tuple(Value(var.aval) for var in equation.outvars)
                operations.append(Operation(equation, operands, results))
            scope.update(zip(equation.outvars, results, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    inputs = tuple(Value(aval) for aval in closed.in_avals)
    (output,) = inline_jaxpr(closed, inputs)
    param_count = len(jax.tree.leaves(params))
    live_operations = _eliminate_dead_code(output, operations)
    return Program(inputs[:param_count], inputs[param_count:], constants, live_operations, output)


def _eliminate_dead_code(output: Value, operations: Sequence[Operation]) -> tuple[Operation, ...]:
    live_values, live_operations = {output}, []
    for operation in reversed(operations):
        # An effect, such as a write to a reference, can reach the output without a data edge.
        if operation.equation.effects or not live_values.isdisjoint(operation.outputs):
            live_values.update(operation.inputs)
            live_operations.append(operation)
    return tuple(reversed(live_operations))


def walk_equations(equation: core.JaxprEqn, repeats: int = 1) -> Iterator[tuple[core.JaxprEqn, int]]:
    """The equation and all those inside it, each with the number of times it runs."""
    yield equation, repeats
    if equation.primitive.name == "scan":
        repeats *= equation.params["length"]
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from walk_equations(inner, repeats)
