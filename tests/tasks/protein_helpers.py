"""Synthetic SCOP data and helpers shared by the protein tests."""

import collections

import numpy as np
from fsbench_tasks import homology
from fsbench_tasks.fasta import RESIDUES
from fsbench_tasks.proteins import ScopAstral


def sample_sequence(rng, length=80):
    return "".join(rng.choice(list(RESIDUES), length))


def mutate_sequence(rng, sequence, rate=0.3):
    return "".join(rng.choice(list(RESIDUES)) if rng.random() < rate else letter for letter in sequence)


def format_fasta(records):
    return "".join(f">{header}\n{sequence}\n" for header, sequence in records)


def make_domains(sizes):
    """Return (header, sequence) records for families of the given sizes. Each superfamily has one ancestor."""
    rng = np.random.default_rng(0)
    ancestors = collections.defaultdict(lambda: sample_sequence(rng))
    return [
        (f"d1same_ {family} (A:) Protein", mutate_sequence(rng, ancestors[homology.get_superfamily(family)]))
        for family, size in sizes.items()
        for _ in range(size)
    ]


OTHER_FOLDS = {f"d.{fold}.1.{family}": 2 for fold in range(1, 9) for family in (1, 2)}


DOMAINS = make_domains(
    {"a.1.1.1": 10, "a.1.1.2": 11, "b.1.1.1": 12, "b.1.1.2": 10, "b.1.2.1": 3} | OTHER_FOLDS
)


def make_astral_task(directory, records=DOMAINS, **settings):
    """Write `records` to astral.fa in `directory`, and return a task that reads it."""
    (directory / "astral.fa").write_text(format_fasta(records))
    return ScopAstral(fasta=str(directory / "astral.fa"), **settings)


def get_sequences(*prefixes):
    """Return the sequences in `DOMAINS` whose SCOP classification starts with one of `prefixes`."""
    return {sequence for header, sequence in DOMAINS if header.split()[1].startswith(prefixes)}


def get_distinct_inputs(data, label=None):
    """Return the distinct inputs of `data` as bytes, optionally only those with `label`."""
    return {row.tobytes() for row, y in zip(*data, strict=True) if label in (None, y)}
