"""Write empirical_reference.npz: kernels of two networks computed by neural-tangents.

Usage: python tests/kernels/empirical/make_empirical_reference.py PYTHON, where PYTHON has peers/requirements.txt.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from fsbench_tasks.networks import LeNet, Mlp

REFERENCE = Path(__file__).with_name("empirical_reference.npz")
PEER_SCRIPT = Path(__file__).parents[3] / "peers" / "nt_empirical.py"
NETWORKS = {"mlp": Mlp((16, 16), outputs=4), "lenet": LeNet(outputs=4)}


def make_variables_and_inputs(network):
    # NumPy guarantees this legacy generator's stream across versions, so the weights need not be stored.
    rng = np.random.RandomState(0)
    x = rng.uniform(size=(3, 28, 28, 1)).astype(np.float32)
    shapes = jax.eval_shape(NETWORKS[network].init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), shapes), x


def main(python):
    kernels = {}
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "inputs.npz"), Path(directory, "outputs.npz")
        for network in NETWORKS:
            variables, x = make_variables_and_inputs(network)
            forms = ["per_class", "full", "trace", "diagonal"]
            np.savez(input_path, network=network, x=x, forms=forms, **flatten_dict(variables, sep="/"))
            subprocess.run([python, PEER_SCRIPT, input_path, output_path], check=True)
            with np.load(output_path) as archive:
                kernels |= {f"{network}/{form}": archive[form] for form in forms}
    np.savez(REFERENCE, **kernels)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
