import gc
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from fsbench import cli

# XLA's optimization passes take longer than the tests' small programs run. Subprocesses inherit this.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Tests run in several processes, whose idle BLAS threads would spin on each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing allocates many small objects, and at the default threshold the collector keeps scanning them.
gc.set_threshold(100_000, 20, 20)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Use a temporary cache directory, and route downloads to a proxy address that refuses connections."""
    with socket.socket() as proxy_socket, pytest.MonkeyPatch.context() as patch:
        proxy_socket.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{proxy_socket.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1")
        cache_directory = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(cache_directory))
        patch.setenv("FSBENCH_DATA", os.environ.get("FSBENCH_DATA") or str(cache_directory / "data"))
        yield


@pytest.fixture(autouse=True)
def limit_memory_mappings():
    """Unload compiled programs well before Linux's limit of 65,530 mappings, at which XLA crashes."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 20_000:
        import jax

        jax.clear_caches()
        gc.collect()


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def assert_input_error(self, *phrases):
        """Assert exit code 2, an empty stdout, and one line on stderr that contains all `phrases`."""
        assert self.exit_code == 2, self
        (line,) = self.stderr.splitlines()
        assert all(phrase in line for phrase in phrases), line
        assert self.stdout == ""


@pytest.fixture
def fsbench(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Workers would not see a test's patches.
    monkeypatch.setattr("fsbench.execution.worker_count.MIN_SECONDS", float("inf"))

    def run_command(line, *arguments):
        monkeypatch.setattr(sys, "argv", ["fsbench", *line.split(), *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture
def toys(tmp_path):
    """The options that load a private copy of the toy tasks."""
    shutil.copy(Path(__file__).with_name("toys.py"), tmp_path)
    return "--plugin toys.py"


@pytest.fixture
def emulate_accelerator(monkeypatch):
    """A function that makes the CPU take an accelerator's code paths. It returns the width of each batched call."""
    from fsbench.kernels import backend
    from fsbench.training import run_batching

    widths, train = [], run_batching.train_stacked_steps

    def record_width(method, net, plan, carry, rows, *steps):
        widths.append(len(rows))
        return train(method, net, plan, carry, rows, *steps)

    def patch_backend():
        monkeypatch.setitem(backend._BY_PLATFORM, "cpu", backend.ACCELERATOR)
        monkeypatch.setattr(run_batching, "train_stacked_steps", record_width)
        return widths

    return patch_backend


@pytest.fixture
def compilations():
    """A list that receives the name of each program that JAX lowers, even if its compilation is cached."""
    import jax.monitoring

    program_names = []

    def record_lowering(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            program_names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_lowering)
    yield program_names
    jax.monitoring.unregister_event_duration_listener(record_lowering)
