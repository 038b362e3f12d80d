import numpy as np

from daskdep.stats.folds import assign_groups, list_splits, stack_inner_results


def test_group_folds_have_balanced_sizes():
    sizes = np.arange(1, 21)
    assert np.bincount(assign_groups(sizes, 5, seed=0), sizes).tolist() == [42] * 5


def test_inner_results_come_from_fits_without_outer_fold():
    splits = list_splits([0, 1, 2], is_nested=True)
    assert splits == [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]
    results = {split: {fold: np.array([*split, fold]) for fold in split} for split in splits}
    assert stack_inner_results((1,), [0, 1, 2], results).tolist() == [[0, 1, 0], [1, 2, 2]]
