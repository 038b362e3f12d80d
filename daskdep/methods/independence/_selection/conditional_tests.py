"""Tests each feature given the top-ranked ones, and moves the significant features to the front.

While most features are noise, the kernel has little power, so the search eliminates some relevant
features early. Given the top-ranked features, they are detectable.
"""

from functools import partial

import numpy as np

from daskdep.methods.independence._design_rows import MIN_P_VALUE
from daskdep.methods.independence._selection.screening import MIN_SIGNIFICANCE, ScreeningResult
from daskdep.methods.independence._selection.search import (
    MAX_CANDIDATES,
    FeatureRanking,
    compute_path_points,
)
from daskdep.methods.independence._selection.subset_scoring import SubsetScorer
from daskdep.stats.null_distributions import CHI2_SKEWNESS, compute_gamma_tail

MAX_RECOMPUTED_PATH_SIZE = 64


def compute_conditional_significance(
    scorer: SubsetScorer, ranking: FeatureRanking, screening: ScreeningResult, test_count: int
) -> np.ndarray:
    """Return the larger of each feature's significance in screening and given the top features.

    The statistic of a column u is uᵀMu, where M combines the kernels of the target and of the given
    features. Its p-value is Bonferroni-adjusted for `test_count` tests.
    """
    order, significance = ranking.order, screening.significance.copy()

    def test_features(given: np.ndarray, tested: np.ndarray) -> None:
        tested = tested[significance[tested] <= MIN_SIGNIFICANCE]
        if not (len(given) and len(tested)):
            return
        nearest = min(ranking.path, key=lambda point: abs(point.size - len(given) - 1))
        subset = scorer.make_subset(given, nearest.narrowest_level)
        select_tested = partial(_take_standardized, tested, screening.stds[tested])
        cross_terms = scorer.compute_gradient(subset, select_tested).cross_terms
        z_scores = cross_terms / (scorer.estimate_cross_term_std(subset) or np.inf)
        # The inflation factor scales the χ² variable, which is 1 + √2 z.
        inflation = scorer.table.variance_inflation[tested]
        z_scores = z_scores / inflation - (1 - 1 / inflation) / np.sqrt(2)
        p_values = np.maximum(compute_gamma_tail(z_scores, CHI2_SKEWNESS), MIN_P_VALUE)
        significance[tested] = np.maximum(significance[tested], -np.log(p_values * test_count))

    top = order[:MAX_CANDIDATES]
    for index in range(1, len(top)):
        test_features(top[:index], top[index : index + 1])
    # The first of several purely interacting features is significant only given the later ones.
    prefix = top[: np.flatnonzero(significance[top] > MIN_SIGNIFICANCE).max(initial=-1) + 1]
    for index in reversed(range(len(prefix))):
        test_features(np.delete(prefix, index), prefix[index : index + 1])
    test_features(order[significance[order] > MIN_SIGNIFICANCE][:MAX_CANDIDATES], order)
    return significance


def _take_standardized(features: np.ndarray, stds: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x.take(features, axis=1) / stds


def rerank_by_significance(
    scorer: SubsetScorer,
    ranking: FeatureRanking,
    significance: np.ndarray,
    is_significant: np.ndarray,
    required_size: int,
) -> FeatureRanking:
    """Return the ranking with the significant features first, and a path with `required_size`.

    The other features are ordered by both their rank and their significance. The search overfits
    with few samples per feature, so the weight of the rank is that ratio.
    """
    significance = significance[ranking.order]
    rank_weight = scorer.table.n_samples / scorer.table.feature_count
    keys = rank_weight * np.log1p(np.arange(len(significance))) - significance
    keys[is_significant[ranking.order]] = -np.inf
    order, valid_points = ranking.reorder_features(np.argsort(keys, kind="stable"))
    path = {point.size: point for point in valid_points}
    sizes = {point.size for point in ranking.path if point.size <= MAX_RECOMPUTED_PATH_SIZE}
    if missing_sizes := sorted((sizes | {required_size}) - path.keys()):
        points = compute_path_points(scorer, [order[:size] for size in missing_sizes])
        path |= {point.size: point for point in points}
    return FeatureRanking(order, sorted(path.values()))
