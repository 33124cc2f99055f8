"""Upgrades of stored JSON from each released format to the next. Files are migrated in memory, on reading."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

from .schema import UNKNOWN_INPUTS

Document = dict[str, Any]

# Format 1 does not say which plugins were built in. These were.
_FORMAT_1_BUILTINS = {
    "method": "none|map|dropout|function_l2|ntk|kernel_ntk|ewc|si|vcl"
    "|fromp|frcl|replay|sfsvi|jacobian|grad_l2|adversarial",
    "task": r"(split_|permuted_)?digits|(split|permuted)_mnist|split_mnist_single_head|split_fashion|mnist_\d+"
    r"|cifar10_\d+(_aug)?|mixer_cifar100?|tfds(:.*)?|scop(_astral(_reduced)?)?",
}
#: The settings that methods have gained since format 1, with the values under which they behave as they did.
_FORMAT_1_IMPLIED_SETTINGS: dict[str, Document] = {
    "ntk": {"absolute_ridge": 0.0},
    "dropout": {"layers": "all"},
    "kernel_ntk": {"bias_variance": 0.01},
}
#: The MLP's width, which was not a setting in format 1.
_FORMAT_1_WIDTHS = dict.fromkeys(("digits", "split_digits", "permuted_digits", "permuted_mnist"), 100)
_FORMAT_1_WIDTHS |= dict.fromkeys(("split_mnist", "split_mnist_single_head", "split_fashion"), 256)


def _get_implied_settings(document: Document) -> Document:
    return _FORMAT_1_IMPLIED_SETTINGS.get(str(document.get("method")), {})


def _complete_tuning(tuning: Document) -> Document:
    """Complete a search without `selections`. It stored one, but its trials determine the one by NLL too."""
    implied = _get_implied_settings(tuning)
    best = min(
        (trial for trial in tuning["trials"] if trial["status"] == "ok"), key=lambda trial: trial["nll"]
    )
    positions = {
        name: math.log(max(best["settings"][name] / axis["low"], 1)) / math.log(axis["high"] / axis["low"])
        for name, axis in tuning["space"].items()
        if "low" in axis
    }
    by_nll = {
        "winner": best["settings"] | tuning["pinned"] | implied,
        "validation": {name: best[name] for name in tuning["validation"]},
        "on_edge": [name for name, position in positions.items() if not 0.05 < position < 0.95],
    }
    stored = {name: tuning[name] for name in by_nll} | {"winner": tuning["winner"] | implied}
    selections = {"nll": by_nll, tuning["rule"]: stored}
    return (
        tuning
        | stored
        | {"selections": selections, "final_space": tuning["space"], "trial_budget": len(tuning["trials"])}
    )


def _migrate_format_1(document: Document) -> Document:
    if isinstance(settings := document.get("settings"), dict) and isinstance(settings.get("method"), dict):
        settings = settings | {"method": settings["method"] | _get_implied_settings(document)}
        if isinstance(settings.get("task"), dict) and (
            width := _FORMAT_1_WIDTHS.get(str(document.get("task")))
        ):
            settings["task"] = settings["task"] | {"width": width}
        document = document | {"settings": settings}
    if isinstance(source := document.get("settings_source"), str):
        document = document | {"overridden": source.endswith(", then set")}
    for kind, pattern in _FORMAT_1_BUILTINS.items():
        if isinstance(code := document.get("code"), dict) and not re.fullmatch(
            pattern, str(document.get(kind))
        ):
            document = document | {"code": code | {f"{kind}_inputs": UNKNOWN_INPUTS}}
    return document


#: By the format that each reads. A migration passes malformed fields on, for the schema to report.
_MIGRATIONS: dict[int, Callable[[Document], Document]] = {1: _migrate_format_1}


def migrate_document(document: Document) -> Document:
    """Return the run record or tuning record `document` in the current format."""
    while migrate := _MIGRATIONS.get(document["format"]):
        document = migrate(document) | {"format": document["format"] + 1}
    if "winner" in document and "selections" not in document:
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
            return _complete_tuning(document)
    return document
