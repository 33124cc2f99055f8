"""The four forms (array layouts) of a kernel over examples and outputs."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

KernelForm = Literal["per_class", "full", "trace", "diagonal"]


class Axes(NamedTuple):
    """A form's einsum subscripts: example i and output o index rows, example j and output p index columns."""

    subscripts: str

    @property
    def pairs_examples(self) -> bool:
        return "j" in self.subscripts

    @property
    def pairs_outputs(self) -> bool:
        return "p" in self.subscripts

    def get_shape(
        self, example_count: int, output_count: int, column_count: int | None = None
    ) -> tuple[int, ...]:
        counts = {"i": example_count, "j": column_count or example_count}
        return tuple(int(counts.get(letter, output_count)) for letter in self.subscripts)

    def arrange_term(self, term: jax.Array) -> jax.Array:
        """Convert (O, n, P, m) to this form's layout, summing over the axes that the form lacks."""
        return jnp.einsum(f"oipj->{self.subscripts}", term)

    def transpose_block(self, kernel: jax.Array) -> jax.Array:
        """Exchange the row axes and the column axes of a kernel block."""
        return kernel.transpose(2, 3, 0, 1) if self.pairs_outputs else kernel.mT


_AXES = {"per_class": Axes("oij"), "full": Axes("iojp"), "trace": Axes("ij"), "diagonal": Axes("oi")}


def get_axes(outputs: KernelForm) -> Axes:
    """Return the axes of the form `outputs`. Raise ValueError if it is not a `KernelForm`."""
    if not isinstance(outputs, str) or outputs not in _AXES:
        raise ValueError(f"outputs must be one of {', '.join(map(repr, _AXES))}, got {outputs!r}")
    return _AXES[outputs]
