"""Nested cross-validation of the ridge from the folds' statistics, with no pass over the data."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._eigenproblem import count_max_components, solve_eigenproblem
from daskdep.methods.canonical._folds import Folds, RefitFolds
from daskdep.methods.canonical._scores import compute_score_correlation
from daskdep.stats.folds import (
    MIN_VALIDATED_ROWS,
    N_FOLDS,
    Split,
    list_splits,
    make_training_counts,
    stack_inner_results,
)
from daskdep_workers.patterns import map_tasks

MAX_SCORED_COMPONENTS = 3
"""Ridges are compared by the held-out correlations of these leading components."""
MIN_CORRELATION_GAIN = 0.02
MIN_Z_SCORE = 2
MAX_VALIDATION_FLOPS = 1e10
"""Counted as fits times the cube of their order. Above it, fewer folds are held out."""
MIN_LARGE_FOLD_ROWS = 5000
"""Two folds of this size are sufficient to choose the ridge."""


class RidgeValidation(NamedTuple):
    best_index: int
    """The index of the chosen candidate."""
    score_products: np.ndarray
    """Of the held-out scores, as (folds, components, views, views); NaN for too few rows."""
    fold_sizes: np.ndarray

    @property
    def pooled_correlation(self) -> np.ndarray:
        """The correlation of all held-out scores together."""
        return compute_score_correlation(self.score_products.sum(axis=0))

    def compute_view_correlation(self, view: int) -> np.ndarray:
        """Return the held-out correlation of one view's scores with the sum of the others'."""
        products = self.score_products.sum(axis=0)
        is_own = np.arange(products.shape[-1]) == view
        merge = np.array([is_own, ~is_own], float)
        return compute_score_correlation(merge @ products @ merge.T)

    @property
    def mean_fold_correlation(self) -> np.ndarray:
        """The folds' mean on Fisher's z, which is robust to a single extreme score.

        The correlation in a fold of m rows is shrunk by m / (m + 1), so that one that is perfect
        by chance cannot dominate.
        """
        shrinkage = self.fold_sizes.mean() / (self.fold_sizes.mean() + 1)
        fisher_z = np.arctanh(shrinkage * compute_score_correlation(self.score_products))
        return np.clip(np.tanh(np.average(fisher_z, 0, self.fold_sizes)) / shrinkage, -1, 1)


def cross_validate_ridges(
    folds: Folds,
    candidates: np.ndarray,
    n_components: int,
    *,
    max_folds: int = N_FOLDS,
    by_redundancy: bool = False,
    refit_folds: RefitFolds | None = None,
) -> RidgeValidation:
    """Choose a row of `candidates`, and estimate the held-out correlations of that procedure.

    The criterion is the leading correlations, or the redundancy index if `by_redundancy`. The
    estimate is nested: the ridge for each held-out fold is chosen on the other folds alone.
    """
    is_nested, prefers_zero = len(candidates) > 1, not candidates[0].any()
    by_redundancy &= is_nested
    row_count = int(folds.sizes.sum())
    if row_count < MIN_VALIDATED_ROWS or np.count_nonzero(folds.sizes) < 3:
        index = 0 if prefers_zero else len(candidates) // 2
        return RidgeValidation(index, np.full((1, n_components, 2, 2), np.nan), np.ones(1))
    ranks = [min(count, row_count) for count in folds.feature_counts]
    matrix_order = max(ranks) if len(ranks) == 2 else 0.7 * sum(ranks)
    flops = (len(candidates) + 2) * float(matrix_order) ** 3
    validation_folds = _choose_validation_folds(folds.sizes, flops, max_folds, is_nested=is_nested)
    splits = list_splits(validation_folds, is_nested=is_nested)
    scored_count = min(MAX_SCORED_COMPONENTS, count_max_components(ranks))
    fitted_count = n_components if by_redundancy else max(n_components, scored_count)
    evaluate = partial(_evaluate_split, folds, refit_folds, candidates, fitted_count, by_redundancy)
    results = map_tasks(evaluate, splits, name="cross_validate", flops_per_item=flops)
    products = dict(zip(splits, results, strict=True))
    fold_size = int(folds.sizes[validation_folds[0]])

    def choose_ridge(outer_split: Split, min_z_score: float = MIN_Z_SCORE) -> int:
        if not is_nested:
            return 0
        inner = stack_inner_results(outer_split, validation_folds, products)
        if by_redundancy:
            return _choose_by_redundancy(inner.sum(axis=0), fold_size * len(inner))
        threshold = min_z_score if prefers_zero else None
        return _choose_by_correlation(inner[:, :, :scored_count], fold_size, threshold)

    # The inner folds have fewer rows, so a significance requirement would often keep a ridge of 0
    # where the final fit does not.
    outer_products = [
        products[fold,][fold][choose_ridge((fold,), min_z_score=0), :n_components]
        for fold in validation_folds
    ]
    return RidgeValidation(
        choose_ridge(()), np.array(outer_products), folds.sizes[validation_folds]
    )


def _choose_validation_folds(
    sizes: np.ndarray, flops_per_fit: float, max_folds: int, *, is_nested: bool
) -> list[int]:
    """Return the folds to hold out. The others are in every training set."""
    folds = np.flatnonzero(sizes)[:max_folds].tolist()
    if is_nested and sizes[folds[0]] >= MIN_LARGE_FOLD_ROWS:
        return folds[:2]
    while (
        len(folds) > 2
        and flops_per_fit * len(list_splits(folds, is_nested=is_nested)) > MAX_VALIDATION_FLOPS
    ):
        folds.pop()
    return folds


def _evaluate_split(
    folds: Folds,
    refit_folds: RefitFolds | None,
    ridges: np.ndarray,
    n_components: int,
    by_redundancy: bool,
    split: Split,
) -> dict[int, np.ndarray]:
    """Fit without the folds of `split`, and return the score products on each of them."""
    counts = make_training_counts(split, len(folds.sizes))
    folds = refit_folds(counts) if refit_folds else folds
    training = folds.whiten_views(counts, for_ridge=bool(ridges.any()), allow_cholesky=True)
    _, weights, _, variance_explained = solve_eigenproblem(training, ridges, n_components)
    if by_redundancy:
        weights = [matrix * np.sqrt(variance_explained)[:, None] for matrix in weights]
    return {fold: folds.compute_score_products(training, weights, fold) for fold in split}


def _choose_by_redundancy(products: np.ndarray, row_count: int) -> int:
    """Maximize Stewart and Love's redundancy: variance explained times squared correlation.

    Each correlation is first reduced by `MIN_Z_SCORE` standard errors, which chance could give.
    """
    excess = np.maximum(compute_score_correlation(products) - MIN_Z_SCORE / np.sqrt(row_count), 0)
    redundancy = (np.trace(products, axis1=-2, axis2=-1) * excess**2).sum(axis=-1)
    return int(np.round(redundancy / row_count, 9).argmax())


def _choose_by_correlation(products: np.ndarray, fold_size: int, min_z_score: float | None) -> int:
    """Return the best candidate; given `min_z_score`, the first unless the gain is significant.

    A component is weighted by its highest held-out correlation, so that noise components add
    little variance to the comparison.
    """
    importance = np.maximum(compute_score_correlation(products.sum(axis=0)).max(axis=0), 1e-3)
    criteria = compute_score_correlation(products) @ (importance / importance.sum())
    best = int(np.round(criteria.mean(axis=0), 6).argmax())
    if min_z_score is None:
        return best
    gains = criteria[:, best] - criteria[:, 0]
    std = gains.std(ddof=1) if len(gains) > 2 else (1 - criteria[:, 0].mean() ** 2) / fold_size**0.5
    min_gain = max(MIN_CORRELATION_GAIN, min_z_score * std / np.sqrt(len(gains)))
    return best if gains.mean() > min_gain else 0
