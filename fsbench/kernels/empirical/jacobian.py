"""The per-example Jacobian of a network, factored wherever a layer allows it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from .cpu import make_fast_pullback
from .layers import Layer, find_layers
from .program import Operation, flatten_outputs, trace_program


class Factors(NamedTuple):
    """A layer's Jacobian: its inputs (n, *input) and the cotangents of its output (O, n, *output)."""

    inputs: jax.Array
    cotangents: jax.Array


# The Jacobian with respect to one parameter array: factored, or materialized as (O, n, size).
ParamJacobian = Factors | jax.Array
Rows = list[ParamJacobian]  # A block of Jacobian rows, with one element per parameter array.
Indices = np.ndarray | jax.Array


class Jacobian:
    """∂fn(params, x)/∂params, evaluated on demand for given example and output indices."""

    def __init__(self, fn: Callable[[Any, Any], jax.Array], params: Any, x: Any) -> None:
        fn = flatten_outputs(fn)
        self.example_count = count_examples(x)
        self.params = _flatten_real_params(params)
        self.data = [jnp.asarray(leaf) for leaf in jax.tree.leaves(x)]
        self.program = trace_program(fn, params, x, batch_size=1)
        self.layers = find_layers(self.program)
        self.output_count = self.program.output.shape[1]
        output_dtype = self.program.output.aval.dtype
        if not jnp.issubdtype(output_dtype, jnp.floating):
            raise ValueError(f"the model must return real floating-point numbers, got {output_dtype}")
        # Sums over many parameters need at least single precision.
        self.dtype = jnp.result_type(jnp.float32, output_dtype, *self.params)

    @property
    def shape(self) -> tuple[int, int]:
        return self.example_count, self.output_count

    def replace_inputs(self, x: Any) -> Self:
        """The same Jacobian at other inputs, whose examples have the same shapes and dtypes."""
        other = copy.copy(self)
        other.example_count, other.data = count_examples(x), list(map(jnp.asarray, jax.tree.leaves(x)))
        return other

    def compute_rows(self, examples: Indices, outputs: Indices) -> Rows:
        """The Jacobian of each parameter array, for the indices `examples` and `outputs`.

        An out-of-range output index gives rows of zeros, and an out-of-range example index repeats the last example.
        """
        one_hots = jax.nn.one_hot(outputs, self.output_count, dtype=self.program.output.aval.dtype)
        if isinstance(examples, np.ndarray) and np.array_equal(examples, np.arange(self.example_count)):
            data = self.data
        else:
            data = [leaf[jnp.minimum(examples, self.example_count - 1)] for leaf in self.data]
        # The forward pass does not depend on the output cotangent, so it runs once for all outputs.
        backward_fn = jax.vmap(self._backpropagate, in_axes=(0, None))
        inputs, gradients = jax.vmap(backward_fn, in_axes=(None, 0), out_axes=(None, 0))(data, one_hots)
        return [
            Factors(inputs[i].astype(self.dtype), gradient.astype(self.dtype))
            if i in self.layers
            else gradient.astype(self.dtype).reshape(len(outputs), len(examples), self.params[i].size)
            for i, gradient in enumerate(gradients)
        ]

    def _backpropagate(
        self, example: Sequence[jax.Array], output_cotangent: jax.Array
    ) -> tuple[dict[int, jax.Array], list[jax.Array]]:
        """The layers' inputs, and for each parameter its layer's cotangent or else its own gradient."""
        layers = self.layers
        param_indices = {layer.operation: index for index, layer in layers.items()}

        def run_forward(variables: list[jax.Array]) -> tuple[jax.Array, dict[int, jax.Array]]:
            def apply_operation(operation: Operation, *arrays: Any) -> Sequence[Any]:
                if operation not in param_indices:
                    return operation(*arrays)
                index = param_indices[operation]
                return [_apply_perturbed(layers[index], arrays, variables[index])]

            params = [self.params[i] if i in layers else variable for i, variable in enumerate(variables)]
            arrays = self.program.evaluate(params, [leaf[None] for leaf in example], apply_operation)
            return arrays[self.program.output][0], {i: arrays[layer.input] for i, layer in layers.items()}

        variables = [
            jnp.zeros(layers[i].output.shape, layers[i].output.aval.dtype) if i in layers else parameter
            for i, parameter in enumerate(self.params)
        ]
        _, pullback, inputs = jax.vjp(run_forward, variables, has_aux=True)
        return inputs, pullback(output_cotangent)[0]


def _apply_perturbed(layer: Layer, operands: Sequence[Any], perturbation: jax.Array) -> jax.Array:
    """The layer's output plus `perturbation`, a zero array whose gradient is the output's cotangent."""

    def apply_layer(operands: Sequence[Any], perturbation: jax.Array) -> jax.Array:
        return layer.operation(*operands)[0] + perturbation

    pull_back = make_fast_pullback(layer)
    if pull_back is None:
        return apply_layer(operands, perturbation)
    # Only `_backpropagate` uses this rule: it always differentiates the perturbation, and never the weight.
    # A caller that differentiates the kernel differentiates the operations inside the rule instead.
    custom_apply = jax.custom_vjp(apply_layer)
    custom_apply.defvjp(
        lambda operands, perturbation: (apply_layer(operands, perturbation), operands[1]),
        lambda weight, cotangent: ((pull_back(cotangent, weight), None), cotangent),
    )
    return custom_apply(tuple(operands), perturbation)


def count_examples(x: Any, name: str = "x") -> int:
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(x)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"{name} must contain arrays with the same leading axis length, got shapes {shapes}")
    if shapes[0][0] == 0:
        raise ValueError(f"{name} must contain at least one example, got shapes {shapes}")
    return shapes[0][0]


def _flatten_real_params(params: Any) -> list[jax.Array]:
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(params):
        leaves.append(jnp.asarray(leaf))
        if not jnp.issubdtype(leaves[-1].dtype, jnp.floating):
            name = jax.tree_util.keystr(path)
            raise ValueError(f"params{name} must be real floating-point numbers, got {leaves[-1].dtype}")
    if not any(leaf.size for leaf in leaves):
        raise ValueError(f"params must contain at least one non-empty array, got {params}")
    return leaves
