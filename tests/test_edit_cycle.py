"""After any sequence of edits and commands, the tables are those of a directory that saw only the current code."""

import csv
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fsbench as api
from fsbench.records import read_runs
from fsbench.report.csv_export import render_csv
from fsbench.report.summary import summarize_protocols
from fsbench.training import checkpoints, trainer

PLUGIN = '''"""Revision {revision}."""
import os
from dataclasses import dataclass
import flax.linen as nn, jax, numpy as np
import cycle_helper
from fsbench import Data, LogRange, Method, Task, setting

x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)

class Sign(Task):
    classes, stages, learning_rate, memory_size = 2, 2, 0.01, 1
    def network(self):
        return nn.Sequential([nn.Dense({code.width}), nn.tanh, nn.Dense(2)])
    def training_data(self):
        return Data(x[:100], (x[:100, 0] > 0).astype(int))
    def test_data(self):
        return Data(x[100:], (x[100:, 0] > 0).astype(int))

@dataclass(frozen=True)
class Mine(Method):
    strength: float = setting(0.1, search=LogRange(1e-3, 1))  # Revision {revision}.
    def penalty(self, step):
        scale = {code.constant} * cycle_helper.SCALE * int(os.environ["CYCLE_SCALE"])
        return scale * self.strength * (step.logits**2).mean()
    def end_stage(self, stage, params, state):
        return state
    def adapt(self, stage, params, state, head):
        return jax.tree.map(lambda leaf: leaf * (np.nan if stage.run.seed == 2 else 1), params), state
'''
COLUMNS = [
    "method",
    "label",
    "n",
    "diverged",
    "failed",
    "missing",
    "nll.mean",
    "rank_best",
    "difference",
    "tuning_trials",
]


class Code(NamedTuple):
    width: int = 2
    constant: int = 1
    helper: int = 1
    variable: int = 1


class EditCycle(RuleBasedStateMachine):
    def __init__(self, root):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=root))
        self.history, self.revision = [Code()], 0
        #: Every completed command, as (code, function, method, options), and which each reference has seen.
        self.commands, self.replayed = [], set()
        self.write_code()

    @property
    def code(self):
        return self.history[-1]

    def write_code(self):
        self.revision += 1
        (self.directory / "plugin.py").write_text(PLUGIN.format(code=self.code, revision=self.revision))
        (self.directory / "cycle_helper.py").write_text(f"SCALE = {self.code.helper}  # {self.revision}")
        os.environ["CYCLE_SCALE"] = str(self.code.variable)

    def call(self, function, method, options, directory="results"):
        function(
            method, "sign", plugins=self.directory / "plugin.py", out=self.directory / directory, **options
        )

    def execute(self, function, method, **options):
        self.call(function, method, options)
        self.commands.append((self.code, function, method, options))

    def read_tables(self, directory):
        summaries = summarize_protocols(read_runs([self.directory / directory]))
        rows = [[row[name] for name in COLUMNS] for row in csv.DictReader(render_csv(summaries).splitlines())]
        return sorted(rows), [
            {name: entry.label for name, entry in s.representatives.items()} for s in summaries
        ]

    @initialize()
    def start(self):
        self.execute(api.run, "mine", seeds=3)

    @rule(field=st.sampled_from(Code._fields))
    def edit(self, field):
        self.history.append(self.code._replace(**{field: getattr(self.code, field) % 3 + 1}))
        self.write_code()

    @precondition(lambda self: len(self.history) > 1)
    @rule()
    def undo(self):
        self.history.pop()
        self.write_code()

    @rule()
    def comment(self):
        self.write_code()

    @rule(trial_count=st.sampled_from([1, 3]))
    def tune(self, trial_count):
        self.execute(api.tune, "mine", trials=trial_count)

    @rule(method=st.sampled_from(["mine", "none"]), seed_count=st.integers(1, 4))
    def run(self, method, seed_count):
        self.execute(api.run, method, seeds=seed_count)

    @rule(seed=st.integers(1, 3))
    def interrupt(self, seed):
        fit = trainer.Run.fit

        def interrupt_fit(run, stage, *arguments):
            if (run.seed, stage.index) == (seed, 1):
                raise KeyboardInterrupt
            return fit(run, stage, *arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer.Run, "fit", interrupt_fit)
            try:
                self.execute(api.run, "mine", seeds=seed + 1)
            except KeyboardInterrupt:
                self.commands.append((self.code, api.run, "mine", {"seeds": seed}))

    @rule()
    def compare_leaderboard(self):
        # A leaderboard reads records only, so it learns of an edit from the next run.
        last_run_codes = {method: code for code, function, method, _ in self.commands if function is api.run}
        if set(last_run_codes.values()) != {self.code}:
            self.execute(api.run, "mine", seeds=1)
        reference = "-".join(map(str, self.code))
        for index, (code, function, method, options) in enumerate(self.commands):
            applies = code == self.code or (method == "none" and code.width == self.code.width)
            if applies and (index, reference) not in self.replayed:
                self.call(function, method, options, reference)
                self.replayed.add((index, reference))
        assert self.read_tables("results") == self.read_tables(reference)

    def teardown(self):
        if self.commands:
            self.compare_leaderboard()


@pytest.mark.slow
def test_every_table_equals_one_computed_from_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("CYCLE_SCALE", "1")
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    options = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
    limits = {"max_examples": int(os.environ.get("FSBENCH_CYCLE_EXAMPLES", 4)), "stateful_step_count": 14}
    run_state_machine_as_test(
        lambda: EditCycle(tmp_path),
        settings=settings(suppress_health_check=list(HealthCheck), **options, **limits),
    )
