"""Run a method on a task, and print the seconds spent in each part as JSON.

    python benchmarks/breakdown.py cli|api METHOD TASK SEEDS [KEY=VALUE ...]

Parts nest, as compilation does in training. Each instant is attributed to the first of `PARTS` that covers it.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

PARTS = ["compilation", "import", "data", "training", "evaluation", "boundaries", "other"]
PLUGINS = Path(__file__).with_name("resized_tasks.py")

spans = []


@contextlib.contextmanager
def record_span(part):
    start_time = time.time()
    try:
        yield
    finally:
        spans.append((part, start_time, time.time()))


def instrument_function(owner, name, part):
    setattr(owner, name, record_span(part)(getattr(owner, name)))


def compute_seconds_by_part():
    events = sorted(
        (timestamp, change, part)
        for part, start, end in spans
        for timestamp, change in ((start, 1), (end, -1))
    )
    seconds, depth, previous_timestamp = dict.fromkeys(PARTS, 0.0), dict.fromkeys(PARTS, 0), events[0][0]
    for timestamp, change, part in events:
        seconds[next((name for name in PARTS if depth[name] > 0), "other")] += timestamp - previous_timestamp
        depth[part] += change
        previous_timestamp = timestamp
    return seconds


def run_instrumented(front_end, method, task, seeds, *overrides):
    with record_span("import"):
        import jax

        from fsbench.interface import stage
        from fsbench.plugins import registry
        from fsbench.training import evaluation, experiment
        from fsbench.workflows import session

        if front_end == "api":
            from fsbench import api
        else:
            from fsbench import cli

    def record_compilation(event, start, end, **_):
        # Tracing, lowering, and compiling or loading from the persistent cache.
        if event.startswith("/jax/core/compile/"):
            spans.append(("compilation", start, end))

    jax.monitoring.register_event_time_span_listener(record_compilation)
    instrument_function(registry.Registry, "load", "import")
    instrument_function(session.BenchmarkSession, "load_data", "data")
    instrument_function(experiment, "get_stage_data", "data")
    instrument_function(evaluation, "get_stage_data", "data")
    instrument_function(stage.Stage, "fit", "training")
    instrument_function(experiment, "evaluate_stages", "evaluation")
    # The remainder of a run: `start`, `end_stage`, and a `learn` without steps, as in kernel regression.
    instrument_function(experiment, "_run_problem", "boundaries")

    if front_end == "api":
        settings = dict(text.split("=", 1) for text in overrides)
        runs = api.run(method, task, seeds=int(seeds), settings=settings, plugins=PLUGINS)
        assert "failed" not in set(runs["status"]), runs["error"]
    else:
        options = [f"--method={method}", f"--task={task}", f"--seeds={seeds}", f"--plugin={PLUGINS}"]
        assert not cli.app(["run", *options, *(f"--set={text}" for text in overrides)], standalone_mode=False)


if __name__ == "__main__":
    with record_span("other"):
        run_instrumented(*sys.argv[1:])
    print(json.dumps(compute_seconds_by_part()))
