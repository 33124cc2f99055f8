"""Check fsbench on a GPU, and print each measurement beside its target. Exits with 1 if one is missed.

It needs MNIST and CIFAR-10 in FSBENCH_DATA, PyTorch with CUDA, and a GPU that no other process uses.
"""

import argparse
import dataclasses
import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fsbench.records import provenance

from . import correctness, speed
from .measurement import run_check, run_in_subprocess

# Each job holds a CUDA context and a compiler, so memory limits the count on hosts with many cores.
MAX_DEFAULT_JOBS = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="/",
        help="a regular expression that selects checks; the default omits table3",
    )
    parser.add_argument("--list", action="store_true", help="print the names of the selected checks and exit")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(len(os.sched_getaffinity(0)), MAX_DEFAULT_JOBS),
        help="correctness checks that run concurrently (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, help="also write the measurements to this JSON file")
    parser.add_argument("--allow-cpu", action="store_true", help="run without a GPU, to test this script")
    return parser.parse_args()


def main() -> int:
    arguments, start_time = parse_arguments(), time.perf_counter()
    benchmarks, comparisons = (
        [check for check in module.list_checks() if re.search(arguments.pattern, check.name)]
        for module in (speed, correctness)
    )
    if not benchmarks + comparisons:
        sys.exit(f"pattern {arguments.pattern!r} matches no check; --list prints their names")
    if arguments.list:
        print(*(check.name for check in benchmarks + comparisons), sep="\n")
        return 0

    with tempfile.TemporaryDirectory() as cache_directory:
        # Subprocesses inherit these. The cache starts empty, so that compilation times are real.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache_directory)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        device, libraries = run_in_subprocess(provenance.get_device), provenance.get_library_versions()
        if device.platform != "gpu" and not arguments.allow_cpu:
            sys.exit(f"JAX's default platform is {device.platform!r}, not 'gpu'; install the cuda extra")
        print(device, libraries, sep="\n", flush=True)
        results = [run_check(check) for check in benchmarks]
        with ThreadPoolExecutor(arguments.jobs) as executor:
            results += executor.map(run_check, comparisons)

    measurements = [measurement for result in results for measurement in result]
    missed = [measurement for measurement in measurements if measurement.is_missed]
    seconds = time.perf_counter() - start_time
    print(f"\n{len(measurements)} measurements in {seconds:.0f} s, {len(missed)} missed", *missed, sep="\n")
    if arguments.output:
        rows = [dataclasses.asdict(measurement) for measurement in measurements]
        report = {
            "device": device.model_dump(),
            "libraries": libraries,
            "seconds": seconds,
            "measurements": rows,
        }
        arguments.output.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
