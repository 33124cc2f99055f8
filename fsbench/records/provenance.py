"""What produced a result: the engine, the libraries and the device."""

import functools
import hashlib
import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import jax

from ..utils.errors import ENGINE_DIRECTORY
from .schema import Device

_NVIDIA_DEVICE = Path("/dev/nvidiactl")
CORE_LIBRARIES = ("fsbench", "jax", "jaxlib", "flax", "optax", "numpy", "scipy")
# These only schedule runs or present their results, so editing them invalidates no run. All others count.
_UNHASHED_PATHS = (
    *("api.py", "cli.py", "report", "workflows", "plugins/scaffold.py", "training/profiling.py"),
    *("execution/dispatch.py", "execution/local.py", "execution/slurm.py", "execution/workers.py"),
    *("execution/worker_count.py", "utils/deadline.py"),
    *(
        "execution/options.py",
        "execution/tensorboard.py",
        "records/discovery.py",
        "records/descriptions.py",
        "utils/console.py",
    ),
)


@functools.cache
def compute_engine_hash(root: Path = ENGINE_DIRECTORY) -> str:
    files = (f for f in root.rglob("*.py") if not any(f.is_relative_to(root / p) for p in _UNHASHED_PATHS))
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def get_library_versions(other_packages: Iterable[str] = ()) -> dict[str, str]:
    packages = [*CORE_LIBRARIES, *sorted(other_packages)]
    return {"python": platform.python_version()} | {name: _get_version(name) for name in packages}


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_device_shared() -> bool:
    """Whether other workers of this command compute on the same GPU."""
    return bool(os.environ.get("FSBENCH_SHARED_DEVICE"))


def get_device() -> Device:
    first = jax.devices()[0]
    kind = first.device_kind
    if first.platform == "cpu":
        cores = count_cores()
        kind = f"{_get_processor_name()}, {cores} core{'s' * (cores != 1)}"
    if jax.local_device_count() > 1:
        kind = f"{jax.local_device_count()} × {kind}"
    return Device(
        platform=first.platform,
        kind=kind,
        float64=jax.config.values["jax_enable_x64"],
        matmul_precision=jax.config.values["jax_default_matmul_precision"] or "default",
        xla_flags=os.environ.get("XLA_FLAGS", ""),
    )


@functools.cache
def _get_processor_name() -> str:
    """Return the CPU model, so that times from different machines are never compared."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name, family = (re.search(rf"(?m)^{key}\s*: (.*)$", text) for key in ("model name", "cpu family"))
    return f"{name[1]}, family {family[1]}" if name and family else platform.processor() or platform.machine()


def format_device() -> str:
    device = get_device()
    text = f"Device: {device.platform.upper()} ({device.kind})"
    is_hidden = (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or jax.config.values["jax_platforms"] == "cpu"
    )
    if device.platform == "cpu" and not is_hidden and _NVIDIA_DEVICE.exists():
        text += (
            ". An NVIDIA GPU is present, but JAX cannot use it: install the extra `cuda` (driver 580 or later), "
            "or `cuda12` for an older driver or a V100"
        )
    return text


@functools.cache
def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        # Its distribution has another name, as scikit-learn is sklearn's.
        distributions = metadata.packages_distributions().get(package, ())
        return ", ".join(sorted({metadata.version(name) for name in distributions}))
