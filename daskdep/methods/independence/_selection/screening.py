"""Tests each feature, and each product of two, against the target in a pass over all rows.

These are the leading terms of the Gaussian kernel's Taylor series. With hundreds of features the
landmarks span few of the products, so only this step can detect a weak interaction. A product's
sum is divided by the root of its terms' sum of squares, so that outliers are not significant.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._design_rows import MIN_P_VALUE
from daskdep.methods.independence._selection.marginal_tests import (
    TargetSums,
    compute_marginal_significance,
    compute_target_sums,
)
from daskdep.methods.independence._selection.table import (
    SelectionTable,
    count_leading_columns,
)
from daskdep.views import RowBlock
from daskdep_workers.kernels.independence.selection_sums import (
    compute_basis_sums,
    compute_interaction_sums,
)
from daskdep_workers.kernels.independence.sparse_columns import take_columns
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.kernels.sparse_rows import SparseRows
from daskdep_workers.settings import get_setting

FAMILYWISE_ERROR_RATE = 0.05
MIN_SIGNIFICANCE = -np.log(FAMILYWISE_ERROR_RATE / 2)
"""A feature is significant above this -log of its Bonferroni-adjusted p-value."""
TEST_MULTIPLICITY = 4
"""The Bonferroni factor of one feature's tests: 1 for the marginal tests, 1 for the conditional
tests, and 2 for the products, because a significant product selects two features."""
BASIS_WEIGHTS = np.array([0.7, 0.2, 0.1])
"""Each basis function's fraction of the error rate. Linear trends are the most common."""
MAX_INTERACTION_TARGET_COLUMNS = 12
MAX_INTERACTION_SUMS = 2**21
MAX_MARGINAL_SUMS = 2**19
MAX_CHI2 = 1000
"""The tail probability of a larger value may underflow, so its logarithm is extrapolated."""
ROBUST_SCALE_ROWS = 200


class ScreeningResult(NamedTuple):
    significance: np.ndarray
    """-log of each feature's smallest Bonferroni-adjusted p-value."""
    stds: np.ndarray
    is_final: bool = False
    """Whether `significance` comes from the design's tests, to which no others may be added."""

    @classmethod
    def from_p_values(cls, table: SelectionTable, p_values: np.ndarray) -> ScreeningResult:
        """Invert `convert_to_p_values`. A feature that was not tested is not significant."""
        p_values = np.clip(np.nan_to_num(p_values, nan=1), MIN_P_VALUE, 1)
        significance = -np.log(p_values * len(p_values) / TEST_MULTIPLICITY)
        return cls(significance, _estimate_stds(table), is_final=True)

    @property
    def order(self) -> np.ndarray:
        return np.argsort(-self.significance, kind="stable")

    def select_features(self, features: np.ndarray) -> ScreeningResult:
        return self._replace(significance=self.significance[features], stds=self.stds[features])


def convert_to_p_values(significance: np.ndarray) -> np.ndarray:
    """Return each feature's p-value, adjusted for its own tests but not for the other features."""
    return np.minimum(TEST_MULTIPLICITY * np.exp(-significance) / len(significance), 1)


class _InteractionTerms(NamedTuple):
    """The features whose products are tested against the first `target_count` target columns."""

    features: np.ndarray
    stds: np.ndarray
    target_count: int

    def compute_sums(self, rows: RowBlock) -> np.ndarray:
        x, target = take_columns(rows["x"], self.features), rows["target"][:, : self.target_count]
        return compute_interaction_sums(x, target, self.stds)


def screen_features(table: SelectionTable) -> ScreeningResult:
    """Test all features and their products.

    If there are too many products, a second pass tests those of the most significant features.
    """
    target_count = min(
        count_leading_columns(table.target_variances), MAX_INTERACTION_TARGET_COLUMNS
    )
    max_features = int(np.sqrt(MAX_INTERACTION_SUMS / target_count))
    stds = _estimate_stds(table)
    features = np.arange(table.feature_count if table.feature_count <= max_features else 0)
    terms = _InteractionTerms(features, stds[features], target_count)
    marginal, interaction_sums = _test_marginals(table, stds, terms)
    significance = (marginal + np.log(BASIS_WEIGHTS / table.feature_count)[:, None]).max(axis=0)
    if not len(features):
        features = np.sort(np.argsort(-significance, kind="stable")[:max_features])
        candidates = table.select_features(features)
        if table.n_samples * max_features <= get_setting("max-selection-values"):
            candidates = candidates.load_rows()  # The rows are smaller than a few blocks' sums.
        terms = _InteractionTerms(np.arange(max_features), stds[features], target_count)
        interaction_sums = candidates.blocks.reduce(terms.compute_sums, name="screen_products")
    interactions = _test_interactions(table, features, interaction_sums)
    significance[features] = np.maximum(significance[features], interactions)
    return ScreeningResult(significance, stds)


