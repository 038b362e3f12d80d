"""Ranks the features of a table: screening, greedy search, then conditional tests."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._design_rows import compute_q_values
from daskdep.methods.independence._selection.conditional_tests import (
    compute_conditional_significance,
    rerank_by_significance,
)
from daskdep.methods.independence._selection.exact_scorer import ExactScorer
from daskdep.methods.independence._selection.linear import (
    compute_feature_scores,
    rank_by_scores,
    run_ridge_elimination,
)
from daskdep.methods.independence._selection.nystrom_scorer import NystromScorer
from daskdep.methods.independence._selection.screening import (
    FAMILYWISE_ERROR_RATE,
    MIN_SIGNIFICANCE,
    TEST_MULTIPLICITY,
    ScreeningResult,
    compute_correlation_p_values,
    convert_to_p_values,
    screen_features,
)
from daskdep.methods.independence._selection.search import (
    FeatureRanking,
    run_backward_elimination,
    run_forward_selection,
)
from daskdep.methods.independence._selection.subset_scoring import SubsetScorer
from daskdep.methods.independence._selection.table import SelectionTable
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.settings import get_setting

MAX_EXACT_SHORTLIST = 8192
"""A kernel on more features is nearly linear, so it would detect no more than screening does."""
MIN_RIDGE_SHORTLIST = 2000
MIN_NYSTROM_SHORTLIST = 16
NYSTROM_SHORTLIST_MARGIN = 6
"""The number of features on the shortlist in addition to `n_features`."""
MAX_SIGNIFICANT_SHORTLIST = 128
FINE_STEP_FRACTION = 0.1
COARSE_STEP_FRACTION = 0.3
MAX_FINE_STEP_SIZE = 2e8
"""In samples squared times features."""


class SelectionResult(NamedTuple):
    ranking: FeatureRanking
    selected_count: int
    p_values: np.ndarray
    scores: np.ndarray | None = None
    """Each feature's score, for a criterion that scores features individually."""


