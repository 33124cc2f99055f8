"""Synthetic run records, built without training."""

import random

from fsbench.records.schema import CodeHashes, Device, RunIdentity, RunRecord, StorageCost, TuningSummary
from fsbench.records.storage import compute_digest

CPU = Device(
    platform="cpu", kind="Test CPU, 2 cores", float64=False, matmul_precision="default", xla_flags=""
)
LAPTOP = CPU.model_copy(update={"kind": "Laptop CPU, 8 cores"})
GPU = CPU.model_copy(update={"platform": "gpu", "kind": "Test GPU"})
CODE = CodeHashes(engine="e1", method="m1", task="t1")
EDITED_METHOD_CODE = CODE.model_copy(update={"method": "m2"})
TIMESTAMP = "2026-01-01T00:00:00.000+00:00"
LATER_TIMESTAMP = "2026-06-01T00:00:00.000+00:00"
#: Text with characters that are special in CSV, HTML, Markdown, LaTeX and terminals.
MARKUP_TEXT = (
    "=1+1 <img src=x onerror=alert(1)> *a* [b](c) | `d` $e^{$ \\input{f} %&#_~ \"'é λ 核 \x1b[2J\nend"
)


def make_run(method="none", seed=0, score=0.9, *, task="toy", settings=None, task_settings=None, **fields):
    """Return a record, diverged if `score` is None. `fields` replace its fields or those of its `protocol`."""
    protocol = {"changed": {}, "stages": 1, "multi_head": False, "metric": "accuracy", "caveat": ""}
    protocol |= {name: fields.pop(name) for name in list(protocol) if name in fields}
    identity = {
        "method": method,
        "method_version": 1,
        "task": task,
        "task_version": 1,
        "code": CODE,
        "seed": seed,
        "scored_on": "test",
        "settings": {
            "method": {"learning_rate": 0.001} | (settings or {}),
            "task": {"epochs": 10, "batch_size": 128} | (task_settings or {}) | protocol["changed"],
        },
        "data_checksum": "d" * 64,
        "libraries": {"python": "3.11.7", "fsbench": "0.1.0", "jax": "0.10.2", "flax": "0.12.8"},
        "device": CPU,
    }
    identity |= {name: fields.pop(name) for name in list(identity) if name in fields}
    result = {"status": "diverged", "metrics": {}, "error": "the loss is not finite"}
    if score is not None:
        metrics = {"accuracy": score, "nll": 1 - score, "calibration_error": 0.02, protocol["metric"]: score}
        metrics |= fields.pop("metrics", {})
        result = {"status": "ok", "metrics": metrics, "stored": StorageCost(examples=0, bytes=0)}
    defaults = {"key": compute_digest(RunIdentity(**identity)), "protocol": protocol, "needs_stage": False}
    defaults |= {"settings_source": "defaults", "tuning": None, "overridden": False, "shown": []}
    defaults |= {"citation": "", "plugin_files": [], "locations": {}}
    defaults |= {"seconds": 1.0, "cpu_seconds": 2.0, "batched": 1, "created": TIMESTAMP}
    # The schema accepts unknown fields, which would hide a misspelled keyword.
    assert fields.keys() <= RunRecord.model_fields.keys(), fields
    return RunRecord(**identity | defaults | result | fields)


def make_runs(method, scores, **fields):
    """Return a record for each of `scores`, with seeds from 0."""
    return [make_run(method, seed, score, **fields) for seed, score in enumerate(scores)]


def make_tuning_fields(history=((1.0, 0.9),), **fields):
    """Return the `make_run` keywords of a tuned run. `fields` replace those of its `TuningSummary`."""
    tuning = {"rule": "score", "seeds": [1000000], "on_edge": [], "validation": {"accuracy": 0.9}}
    tuning |= {"changed": {}, "trials": len(history), "history": history}
    return {"settings_source": "own tuning", "tuning": TuningSummary(**tuning | fields)}


def make_suite(task_count, seed_count):
    """Return runs of ten tuned methods. A third of the tasks are continual; the rest form families of six sizes."""
    rng = random.Random(0)
    methods = "none map dropout ntk function_l2 jacobian ewc si vcl fromp"
    records = []
    for task_index in range(task_count):
        family_index, size_index = divmod(task_index - task_count // 3, 6)
        size = (100, 300, 1000, 3000, 10000, 50000)[size_index]
        task_fields = {"task": f"images{family_index}_{size}", "task_settings": {"size": size}}
        if is_continual := family_index < 0:
            name = ("split_mnist", "permuted_mnist", f"stream{task_index}")[min(task_index, 2)]
            task_fields = {"task": name, "stages": 10}
        for index, method in enumerate(methods.split()):
            mean = 0.72 + 0.035 * size_index + 0.05 * rng.random() * bool(index)
            history = [(10 ** (index / 2 + x / 3 - 4), mean - 0.004 * (x - 5) ** 2) for x in range(12)]
            fields = task_fields | make_tuning_fields(history if index else [(None, mean)] * 12)
            fields["settings"] = {"strength": history[5][0], "context_size": 40} if index else {}
            for seed in range(seed_count):
                score = mean + rng.gauss(0, 0.006)
                fields["cpu_seconds"] = 10 * 1.3**index + rng.random()
                if is_continual:
                    fields |= _make_continual_fields(score, stage_count=10)
                    fields["stored"] = StorageCost(examples=200 * (index % 2), bytes=428_324 * index)
                records.append(make_run(method, seed, score, **fields))
    return records


def _make_continual_fields(score, stage_count):
    accuracies = [0.99 + (score - 0.99) * stage / (stage_count - 1) for stage in range(stage_count)]
    stage_summary = {"first_loss": score, "last_loss": score, "last_penalty": score}
    return {
        "accuracy_matrix": [[a] * (i + 1) + [None] * (stage_count - i - 1) for i, a in enumerate(accuracies)],
        "metrics": {"forgetting": 0.99 - score, "backward_transfer": score - 0.99},
        "training": {"steps": 1000, "stages": [stage_summary] * stage_count},
    }
