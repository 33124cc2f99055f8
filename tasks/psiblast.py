"""Finding additional training positives with NCBI's PSI-BLAST (Altschul et al. 1997)."""

import contextlib
import hashlib
import itertools
import os
import subprocess
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from fsbench import InputError

from .fasta import get_sequence_key, standardize_residues
from .homology import Problem

#: A hit that shares this many consecutive residues with a sequence counts as that sequence or a fragment of it.
KMER_LENGTH = 20

_PSIBLAST_OPTIONS = ("-num_iterations", "3", "-evalue", "0.001", "-outfmt", "6 sseqid evalue sseq")


class Database:
    """A protein database created by `makeblastdb`. `name` is its path, or a name that BLAST resolves via BLASTDB."""

    def __init__(self, name: str) -> None:
        # BLAST splits an unquoted database name at spaces.
        self._database_arguments = ("-db", f'"{Path(name).expanduser()}"')
        try:
            summary = _run_command("blastdbcmd", *self._database_arguments, "-dbtype", "prot", "-info")
        except subprocess.CalledProcessError as error:
            raise InputError(
                f"task.database={name} is not a BLAST protein database. "
                "Create one with: makeblastdb -dbtype prot -in FASTA"
            ) from error
        volumes = (Path(line.strip()) for line in summary.partition("Volumes:")[2].strip().splitlines())
        # Use modification times: hashing a multi-gigabyte database would take longer than the cache saves.
        modification_times = [Path(f"{volume}.psq").stat().st_mtime_ns for volume in volumes]
        version = _run_command("psiblast", "-version")
        self._fingerprint = [summary, modification_times, version, _PSIBLAST_OPTIONS]

    def search(self, query: str) -> list[str]:
        """Return the aligned region of each hit for `query`, by increasing E-value. Results are cached on disk."""
        key = hashlib.sha256(repr([self._fingerprint, query]).encode()).hexdigest()
        path = platformdirs.user_cache_path("fsbench") / "psiblast" / f"{key}.txt"
        if not path.is_file():
            _write_atomically(path, "\n".join(self._run_psiblast(query)))
        return path.read_text().split()

    def _run_psiblast(self, query: str) -> Iterable[str]:
        # A Slurm job may use only some of its node's cores.
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        core_count = min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", core_count)))
        arguments = (*self._database_arguments, *_PSIBLAST_OPTIONS, "-num_threads", str(core_count))
        try:
            table = _run_command("psiblast", *arguments, stdin_text=f">query\n{query}\n")
        except subprocess.CalledProcessError as error:
            raise InputError(f"psiblast failed: {' '.join(error.stderr.split()) or error}") from error
        # The output repeats each hit in every iteration, and has convergence messages between its rows.
        rows = [line.split("\t") for line in table.splitlines() if "\t" in line]
        best_alignments: dict[str, str] = {}
        for subject, _, aligned in sorted(rows, key=lambda row: (float(row[1]), row[2])):
            best_alignments.setdefault(subject, standardize_residues(aligned.replace("*", "X")))
        return best_alignments.values()


def add_positives(problem: Problem, database: Database, count: int) -> Problem:
    """Return `problem` with up to `count` training positives. The positives add their best hits round-robin.

    A hit is only the aligned region of a database entry, so an equality test would miss test sequences. A hit is
    dropped if it shares a k-mer of `KMER_LENGTH` with a test sequence or a negative, or is a substring of a positive.
    """
    positives = list(problem.training_positives)
    if len(positives) >= count:
        return problem
    hits_by_rank = itertools.zip_longest(*map(database.search, positives), fillvalue="")
    hits = [hit for hit in itertools.chain(*hits_by_rank) if len(get_sequence_key(hit)) >= KMER_LENGTH]
    excluded_sequences = problem.test_positives + problem.test_negatives + problem.training_negatives
    excluded_kmers = {kmer for sequence in excluded_sequences for kmer in _iterate_kmers(sequence)}
    for hit in hits:
        key = get_sequence_key(hit)
        if excluded_kmers.isdisjoint(_iterate_kmers(hit)) and not any(key in known for known in positives):
            positives.append(hit)
            if len(positives) == count:
                break
    return problem._replace(training_positives=positives)


def _iterate_kmers(sequence: str) -> Iterator[str]:
    return (sequence[start : start + KMER_LENGTH] for start in range(len(sequence) - KMER_LENGTH + 1))


def _run_command(*command: str, stdin_text: str = "") -> str:
    # Disable BLAST's usage reports, which it sends to NCBI over the network.
    environment = os.environ | {"BLAST_USAGE_REPORT": "false"}
    try:
        return subprocess.run(
            command, input=stdin_text, env=environment, capture_output=True, errors="replace", check=True
        ).stdout
    except FileNotFoundError as error:
        raise InputError(
            f"task.database requires {command[0]} on PATH: install NCBI BLAST+ (ncbi-blast+)"
        ) from error


def _write_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, so that a concurrent command never reads a partial file."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(text)
        temporary_path.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise InputError(f"cannot cache PSI-BLAST's results in {path}: {error.strerror}") from error