@dataclass(frozen=True)
class FeatureRanker:
    """The parameters of `select_features`. `n_features=None` selects the significant features."""

    n_features: int | None
    fdr: float | None
    is_forward: bool
    criterion: str
    kernel: Kernel
    bandwidth: float | str
    ridge: float
    step_fraction: float | None
    is_exact: bool
    class_count: int

    @property
    def _is_linear(self) -> bool:
        return self.criterion != "hsic" or self.kernel.name == "linear"

    def rank_features(
        self, table: SelectionTable, design_p_values: np.ndarray | None = None
    ) -> SelectionResult:
        """`design_p_values` replace the tests on `table`, which assume independent rows."""
        if self._is_linear:
            return self._rank_by_linear_criterion(table, design_p_values)
        if design_p_values is None:
            ranking, significance = self._rank_by_hsic(table, screen_features(table))
            p_values = convert_to_p_values(significance)
        else:
            screening = ScreeningResult.from_p_values(table, design_p_values)
            ranking, p_values = self._rank_by_hsic(table, screening)[0], design_p_values
        is_significant = self._find_significant(p_values)
        if self.n_features is None:  # Some significant features may be beyond the shortlist.
            ranks = np.argsort(~is_significant[ranking.order], kind="stable")
            ranking = ranking.reorder_features(ranks)
        return SelectionResult(ranking, self.n_features or int(is_significant.sum()), p_values)

    def compute_p_values(self, table: SelectionTable) -> np.ndarray:
        """Test the features of a table in memory. The conditional tests require an exact search."""
        if self._is_linear:
            return compute_correlation_p_values(table)
        screening = screen_features(table)
        if not self.is_exact:
            return convert_to_p_values(screening.significance)
        return convert_to_p_values(self._rank_by_hsic(table, screening)[1])

    def _find_significant(self, p_values: np.ndarray) -> np.ndarray:
        if self.fdr is not None:
            return compute_q_values(p_values) <= self.fdr
        error_rate = FAMILYWISE_ERROR_RATE
        if not self._is_linear:
            error_rate = TEST_MULTIPLICITY * np.exp(-MIN_SIGNIFICANCE)
        return p_values < error_rate / len(p_values)

    def _rank_by_linear_criterion(
        self, table: SelectionTable, design_p_values: np.ndarray | None
    ) -> SelectionResult:
        """With `fdr` or a design, the significant features are ranked first."""
        p_values = self.compute_p_values(table) if design_p_values is None else design_p_values
        is_significant = self._find_significant(p_values)
        count = self.n_features or int(is_significant.sum())
        is_promoted = is_significant & (self.fdr is not None or design_p_values is not None)
        if self.criterion == "regularised":
            return SelectionResult(self._rank_by_ridge(table, count, is_promoted), count, p_values)
        scores = compute_feature_scores(table, self.criterion, self.class_count)
        return SelectionResult(rank_by_scores(scores, is_promoted), count, p_values, scores)

    def _choose_step_fraction(self, table: SelectionTable) -> float:
        is_small = table.n_samples**2 * table.feature_count < MAX_FINE_STEP_SIZE
        return self.step_fraction or (FINE_STEP_FRACTION if is_small else COARSE_STEP_FRACTION)

    def _rank_by_ridge(
        self, table: SelectionTable, selected_count: int, is_promoted: np.ndarray
    ) -> FeatureRanking:
        size = max(
            get_setting("max-selection-values") // table.n_samples,
            MIN_RIDGE_SHORTLIST,
            selected_count,
        )
        order = np.arange(table.feature_count)
        if table.feature_count > size:
            order = np.lexsort((-screen_features(table).significance, ~is_promoted))
        shortlist = table.select_features(order[:size])
        step_fraction = self._choose_step_fraction(shortlist)
        ranking = run_ridge_elimination(
            shortlist, self.ridge, step_fraction, selected_count, is_promoted[order[:size]]
        )
        return _extend_ranking(ranking, order)

    def _rank_by_hsic(
        self, table: SelectionTable, screening: ScreeningResult
    ) -> tuple[FeatureRanking, np.ndarray]:
        """Return the ranking, and each feature's significance."""
        order = screening.order
        if not self.is_exact and table.feature_count > MIN_NYSTROM_SHORTLIST:
            screening, order = self._add_subsample_search(table, screening)
        size = self._choose_shortlist_size(table, screening)
        order[:size].sort()
        shortlist, significance = order[:size], screening.significance.copy()
        candidates = table.select_features(shortlist) if size < table.feature_count else table
        screening = screening.select_features(shortlist)

        scorer, step_fraction = (
            self._make_scorer(candidates),
            self._choose_step_fraction(candidates),
        )
        if self.is_forward:
            ranking = run_forward_selection(scorer, step_fraction, self.n_features, screening.order)
        else:
            ranking = run_backward_elimination(scorer, step_fraction, self.n_features)

        if not screening.is_final:
            significance[shortlist] = compute_conditional_significance(
                scorer, ranking, screening, table.feature_count
            )
        is_significant = self._find_significant(convert_to_p_values(significance))[shortlist]
        selected_count = int(np.clip(self.n_features or is_significant.sum(), 1, len(shortlist)))
        ranking = rerank_by_significance(
            scorer, ranking, significance[shortlist], is_significant, selected_count
        )
        return _extend_ranking(ranking, order), significance

    def _choose_shortlist_size(self, table: SelectionTable, screening: ScreeningResult) -> int:
        if self.is_exact:
            loadable_count = min(
                get_setting("max-selection-values") // table.n_samples, MAX_EXACT_SHORTLIST
            )
            return max(loadable_count, self.n_features or 1)
        is_significant = self._find_significant(convert_to_p_values(screening.significance))
        return max(
            MIN_NYSTROM_SHORTLIST,
            (self.n_features or 0) + NYSTROM_SHORTLIST_MARGIN,
            min(int(is_significant.sum()), MAX_SIGNIFICANT_SHORTLIST),
        )

    def _make_scorer(self, table: SelectionTable) -> SubsetScorer:
        if self.is_exact:
            return ExactScorer(table.load_rows(), self.kernel, self.bandwidth)
        return NystromScorer(table.persist(), self.kernel, self.bandwidth)

    def _add_subsample_search(
        self, table: SelectionTable, screening: ScreeningResult
    ) -> tuple[ScreeningResult, np.ndarray]:
        """Add an exact search on the subsample, which can detect interactions of any order.

        In the returned order the significant features come first, and otherwise the two rankings
        are interleaved.
        """
        subsample = table.with_rows(table.subsample)
        ranking, significance = replace(self, is_exact=True)._rank_by_hsic(subsample, screening)
        ranks = np.minimum(np.argsort(screening.order), np.argsort(ranking.order) + 0.5)
        is_significant = self._find_significant(convert_to_p_values(significance))
        return screening._replace(significance=significance), np.lexsort((ranks, ~is_significant))


def _extend_ranking(ranking: FeatureRanking, order: np.ndarray) -> FeatureRanking:
    """Convert a ranking of the first features of `order` to a ranking of all of them."""
    return FeatureRanking(np.r_[order[ranking.order], order[len(ranking.order) :]], ranking.path)
