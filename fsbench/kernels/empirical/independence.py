"""Reject a model whose examples interact: its kernel is not a function of pairs of examples."""

from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .program import Operation, Program, trace_program, walk_equations

_CUMULATIVE_PRIMITIVES = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
#: If one of these has the batch as the first axis of its operands and results, and as no other, row i depends
#: on row i alone. The calls among them are judged by the equations inside.
_ROW_WISE_PRIMITIVES = frozenset(
    """abs add add_any and argmax argmin broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dot_general eq erf erfc exp expm1 ge gt integer_pow is_finite jit le log log1p logistic lt max
    min mul ne neg not or pow reduce_max reduce_min reduce_sum rsqrt select_n sharding_constraint sign sin slice split
    sqrt square squeeze stop_gradient sub tanh transpose""".split()  # noqa: SIM905
)
#: With these, examples can interact in the gradients although they do not in the outputs.
_GRADIENT_PRIMITIVES = ("stop_gradient", "custom_jvp_call", "custom_vjp_call")
_PERTURBATION_SCALE = 0.05
_GRADIENT_TOLERANCE = 1e-3


def check_independence(
    fn: Callable[[Any, Any], Any], params: Any, batches: list[Any], single_program: Program
) -> jax.Array | None:
    """Return None if the traced `fn` proves its examples independent, or else whether they are so numerically.

    `fn` is traced again for a batch, no smaller than `batches`, whose size divides no axis of the single-example
    program. So an axis of a new length contains the batch. A reduction, contraction, sort or random draw along it
    raises a ValueError.
    """
    known_lengths = {1}.union(*map(_iterate_axis_lengths, _iterate_equations(single_program)))
    sizes = count(max(2, *(len(jax.tree.leaves(batch)[0]) for batch in batches)))
    batch_size = next(size for size in sizes if all(length % size for length in known_lengths if length))
    batch_program = trace_program(fn, params, batches[0], batch_size)
    if batch_program.output.shape[1] != single_program.output.shape[1]:
        raise _make_interaction_error("the number of outputs depends on the batch size")
    equations = list(_iterate_equations(batch_program))
    for equation in equations:
        name = equation.primitive.name
        if name == "random_bits" and not known_lengths.issuperset(equation.params["shape"]):
            raise ValueError(
                "the model draws random numbers across its batch, so an example's output depends on its "
                "index in the batch; disable dropout and other noise for the kernel"
            )
        if not known_lengths.issuperset(_get_mixed_lengths(equation)):
            raise _make_interaction_error(f"{name} along the batch axis")
    checked = chain(equations, chain.from_iterable(map(_iterate_tangent_rule, equations)))
    is_row_wise = all(_is_row_wise(equation, batch_size, known_lengths) for equation in checked)
    if is_row_wise and _list_scalars(single_program) == _list_scalars(batch_program):
        return None
    params, batches = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, (params, batches)))
    params = jax.tree.map(_perturb_zeros, params)
    results = [_compare_with_single_examples(fn, params, batch, equations) for batch in batches]
    if any(equation.primitive.name in _GRADIENT_PRIMITIVES for equation in equations):
        results += [_compare_gradients(fn, params, batch) for batch in batches]
    return jnp.stack(results).all()


def refuse_interaction(result: Any, is_independent: jax.Array | None) -> Any:
    """Return `result` if the examples are independent. Otherwise raise, or give NaN if that is traced."""
    if isinstance(is_independent, jax.core.Tracer):
        return jax.tree.map(lambda array: jnp.where(is_independent, array, jnp.nan), result)
    if is_independent is not None and not is_independent:
        raise _make_interaction_error("an example's output or gradient depends on the rest of its batch")
    return result


def _make_interaction_error(cause: str) -> ValueError:
    return ValueError(
        f"the model's examples interact ({cause}), but must be independent; "
        "with batch norm, use fixed statistics (use_running_average=True, or model.eval() in NNX)"
    )


def _is_row_wise(equation: core.JaxprEqn, batch_size: int, known_lengths: set[int]) -> bool:
    name, params = equation.primitive.name, equation.params
    operands, results = (
        [getattr(atom.aval, "shape", ()) for atom in atoms] for atoms in (equation.invars, equation.outvars)
    )
    batched = [shape for shape in operands + results if not known_lengths.issuperset(shape)]
    if not batched:
        return True
    if any(shape[:1] != (batch_size,) or not known_lengths.issuperset(shape[1:]) for shape in batched):
        return False
    if not all(shape in batched for shape in results):
        return False
    match name:
        case "reshape":
            return params["dimensions"] is None
        case "conv_general_dilated":
            spec = params["dimension_numbers"]
            return spec.lhs_spec[0] == spec.out_spec[0] == 0 and operands[1] not in batched
        case "pad":
            return tuple(params["padding_config"][0]) == (0, 0, 0)
        case "reduce_window_sum" | "reduce_window_max":
            return params["window_dimensions"][0] == 1 and tuple(params["padding"][0]) == (0, 0)
        case "gather":  # A table lookup.
            return operands[0] not in batched
        case "iota":
            return params["dimension"] != 0
    return name in _ROW_WISE_PRIMITIVES


