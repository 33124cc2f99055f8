"""Adding training positives with PSI-BLAST."""

import shutil
import subprocess

import numpy as np
import pytest
from fsbench_tasks import homology, psiblast
from protein_helpers import (
    DOMAINS,
    format_fasta,
    get_distinct_inputs,
    get_sequences,
    make_astral_task,
    mutate_sequence,
    sample_sequence,
)

from fsbench import InputError

requires_blast = pytest.mark.skipif(not shutil.which("psiblast"), reason="needs psiblast (ncbi-blast+)")


def make_database(directory, sequences):
    path = directory / "my databases" / "db"
    path.parent.mkdir(exist_ok=True)
    text = format_fasta((f"s{index}", sequence) for index, sequence in enumerate(sequences))
    command = ["makeblastdb", "-dbtype", "prot", "-title", "test", "-out", "db"]
    subprocess.run(command, input=text, text=True, cwd=path.parent, check=True, capture_output=True)
    return str(path)


@pytest.fixture
def psiblast_queries(monkeypatch):
    """Records the queries that miss the cache and run psiblast."""
    queries, search = [], psiblast.Database._run_psiblast
    monkeypatch.setenv("BLAST_USAGE_REPORT", "false")
    monkeypatch.setattr(
        psiblast.Database, "_run_psiblast", lambda self, q: queries.append(q) or search(self, q)
    )
    return queries


@requires_blast
def test_psiblast_adds_homologs_but_no_test_sequence_and_is_cached(tmp_path, psiblast_queries):
    rng = np.random.default_rng(2)
    ancestor = sample_sequence(rng)
    query, test, embedded, *homologs = (mutate_sequence(rng, ancestor, 0.2) for _ in range(7))
    unrelated = [sample_sequence(rng) for _ in range(20)]
    whole_protein = unrelated[0] + embedded + unrelated[1]
    name = make_database(tmp_path, [query, test, whole_protein, *homologs, homologs[0], *unrelated])
    problem = homology.Problem([test, embedded], unrelated[2:4], [query], unrelated[4:6])
    database = psiblast.Database(name)
    assert len(database.search(query)) == 8

    first, *added = psiblast.add_positives(problem, database, 100).training_positives
    assert first == query
    homolog_indices = [next(i for i, homolog in enumerate(homologs) if hit in homolog) for hit in added]
    assert sorted(homolog_indices) == [0, 1, 2, 3]
    assert psiblast.add_positives(problem, psiblast.Database(name), 3).training_positives == [
        query,
        *added[:2],
    ]
    assert psiblast_queries == [query]

    make_database(tmp_path, unrelated)
    assert psiblast.add_positives(problem, psiblast.Database(name), 100) == problem
    assert psiblast_queries == [query, query]


@requires_blast
@pytest.mark.slow
def test_psiblast_top_up_is_recorded_as_a_protocol_change(fsbench, tmp_path, psiblast_queries):
    rng, records = np.random.default_rng(3), DOMAINS[21:43] + DOMAINS[46:]
    # Moving one domain out of the second family leaves a single problem, which limits the number of searches.
    records[12] = ("d b.1.1.3", records[12][1])
    name = make_database(
        tmp_path, [mutate_sequence(rng, records[13][1]) for _ in range(120)] + [*get_sequences("b.1.1.1")]
    )
    task = make_astral_task(tmp_path, records, database=name)
    ((train, test),) = task.problems(final=True).values()
    assert len(get_distinct_inputs(train, 1)) == 100 and get_distinct_inputs(train).isdisjoint(
        get_distinct_inputs(test)
    )
    run = "run --method none --task scop_astral --set task.fasta=astral.fa --set task.epochs=8 --seeds 1"
    (record,) = fsbench(f"{run} --json --set", f"task.database={name}").json
    assert record["protocol"]["changed"] == {"epochs": 8, "top_up": "psiblast"}
    assert "topped up by PSI-BLAST" in record["protocol"]["caveat"] and len(psiblast_queries) == 10


@requires_blast
def test_error_names_an_invalid_database(tmp_path):
    with pytest.raises(InputError, match=r"astral\.fa is not a BLAST protein database.*makeblastdb"):
        make_astral_task(tmp_path, database=str(tmp_path / "astral.fa")).problems(final=True)


def test_error_names_a_missing_blast_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"install NCBI BLAST\+"):
        make_astral_task(tmp_path, database="db").problems(final=True)
