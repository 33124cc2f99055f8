"""A measured value with its target, and the execution of the checks that produce such values."""

import math
import multiprocessing
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    details: str = ""

    @property
    def is_missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        too_high = self.at_most is not None and self.value > self.at_most
        return too_low or too_high or math.isnan(self.value)

    def __str__(self) -> str:
        bounds = {">=": self.at_least, "<=": self.at_most}
        target = " ".join(f"{sign} {bound:.3g}" for sign, bound in bounds.items() if bound is not None)
        status = "MISSED" if self.is_missed else "ok" if target else ""
        return f"{status:6} {self.name:68} {self.value:9.3g}  {target:9} {self.details}".rstrip()


class Check(NamedTuple):
    name: str
    measure: Callable[[], list[Measurement]]


def run_check(check: Check) -> list[Measurement]:
    """Print and return the measurements of `check`. An exception becomes a missed measurement."""
    try:
        measurements = check.measure()
    except Exception as error:
        traceback.print_exc()
        measurements = [Measurement(f"{check.name}: exceptions", 1, at_most=0, details=repr(error)[:200])]
    print(*measurements, sep="\n", flush=True)
    return measurements


def run_in_subprocess(function: Callable[..., T], *arguments: Any, **jax_config: Any) -> T:
    """Call `function` in a new process, since JAX's backend is fixed per process and XLA can abort."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _configure_jax, (jax_config,)) as executor:
        return executor.submit(function, *arguments).result()


def _configure_jax(jax_config: dict[str, Any]) -> None:
    import jax

    for name, value in jax_config.items():
        jax.config.update(name, value)
