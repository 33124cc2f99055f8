"""Write one record of each kind in the current format, as in `tests/formats/FORMAT`.

    python tests/records/write_format_samples.py DIRECTORY

It uses only the command line, so it also runs under the Python of an earlier release.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLUGIN = """
from dataclasses import dataclass
import jax.numpy as jnp
from fsbench import Choice, LogRange, Method, setting

@dataclass(frozen=True)
class Exponential(Method):
    strength: float = setting(0.1, search=LogRange(0.01, 1e6))
    power: int = setting(2, search=Choice((2, 4)))

    def penalty(self, step):
        return jnp.exp(self.strength) * jnp.mean(step.logits**self.power)

class Failing(Method):
    def penalty(self, step):
        return step.missing_attribute
"""
LEARNING_RATE = "--set method.learning_rate=0.01"
COMMAND_LINES = [
    "run --method failing",
    "run --method exponential",
    "run --method exponential --set method.strength=1000",
    f"tune --method exponential --trials 4 {LEARNING_RATE}",
    f"run --method exponential {LEARNING_RATE} --set method.strength=0.5",
]


def write_samples(output_directory):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "samples.py").write_text(PLUGIN)
        for line in COMMAND_LINES:
            options = f"{line} --plugin samples.py --task digits --set task.epochs=1".split()
            subprocess.run(
                [sys.executable, "-m", "fsbench", *options, "--out", output_directory], cwd=directory
            )
    for name in ("inputs", "confirmed"):
        shutil.rmtree(output_directory / name, ignore_errors=True)
    for path in output_directory.glob("runs/digits/failing-*.json"):
        record = json.loads(path.read_text())
        record["traceback"] = re.sub(r'File "[^"]*/', 'File "', record["traceback"])
        path.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).resolve())
