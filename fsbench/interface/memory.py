"""Stored examples in arrays of fixed shape, and the ways in which training steps draw from them."""

import math
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .network import Batch, Tree
from .stage import Stage
from .task import Task

# The minimum total size of all context sets, so that they vary even if the memory is small.
_MIN_CONTEXT_POINTS = 1280
# The count saturates here, so that adding a batch cannot overflow int32.
_MAX_SEEN_COUNT = 2**31 - 2**20
# Folded into a key, so that `update_reservoir` is independent of other draws with that key or its splits.
_RESERVOIR_STREAM = 2**31 - 2


class Memory(NamedTuple):
    """Up to `task.stages * task.memory_size` examples, stored by `add` or else by `update_reservoir`.

    Both draw G context sets of m stored points by partitioning random permutations of the memory, and
    step t uses set t mod G. Every point is thus used about equally often. With `add`, per-set values, such as a
    kernel's Cholesky factor, can be computed once per stage boundary.
    """

    #: All slots. Those from index `size` on are padding: copies of one example, and so valid inputs of any model.
    examples: Batch
    #: The number of examples that `add` and `update_reservoir` have received.
    seen_count: jax.Array
    #: Indices into `examples`, (G, m), without repeats within a set.
    contexts: jax.Array
    #: The values that `update_reservoir` stores with each example: arrays (capacity, ...).
    extras: Tree = None

    @classmethod
    def empty(cls, stage: Stage, context_size: int = 1, extras: Tree = None) -> "Memory":
        """`extras` is an array, or a tree of arrays, with the shape and type of one example's extras."""
        capacity = stage.task.stages * stage.task.memory_size
        context_length = min(context_size, capacity)
        context_count = (
            1
            if context_length == capacity
            else math.ceil(max(2 * capacity, _MIN_CONTEXT_POINTS) / context_length)
        )
        # A batch of a coreset's size shares the compilation of `task.prepare` with `add`.
        example = jax.device_get(stage.take(np.zeros(stage.task.memory_size, int))).take(0)
        examples, extras = jax.tree.map(lambda leaf: np.repeat([leaf], capacity, axis=0), (example, extras))
        contexts = np.zeros((context_count, context_length), np.int32)
        return jax.device_put(cls(examples, np.int32(0), contexts, extras))  # type: ignore[arg-type]

    def add(self, stage: Stage, indices: np.ndarray | None = None) -> "Memory":
        """Store the stage's examples at `indices`: by default its random coreset, which all methods share."""
        indices = stage.coreset() if indices is None else indices
        start, size = self.stored_examples, self.stored_examples + len(indices)
        if len(indices) > stage.task.memory_size or size > self.capacity:
            raise ValueError(
                f"cannot add {len(indices)} examples: task.memory_size is {stage.task.memory_size}, "
                f"and {self.capacity - start} slots are free"
            )
        if self.extras is not None:
            raise ValueError("add does not store extras; use update_reservoir, or a Memory without extras")
        if not len(indices):
            return self
        examples = jax.tree.map(np.array, self.examples)
        for column, new in zip(examples, stage.take(indices), strict=True):
            column[start:size] = new
            column[size:] = column[0]

        context_count, context_length = self.contexts.shape
        per_shuffle = math.ceil(size / context_length)
        shuffles = [
            np.resize(stage.rng.permutation(size), (per_shuffle, context_length))
            for _ in range(math.ceil(context_count / per_shuffle))
        ]
        contexts = np.concatenate(shuffles)[:context_count].astype(np.int32)
        return jax.device_put(Memory(examples, np.int32(size), contexts))  # type: ignore[arg-type]

    def update_reservoir(self, batch: Batch, key: jax.Array, extras: Tree = None) -> "Memory":
        """Apply reservoir sampling (Vitter's Algorithm R) to each example of `batch` in order. It can be traced.

        Each of the n examples received so far is then stored with probability min(1, capacity / n). An example
        that is received in several epochs may be stored more than once. `extras` has one row for each example.
        """
        rows = jnp.arange(len(batch.y), dtype=jnp.int32)
        expected = jax.tree.map(lambda column: (len(rows), *column.shape[1:]), self.extras)
        if (actual := jax.tree.map(jnp.shape, extras)) != expected:
            raise ValueError(f"extras must have shape {expected}, as declared in Memory.empty, got {actual}")
        slot_key, context_key = jax.random.split(jax.random.fold_in(key, _RESERVOIR_STREAM))
        positions = self.seen_count + rows
        drawn = jax.random.randint(slot_key, rows.shape, 0, positions + 1, jnp.int32)
        slots = jnp.where(positions < self.capacity, positions, drawn)
        # A scatter leaves the order of writes to one index undefined, so only the last row for a slot is written.
        last_rows = jnp.zeros(self.capacity, jnp.int32).at[slots].max(rows, mode="drop")
        slots = jnp.where(last_rows[slots] == rows, slots, self.capacity)
        examples, extras = jax.tree.map(
            lambda column, new: column.at[slots].set(new, mode="drop"),
            (self.examples, self.extras),
            (batch, extras),
        )
        memory = Memory(examples, jnp.minimum(positions[-1] + 1, _MAX_SEEN_COUNT), self.contexts, extras)
        was_full = self.seen_count >= self.capacity
        contexts = jax.lax.cond(was_full, lambda: self.contexts, lambda: memory._draw_contexts(context_key))
        return memory._replace(contexts=contexts)

    def _draw_contexts(self, key: jax.Array) -> jax.Array:
        is_stored = jnp.arange(self.capacity) < self.size
        order = jnp.argsort(jnp.where(is_stored, jax.random.uniform(key, is_stored.shape), jnp.inf))
        positions = jnp.arange(self.contexts.size).reshape(self.contexts.shape)
        return order[positions % self.size].astype(jnp.int32)

    @property
    def capacity(self) -> int:
        return len(self.examples.y)

    @property
    def size(self) -> jax.Array:
        """The number of stored examples. They fill the first slots."""
        return jnp.minimum(self.seen_count, self.capacity)

    @property
    def stored_examples(self) -> int:
        """`size` as a Python integer, outside a step."""
        return min(int(self.seen_count), self.capacity)

    @property
    def mask(self) -> jax.Array:
        """Which entries of a context set are not padding, (m,): all, once the memory holds m examples."""
        return jnp.arange(self.contexts.shape[1]) < self.seen_count

    def get_stage_examples(self, stage: jax.Array, task: Task) -> Batch:
        """`task.memory_size` slots that begin with the examples that `add` stored for `stage`."""
        return jax.tree.map(lambda column: self._slice_stage(column, stage, task), self.examples)

    def get_stage_mask(self, stage: jax.Array, task: Task) -> jax.Array:
        """Which entries of `get_stage_examples` are stored examples of `stage`, (task.memory_size,)."""
        is_stored = jnp.arange(self.capacity) < self.seen_count
        return self._slice_stage(is_stored & (self.examples.stage == stage), stage, task)

    def _slice_stage(self, column: jax.Array, stage: jax.Array, task: Task) -> jax.Array:
        start = jnp.sum((jnp.arange(self.capacity) < self.seen_count) & (self.examples.stage < stage))
        return jax.lax.dynamic_slice_in_dim(column, start, task.memory_size)

    def get_context_index(self, count: jax.Array) -> jax.Array:
        """The index of the context set for step `count`."""
        return count % len(self.contexts)

    def context(self, count: jax.Array) -> jax.Array:
        """The indices of the context set for step `count`, (m,)."""
        return self.contexts[self.get_context_index(count)]

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """The indices of `count` stored examples, drawn uniformly with replacement. Reduce them with `mean`."""
        return jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1))

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values`, one for each index of `context` or `sample`; 0 while the memory is empty.

        Only the first `size` values count, since the rest of a context set is padding.
        """
        if jnp.ndim(values) != 1:
            raise ValueError(f"values must have one entry for each example, got shape {jnp.shape(values)}")
        mask = jnp.arange(len(values)) < self.size
        return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def count_stored_examples(state: Tree) -> int:
    """Sum `stored_examples` over the nodes of `state`, counting once what several `Memory` objects share.

    Examples are compared by value. Equal examples within one memory occupy separate slots, so each counts.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "stored_examples"))
    union: Counter[bytes] = Counter()
    for memory in (node for node in nodes if isinstance(node, Memory)):
        columns = jax.tree.leaves(jax.device_get(memory.examples))
        slots = range(memory.stored_examples)
        union |= Counter(b"".join(column[slot].tobytes() for column in columns) for slot in slots)
    others = (node for node in nodes if not isinstance(node, Memory))
    return union.total() + sum(getattr(node, "stored_examples", 0) for node in others)
