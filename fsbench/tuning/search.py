"""The order of a search: trials, reruns of the best ones on further seeds, and the selection. It trains nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

import numpy as np

from ..records.schema import Outcome, SelectionRule, Trial
from ..utils.formatting import Values
from .sampler import propose_startup_trials, propose_trial
from .space import SearchRegion

MAX_FINALIST_COUNT = 4
RERUN_SEED_COUNT = 3
#: One in this many adaptive trials follows the NLL, so that one search serves both selection rules.
_NLL_PERIOD = 5


def count_finalists(trial_count: int) -> int:
    """Half of the trials, up to `MAX_FINALIST_COUNT`. A single finalist would leave nothing to select."""
    return min(MAX_FINALIST_COUNT, trial_count // 2) if trial_count >= 4 else 0


@dataclass(frozen=True)
class Criterion:
    """How outcomes compare."""

    metric: str
    #: −1 if a lower `metric` is better, and otherwise 1.
    sign: int
    #: The seeds that a trial's own metrics average.
    seed_count: int = 1

    def average_metrics(self, trial: Trial) -> dict[str, float]:
        """Return the means over all finished seeds of `trial`, or {} if its first ones did not finish."""
        outcomes = [trial] * self.seed_count + [rerun for rerun in trial.reruns if rerun.status == "ok"]
        return {name: fmean(outcome.metrics[name] for outcome in outcomes) for name in trial.metrics}

    def get_sort_key(self, trial: Trial, rule: SelectionRule) -> tuple[float, ...]:
        """The best trial has the smallest key: the fewest unfinished reruns, then the best mean by `rule`."""
        if trial.status != "ok":
            return (math.inf,)
        means, failure_count = (
            self.average_metrics(trial),
            sum(rerun.status != "ok" for rerun in trial.reruns),
        )
        # Rounded, so that equal counts of correct predictions tie whatever the order of summation.
        score = self.sign * float(f"{means[self.metric]:.12g}")
        return (failure_count, means["nll"]) if rule == "nll" else (failure_count, -score, means["nll"])

    def compute_scores(self, trials: Sequence[Trial], rule: SelectionRule) -> np.ndarray:
        """Return numbers in the order of `get_sort_key`, higher being better. An unfinished trial gets the lowest."""
        keys = -np.array([(*self.get_sort_key(trial, rule)[1:], math.nan, math.nan)[:2] for trial in trials])
        if np.isnan(keys[:, 0]).all():
            return np.zeros(len(trials))
        scores = keys[:, 0] + 1e-9 * (np.nanmax(np.abs(keys[:, 0])) or 1) * np.nan_to_num(np.tanh(keys[:, 1]))
        return np.nan_to_num(scores, nan=2 * np.nanmin(scores) - np.nanmax(scores) - 1e-9)

    def select_winner(self, trials: Sequence[Trial], rule: SelectionRule) -> Trial:
        finalists = [trial for trial in trials if trial.reruns] or trials
        return min(finalists, key=lambda trial: self.get_sort_key(trial, rule))


def run_trials(
    region: SearchRegion,
    defaults: Values,
    trial_count: int,
    criterion: Criterion,
    evaluate: Callable[[list[Values]], list[Trial]],
) -> list[Trial]:
    """Return `trial_count` trials, or fewer if the space has no more values. It grows `region`."""
    if not region.space:
        return evaluate([{}])
    trials = evaluate(propose_startup_trials(region, defaults, trial_count))
    adaptive_count = trial_count - len(trials)
    for index in range(adaptive_count):
        scores = criterion.compute_scores(
            trials, "nll" if index % _NLL_PERIOD == _NLL_PERIOD - 1 else "score"
        )
        tried = [trial.settings for trial in trials]
        region.grow_around(tried[scores.argmax()])
        if (values := propose_trial(region, tried, scores, index / max(adaptive_count - 1, 1))) is None:
            break
        trials += evaluate([values])
    return trials


def rerun_finalists(
    trials: Sequence[Trial],
    trial_count: int,
    criterion: Criterion,
    rerun: Callable[[list[Values]], list[list[Outcome]]],
) -> list[Trial]:
    """Return `trials`, with reruns on the finalists: the best by NLL, and the best others by the ranked metric."""
    finished = [index for index, trial in enumerate(trials) if trial.status == "ok"]
    by_score, by_nll = (
        sorted(finished, key=lambda index: criterion.get_sort_key(trials[index], rule))
        for rule in get_args(SelectionRule)
    )
    finalists = sorted(list(dict.fromkeys(by_nll[:1] + by_score))[: count_finalists(trial_count)])
    if len(finalists) < 2:
        return list(trials)
    reruns = dict(zip(finalists, rerun([trials[index].settings for index in finalists]), strict=True))
    return [trial.model_copy(update={"reruns": reruns.get(index, [])}) for index, trial in enumerate(trials)]
