"""Parsing FASTA files and encoding their sequences."""

import bz2
import gzip
import lzma

import numpy as np
import pytest
from fsbench_tasks.fasta import PADDING_CODE, encode_sequences, parse_fasta, read_fasta
from fsbench_tasks.proteins import ScopAstral
from protein_helpers import (
    DOMAINS,
    format_fasta,
)

from fsbench import InputError

VALID_FASTA = ">d1 a.1.1.1\nMKVLEHW\n>d2 b.1.1.1\nPQRSDEF\n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_FASTA,
        VALID_FASTA.lower(),
        VALID_FASTA.replace("\n", "\r\n"),
        VALID_FASTA.replace("\n", "\r"),
        "\n" + VALID_FASTA.replace("\n", "\n \n"),
        VALID_FASTA.replace("V", "V\n").replace("R", "R\n\n"),
        VALID_FASTA.replace("V", "V ").replace("R", "R\t").replace("E", "E-").rstrip(),
        VALID_FASTA.replace("W", "W*"),
        VALID_FASTA.replace(">", "\ufeff>"),
        VALID_FASTA.replace(">", "  >"),
        "; a comment\n" + VALID_FASTA,
        VALID_FASTA.replace("d2", "d1"),
    ],
)
def test_fasta_formatting_variants_parse_identically(text):
    actual = [(header.split()[1], sequence) for header, sequence in parse_fasta(text.encode(), "f")]
    assert actual == [("a.1.1.1", "MKVLEHW"), ("b.1.1.1", "PQRSDEF")]


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_fasta_is_read_and_truncation_is_detected(tmp_path, suffix, module):
    path, compressed = tmp_path / f"f.fa{suffix}", module.compress(VALID_FASTA.encode())
    path.write_bytes(compressed)
    assert [protein.sequence for protein in read_fasta(path)] == ["MKVLEHW", "PQRSDEF"]
    path.write_bytes(compressed[:-9])
    with pytest.raises(InputError, match="cannot read"):
        read_fasta(path)


def test_encoding_preserves_positions_and_truncates_or_pads():
    short, long = parse_fasta(b">H\xe5ndstad\nAXbZUOJCy\n>long\n" + b"W" * 399 + b"DE", "f")
    codes = encode_sequences([short.sequence, long.sequence])
    assert codes.tolist() == [[0, *[PADDING_CODE] * 6, 1, 19, *[PADDING_CODE] * 391], [18] * 399 + [2]]
    one_hot = np.asarray(ScopAstral().prepare(codes))
    assert one_hot.shape == (2, 400, 20)
    assert np.argwhere(one_hot[0]).tolist() == [[0, 0], [7, 1], [8, 19]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("<html>Not found</html>\n" + VALID_FASTA, "not FASTA"),
        (VALID_FASTA + ">sp|P69905|HBA_HUMAN\nMVLSPADK\n", "'sp|P69905|HBA_HUMAN' has no SCOP class"),
        (VALID_FASTA + ">d3 a.1.1\nMVLSPADK\n", "'d3 a.1.1' has no SCOP class"),
        (VALID_FASTA + ">d3 a.1.1.1\n", "'d3 a.1.1.1' has no sequence"),
        (VALID_FASTA.replace("W\n", "W"), "contains '>'"),
        (">d1 a.1.1.1\nacgtnacgtt\n", "contains DNA"),
        (format_fasta(DOMAINS) + ">gene a.1.1.1\n" + "ACGU" * 20, "'gene a.1.1.1' is DNA"),
        (VALID_FASTA, "defines no problem: no family"),
        (format_fasta(DOMAINS[:21]), "negatives require at least 2 superfamilies"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_fasta_file_gives_a_one_line_error(fsbench, tmp_path, text, cause):
    (tmp_path / "f.fa").write_text(text)
    fsbench("run --method none --task scop_astral --set task.fasta=f.fa").assert_input_error(cause)
