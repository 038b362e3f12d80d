"""The sums of row blocks merge to the sums of all rows, and the gradient is HSIC's derivative."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskdep_workers.kernels.gram import GramMatrix, Kernel
from daskdep_workers.kernels.independence.feature_maps import fit_bin_encoder
from daskdep_workers.kernels.independence.kernel_sums import (
    compute_landmark_sums,
    compute_pair_sums,
)
from daskdep_workers.kernels.independence.pair_counts import compute_contingency_tables
from daskdep_workers.kernels.independence.selection_sums import (
    compute_basis_sums,
    compute_block_gradient,
    compute_interaction_sums,
    compute_landmark_moments,
    compute_landmark_products,
)
from daskdep_workers.patterns import add_summaries
from tests.kernel_reference import compute_gram

ROW_COUNT = 30
seeds, split_indices = st.integers(0, 2**32 - 1), st.integers(1, ROW_COUNT - 1)


def flatten_summary(summary):
    if isinstance(summary, tuple | list):
        return np.concatenate([flatten_summary(part) for part in summary])
    return np.ravel(summary)


@given(seeds, split_indices, st.sampled_from([2, 3]))
def test_row_sums_of_blocks_merge_to_whole(seed, split, view_count):
    views = np.random.default_rng(seed).standard_normal((view_count, ROW_COUNT, 2))
    encoder, landmarks, scales = fit_bin_encoder(views[0], 4), views[0, :5], np.ones(2)

    def summarize_rows(start, stop):
        x, y = views[:2, start:stop]
        offsets = np.clip(np.array([0, 12, ROW_COUNT]) - start, 0, stop - start).tolist()
        grams = [GramMatrix(Kernel(), landmarks, view[start:stop]) for view in views]
        return (
            compute_landmark_sums(grams),
            compute_landmark_products(GramMatrix(Kernel(), x, landmarks), 2, y, offsets),
            compute_landmark_moments(GramMatrix(Kernel(), x, landmarks), y, x, offsets),
            compute_basis_sums(x, y, np.zeros(2), scales),
            compute_interaction_sums(x, y, scales),
            compute_contingency_tables(encoder(x), encoder(y), 4, 4),
            encoder.count_samples(y),
        )

    merged = add_summaries(summarize_rows(0, split), summarize_rows(split, ROW_COUNT))
    expected = flatten_summary(summarize_rows(0, ROW_COUNT))
    np.testing.assert_allclose(flatten_summary(merged), expected, rtol=1e-5, atol=1e-5)


@given(seeds, split_indices)
def test_pair_sums_of_blocks_merge_to_whole(seed, split):
    views = np.random.default_rng(seed).standard_normal((2, ROW_COUNT, 2))
    first, second = slice(0, split), slice(split, None)
    product, squared_norms, row_sums = 0, np.zeros(2), np.zeros((2, ROW_COUNT))
    for rows, columns in (first, first), (first, second), (second, second):
        grams = [GramMatrix(Kernel(), view[rows], view[columns]) for view in views]
        sums, column_sums = compute_pair_sums(grams, is_diagonal=rows == columns)
        product += sums.product
        squared_norms += sums.squared_norms
        row_sums[:, rows] += sums.row_sums
        row_sums[:, columns] += column_sums
    matrices = np.array([compute_gram("gaussian", view) for view in views])
    assert product == pytest.approx(matrices.prod(axis=0).sum())
    np.testing.assert_allclose(squared_norms, (matrices**2).sum(axis=(1, 2)))
    np.testing.assert_allclose(row_sums, matrices.sum(axis=2))


@pytest.mark.parametrize("split", [1, 260])
def test_gradient_of_blocks_matches_finite_differences(split):
    x = np.random.default_rng(0).standard_normal((500, 4)).astype(np.float32)
    y = np.sign(x[:, 2:3] * x[:, 3:4])
    first, second = slice(0, split), slice(split, None)
    blocks = [
        compute_block_gradient(
            GramMatrix(Kernel(), x[rows], x[columns]),
            level_count=1,
            derivative=0,
            target_factors=(y[rows], y[columns]),
            tested_columns=(x[rows], x[columns]),
            is_diagonal=rows == columns,
        )
        for rows, columns in [(first, first), (first, second), (second, second)]
    ]
    hsic, cross_terms, square_terms = map(sum, zip(*blocks, strict=True))
    target = np.outer(y, y) - np.eye(500)
    assert hsic[0] == pytest.approx(np.vdot(compute_gram("gaussian", x), target), rel=1e-4)
    for feature, step in enumerate(np.eye(4) * 1e-5):
        upper, lower = (compute_gram("gaussian", x * np.sqrt(1 + sign * step)) for sign in (1, -1))
        expected = np.vdot(upper - lower, target) / 2e-5
        assert (cross_terms - square_terms)[feature] == pytest.approx(expected, rel=1e-3)
