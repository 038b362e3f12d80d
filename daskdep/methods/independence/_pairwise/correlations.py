"""The correlations of Pearson, Spearman and Kendall."""

from typing import ClassVar

import numpy as np

from daskdep.methods.independence._pairwise.binary_pairs import bound_p_values
from daskdep.methods.independence._pairwise.contingency import compute_margins, count_complete_cells
from daskdep.methods.independence._pairwise.correlation_test import (
    CorrelationSums,
    compute_normal_tail,
    compute_p_values,
)
from daskdep.methods.independence._pairwise.measure import (
    DependenceMeasure,
    FeatureEncoder,
    PairwiseResult,
    divide_or_zero,
)
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep_workers.kernels.independence.feature_maps import BinEncoder, fit_bin_encoder
from daskdep_workers.kernels.independence.pair_counts import (
    compute_kendall_scores,
    compute_pair_rank_sums,
)

STREAMED_SPEARMAN_BINS = 4096
STREAMED_KENDALL_BINS = 128
RANK_OFFSET = 0.25
"""Moves mid-ranks, which are multiples of 0.5, away from the integers before truncation."""

type _KendallSums = np.ndarray | tuple[np.ndarray, np.ndarray, np.ndarray]
"""The contingency tables of streamed rows, or the scores and each view's rank sums."""


def compute_independent_result(sums: CorrelationSums) -> PairwiseResult:
    result = sums.compute_result(sums.counts)
    bound_p_values(result.p_value, sums)
    return result


class _ProductMomentCorrelation(DependenceMeasure[FeatureEncoder, CorrelationSums]):
    """Pearson's correlation of the encoded features, with Student's t-test."""

    def compute_sums(
        self,
        x_encoder: FeatureEncoder,
        x: np.ndarray,
        y_encoder: FeatureEncoder,
        y: np.ndarray,
        rows: PairRows,
    ) -> CorrelationSums:
        return CorrelationSums.from_values(x, y, rows)

    def compute_result(
        self, sums: CorrelationSums, x_encoder: FeatureEncoder, y_encoder: FeatureEncoder
    ) -> PairwiseResult:
        return compute_independent_result(sums)


class PearsonCorrelation(_ProductMomentCorrelation):
    needs_reference: ClassVar[bool] = False

    def fit_encoder(self, reference: np.ndarray, class_count: int) -> FeatureEncoder:
        return np.transpose

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        return values


class SpearmanCorrelation(_ProductMomentCorrelation):
    """Streamed rows keep their ranks among all observed values of the feature."""

    missing_flops_per_row: ClassVar[float] = 100

    def fit_encoder(self, reference: np.ndarray, class_count: int) -> BinEncoder:
        n_bins = STREAMED_SPEARMAN_BINS if self.is_streamed else self.n_samples
        return fit_bin_encoder(reference, n_bins, as_ranks=True)

    def compute_sums(
        self,
        x_encoder: FeatureEncoder,
        x: np.ndarray,
        y_encoder: FeatureEncoder,
        y: np.ndarray,
        rows: PairRows,
    ) -> CorrelationSums:
        if rows.is_complete or self.is_streamed:
            return CorrelationSums.from_values(x, y, rows)
        # Distinct mid-ranks of at most n values differ by at least 1 / n.
        n = rows.row_count
        x, y = rows.fill_missing((x + 0.5) * n - RANK_OFFSET, (y + 0.5) * n - RANK_OFFSET, n, n)
        x, y = x.astype(np.uint32), y.astype(np.uint32)
        products, (x_sums, y_sums) = compute_pair_rank_sums(x, y, n, n)
        return CorrelationSums(x_sums[0], products, x_sums[1:5], y_sums[1:5])


class KendallCorrelation(DependenceMeasure[BinEncoder, _KendallSums]):
    """τ-b. Streamed rows are binned, and a pair in one bin is neither concordant nor discordant."""

    flops_per_row: ClassVar[float] = 400

    @property
    def sums_per_pair(self) -> int:
        return STREAMED_KENDALL_BINS**2 if self.is_streamed else 1

    def fit_encoder(self, reference: np.ndarray, class_count: int) -> BinEncoder:
        n_bins = STREAMED_KENDALL_BINS if self.is_streamed else self.n_samples
        return fit_bin_encoder(reference, n_bins)

    def compute_sums(
        self,
        x_encoder: BinEncoder,
        x: np.ndarray,
        y_encoder: BinEncoder,
        y: np.ndarray,
        rows: PairRows,
    ) -> _KendallSums:
        if self.is_streamed:
            return count_complete_cells(x_encoder, x, y_encoder, y, rows)
        x_bins, y_bins = x_encoder.bin_count, y_encoder.bin_count
        x, y = rows.fill_missing(x, y, x_bins, y_bins)
        if rows.is_complete:
            x_sums = _compute_rank_sums(_compute_histograms(x, x_bins)[:, None])
            y_sums = _compute_rank_sums(_compute_histograms(y, y_bins)[None])
        else:
            x_sums, y_sums = compute_pair_rank_sums(x, y, x_bins, y_bins)[1]
        return compute_kendall_scores(x, y, x_bins, y_bins), x_sums, y_sums

    def compute_result(
        self, sums: _KendallSums, x_encoder: BinEncoder, y_encoder: BinEncoder
    ) -> PairwiseResult:
        if isinstance(sums, np.ndarray):
            x_counts, y_counts = map(_compute_rank_sums, compute_margins(sums, self.n_samples))
            sums = _compute_binned_scores(sums.astype(float)), x_counts, y_counts
        scores, x, y = sums
        n = np.maximum(x[0], 1)
        pair_count, triple_count = n * (n - 1), n * (n - 1) * (n - 2)
        x_untied, y_untied = pair_count - x[5], pair_count - y[5]
        variance = divide_or_zero(x_untied * y_untied, 2 * pair_count)
        variance += divide_or_zero((triple_count - x[6]) * (triple_count - y[6]), 9 * triple_count)
        # Distinct values in the same bin are not ties.
        x_distinct = x_untied + pair_count * x_encoder.merged_pair_fractions[:, None]
        y_distinct = y_untied + pair_count * y_encoder.merged_pair_fractions
        norms = np.sqrt(x_distinct * y_distinct)
        correlation = divide_or_zero(scores, np.sqrt(variance * (n - 1)))
        p_value = compute_p_values(compute_normal_tail, correlation, x[1:5], y[1:5], n, n)
        tau = np.clip(divide_or_zero(2 * scores, norms), -1, 1)
        return PairwiseResult(tau, p_value).mask_pairs(norms == 0)


def _compute_histograms(codes: np.ndarray, bin_count: int) -> np.ndarray:
    return np.array([np.bincount(feature, minlength=bin_count) for feature in codes])


def _compute_binned_scores(tables: np.ndarray) -> np.ndarray:
    """Return the number of concordant minus discordant pairs in each contingency table."""
    smaller_x = tables.cumsum(axis=2) - tables
    cumulative = smaller_x.cumsum(axis=3)
    return (tables * (2 * cumulative - smaller_x - cumulative[..., -1:])).sum(axis=(2, 3))


def _compute_rank_sums(histograms: np.ndarray) -> np.ndarray:
    """Return one view's sums of `compute_pair_rank_sums`. The last axis is the bins."""
    counts = histograms.astype(float)
    ranks = (counts.cumsum(axis=-1) - counts / 2) / counts.sum(axis=-1, keepdims=True).clip(1) - 0.5
    factors = *(ranks**power for power in range(5)), counts - 1, (counts - 1) * (counts - 2)
    return np.array([np.vecdot(counts, factor) for factor in factors])
