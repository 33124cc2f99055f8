"""Remote homology problems from SCOP: each problem's training and test sequences, and the tuning/final split.

A SCOP classification such as a.1.1.2 has the form class.fold.superfamily.family. A problem is named after the
family that it holds out for testing; the label is whether a sequence belongs to that family's superfamily.
"""

import hashlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fsbench import InputError

from .fasta import Protein, get_sequence_key, parse_fasta

#: The minimum number of domains in a held-out family, and also in the rest of its superfamily.
MIN_DOMAIN_COUNT = 10

_CLASSIFICATION_PATTERN = re.compile(r"(?<![\w.])[a-l](?:\.\d+){3}(?![\w.])")
#: Classes h to l (peptides, designed proteins, artifacts etc.) are not classified by evolutionary relationship.
_EVOLUTIONARY_CLASSES = "abcdefg"
_FILE_PREFIXES = ("pos-test", "neg-test", "pos-train", "neg-train")
_FILE_NAME_PATTERN = re.compile(rf"(?:{'|'.join(_FILE_PREFIXES)})\.([a-z](?:\.\d+)+)\.fasta")

#: Sequences by family name, in SCOP order.
Families = Mapping[str, Sequence[str]]


class Problem(NamedTuple):
    test_positives: list[str]
    test_negatives: list[str]
    training_positives: list[str]
    training_negatives: list[str]


def get_superfamily(name: str) -> str:
    return ".".join(name.split(".")[:3])


def select_half(names: Sequence[str], final: bool) -> list[str]:
    """Return the second half of `names` if `final`, else the first (tuning) half, split between two superfamilies.

    Within one superfamily, a problem's training positives are the other problems' test positives. If all problems
    share a superfamily they therefore cannot be split: all are in the final half, and the tuning half is an error.
    """
    boundaries = [
        i for i in range(1, len(names)) if get_superfamily(names[i - 1]) != get_superfamily(names[i])
    ]
    split_index = min(boundaries, key=lambda i: abs(2 * i - len(names)), default=0)
    if not final and not split_index:
        raise InputError(
            f"tuning requires problems in at least two superfamilies, but all are in {get_superfamily(names[0])}"
        )
    return list(names[split_index:] if final else names[:split_index])


def select_evenly_spaced(names: Sequence[str], count: int) -> list[str]:
    """Return at most `count` of `names`: the first problem of each of several evenly spaced superfamilies."""
    first_problems = [next(group) for _, group in itertools.groupby(names, get_superfamily)]
    count = min(count, len(first_problems))
    return [first_problems[i * len(first_problems) // count] for i in range(count)]


def group_by_family(proteins: Iterable[Protein], source: str) -> Families:
    """Return the distinct sequences of each family. The result does not depend on record order or ids."""
    records_by_key: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for header, sequence in proteins:
        if not (match := _CLASSIFICATION_PATTERN.search(header.lower())):
            raise InputError(f"{source}: the header {header[:60]!r} has no SCOP class such as a.1.1.2")
        if match[0][0] in _EVOLUTIONARY_CLASSES:
            records_by_key[get_sequence_key(sequence)].append((match[0], sequence))
    families = defaultdict(list)
    for _, duplicates in sorted(records_by_key.items()):
        family, sequence = min(duplicates)
        # Drop a sequence that is listed under two families, since its label is ambiguous.
        if all(other == family for other, _ in duplicates):
            families[family].append(sequence)
    return {name: families[name] for name in sorted(families, key=_get_sort_key)}


def find_held_out_families(families: Families, source: str) -> list[str]:
    """Return the families that are large enough to define a problem. `source` names the file in errors."""
    names = [
        name
        for name, members in families.items()
        if _is_assigned(name)
        and len(members) >= MIN_DOMAIN_COUNT
        and len(_get_related_sequences(families, name)) >= MIN_DOMAIN_COUNT
    ]
    if not names:
        raise InputError(
            f"{source} defines no problem: no family of classes a to g has {MIN_DOMAIN_COUNT} distinct sequences, "
            f"with {MIN_DOMAIN_COUNT} more in the rest of its superfamily"
        )
    return names


def build_problem(families: Families, name: str, excluded_families: Iterable[str] = ()) -> Problem:
    """Build the problem that tests on the family `name`, omitting the superfamilies of `excluded_families`.

    Each superfamily of another fold is assigned entirely to training or test, whichever has fewer negatives so far.
    """
    excluded_superfamilies = set(map(get_superfamily, excluded_families))
    negatives: dict[str, list[str]] = defaultdict(list)
    for other, members in families.items():
        is_other_fold = _get_sort_key(other)[:2] != _get_sort_key(name)[:2]
        if is_other_fold and get_superfamily(other) not in excluded_superfamilies:
            negatives[get_superfamily(other)] += members
    if len(negatives) < 2:
        raise InputError(
            f"cannot build the problem {name}: its negatives require at least 2 superfamilies of other folds"
            f"{' outside the reported half' * bool(excluded_superfamilies)}, but the file has {len(negatives)}"
        )
    test: list[str] = []
    training: list[str] = []
    # Sorting by hash gives a pseudo-random order that is the same in every Python and NumPy version.
    for group in sorted(negatives, key=lambda group: hashlib.sha256(f"{name} {group}".encode()).digest()):
        min(test, training, key=len).extend(negatives[group])
    return Problem(list(families[name]), test, _get_related_sequences(families, name), training)


def list_published_problems(file_names: Iterable[str], source: str) -> list[str]:
    """Return the problem names in file names such as pos-train.a.1.1.2.fasta. Other files are ignored."""
    file_names = set(file_names)
    names = sorted(
        {match[1] for file in file_names if (match := _FILE_NAME_PATTERN.fullmatch(file))}, key=_get_sort_key
    )
    if not names:
        raise InputError(f"{source} defines no problem: it has no file named like pos-train.a.1.1.2.fasta")
    if missing := [file for name in names for file in _get_file_names(name) if file not in file_names]:
        raise InputError(f"{source} is missing {missing[0]}")
    return names


def parse_published_problem(files: Mapping[str, bytes], name: str) -> Problem:
    """Parse one problem of Håndstad et al. Labels come from file names: added positives have no SCOP class.

    A duplicate sequence is kept only in the first field of `Problem` that contains it, so test sets are
    complete and training sets contain no test sequence.
    """
    seen_keys: set[str] = set()
    parts = []
    for file in _get_file_names(name):
        distinct = {
            get_sequence_key(protein.sequence): protein.sequence for protein in parse_fasta(files[file], file)
        }
        # Interned, because every problem repeats nearly the same negatives.
        parts.append([sys.intern(sequence) for key, sequence in distinct.items() if key not in seen_keys])
        if not parts[-1]:
            raise InputError(f"every sequence in {file} is also in another file of {name}")
        seen_keys.update(distinct)
    return Problem(*parts)


def _get_file_names(name: str) -> list[str]:
    return [f"{prefix}.{name}.fasta" for prefix in _FILE_PREFIXES]


def _get_sort_key(name: str) -> tuple[int, ...]:
    return (ord(name[0]), *map(int, name.split(".")[1:]))


def _is_assigned(name: str) -> bool:
    """Return False for SCOPe's family 0: automated matches, any of which may belong to the held-out family."""
    return not name.endswith(".0")


def _get_related_sequences(families: Families, name: str) -> list[str]:
    """Return the sequences of the other assigned families in the superfamily of `name`."""
    prefix = f"{get_superfamily(name)}."
    others = (other for other in families if other.startswith(prefix) and other != name)
    return [sequence for other in others if _is_assigned(other) for sequence in families[other]]
