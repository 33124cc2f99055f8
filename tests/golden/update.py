"""Write the golden values of cases that are missing, or whose method or task has a higher `version`.

Values that changed under unchanged versions are not overwritten: they are reported, with exit code 1.
"""

import argparse
import os
import sys

from golden_values import VALUES_DIRECTORY, update_case


def update_values(directory, key_filter):
    """Update the cases whose key contains `key_filter`, and return the exit code."""
    from golden_cases import get_versions, list_cases, run_case

    cases = [case for case in list_cases() if key_filter in case.key]
    if not cases:
        print(f"no case key contains {key_filter!r}", file=sys.stderr)
        return 2
    exit_code = 0
    for case in cases:
        if mismatch := update_case(directory, case, get_versions(case), run_case(case)):
            print(f"refused: {mismatch}", file=sys.stderr)
            exit_code = 1
    return exit_code


if __name__ == "__main__":
    # As in tests/conftest.py. JAX reads it on import.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("key_filter", nargs="?", default="", help="only cases whose key contains this text")
    sys.exit(update_values(VALUES_DIRECTORY, parser.parse_args().key_filter))
