"""Find the weights that enter a program through one matrix product or convolution and nowhere else.

Such a layer computes y[b, t] = a[b, t] W[b] for B groups at T positions, with a[b, t] of length D and y[b, t]
of length C. Its gradient is Σ_t a[b, t] ⊗ g[b, t], where g is the cotangent of y, so it is stored as a and g.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .convolution import Window
from .program import Operation, Program, Value

_REARRANGEMENTS = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type")


class LayerSizes(NamedTuple):
    groups: int
    positions: int
    fan_in: int
    fan_out: int


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """`operation` takes the parameter as operand `weight_index`, after `rearrangements` of its entries."""

    operation: Operation
    weight_index: int
    rearrangements: tuple[Operation, ...]

    @property
    def input(self) -> Value:
        return self.operation.inputs[1 - self.weight_index]

    @property
    def weight(self) -> Value:
        return self.operation.inputs[self.weight_index]

    @property
    def output(self) -> Value:
        return self.operation.outputs[0]

    def to_matrix(self, parameter: jax.Array) -> jax.Array:
        """An array shaped like the parameter, as (B, D, C)."""
        for step in self.rearrangements:
            if step.name != "convert_element_type":
                (parameter,) = step(parameter)
        return self._reshape_weight(parameter)

    @property
    @abstractmethod
    def sizes(self) -> LayerSizes:
        """B, T, D and C for one example."""

    @abstractmethod
    def to_input_rows(self, array: jax.Array) -> jax.Array:
        """One example's input as (B, T, D)."""

    @abstractmethod
    def to_output_rows(self, array: jax.Array) -> jax.Array:
        """One example's output, or its cotangent, as (B, T, C)."""

    @abstractmethod
    def _reshape_weight(self, array: jax.Array) -> jax.Array:
        """The weight operand as (B, D, C)."""


class Dense(Layer):
    """Any `dot_general`: its batch axes are the groups, and the input's free axes the positions."""

    def _get_axes(self, operand: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        contracted, batch = (pair[operand] for pair in self.operation.params["dimension_numbers"])
        rank = len(self.operation.inputs[operand].shape)
        return batch, contracted, [axis for axis in range(rank) if axis not in (*batch, *contracted)]

    @cached_property
    def sizes(self) -> LayerSizes:
        weight_axes = self._get_axes(self.weight_index)
        groups, fan_in, fan_out = (prod(self.weight.shape[i] for i in axes) for axes in weight_axes)
        return LayerSizes(groups, prod(self.input.shape) // (groups * fan_in), fan_in, fan_out)

    def to_input_rows(self, array: jax.Array) -> jax.Array:
        batch, contracted, free = self._get_axes(1 - self.weight_index)
        return array.transpose(*batch, *free, *contracted).reshape(self.sizes[:3])

    def to_output_rows(self, array: jax.Array) -> jax.Array:
        groups, positions, _, fan_out = self.sizes
        if self.weight_index == 1:
            return array.reshape(groups, positions, fan_out)
        return array.reshape(groups, fan_out, positions).mT

    def _reshape_weight(self, array: jax.Array) -> jax.Array:
        batch, contracted, free = self._get_axes(self.weight_index)
        return array.transpose(*batch, *contracted, *free).reshape(self.sizes.groups, self.sizes.fan_in, -1)


class Convolution(Layer):
    """A convolution in any number of dimensions: a row of the input is the patch under the filter."""

    @cached_property
    def window(self) -> Window:
        return Window.from_operation(self.operation)

    @cached_property
    def sizes(self) -> LayerSizes:
        groups = self.window.groups
        features = self.weight.shape[self.window.layout.rhs_spec[0]]
        positions = prod(self.output.shape) // features
        return LayerSizes(groups, positions, prod(self.weight.shape) // features, features // groups)

    def to_input_rows(self, array: jax.Array) -> jax.Array:
        groups, positions, _, _ = self.sizes
        patches = self.window.extract_patches(self.window.input_to_nhwc(array))
        by_group = patches.reshape(positions, prod(self.window.shape), groups, -1)
        return jnp.moveaxis(by_group, 2, 0).reshape(self.sizes[:3])

    def to_output_rows(self, array: jax.Array) -> jax.Array:
        groups, positions, _, fan_out = self.sizes
        return self.window.output_to_nhwc(array).reshape(positions, groups, fan_out).swapaxes(0, 1)

    def _reshape_weight(self, array: jax.Array) -> jax.Array:
        groups, _, fan_in, fan_out = self.sizes
        return self.window.filter_to_hwio(array).reshape(fan_in, groups, fan_out).swapaxes(0, 1)


def find_layers(program: Program) -> dict[int, Layer]:
    """Map parameter indices to layers, omitting parameters that have none. No two layers share an operation."""
    consumers: dict[Value, list[Operation]] = defaultdict(list)
    for operation in program.operations:
        if operation.name != "stop_gradient":
            for value in operation.inputs:
                consumers[value].append(operation)

    def find_layer(value: Value, steps: tuple[Operation, ...]) -> Layer | None:
        if len(consumers[value]) != 1 or value is program.output:
            return None
        (operation,) = consumers[value]
        if not all(map(_is_real_array, operation.inputs + operation.outputs)):
            return None
        weight_index = operation.inputs.index(value)
        if operation.name in _REARRANGEMENTS and prod(operation.outputs[0].shape) == prod(value.shape):
            return find_layer(operation.outputs[0], (*steps, operation))
        if operation.name == "dot_general":
            return Dense(operation, weight_index, steps)
        if weight_index == 1 and Window.supports_operation(operation):
            return Convolution(operation, weight_index, steps)
        return None

    layers = {
        layer.operation: (index, layer)
        for index, parameter in enumerate(program.params)
        if (layer := find_layer(parameter, ()))
    }
    return dict(layers.values())


def _is_real_array(value: Value) -> bool:
    is_real = hasattr(value.aval, "dtype") and jnp.issubdtype(value.aval.dtype, jnp.floating)
    return is_real and 0 not in value.shape
