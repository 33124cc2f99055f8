"""The one module that asks whether JAX computes on a CPU or on an accelerator, and what follows from that."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Backend(NamedTuple):
    #: Whether convolutions are faster as matrix products or Winograd tiles than by XLA's own algorithm. An
    #: accelerator's library selects among such algorithms itself.
    reformulates_convolutions: bool
    #: Whether a convolution's gradient keeps its speed inside a loop on the device.
    loops_convolutions: bool
    #: Whether several runs of a small model are faster as one `vmap` batch than in worker processes.
    batches_runs: bool
    #: The most steps of a small model in one call. The host can save a checkpoint only between calls.
    max_steps_per_call: int
    #: Whether a computation repeats bit for bit.
    is_deterministic: bool
    compiler_options: tuple[tuple[str, Any], ...] = ()


CPU = Backend(
    reformulates_convolutions=True,
    loops_convolutions=False,
    batches_runs=False,
    max_steps_per_call=128,
    is_deterministic=True,
    # LLVM's further passes double the compilation time, and do not make a training step faster.
    compiler_options=(("xla_backend_optimization_level", 1),),
)
ACCELERATOR = Backend(
    reformulates_convolutions=False,
    loops_convolutions=True,
    batches_runs=True,
    max_steps_per_call=8192,
    is_deterministic=False,
)


def get_backend() -> Backend:
    """Return the choices for JAX's default platform. This initializes it."""
    return _BY_PLATFORM.get(jax.default_backend(), ACCELERATOR)


_BY_PLATFORM = {"cpu": CPU}


class Program:
    """`jax.jit` with the backend's compiler options. JAX allows those only outermost, so nest `function` instead."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self.function = function
        self._compile = functools.cache(
            lambda options: jax.jit(function, compiler_options=dict(options), **jit_options)
        )

    @property
    def jitted(self) -> Any:
        is_unoptimized = jax.config.values["jax_disable_most_optimizations"]
        return self._compile(() if is_unoptimized else get_backend().compiler_options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.jitted(*arguments, **keywords)
