"""Store neural-tangents' kernels, with their layers and inputs, for the tests that run without it.

FSBENCH_PEER_PYTHON=.tox/neural-tangents/bin/python python peers/write_analytic_reference.py
"""

from pathlib import Path

import numpy as np
from analytic_cases import VALUE_CASES, serialize_cases
from exchange import call_peer

REFERENCE = Path(__file__).parents[1] / "tests" / "kernels" / "analytic" / "analytic_reference.npz"

if __name__ == "__main__":
    inputs = serialize_cases(list(VALUE_CASES.values()))
    np.savez_compressed(
        REFERENCE, names=list(VALUE_CASES), **inputs, **call_peer("analytic_peer.py", **inputs)
    )
