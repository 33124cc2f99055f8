"""Replay searches against the grids of `tabulate_grids.py`, and print their regret on held-out seeds.

    python benchmarks/tuner/replay.py [REPLAYS]

A replay gives every search the same 4 of a grid's 16 seeds, and holds out the other 12. It shifts each declared range
and default by up to half a decade, so that no result depends on where a fixed design happens to fall. A trial gets the
scores of the nearest grid point. The regret is the best grid point's held-out accuracy minus the selected one's.
"""

import functools
import sys

import baselines
import numpy as np
import pandas as pd
from tabulate_grids import GRID_DIRECTORY, GRIDS, SEED_COUNT

from fsbench import LogRange
from fsbench.execution.options import DEFAULT_TRIAL_COUNT
from fsbench.plugins.registry import Registry, build_method
from fsbench.records.schema import Outcome, Trial
from fsbench.tuning.search import RERUN_SEED_COUNT, Criterion, rerun_finalists, run_trials
from fsbench.tuning.space import SearchRegion

SEARCH_SEED_COUNT = 1 + RERUN_SEED_COUNT
CHANCE_ACCURACY = 0.1


@functools.cache
def load_grid(name):
    """Return the scores, and the method's declared space and defaults."""
    grid = GRIDS[name]
    plugin = Registry().load("method", grid.method)
    with np.load(GRID_DIRECTORY / f"{name}.npz") as archive:
        return archive["scores"], plugin.cls.search_space(grid.task), build_method(plugin, grid.task, {})


class Problem:
    """One replay of one grid."""

    criterion = Criterion("accuracy", 1)

    def __init__(self, name, index):
        scores, space, method = load_grid(name)
        self.index, self.rng, self.axes = index, np.random.default_rng([1, index]), GRIDS[name].get_values()
        self.scores = scores[..., self.rng.permutation(SEED_COUNT), :].astype(float)
        self.accuracies = np.nan_to_num(self.scores[..., 0], nan=CHANCE_ACCURACY)
        factors = {name: 10 ** self.rng.uniform(-0.5, 0.5) for name in self.axes}
        # The largest dropout rate is a bound, so that range moves only down.
        factors["strength"] /= 10**0.5 if name.startswith("dropout") else 1
        self.space = {n: LogRange(f * space[n].low, f * space[n].high) for n, f in factors.items()}
        self.defaults = {name: factor * getattr(method, name) for name, factor in factors.items()}
        self.region = SearchRegion(self.space, (), self.is_in_grid)

    def is_in_grid(self, values):
        return all(self.axes[name][0] <= value <= self.axes[name][-1] for name, value in values.items())

    def find_nearest(self, values):
        return tuple(np.abs(np.log(axis / values[name])).argmin() for name, axis in self.axes.items())

    def get_fields(self, values, seed):
        accuracy, nll = self.scores[self.find_nearest(values)][seed].tolist()
        metrics = (
            {"status": "diverged"} if np.isnan(nll) else {"status": "ok", "accuracy": accuracy, "nll": nll}
        )
        return metrics | {"seconds": 0.0}

    def evaluate(self, proposals):
        return [Trial(settings=values, **self.get_fields(values, 0)) for values in proposals]

    def add_reruns(self, trials):
        def rerun(proposals):
            return [
                [Outcome(**self.get_fields(v, seed)) for seed in range(1, SEARCH_SEED_COUNT)]
                for v in proposals
            ]

        return rerun_finalists(trials, DEFAULT_TRIAL_COUNT, self.criterion, rerun)

    def search_with_fsbench(self):
        return run_trials(self.region, self.defaults, DEFAULT_TRIAL_COUNT, self.criterion, self.evaluate)

    def search_exhaustively(self):
        """The best grid point on all four seeds. Its regret is what the noise of the seeds leaves."""
        means = self.accuracies[..., :SEARCH_SEED_COUNT].mean(axis=-1)
        indices = np.unravel_index(means.argmax(), means.shape)
        return self.evaluate(
            [{name: float(axis[i]) for (name, axis), i in zip(self.axes.items(), indices, strict=True)}]
        )

    def compute_regret(self, trials):
        held_out = self.accuracies[..., SEARCH_SEED_COUNT:].mean(axis=-1)
        return (
            held_out.max()
            - held_out[self.find_nearest(self.criterion.select_winner(trials, "score").settings)]
        )


SEARCHES = {
    "fsbench": lambda problem: problem.add_reruns(problem.search_with_fsbench()),
    "0.2.0": baselines.search_as_in_0_2_0,
    "Random": baselines.search_randomly,
    "TPE": baselines.search_with_tpe,
    "TPE, then reruns": lambda problem: problem.add_reruns(
        baselines.search_with_tpe(problem, DEFAULT_TRIAL_COUNT)
    ),
    "Whole grid": Problem.search_exhaustively,
}


def measure_regrets(replay_count, searches=tuple(SEARCHES)):
    """Return the regret in points, with a row for each grid and replay, and a column for each search."""

    def replay(name, index, search):
        problem = Problem(name, index)
        return 100 * problem.compute_regret(SEARCHES[search](problem))

    index = pd.MultiIndex.from_product([GRIDS, range(replay_count)], names=["grid", "replay"])
    return pd.DataFrame([{search: replay(*key, search) for search in searches} for key in index], index)


if __name__ == "__main__":
    regrets = measure_regrets(int(sys.argv[1]) if sys.argv[1:] else 100)
    table, by_replay = regrets.groupby("grid", sort=False).mean(), regrets.groupby("replay").mean()
    table.loc["mean"], table.loc["standard error"] = by_replay.mean(), by_replay.sem()
    table.loc["fsbench ÷ this"] = by_replay["fsbench"].mean() / by_replay.mean()
    print(table.round(2).to_string())
