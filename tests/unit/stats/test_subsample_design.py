import numpy as np
import pandas as pd
import pytest

from daskdep.errors import InputError
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign

ROW_COUNT = 100
INDICES = np.arange(ROW_COUNT)


def make_design(groups=None, indices=INDICES, **fields):
    scheme = ResamplingScheme(pd.RangeIndex(ROW_COUNT), has_groups=groups is not None, **fields)
    return SubsampleDesign(scheme, indices, None, groups)


def test_time_series_is_resampled_in_contiguous_blocks():
    counts = make_design(is_time_series=True).draw_bootstrap_counts(np.random.default_rng(0))
    assert counts.sum() == ROW_COUNT
    assert not np.ptp(counts.reshape(20, 5), axis=1).any()


@pytest.mark.parametrize(("parent_count", "unit_count"), [(10, 10), (2, 20)])
def test_bootstrap_draws_outermost_level_with_enough_groups(parent_count, unit_count):
    design = make_design(INDICES % 20, group_hierarchy=np.arange(20)[:, None] % parent_count)
    counts = design.draw_bootstrap_counts(np.random.default_rng(0))
    assert counts.sum() == ROW_COUNT
    assert not np.ptp(counts.reshape(-1, unit_count), axis=0).any()
    assert np.ptp(counts.reshape(-1, 2), axis=0).all()


def test_folds_keep_outermost_groups_together():
    design = make_design(INDICES % 20, group_hierarchy=np.arange(20)[:, None] % 10)
    folds = design.assign_folds(5)
    assert np.bincount(folds).tolist() == [20] * 5
    assert not np.ptp(folds.reshape(-1, 10), axis=0).any()


@pytest.mark.parametrize("row_count", [ROW_COUNT, 10])
def test_folds_of_time_series_are_contiguous_and_balanced(row_count):
    folds = make_design(indices=INDICES[:row_count], is_time_series=True).assign_folds(5)
    np.testing.assert_array_equal(folds, np.arange(5).repeat(row_count // 5))


def test_folds_of_one_group_raise():
    with pytest.raises(InputError, match="at least 2 groups; got 1"):
        make_design(np.full(ROW_COUNT, 3)).assign_folds(5)
