"""Passing arrays between fsbench and a peer. It imports only NumPy, so it runs in every environment.

A peer script passes a function of one dictionary of arrays to `serve`; `call_peer` runs it from fsbench's environment.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Arrays = dict[str, np.ndarray]


class Environment(NamedTuple):
    """A pinned environment: the variable that names its Python, and what is installed there."""

    variable: str
    requirements: str


NEURAL_TANGENTS = Environment("FSBENCH_PEER_PYTHON", "peers/requirements.txt")
TORCH = Environment("FSBENCH_TORCH_PYTHON", "peers/torch-requirements.txt")


def load_arrays(path: str | Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def call_peer(
    script: str | Path, environment: Environment = NEURAL_TANGENTS, /, **arrays: ArrayLike
) -> Arrays:
    """Run peers/`script` on `arrays` in a pinned environment, and return the arrays it gives.

    Importing a peer takes seconds, so send many cases in one call.
    """
    python = os.environ.get(environment.variable, "")
    if not Path(python).is_file():
        raise RuntimeError(
            f"Run `tox -e peers`, or set {environment.variable} to a Python with {environment.requirements}"
        )
    with tempfile.TemporaryDirectory() as directory:
        inputs, outputs = Path(directory, "inputs.npz"), Path(directory, "outputs.npz")
        np.savez(inputs, allow_pickle=False, **arrays)
        command = [python, Path(__file__).parent / script, inputs, outputs]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"{script} exited with {process.returncode}:\n{process.stderr}")
        return load_arrays(outputs)


def serve(compute: Callable[[Arrays], dict]) -> None:
    """Act as `script INPUTS.npz OUTPUTS.npz`, with outputs = compute(inputs)."""
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} INPUTS.npz OUTPUTS.npz")
    np.savez(sys.argv[2], **compute(load_arrays(sys.argv[1])))


def measure_min_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """Return the minimum time of `repeats` calls, after one that compiles. `function` must be synchronous."""
    function()
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)
