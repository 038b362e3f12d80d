"""Greedy search over feature subsets: backward elimination and forward selection."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._selection.subset_scoring import FeatureSubset, SubsetScorer
from daskdep_workers.kernels.independence.selection_sums import HsicGradient
from daskdep_workers.patterns import run_iterations

MIN_CANDIDATES = 5
MAX_CANDIDATES = 10
"""The number of subsets that one step evaluates in full, instead of by the gradient."""
MAX_STEP_KERNEL_EVALUATIONS = 2e7
"""Sets the number of candidates between those bounds."""
MAX_SINGLE_FORWARD_STEPS = 20
MIN_NARROW_Z_SCORE = 8
MIN_NARROW_Z_FRACTION = 0.4
"""Of the largest z-score among the bandwidth levels."""


class PathPoint(NamedTuple):
    """A subset of `size` features, at the bandwidth level where HSIC has the largest z-score."""

    size: int
    hsic: float
    bandwidth: float = np.nan
    level: int = 0
    narrowest_level: int = 0
    """The narrowest level that still has a large z-score."""


class FeatureRanking(NamedTuple):
    order: np.ndarray
    """The feature indices, most relevant first."""
    path: list[PathPoint]
    """Prefixes of `order`, shortest first."""

    def reorder_features(self, previous_ranks: np.ndarray) -> FeatureRanking:
        """Permute `order`, and keep the points whose prefixes consist of the same features."""
        prefix_ends = np.maximum.accumulate(previous_ranks) + 1
        path = [point for point in self.path if prefix_ends[point.size - 1] == point.size]
        return FeatureRanking(self.order[previous_ranks], path)


class _SearchState(NamedTuple):
    included: np.ndarray
    excluded: np.ndarray
    """Most relevant first."""
    path: list[PathPoint]


def run_backward_elimination(
    scorer: SubsetScorer, step_fraction: float, n_features: int | None
) -> FeatureRanking:
    """Run BAHSIC: adapt the bandwidth, remove the least relevant features, and repeat.

    The path includes the size `n_features`.
    """
    features = np.arange(scorer.table.feature_count)
    state = run_iterations(
        partial(_remove_features, scorer, step_fraction, n_features or 0),
        _SearchState(features, features[:0], compute_path_points(scorer, [features])),
        name="elimination",
        max_iter=len(features) - 1,
        until=lambda state: len(state.included) == 1,
    ).state
    path = {point.size: point for point in state.path}
    return FeatureRanking(np.concatenate([state.included, state.excluded]), sorted(path.values()))


def _remove_features(
    scorer: SubsetScorer, step_fraction: float, required_size: int, state: _SearchState
) -> _SearchState:
    included, excluded, path = state
    level, candidate_count = path[-1].level, _count_candidates(scorer)
    if len(included) <= candidate_count:
        subsets = [
            scorer.make_subset(np.delete(included, index), level) for index in range(len(included))
        ]
        best, point = _find_best_subset(scorer, subsets)
        return _SearchState(subsets[best].features, np.r_[included[best], excluded], [*path, point])
    subset = scorer.make_subset(included, level)
    gradient = scorer.compute_gradient(subset)
    order = included[_order_by_gradient(subset, gradient)]
    size = max(min(int(len(included) * (1 - step_fraction)), len(included) - 1), candidate_count)
    if required_size < len(included):
        size = max(size, required_size)
    path = [*path, _choose_bandwidth(scorer, subset, gradient.hsic)[0]]
    if size == candidate_count:
        path += compute_path_points(scorer, [order[:size]], path[-1].level)
    return _SearchState(np.sort(order[:size]), np.r_[order[size:], excluded], path)


def run_forward_selection(
    scorer: SubsetScorer, step_fraction: float, n_features: int | None, screening_order: np.ndarray
) -> FeatureRanking:
    """Add the feature that increases HSIC most, and repeat.

    The candidates are the best by the gradient and the first in `screening_order`. After 20
    features, each step adds `step_fraction` as many again, by the gradient alone.
    """
    size = min(n_features or MAX_SINGLE_FORWARD_STEPS, len(screening_order))
    state = run_iterations(
        partial(_add_features, scorer, step_fraction, size, screening_order),
        _SearchState(screening_order[:0], screening_order, []),
        name="forward",
        max_iter=size,
        until=lambda state: len(state.included) == size,
    ).state
    return FeatureRanking(np.concatenate([state.included, state.excluded]), state.path)


def _add_features(
    scorer: SubsetScorer,
    step_fraction: float,
    final_size: int,
    screening_order: np.ndarray,
    state: _SearchState,
) -> _SearchState:
    included, excluded, path = state
    level = path[-1].level if path else 0
    if len(included):
        subset = scorer.make_subset(included, level)
        gradient = scorer.compute_gradient(subset, partial(np.take, indices=excluded, axis=1))
        excluded = excluded[_order_by_gradient(subset, gradient)]
    if len(included) < MAX_SINGLE_FORWARD_STEPS:
        count = _count_candidates(scorer)
        screened = screening_order[~np.isin(screening_order, included)][: count // 2]
        additions = np.union1d(excluded[:count], screened)[:, None]
    else:
        count = min(int(step_fraction * len(included)) + 1, final_size - len(included))
        additions = excluded[None, :count]
    subsets = [scorer.make_subset(np.r_[included, added], level) for added in additions]
    best, point = _find_best_subset(scorer, subsets)
    remaining = excluded[~np.isin(excluded, additions[best])]
    return _SearchState(subsets[best].features, remaining, [*path, point])


def _count_candidates(scorer: SubsetScorer) -> int:
    count = MAX_STEP_KERNEL_EVALUATIONS / scorer.kernel_evaluation_count
    return int(np.clip(count, MIN_CANDIDATES, MAX_CANDIDATES))


def _order_by_gradient(subset: FeatureSubset, gradient: HsicGradient) -> np.ndarray:
    """Sort the tested features by decreasing derivative of HSIC in their weights.

    For a kernel of distances the square term is halved: it detects dependence on a feature's
    variance, but also contributes most of the noise.
    """
    square_terms = 0 if subset.kernel.name == "polynomial" else gradient.square_terms / 2
    return np.argsort(square_terms - gradient.cross_terms, kind="stable")


def compute_path_points(
    scorer: SubsetScorer, feature_sets: list[np.ndarray], level: int = 1
) -> list[PathPoint]:
    level = min(level, scorer.level_count - 1)
    subsets = [scorer.make_subset(features, level) for features in feature_sets]
    return [point for point, _ in _evaluate_subsets(scorer, subsets)]


def _evaluate_subsets(
    scorer: SubsetScorer, subsets: list[FeatureSubset]
) -> list[tuple[PathPoint, np.ndarray]]:
    return list(map(partial(_choose_bandwidth, scorer), subsets, scorer.compute_hsic(subsets)))


def _choose_bandwidth(
    scorer: SubsetScorer, subset: FeatureSubset, hsic: np.ndarray
) -> tuple[PathPoint, np.ndarray]:
    """Return the point at the best bandwidth level, and the z-scores of all levels."""
    z_scores, valid_count = scorer.compute_z_scores(subset, hsic)
    level = int(z_scores[:valid_count].argmax())
    threshold = max(MIN_NARROW_Z_SCORE, MIN_NARROW_Z_FRACTION * z_scores[level])
    narrowest_level = int(np.flatnonzero(z_scores[:valid_count] > threshold).max(initial=level))
    bandwidth = subset.get_kernel(level).bandwidth
    point = PathPoint(len(subset.features), float(hsic[level]), bandwidth, level, narrowest_level)
    return point, z_scores


def _find_best_subset(scorer: SubsetScorer, subsets: list[FeatureSubset]) -> tuple[int, PathPoint]:
    """Compare the subsets at a narrow bandwidth, because a wide one favors redundant features."""
    evaluations = _evaluate_subsets(scorer, subsets)
    strongest = np.argmax([z_scores[point.level] for point, z_scores in evaluations])
    level = evaluations[strongest][0].narrowest_level
    best = int(np.argmax([z_scores[level] for _, z_scores in evaluations]))
    return best, evaluations[best][0]
