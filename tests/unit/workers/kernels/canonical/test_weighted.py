import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskdep_workers.kernels.canonical.weighted import (
    compute_fold_moments,
    compute_power_sums,
    merge_fold_moments,
)


@given(st.integers(0, 1000), st.integers(0, 40))
def test_merged_weighted_sums_equal_those_of_repeated_rows(seed, boundary):
    rng = np.random.default_rng(seed)
    values, weights, folds = rng.normal(size=(40, 3)), rng.integers(0, 4, 40), np.arange(40) % 2
    parts = slice(boundary), slice(boundary, None)
    merged = merge_fold_moments(
        *(compute_fold_moments([values[part]], weights[part], folds[part], 2) for part in parts)
    )
    for fold, moments in enumerate(merged.moments):
        repeated = values[fold::2].repeat(weights[fold::2], axis=0)
        np.testing.assert_allclose(moments.mean, repeated.mean(axis=0))
        np.testing.assert_allclose(moments.covariance, np.cov(repeated.T))
        assert merged.sizes[fold] == np.count_nonzero(weights[fold::2])
    sums = sum(compute_power_sums(values[part], weights[part]) for part in parts)
    repeated = values.repeat(weights, axis=0)
    np.testing.assert_allclose(sums, np.c_[repeated.sum(axis=0), (repeated**2).sum(axis=0)])