def compute_correlation_p_values(table: SelectionTable) -> np.ndarray:
    """Return the p-value of each feature's linear correlation with the target."""
    no_terms = _InteractionTerms(np.arange(0), np.empty(0, np.float32), 0)
    marginal, _ = _test_marginals(table, _estimate_stds(table), no_terms)
    return np.exp(-marginal[0])


def _test_marginals(
    table: SelectionTable, stds: np.ndarray, terms: _InteractionTerms
) -> tuple[np.ndarray, np.ndarray]:
    """Return -log p by basis function and feature, and the sums of `terms` from the same pass."""
    count = (
        len(table.target_variances)
        if table.has_classes
        else count_leading_columns(table.target_variances)
    )
    max_count = max(MAX_MARGINAL_SUMS // table.feature_count, MAX_INTERACTION_TARGET_COLUMNS)
    variances = table.target_variances[: min(count, max_count)]
    summarize = partial(_summarize_block, variances, *_estimate_robust_scaling(table, stds), terms)
    basis_sums, target_sums, interaction_sums = table.blocks.reduce(summarize, name="screen")
    significance = [compute_marginal_significance(table, sums, target_sums) for sums in basis_sums]
    return np.array(significance), interaction_sums


def _summarize_block(
    target_variances: np.ndarray,
    centers: np.ndarray,
    scales: np.ndarray,
    terms: _InteractionTerms,
    rows: RowBlock,
) -> tuple[np.ndarray, TargetSums, np.ndarray]:
    target = rows["target"][:, : len(target_variances)]
    basis_sums = compute_basis_sums(rows["x"], target, centers, scales)
    return basis_sums, compute_target_sums(target, target_variances), terms.compute_sums(rows)


def _test_interactions(
    table: SelectionTable, features: np.ndarray, interaction_sums: np.ndarray
) -> np.ndarray:
    """Return the significance of each feature's strongest product."""
    from scipy.special import chdtrc

    chi2 = np.zeros_like(interaction_sums[0, 0])
    for sums, squares, variance in zip(*interaction_sums, table.target_variances, strict=False):
        # If a few rows hold the target's variance, small products there would bias `squares` down.
        chi2 += np.square(sums) / np.maximum(squares, float((table.n_samples - 1) * variance))
    inflation = table.variance_inflation[features].astype(np.float32)
    largest = (chi2 / np.maximum.outer(inflation, inflation)).max(axis=0).astype(float)
    p_value = chdtrc(interaction_sums.shape[1], np.minimum(largest, MAX_CHI2))
    product_count = len(features) * (len(features) + 1) / 2
    return np.maximum(largest - MAX_CHI2, 0) / 2 - np.log(p_value * product_count)


def _estimate_stds(table: SelectionTable) -> np.ndarray:
    """Use the subsample, or make a pass if the subsample misses all of a feature's rare values."""
    subsample = table.subsample
    variances = _sum_squares(subsample) / len(subsample)
    if len(subsample) < table.n_samples and (np.ptp(subsample["x"], axis=0) == 0).any():
        variances = table.blocks.reduce(_sum_squares, name="spreads") / table.n_samples
    return np.sqrt(np.where(variances > 0, variances, 1), dtype=np.float32)


def _sum_squares(rows: RowBlock) -> np.ndarray:
    if isinstance(x := rows["x"], SparseRows):
        return x.compute_column_powers(np.ones(len(x)))[1]
    return np.einsum("ij,ij->j", x, x)


def _estimate_robust_scaling(
    table: SelectionTable, stds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the medians and half the range of the central two thirds, which resist outliers."""
    x = table.subsample["x"]
    ordered = np.sort(x[draw_subsample(len(x), ROBUST_SCALE_ROWS, table.seed, "units")], axis=0)
    lower, median, upper = ordered[np.array([1, 3, 5]) * len(ordered) // 6]
    return median, np.where(upper > lower, (upper - lower) / 2, stds)
