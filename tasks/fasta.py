"""Parsing protein sequences from FASTA, and encoding them as integer arrays."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsbench import InputError, import_extra

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
#: The code of padding and of any letter outside `RESIDUES`. Its one-hot vector is all zeros.
PADDING_CODE = len(RESIDUES)
MAX_LENGTH = 400

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_STANDARDIZATION_TABLE = str.maketrans("BJOUZ", "XXXXX", "- \t")
_ENCODING_TABLE = bytes.maketrans(f"{RESIDUES}X".encode(), bytes(range(PADDING_CODE + 1)))
_NUCLEOTIDES = b"ACGTUN"


class Protein(NamedTuple):
    header: str
    #: Upper-case letters from `RESIDUES`, and X for any other residue.
    sequence: str


def read_fasta(path: Path) -> list[Protein]:
    """Return the records of a FASTA file, uncompressed or compressed as .gz, .bz2 or .xz."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            content = file.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return parse_fasta(content, str(path))


def parse_fasta(content: bytes, source: str) -> list[Protein]:
    """Return all records, including those with duplicate ids. `source` identifies the input in error messages."""
    parse_records = import_extra("Bio.SeqIO.FastaIO", "proteins").SimpleFastaParser
    text = (line.decode("utf-8-sig", "replace").strip() for line in content.splitlines())
    lines = [line for line in text if line and line[0] not in ";#"]
    # Biopython would silently skip any text before the first header.
    if not lines or lines[0][0] != ">":
        cause = f"it starts with {lines[0][:20]!a}, expected '>'" if lines else "it is empty"
        raise InputError(
            f"{source} is not FASTA (UTF-8, uncompressed or with suffix .gz, .bz2 or .xz): {cause}"
        )
    records = [(header, letters.removesuffix("*")) for header, letters in parse_records(iter(lines))]
    for header, letters in records:
        if invalid_match := re.search(r"[^A-Za-z\t-]", letters):
            raise InputError(
                f"{source}: the sequence of {header[:40]!r} contains {invalid_match[0]!r}, expected residue letters"
            )
        if not standardize_residues(letters):
            raise InputError(f"{source}: {header[:40]!r} has no sequence")
        # A short sequence, or a repeat such as polyalanine, can consist of nucleotide letters by chance.
        if len(letters) >= 50 and _is_dna([letters], 1.0) and len(set(letters.upper())) >= 4:
            raise InputError(f"{source}: {header[:40]!r} is DNA or RNA, expected protein")
    if _is_dna((letters for _, letters in records), 0.9):
        raise InputError(f"{source} contains DNA or RNA, expected protein")
    return [Protein(header, standardize_residues(letters)) for header, letters in records]


def standardize_residues(letters: str) -> str:
    """Convert to upper case, remove gaps, and replace each ambiguous or rare residue with X."""
    return letters.upper().translate(_STANDARDIZATION_TABLE)


def get_sequence_key(sequence: str) -> str:
    """Return the part of `sequence` that the network receives. Sequences with equal keys are duplicates."""
    return sequence[:MAX_LENGTH].rstrip("X")


def encode_sequences(sequences: Sequence[str]) -> np.ndarray:
    """Return uint8 codes (n, `MAX_LENGTH`). Each sequence is truncated, or padded with `PADDING_CODE`, at its end."""
    padded = "".join(get_sequence_key(sequence).ljust(MAX_LENGTH, "X") for sequence in sequences)
    return np.frombuffer(padded.encode().translate(_ENCODING_TABLE), np.uint8).reshape(-1, MAX_LENGTH)


def _is_dna(sequences: Iterable[str], min_fraction: float) -> bool:
    """Return whether at least `min_fraction` of all letters are nucleotide codes."""
    letters = "".join(sequences).encode().upper()
    return len(letters.translate(None, _NUCLEOTIDES)) <= (1 - min_fraction) * len(letters)
