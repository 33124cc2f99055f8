"""Stored golden values: reading, comparing and updating them."""

import json
from pathlib import Path

import numpy as np

VALUES_DIRECTORY = Path(__file__).with_name("values")
UPDATE_COMMAND = "python tests/golden/update.py"
#: The limit on |actual - expected| / max(1, |expected|).
TOLERANCE = 2e-5
SIGNIFICANT_DIGITS = 7


def read_entries(path):
    """By case key: its `versions` and `values`."""
    return json.loads(path.read_text()) if path.exists() else {}


def write_entries(path, entries):
    """Write one line per case, so that a diff shows which cases changed."""
    lines = [f'"{key}":{json.dumps(entries[key], separators=(",", ":"))}' for key in sorted(entries)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def round_values(values):
    return {
        name: [[float(f"{number:.{SIGNIFICANT_DIGITS}g}") for number in row] for row in rows]
        for name, rows in values.items()
    }


def measure_deviations(actual, expected):
    """By quantity, the largest deviation as `TOLERANCE` defines it. It is infinite for NaN or another shape."""
    deviations = {}
    for name in expected:
        if list(map(len, actual[name])) != list(map(len, expected[name])):
            deviations[name] = np.inf
            continue
        new, old = (np.concatenate([[], *values[name]]) for values in (actual, expected))
        deviation = np.max(np.abs(new - old) / np.maximum(1, np.abs(old)), initial=0)
        deviations[name] = np.inf if np.isnan(deviation) else float(deviation)
    return deviations


def find_mismatch(case, entry, versions, values):
    """The error message if `versions` and `values` do not match the stored `entry`, or else None."""
    if entry is None:
        return f"{case.key} has no golden values in {case.file_name}. Run `{UPDATE_COMMAND}`."
    if versions != entry["versions"]:
        remedy = f"Run `{UPDATE_COMMAND}`" if is_outdated(entry, versions) else "A version must not decrease"
        return f"{case.key} is stored for versions {entry['versions']}, but they are {versions}. {remedy}."
    deviations = measure_deviations(values, entry["values"])
    exceeded = [
        f"{name} by {deviation:.1e}" for name, deviation in deviations.items() if deviation > TOLERANCE
    ]
    if not exceeded:
        return None
    return (
        f"{case.key} deviates from {case.file_name} under unchanged versions {versions}: "
        f"{', '.join(exceeded)} (tolerance {TOLERANCE:g}). If the change is unintended, fix the code. "
        f"Otherwise raise the `version` of the method or task whose results changed, run `{UPDATE_COMMAND}`, "
        "and renew its tuned settings and published records."
    )


def is_outdated(entry, versions):
    """Whether a version is higher than in `entry`, and none is lower."""
    stored = entry["versions"]
    return versions != stored and all(versions[kind] >= stored[kind] for kind in stored)


def update_case(directory, case, versions, values):
    """Store `values` if the case is missing or outdated. Otherwise write nothing, and return any mismatch."""
    path = directory / case.file_name
    entries = read_entries(path)
    entry = entries.get(case.key)
    if entry and not is_outdated(entry, versions):
        return find_mismatch(case, entry, versions, values)
    write_entries(path, entries | {case.key: {"versions": versions, "values": round_values(values)}})
    print(f"wrote {case.key}")
    return None
