"""The searches that `replay.py` compares with ours. Each runs `RUN_COUNT` trials on one seed and takes the best."""

import numpy as np
import optuna
from scipy.special import ndtr, ndtri
from scipy.stats import qmc, rankdata
from sklearn.gaussian_process.kernels import Matern

from fsbench.execution.options import DEFAULT_TRIAL_COUNT
from fsbench.tuning.search import RERUN_SEED_COUNT, count_finalists

RUN_COUNT = DEFAULT_TRIAL_COUNT + RERUN_SEED_COUNT * count_finalists(DEFAULT_TRIAL_COUNT)


def search_randomly(problem):
    positions = problem.rng.uniform(size=(RUN_COUNT - 1, len(problem.space)))
    return problem.evaluate([problem.defaults, *map(problem.region.get_values, positions)])


def search_with_tpe(problem, trial_count=RUN_COUNT):
    """Optuna's default sampler, starting from the defaults."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=problem.index))
    study.enqueue_trial(problem.defaults)
    trials = []

    def run_trial(trial):
        values = {
            name: trial.suggest_float(name, axis.low, axis.high, log=True)
            for name, axis in problem.space.items()
        }
        trials.extend(problem.evaluate([values]))
        return trials[-1].metrics.get("accuracy", 0.0)

    study.optimize(run_trial, trial_count)
    return trials


def search_as_in_0_2_0(problem):
    """Half Halton points, then expected improvement on ranks, in a shrinking box inside fixed ranges."""
    region, startup_count, kernel = problem.region, RUN_COUNT // 2, Matern(0.3, nu=2.5)
    halton = qmc.Halton(len(problem.space), scramble=False).random(RUN_COUNT + 256)
    trials = problem.evaluate([problem.defaults, *map(region.get_values, halton[1:startup_count])])
    while (count := len(trials)) < RUN_COUNT:
        positions = np.array([region.get_position(trial.settings) for trial in trials])
        scores = ndtri((rankdata(problem.criterion.compute_scores(trials, "score")) - 0.5) / count)
        radius = np.interp(count, [startup_count, RUN_COUNT - 1], [0.3, 0.1])
        candidates = np.clip(
            positions[scores.argmax()] + radius * (2 * halton[count : count + 256] - 1), 0, 1
        )
        cross = kernel(positions, candidates)
        weights = np.linalg.solve(kernel(positions) + 0.02 * np.eye(count), cross)
        deviations = np.sqrt(np.maximum(1 - (weights * cross).sum(axis=0), 1e-12))
        z = (scores @ weights - scores.max()) / deviations
        ranked = candidates[
            np.argsort(-deviations * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)))
        ]
        tried = [trial.settings for trial in trials]
        trials += problem.evaluate([next(v for v in map(region.get_values, ranked) if v not in tried)])
    return trials
