"""Out-of-bag validation of the contingency table of associative clustering."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from daskdep.methods.clustering._preparation import PreparedViews, Subsample
from daskdep.methods.clustering._voronoi import VoronoiEstimator
from daskdep.stats.contingency_tests import (
    compute_conditional_residuals,
    compute_deviance_residuals,
    compute_log_bayes_factor,
    find_significant_cells,
    shrink_to_residuals,
)
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep_workers.kernels.clustering.voronoi_tables import ArrayPair
from daskdep_workers.kernels.contingency import count_pairs
from daskdep_workers.kernels.memberships import find_nearest_centers
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_replicates

REFIT_MAX_ITER = 20
PERMUTATION_COUNT = 400
HELDOUT_PERMUTATION_COUNT = 40
"""Smaller, because the residuals of the refits are averaged."""
MIN_RESIDUAL = 1e-3
"""A smaller residual is rounding error, and has no sign."""


class CellValidation(NamedTuple):
    """The outputs of `associative_clustering` with these names."""

    surprise: np.ndarray
    stability: np.ndarray
    overlap: np.ndarray
    heldout_log_bayes_factor: float


class _Refit(NamedTuple):
    is_out_of_bag: np.ndarray
    heldout_labels: ArrayPair
    jaccard_indices: np.ndarray


def compute_cell_residuals(
    prepared: PreparedViews, prototypes: ArrayPair, table: np.ndarray
) -> np.ndarray:
    """Return a z-score of each cell: from `table`, or from the subsample given its design."""
    if not prepared.design.is_conditional:
        return compute_deviance_residuals(table)
    labels = list(map(find_nearest_centers, prepared.subsample.preprocessed_views, prototypes))
    rng = make_generator(prepared.data.options.seed, "cell_permutations")
    return compute_conditional_residuals(
        prepared.design, labels, table.shape, PERMUTATION_COUNT, rng
    )


def validate_cells(
    prepared: PreparedViews,
    estimator: VoronoiEstimator,
    prototypes: ArrayPair,
    residuals: np.ndarray,
    n_bootstrap: int,
) -> CellValidation:
    """Refit to bootstrap resamples of the subsample, and test each cell on the out-of-bag rows."""
    design, subsample, seed = prepared.design, prepared.subsample, prepared.data.options.seed
    labels = list(map(find_nearest_centers, subsample.preprocessed_views, prototypes))
    refit = partial(_refit_resample, estimator, subsample, labels, design.draw_bootstrap_counts)
    refits = run_replicates(refit, n_bootstrap, name="bootstrap", seed=seed)
    evaluate = partial(_evaluate_refit, design, residuals.shape, make_generator(seed, "heldout"))
    tables, heldout_residuals = map(np.array, zip(*map(evaluate, refits), strict=True))
    log_bayes_factors = [compute_log_bayes_factor(table, estimator.prior)[0] for table in tables]
    return CellValidation(
        surprise=find_significant_cells(residuals, heldout_residuals),
        stability=(np.sign(residuals) * heldout_residuals > MIN_RESIDUAL).mean(axis=0),
        overlap=np.mean([refit.jaccard_indices for refit in refits], axis=0),
        heldout_log_bayes_factor=float(np.mean(log_bayes_factors)),
    )


def _evaluate_refit(
    design: SubsampleDesign, shape: tuple[int, ...], rng: np.random.Generator, refit: _Refit
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-bag table and its residuals, both corrected for `design`."""
    labels = refit.heldout_labels
    table = count_pairs(labels[0], labels[1], (shape[0], shape[1]))
    if not design.is_conditional:
        return table, compute_deviance_residuals(table)
    residuals = compute_conditional_residuals(
        design.take(refit.is_out_of_bag), labels, shape, HELDOUT_PERMUTATION_COUNT, rng
    )
    return shrink_to_residuals(table, residuals), residuals


def _refit_resample(
    estimator: VoronoiEstimator,
    subsample: Subsample,
    reference_labels: ArrayPair,
    draw_resample_counts: Callable[[np.random.Generator], np.ndarray],
    rng: np.random.Generator,
) -> _Refit:
    """Refit to one resample, and number the clusters like `reference_labels`."""
    draw_counts = draw_resample_counts(rng)
    resample = subsample.take(np.repeat(np.arange(len(subsample)), draw_counts))
    fit = estimator.fit_from_variates(resample, REFIT_MAX_ITER, rng)
    shape, is_in_bag = (estimator.cluster_counts[0], estimator.cluster_counts[1]), draw_counts > 0
    refit_labels = map(find_nearest_centers, subsample.preprocessed_views, fit.prototypes)
    labels = list(map(partial(_match_clusters, is_in_bag), refit_labels, reference_labels, shape))
    jaccard_indices = _compute_jaccard_indices(reference_labels, labels, shape)
    return _Refit(~is_in_bag, [values[~is_in_bag] for values in labels], jaccard_indices)


def _match_clusters(
    mask: np.ndarray, labels: np.ndarray, reference: np.ndarray, n_clusters: int
) -> np.ndarray:
    """Renumber `labels` for maximum agreement with `reference` on the rows in `mask`."""
    confusion = count_pairs(labels[mask], reference[mask], (n_clusters, n_clusters))
    return linear_sum_assignment(confusion, maximize=True)[1][labels]


def _compute_jaccard_indices(
    first: ArrayPair, second: ArrayPair, shape: tuple[int, int]
) -> np.ndarray:
    """Compare the samples of each cell under two pairs of partitions; 1 if both are empty."""
    is_same_cell = (first[0] == second[0]) & (first[1] == second[1])
    intersection = count_pairs(first[0][is_same_cell], first[1][is_same_cell], shape)
    union = count_pairs(first[0], first[1], shape) + count_pairs(second[0], second[1], shape)
    union = union - intersection
    return np.divide(intersection, union, out=np.ones(shape), where=union > 0)
