import pytest
from report.synthetic import LAPTOP, MARKUP_TEXT, make_runs, make_tuning_fields


@pytest.fixture(scope="session")
def site_records():
    """Records that cover diverged runs, a second device, a task family, a collection and markup in names."""
    continual = {"task": "split_mnist", "stages": 2, "accuracy_matrix": [[1.0, None], [0.8, 0.9]]}
    tuned = continual | make_tuning_fields([(None, 0.9)])
    records = make_runs("none", [0.80, 0.81, 0.82], **tuned)
    records += make_runs(
        "ntk",
        [0.89, 0.91, 0.93],
        cpu_seconds=24,
        settings={"strength": 3.0},
        **continual,
        **make_tuning_fields(),
    )
    records += make_runs("ewc", [0.7, 0.71, 0.73], cpu_seconds=6, **tuned)
    records += make_runs("vcl", [0.99, None, 0.98], cpu_seconds=8, **tuned)
    records += make_runs("mine", [0.85, 0.84], device=LAPTOP, **continual)
    for size in (10, 100):
        records += make_runs("none", [0.5, 0.6], task=f"d_{size}", task_settings={"size": size})
    collection = {"task": "scop_astral", "metric": "auroc50", "problems": {"a.1": 0.25, "b.2": 0.75}}
    warning_fields = {
        "caveat": "Stand-in data.",
        "locations": {"fasta": "astral.fa"},
        "changed": {"epochs": 3},
    }
    records += make_runs("ntk", [0.5, 0.6], **collection, **warning_fields)
    markup_fields = {
        "task": f"../{MARKUP_TEXT}",
        "caveat": MARKUP_TEXT,
        "citation": MARKUP_TEXT,
        "plugin_files": [MARKUP_TEXT],
    }
    records += make_runs(
        MARKUP_TEXT, [0.5, None], settings={MARKUP_TEXT: MARKUP_TEXT}, error=MARKUP_TEXT, **markup_fields
    )
    return records + make_runs("[first]", [0.4], **markup_fields) + make_runs("*star", [0.3], **markup_fields)


@pytest.fixture(scope="session")
def site(site_records, tmp_path_factory):
    from fsbench.report.site import write_leaderboard

    output_directory = tmp_path_factory.mktemp("leaderboard") / "site"
    write_leaderboard(site_records, output_directory)
    return output_directory
