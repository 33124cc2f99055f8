"""Building homology problems from an ASTRAL file or from the published SCOP benchmark."""

import io
import shutil
import tarfile

import numpy as np
import pytest
from fsbench_tasks import homology
from fsbench_tasks.fasta import RESIDUES, encode_sequences
from fsbench_tasks.proteins import ReducedScopAstral, Scop, ScopAstral
from protein_helpers import (
    DOMAINS,
    format_fasta,
    get_distinct_inputs,
    get_sequences,
    make_astral_task,
    make_domains,
    sample_sequence,
)

from fsbench import InputError
from fsbench.interface.data_files import get_data_directory
from fsbench.training.splits import load_final_split, load_tuning_split


def require_scop_file(name):
    """Return the path of a real SCOP data file, or skip the test if it is missing."""
    if not (path := get_data_directory() / "scop" / name).is_file():
        pytest.skip(f"needs scop/{name} in FSBENCH_DATA")
    return path


def test_a_problem_holds_out_one_family_and_splits_other_folds_by_superfamily(tmp_path):
    problems = make_astral_task(tmp_path).load_sequences(final=True)
    assert list(problems) == ["b.1.1.1", "b.1.1.2"]
    problem = problems["b.1.1.1"]
    assert set(problem.test_positives) == get_sequences("b.1.1.1")
    assert set(problem.training_positives) == get_sequences("b.1.1.2")
    assert sorted(problem.test_negatives + problem.training_negatives) == sorted(get_sequences("a", "d"))
    for group in ["a.1.1", *(f"d.{fold}.1" for fold in range(1, 9))]:
        assert any(
            get_sequences(group) <= set(part) for part in (problem.test_negatives, problem.training_negatives)
        )


def test_tuning_problems_exclude_reported_superfamilies(tmp_path):
    problems = make_astral_task(tmp_path).load_sequences(final=False)
    assert list(problems) == ["a.1.1.1", "a.1.1.2"]
    sequences = {sequence for problem in problems.values() for part in problem for sequence in part}
    assert sequences == get_sequences("a", "d", "b.1.2")


def test_halves_are_split_between_superfamilies():
    names = ["a.1.1.1", "a.1.2.1", "a.1.2.2", "a.1.2.3", "a.1.20.1", "b.1.1.1"]
    assert (homology.select_half(names, final=False), homology.select_half(names, final=True)) == (
        names[:4],
        names[4:],
    )
    assert homology.select_evenly_spaced(names, 2) == ["a.1.1.1", "a.1.20.1"]
    assert homology.select_half(names[1:4], final=True) == names[1:4]
    with pytest.raises(InputError, match="two superfamilies"):
        homology.select_half(names[1:4], final=False)


def test_checksum_ignores_record_order_ids_and_duplicates(tmp_path):
    expected = load_final_split(make_astral_task(tmp_path)).checksum
    copies = [(header.replace("d1same_", "g2copy.1"), sequence.lower()) for header, sequence in DOMAINS[::3]]
    assert load_final_split(make_astral_task(tmp_path, copies + DOMAINS[::-1])).checksum == expected
    assert load_final_split(make_astral_task(tmp_path, DOMAINS[:-1])).checksum != expected


def test_sequences_with_ambiguous_or_unassigned_family_are_not_positives(tmp_path):
    long = sample_sequence(np.random.default_rng(1), 400)
    extra = [("x b.1.1.1", long + "MK"), ("y b.1.1.2", long + "WW"), ("z l.1.1.1", "HHHHHH")]
    problems = make_astral_task(
        tmp_path, DOMAINS + extra + make_domains({"c.1.1.1": 1, "b.1.1.0": 12})[1:]
    ).load_sequences(True)
    assert problems == make_astral_task(tmp_path).load_sequences(True)