def _list_scalars(program: Program) -> list[str]:
    """Return the literals, in which a dependence on the batch size, as in `y / len(y)`, shows."""
    literals = (atom for equation in _iterate_equations(program) for atom in equation.invars)
    return sorted({str(atom.val) for atom in literals if isinstance(atom, core.Literal)})


def _iterate_tangent_rule(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equations of a `custom_jvp` rule, which a program holds only as a Python function."""
    if equation.primitive.name == "custom_jvp_call":
        call = Operation(equation, (), ())
        operands = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]  # type: ignore[attr-defined]

        def differentiate(*arrays: jax.Array) -> Any:
            is_real = [jnp.issubdtype(array.dtype, jnp.floating) for array in arrays]
            # The leading operands are constants of the rule's closure, which cannot be differentiated.
            indices = [i for i in range(equation.params["num_consts"], len(arrays)) if is_real[i]]
            primals = {index: arrays[index] for index in indices}
            return jax.jvp(lambda d: call(*(d.get(i, a) for i, a in enumerate(arrays))), [primals], [primals])

        for inner in jax.make_jaxpr(differentiate)(*operands).jaxpr.eqns:
            yield from (nested for nested, _ in walk_equations(inner))


def _perturb_zeros(leaf: jax.Array) -> jax.Array:
    """A gate that is initialized to zero would hide an interaction from the outputs, but not from the Jacobian."""
    offsets = _PERTURBATION_SCALE * jnp.cos(jnp.arange(leaf.size, dtype=jnp.float32) ** 2)
    return jnp.where(leaf == 0, offsets.reshape(leaf.shape), leaf).astype(leaf.dtype)


def _compare_gradients(fn: Callable[[Any, Any], Any], params: Any, x: Any) -> jax.Array:
    """Return whether the gradient of half of the examples stays the same when the other half is replaced.

    Both come from one compiled program, so independent examples give equal bits. A comparison with single
    examples could not be strict, since rounding can switch a ReLU.
    """
    indices = np.arange(len(jax.tree.leaves(x)[0]))
    # The even and the odd examples, each in the original batch and with copies of itself for the others.
    masks = np.repeat([indices % 2 == 0, indices % 2 == 1], 2, axis=0)
    orders = np.stack([indices, indices // 2 * 2, indices, np.maximum(indices - 1, 0) | 1]) % len(indices)

    def summarize_gradient(case: tuple[jax.Array, jax.Array]) -> jax.Array:
        mask, order = case
        outputs, pullback = jax.vjp(lambda p: fn(p, jax.tree.map(lambda leaf: leaf[order], x)), params)
        (gradient,) = pullback(mask[:, None] * _perturb_zeros(jnp.zeros_like(outputs)))
        return jnp.stack([jnp.square(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(gradient)])

    norms = jax.lax.map(summarize_gradient, (masks, orders))
    # A GPU's scatter sums in any order.
    tolerance = _GRADIENT_TOLERANCE * (norms[::2] + _GRADIENT_TOLERANCE * norms[::2].sum(1, keepdims=True))
    return ~(jnp.abs(norms[::2] - norms[1::2]) > tolerance).any()


def _compare_with_single_examples(
    fn: Callable[[Any, Any], Any], params: Any, x: Any, equations: list[core.JaxprEqn]
) -> jax.Array:
    """Return whether the examples have the same outputs as a batch and alone, up to rounding."""
    alone = jax.vmap(lambda example: fn(params, jax.tree.map(lambda leaf: leaf[None], example))[0])(x)
    dtypes = {
        getattr(variable.aval, "dtype", bool) for equation in equations for variable in equation.outvars
    }
    epsilon = max(float(jnp.finfo(d).eps) for d in {*dtypes, alone.dtype} if jnp.issubdtype(d, jnp.floating))
    # The median is not affected by a masked logit. A NaN in the outputs is no evidence of an interaction.
    scale = jnp.abs(alone) + jnp.median(jnp.abs(alone)) + jnp.abs(alone - alone.mean(axis=0)).max()
    return ~(jnp.abs(fn(params, x) - alone) > epsilon**0.5 * scale).any()


def _iterate_equations(program: Program) -> Iterator[core.JaxprEqn]:
    for operation in program.operations:
        yield from (equation for equation, _ in walk_equations(operation.equation))


def _iterate_axis_lengths(equation: core.JaxprEqn) -> Iterator[int]:
    for atom in (*equation.invars, *equation.outvars):
        yield from getattr(atom.aval, "shape", ())


def _get_mixed_lengths(equation: core.JaxprEqn) -> list[int]:
    """The lengths of the axes along which the equation combines or reorders entries."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name.startswith(("reduce_", "arg")):
        axes = params.get("axes", ())
    elif name in _CUMULATIVE_PRIMITIVES:
        axes = [params["axis"]]
    elif name == "sort":
        axes = [params["dimension"]]
    elif name in ("rev", "reduce"):
        axes = params["dimensions"]
    else:
        axes = ()
    return [equation.invars[0].aval.shape[axis] for axis in axes]  # type: ignore[attr-defined]
