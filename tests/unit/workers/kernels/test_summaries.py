"""Property tests: merging the summaries of any partition gives NumPy's result for all rows."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskdep_workers.kernels.missing_values import (
    NO_INDEX,
    merge_missing_values,
    summarize_complete_block,
    summarize_missing_values,
)
from daskdep_workers.kernels.moments import (
    compute_marginals,
    compute_moments,
    merge_marginals,
    merge_moments,
)

ROW_COUNT = 40
seeds = st.integers(0, 10_000)
offsets = st.sampled_from([0, 1e9])
block_spans = st.sets(st.integers(1, ROW_COUNT - 1), max_size=6).map(
    lambda boundaries: list(pairwise([0, *sorted(boundaries), ROW_COUNT]))
)


def draw_values(rng):
    """Multiples of 2⁻¹⁰, so that adding an offset of 1e9 is exact."""
    return rng.integers(-4096, 4096, (ROW_COUNT, 5)) / 1024


def merge_in_random_tree(merge, summaries, rng):
    summaries = list(summaries)
    while len(summaries) > 1:
        index = rng.integers(len(summaries) - 1)
        summaries[index : index + 2] = [merge(*summaries[index : index + 2])]
    return summaries[0]


@given(seeds, block_spans, offsets)
def test_merged_moments_match_numpy(seed, spans, offset):
    rng = np.random.default_rng(seed)
    values = draw_values(rng)
    values[:, 2] = 0.25
    views = np.hsplit(values + offset, [3])
    parts = [compute_moments(views, np.arange(*span)) for span in [(0, 0), *spans, (0, 0)]]
    merged = merge_in_random_tree(merge_moments, parts, rng)
    assert merged.n_samples == ROW_COUNT
    np.testing.assert_allclose(merged.mean, values.mean(axis=0) + offset, rtol=1e-15, atol=1e-12)
    np.testing.assert_allclose(merged.covariance, np.cov(values.T), atol=1e-12)
    assert not merged.scatter[2].any()


@given(seeds, block_spans, offsets)
def test_merged_marginals_match_numpy(seed, spans, offset):
    rng = np.random.default_rng(seed)
    values = draw_values(rng)
    mask = rng.random(values.shape) < [0, 0.05, 0.5, 0.9, 1]
    shifted = np.where(mask, values + offset, np.nan)
    parts = [compute_marginals(shifted[start:stop], mask[start:stop]) for start, stop in spans]
    merged = merge_in_random_tree(merge_marginals, parts, rng)
    expected, counts = np.ma.masked_array(values, ~mask), mask.sum(axis=0)
    np.testing.assert_array_equal(merged.counts, counts)
    expected_mean = expected.mean(axis=0).filled(np.nan) + offset
    np.testing.assert_allclose(merged.mean, expected_mean, rtol=1e-15, atol=1e-12)
    expected_squares = counts * expected.var(axis=0).filled(0)
    np.testing.assert_allclose(merged.sum_of_squares, expected_squares, atol=1e-10)


def summarize_block(values, start):
    """Use the fast path where it applies, as the scan does."""
    is_empty = np.isnan(values).all(axis=1)
    summary = summarize_complete_block(values, start, compute_marginals(values))
    return summary or summarize_missing_values(values, start, is_empty, is_empty)


@given(seeds, block_spans, st.sampled_from([0, 0.02, 0.2]), st.sampled_from([np.nan, np.inf]))
def test_merged_missing_value_summary_matches_numpy(seed, spans, fraction, invalid_value):
    rng = np.random.default_rng(seed)
    values = draw_values(rng)
    values[rng.random(values.shape) < fraction] = invalid_value
    values[rng.random(ROW_COUNT) < fraction] = np.nan
    values[: rng.choice([0, 15]), 1] = values[:, 3] = np.nan
    parts = [summarize_block(values[start:stop], start) for start, stop in spans]
    merged = merge_in_random_tree(merge_missing_values, parts, rng)

    is_empty_row, is_empty_feature = np.isnan(values).all(axis=1), np.isnan(values).all(axis=0)
    is_nonfinite = ~np.isfinite(values) & ~is_empty_row[:, None]
    first_rows = [min(np.flatnonzero(column), default=NO_INDEX) for column in is_nonfinite.T]
    assert (merged.start, merged.stop) == (0, ROW_COUNT)
    np.testing.assert_array_equal(merged.is_empty_feature, is_empty_feature)
    np.testing.assert_array_equal(merged.empty_rows, np.flatnonzero(is_empty_row))
    np.testing.assert_array_equal(merged.first_nonfinite_rows, first_rows)
    np.testing.assert_array_equal(merged.marginals.counts, np.isfinite(values).sum(axis=0))
    np.testing.assert_array_equal(
        np.setdiff1d(merged.incomplete_rows, merged.empty_rows),
        np.flatnonzero(is_nonfinite[:, ~is_empty_feature].any(axis=1)),
    )