def test_real_domains_give_83_problems_with_disjoint_training_and_test_sets():
    task = ScopAstral(fasta=str(require_scop_file("astral95_7329.fa.gz")))
    tuning, final = task.problems(final=False), task.problems(final=True)
    assert (len(tuning), len(final)) == (39, 44)
    assert [data.y.sum() for data in tuning["a.1.1.2"]] == [24, 61]
    for train, test in (tuning | final).values():
        assert len(get_distinct_inputs(train) | get_distinct_inputs(test)) == len(train.y) + len(test.y)
        assert (test.y == 0).sum() > 2000
    tuning_inputs = set().union(
        *(get_distinct_inputs(data) for problem in tuning.values() for data in problem)
    )
    assert all(
        tuning_inputs.isdisjoint(get_distinct_inputs(data, 1))
        for problem in final.values()
        for data in problem
    )
    reduced = ReducedScopAstral(fasta=task.fasta)
    for name, (_, test) in reduced.problems(final=True).items():
        assert np.array_equal(test.x, final[name][1].x)
    assert len(load_tuning_split(reduced).problems) == 10 and reduced.caveat.startswith("Reduced protocol")


def write_benchmark(directory, monkeypatch, files, as_archive):
    monkeypatch.setenv("FSBENCH_DATA", str(directory))
    (directory / "scop").mkdir()
    path = directory / "scop" / "SCOP167-superfamily.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"SCOP167-superfamily/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    if not as_archive:
        shutil.unpack_archive(path, path.parent, filter="data")
        path.unlink()


def make_benchmark_files(name):
    parts = {
        "pos-test": ["MKW", "MKY"],
        "neg-test": ["DDE", "DEE", "EEE"],
        "pos-train": ["MRW", "mkw", "MRW", "MRY"],
        "neg-train": ["PPQ", "DEE"],
    }
    return {
        f"{p}.{name}.fasta": format_fasta(("same z.9", s) for s in sequences)
        for p, sequences in parts.items()
    }


@pytest.mark.parametrize("as_archive", [True, False])
def test_the_benchmark_is_labelled_by_file_name_and_trains_on_no_test_sequence(
    tmp_path, monkeypatch, as_archive
):
    files = make_benchmark_files("a.10.1.1") | make_benchmark_files("a.2.1.1") | {"pos--train.fasta": ""}
    write_benchmark(tmp_path, monkeypatch, files, as_archive)
    task = Scop()
    assert list(task.problems(final=False)) == ["a.2.1.1"]
    ((train, test),) = task.problems(final=True).values()
    assert np.array_equal(train.x, encode_sequences(["MRW", "MRY", "PPQ"])) and train.y.tolist() == [1, 1, 0]
    assert np.array_equal(test.x, encode_sequences(["MKW", "MKY", "DDE", "DEE", "EEE"]))
    assert test.y.tolist() == [1, 1, 0, 0, 0]
    assert "hold 2 problems of its 102" in task.caveat


def test_an_incomplete_benchmark_is_rejected(tmp_path, monkeypatch):
    files = make_benchmark_files("a.1.1.1")
    del files["neg-test.a.1.1.1.fasta"]
    write_benchmark(tmp_path, monkeypatch, files, as_archive=True)
    with pytest.raises(InputError, match=r"is missing neg-test\.a\.1\.1\.1\.fasta"):
        Scop().problems(final=True)


def test_real_files_in_the_benchmark_format_are_parsed(tmp_path, monkeypatch):
    with tarfile.open(require_scop_file("scop167_fold_c.1.1_test_only.tar.xz")) as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    write_benchmark(tmp_path, monkeypatch, make_benchmark_files("c.1.1") | files, as_archive=True)
    _, test = Scop().problems(final=True)["c.1.1"]
    counts = [files[f"{side}-test.c.1.1.fasta"].count(">") for side in ("neg", "pos")]
    assert np.bincount(test.y).tolist() == counts
    assert "".join(RESIDUES[code] for code in test.x[counts[1], :10]) == "QEKEAIERLK"


def test_real_benchmark_splits_into_48_tuning_and_54_reported_problems():
    names = require_scop_file("scop167_superfamily_task_ids.txt").read_text().split()
    names = homology.list_published_problems(
        [file for name in names for file in make_benchmark_files(name)], "f"
    )
    tuning, final = homology.select_half(names, final=False), homology.select_half(names, final=True)
    assert (len(tuning), tuning[-1], final[0], len(final)) == (48, "c.1.10.1", "c.2.1.1", 54)
