"""The training, validation and test splits."""

from dataclasses import dataclass

import numpy as np
import pytest
from toys import Blobs, RolledBlobs

from fsbench import Data, InputError
from fsbench.training.splits import load_final_split, load_trial_split, load_tuning_split


def test_validation_is_a_tenth_of_the_pool_and_only_continual_final_runs_train_on_it():
    tuning, final = load_tuning_split(Blobs()).problems[""], load_final_split(Blobs()).problems[""]
    assert (len(tuning.train.y), len(tuning.scored.y)) == (90, 10)
    assert not set(tuning.scored.x[:, 0]) & set(final.train.x[:, 0])
    assert len(load_final_split(RolledBlobs()).problems[""].train.y) == 100


@pytest.mark.parametrize("pool_size", [12, 300, 1500, 6000])
@pytest.mark.parametrize("seed", range(3))
def test_no_validation_split_separates_a_group(pool_size, seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(pool_size // 2, size=pool_size)

    class GroupedBlobs(Blobs):
        def training_data(self):
            return Data(np.float32(np.c_[patients, np.arange(pool_size)]), patients % 3)

        def get_groups(self, pool):
            return [f"patient {number:.0f}" for number in pool.x[:, 0]]

    folds = list(load_trial_split(GroupedBlobs()).problems.values())
    assert len({(len(fold.train.y), len(fold.scored.y)) for fold in folds}) == 1
    for problem in [*folds, load_tuning_split(GroupedBlobs()).first_problem]:
        assert not set(problem.scored.x[:, 0]) & set(problem.train.x[:, 0])
        if pool_size > 100:
            assert len(problem.train.y) > 0.7 * pool_size and len(problem.scored.y) > 0.09 * pool_size


@pytest.mark.parametrize(("pool_size", "large_size"), [(100, 90), (1000, 300), (1000, 500), (10_000, 5000)])
def test_a_group_that_would_dominate_the_validation_data_is_trained_on(pool_size, large_size):
    class LopsidedBlobs(Blobs):
        def training_data(self):
            return Data(
                np.float32(np.arange(pool_size).clip(large_size - 1))[:, None], np.arange(pool_size) % 3
            )

        def get_groups(self, pool):
            return pool.x[:, 0]

    assert len(load_tuning_split(LopsidedBlobs()).first_problem.scored.y) == pool_size // 10
    for fold in load_trial_split(LopsidedBlobs()).problems.values():
        assert large_size - 1 in fold.train.x and large_size - 1 not in fold.scored.x
        assert len(fold.scored.y) >= (pool_size - large_size) // 5


def test_groups_of_another_length_are_rejected():
    class ShortGroups(Blobs):
        def get_groups(self, pool):
            return [0, 1]

    with pytest.raises(InputError, match="get_groups must return one value for each of 100 examples"):
        load_trial_split(ShortGroups())


@pytest.mark.parametrize(
    ("pool_size", "fold_count", "scored_count"), [(4, 1, 1), (378, 5, 375), (1437, 2, 574), (5000, 1, 500)]
)
def test_trials_score_enough_examples_and_none_that_a_method_sees(pool_size, fold_count, scored_count):
    class NumberedBlobs(Blobs):
        def training_data(self):
            return Data(np.arange(pool_size, dtype=np.float32)[:, None], np.arange(pool_size) ** 2 % 3)

    problems = load_trial_split(NumberedBlobs()).problems.values()
    assert len(problems) == fold_count
    assert len({x for problem in problems for x in problem.scored.x[:, 0]}) == scored_count
    assert np.ptp([problem.scored.y.sum() for problem in problems]) <= 1, "folds are stratified"
    assert len({len(problem.train.y) for problem in problems}) == 1, "folds share a compilation"
    for problem in problems:
        assert sorted(np.concatenate([data.x[:, 0] for data in problem])) == list(range(pool_size))


@pytest.mark.parametrize(
    ("corrupt_data", "message"),
    [
        (lambda x, y: (x, y + 1), "labels from 1 to 3, outside 0 to 2"),
        (lambda x, y: (x, y[1:]), "one integer label for each input"),
        (lambda x, y: (x, y * 1.0), "one integer label for each input"),
        (lambda x, y: (x * np.nan, y), "not finite"),
    ],
)
def test_invalid_arrays_are_rejected_before_training(corrupt_data, message):
    @dataclass(frozen=True)
    class InvalidBlobs(Blobs):
        def training_data(self):
            return corrupt_data(*super().training_data())

    with pytest.raises(InputError, match=message):
        load_final_split(InvalidBlobs())
