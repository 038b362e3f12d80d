"""Stability selection for sparse CCA: refits on halves of the folds, confirmed on the others."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._cross_covariance import CrossCovarianceFolds, FoldedRows
from daskdep.methods.canonical._eigenproblem import match_components
from daskdep.methods.canonical._scores import compute_score_correlation
from daskdep.methods.canonical._sparse_decomposition import (
    COARSE_STOPPING_RULE,
    ConstraintPair,
    SparseFit,
    compute_cosine_similarity,
    fit_sparse_components,
    stack_weights,
)
from daskdep.stats.folds import FoldAssigner
from daskdep.views import RowBlock
from daskdep_workers.kernels.canonical.sparse_views import select_columns, sum_column_squares
from daskdep_workers.patterns import run_replicates

DEFAULT_SUBSAMPLES = 10
MIN_REPLICATION_Z_SCORE = 1.645
"""The one-sided 5% point, for a correlation on the half that a refit did not use."""


class HalfFit(NamedTuple):
    fit: SparseFit
    is_heldout: np.ndarray
    """For each fold, whether the fit excludes it."""


class HeldoutSums(NamedTuple):
    score_products: np.ndarray
    """With shape (refits, components, views, views)."""
    feature_products: list[np.ndarray]
    """Of each view's features with the other view's scores, as (refits, components, features)."""
    feature_squares: list[np.ndarray]
    """Over all rows."""


def choose_subsample_fold_count(n_subsamples: int) -> int:
    """A subsample is half of the folds: 6 folds give 20 distinct halves, and 12 give 924."""
    return 6 if n_subsamples <= DEFAULT_SUBSAMPLES else 12


def fit_half(
    folds: CrossCovarianceFolds,
    constraints: Sequence[ConstraintPair],
    seed: int,
    is_heldout: np.ndarray,
) -> HalfFit:
    """Use no warm start, so that the fit on all rows does not influence the selection."""
    covariance = folds.pool_folds(1 - is_heldout)
    fit, _ = fit_sparse_components(covariance, constraints, COARSE_STOPPING_RULE, seed)
    return HalfFit(fit, is_heldout)


def estimate_frequencies(
    folded: FoldedRows,
    fit: SparseFit,
    constraints: Sequence[ConstraintPair],
    n_subsamples: int,
    seed: int,
) -> list[np.ndarray]:
    """Return for each view how often a refit selects each feature, and its other half confirms it.

    Both the component and the feature must correlate with the other view's score there. Otherwise
    a chance correlation, or a level that keeps most features, would give noise a frequency of 1.
    """
    halves = run_replicates(
        partial(_fit_random_half, folded.folds, constraints, seed),
        n_subsamples,
        name="subsample",
        seed=seed,
        flops_per_replicate=4e8,
    )
    summarize = partial(_sum_heldout_products, folded.assign_folds, halves)
    sums, sizes = folded.blocks.reduce(summarize, name="replicate"), folded.folds.sizes
    counts = [np.zeros(weights.shape) for weights in stack_weights(fit)]
    for index, (half, products) in enumerate(zip(halves, sums.score_products, strict=True)):
        z_scores = compute_score_correlation(products) * np.sqrt(sizes @ half.is_heldout)
        order = match_components(compute_cosine_similarity(fit, half.fit))
        for view, weights in enumerate(stack_weights(half.fit)):
            score_squares = products[:, 1 - view, 1 - view]
            errors = np.sqrt(np.outer(sums.feature_squares[view] / sizes.sum(), score_squares))
            signed = np.sign(weights) * sums.feature_products[view][index].T
            is_confirmed = signed > MIN_REPLICATION_Z_SCORE * errors
            counts[view] += (is_confirmed & (z_scores > MIN_REPLICATION_Z_SCORE))[:, order]
    return [count / n_subsamples for count in counts]


def _fit_random_half(
    folds: CrossCovarianceFolds,
    constraints: Sequence[ConstraintPair],
    seed: int,
    rng: np.random.Generator,
) -> HalfFit:
    shuffled = rng.permutation(np.flatnonzero(folds.sizes))
    is_heldout = np.isin(np.arange(len(folds.sizes)), shuffled[: len(shuffled) // 2])
    return fit_half(folds, constraints, seed, is_heldout)


def _sum_heldout_products(
    assign_folds: FoldAssigner, halves: Sequence[HalfFit], rows: RowBlock
) -> HeldoutSums:
    """Only the features that some refit selects are read; the sums of the others are 0."""
    weights = stack_weights([pair for half in halves for pair in half.fit])
    shape = len(halves), len(halves[0].fit), -1
    is_heldout = np.array([half.is_heldout for half in halves])[:, None, assign_folds(rows)]
    used = [np.flatnonzero(matrix.any(axis=1)) for matrix in weights]
    views = [select_columns(rows[name], columns) for name, columns in zip("xy", used, strict=True)]
    scores = [
        (matrix[columns].T @ view.T).reshape(shape) * is_heldout
        for view, matrix, columns in zip(views, weights, used, strict=True)
    ]
    products = [np.zeros((*shape[:2], len(matrix))) for matrix in weights]
    squares = [np.zeros(len(matrix)) for matrix in weights]
    for index, (view, columns) in enumerate(zip(views, used, strict=True)):
        products[index][..., columns] = (scores[1 - index].reshape(-1, len(rows)) @ view).reshape(
            shape
        )
        squares[index][columns] = sum_column_squares(view)
    stacked = np.stack(scores, axis=-1)
    return HeldoutSums(stacked.mT @ stacked, products, squares)
