"""The pass of group factor analysis: each sample's factors, and the sufficient statistics.

A sample's regressors x are its factors z, followed by its row of the design matrix. A symmetric
matrix of each sample or feature is packed as its upper triangle, so that a sum over the observed
values is one matrix product. No state of a sample is kept between passes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from daskdep_workers.kernels.bayesian.gfa_likelihoods import (
    ViewParameters,
    compute_logistic_constant,
    compute_logistic_terms,
    compute_logistic_weights,
    summarize_dispersion,
)

MAX_LOCAL_ITERATIONS = 30
LOCAL_TOLERANCE = 0.01
"""The squared Mahalanobis length of the update at which a sample's factors have converged."""
MAX_RELAXATION = 4.0


class ObservedView(NamedTuple):
    """The rows of a batch that a view has."""

    rows: np.ndarray
    values: Any
    """An array with 0 for missing values. Without `is_observed` it may be a sparse block."""
    is_observed: np.ndarray | None
    """None if the view is Gaussian and its rows are complete. A logistic view has all rows."""


class Batch(NamedTuple):
    design: np.ndarray
    views: list[ObservedView]
    weight: float = 1.0
    """The number of samples that each row represents."""


class FactorPosterior(NamedTuple):
    """Samples with the same observed values share a covariance, whose index is in `patterns`."""

    mean: np.ndarray
    covariances: np.ndarray
    patterns: np.ndarray


class ViewStatistics(NamedTuple):
    """The expected log-likelihood of feature d is τ (w·b - w·Aw/2) plus terms without w."""

    gram: np.ndarray
    """A, as (regressors, regressors, features), with one feature if all have the same."""
    cross: np.ndarray
    """b, as (regressors, features)."""
    constant: float


class Statistics(NamedTuple):
    views: list[ViewStatistics]
    gram: np.ndarray
    """The sum of E[xxᵀ] over the samples."""
    log_determinant: float
    """The sum of the log-determinants of the factors' posterior covariances."""
    n_samples: float


@cache
def _get_packing(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column of each packed element, and each matrix element's packed index."""
    rows, columns = np.triu_indices(size)
    indices = np.empty((size, size), np.intp)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return rows, columns, indices


def _pack_loadings(view: ViewParameters) -> np.ndarray:
    """Return τ E[wwᵀ] as (packed elements, features)."""
    size, feature_count = view.mean.shape
    packed, weighted = (
        np.empty((size * (size + 1) // 2, feature_count)),
        view.mean * view.noise_precision,
    )
    for row, start in enumerate(_get_packing(size)[2].diagonal()):
        np.multiply(view.mean[row:], weighted[row], out=packed[start : start + size - row])
        packed[start] += view.variance[row] * view.noise_precision
    return packed


def _pack_regressors(regressors: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Return E[xxᵀ] as (samples, packed elements)."""
    rows, columns, _ = _get_packing(regressors.shape[1])
    packed, is_factor = regressors[:, rows] * regressors[:, columns], columns < covariances.shape[1]
    packed[:, is_factor] += covariances[:, rows[is_factor], columns[is_factor]]
    return packed


def _compute_squared_predictor(
    regressors: np.ndarray, loadings: np.ndarray, size: int
) -> np.ndarray:
    """Return E[η²] from the packed moments, in which an off-diagonal element counts twice."""
    rows, columns, _ = _get_packing(size)
    return (regressors * np.where(rows == columns, 1, 2)) @ loadings


def _split_quadratic(
    packed: np.ndarray, design: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and linear term of z in -xᵀQx/2, given each sample's packed Q."""
    factor_count, indices = size - design.shape[1], _get_packing(size)[2]
    cross = packed[:, indices[:factor_count, factor_count:]]
    return packed[:, indices[:factor_count, :factor_count]], -np.matvec(cross, design)


def _find_patterns(batch: Batch) -> np.ndarray:
    row_count = len(batch.design)
    if any(observed.is_observed is not None for observed in batch.views):
        return np.arange(row_count)
    patterns = np.zeros(row_count, np.intp)
    for observed in batch.views:
        if len(observed.rows) < row_count:
            patterns *= 2
            patterns[observed.rows] += 1
            patterns = np.unique(patterns, return_inverse=True)[1]
    return patterns


def infer_factors(views: Sequence[ViewParameters], batch: Batch) -> FactorPosterior:
    """Return the optimal Gaussian posterior of each sample's factors, given the loadings."""
    design, patterns, size = batch.design, _find_patterns(batch), len(views[0].mean)
    factor_count = size - design.shape[1]
    precisions = np.tile(np.eye(factor_count), (patterns.max() + 1, 1, 1))
    linear, logistic_views = np.zeros((len(design), factor_count)), []
    for view, (rows, values, is_observed) in zip(views, batch.views, strict=True):
        weighted = view.mean[:factor_count] * (view.weight * view.noise_precision)
        if is_observed is None:
            moments = weighted @ view.mean.T
            variances = view.weight * view.variance[:factor_count] @ view.noise_precision
            precisions[np.unique(patterns[rows])] += moments[:, :factor_count] + np.diag(variances)
            linear[rows] += values @ weighted.T - design[rows] @ moments[:, factor_count:].T
        elif view.is_logistic:
            trials, centered = compute_logistic_terms(view, values, is_observed)
            linear += centered @ weighted.T
            logistic_views.append((view.weight * trials, _pack_loadings(view)))
        else:
            packed = view.weight * (is_observed.astype(float) @ _pack_loadings(view).T)
            precision, shift = _split_quadratic(packed, design[rows], size)
            precisions[rows] += precision
            linear[rows] += values @ weighted.T + shift
    if logistic_views:
        return _iterate_logistic_bound(precisions, linear, design, logistic_views)
    covariances = np.linalg.inv(precisions)
    return FactorPosterior(np.matvec(covariances[patterns], linear), covariances, patterns)


def _iterate_logistic_bound(
    precisions: np.ndarray,
    linear: np.ndarray,
    design: np.ndarray,
    views: list[tuple[np.ndarray, np.ndarray]],
) -> FactorPosterior:
    """Alternate between ξ and the factors of each sample, with Barzilai-Borwein step lengths.

    Each sample stops by its own criterion, so the result does not depend on its batch.
    """
    mean, covariances = np.zeros_like(linear), np.zeros_like(precisions)
    size, active = linear.shape[1] + design.shape[1], np.arange(len(linear))
    last_update, lengths = np.zeros_like(linear), np.ones(len(linear))
    for iteration in range(MAX_LOCAL_ITERATIONS):
        regressors = _pack_regressors(
            np.hstack([mean[active], design[active]]), covariances[active]
        )
        packed = np.zeros_like(regressors)
        for trials, loadings in views:
            squared_predictor = _compute_squared_predictor(regressors, loadings, size)
            packed += compute_logistic_weights(squared_predictor, trials[active]) @ loadings.T
        precision, shift = _split_quadratic(packed, design[active], size)
        precision += precisions[active]
        covariances[active] = np.linalg.inv(precision)
        gradient = linear[active] + shift - np.matvec(precision, mean[active])
        update = np.matvec(covariances[active], gradient)
        if iteration > 1:
            decrease = np.vecdot(last_update, last_update - update)
            secant = lengths * np.vecdot(last_update, last_update) / np.maximum(decrease, 1e-300)
            lengths = np.where(decrease > 0, np.clip(secant, 1, MAX_RELAXATION), 1)
        mean[active] += lengths[:, None] * update
        is_moving = (np.vecdot(update, gradient) > LOCAL_TOLERANCE) | (iteration == 0)
        active, last_update, lengths = active[is_moving], update[is_moving], lengths[is_moving]
        if not len(active):
            break
    return FactorPosterior(mean, covariances, np.arange(len(mean)))


def summarize_batch(views: Sequence[ViewParameters], batch: Batch) -> Statistics:
    """Infer the factors, and return the statistics on which the bound and the updates depend."""
    posterior = infer_factors(views, batch)
    regressors = np.hstack([posterior.mean, batch.design])
    size, summaries = regressors.shape[1], []
    if any(observed.is_observed is not None for observed in batch.views):
        packed = _pack_regressors(regressors, posterior.covariances)
    for view, (rows, values, is_observed) in zip(views, batch.views, strict=True):
        constant = 0.0
        if is_observed is None:
            gram = _sum_moments(regressors, posterior, rows)[..., None]
        else:
            if view.is_logistic:
                trials, values = compute_logistic_terms(view, values, is_observed)
                squared_predictor = _compute_squared_predictor(packed, _pack_loadings(view), size)
                weights = compute_logistic_weights(squared_predictor, trials)
                constant = compute_logistic_constant(squared_predictor, trials, weights)
            else:
                weights = is_observed.astype(float)
            gram = (packed[rows].T @ weights)[_get_packing(size)[2]]
        cross = np.ascontiguousarray(regressors[rows].T) @ values
        summaries.append(ViewStatistics(gram, cross, constant))
    log_determinants = np.linalg.slogdet(posterior.covariances).logabsdet[posterior.patterns]
    gram = _sum_moments(regressors, posterior, np.arange(len(regressors)))
    statistics = Statistics(summaries, gram, float(log_determinants.sum()), len(regressors))
    return statistics if batch.weight == 1 else _scale_statistics(statistics, batch.weight)


def _sum_moments(
    regressors: np.ndarray, posterior: FactorPosterior, rows: np.ndarray
) -> np.ndarray:
    selected, factors = regressors[rows], slice(posterior.mean.shape[1])
    counts = np.bincount(posterior.patterns[rows], minlength=len(posterior.covariances))
    moments = selected.T @ selected
    moments[factors, factors] += np.tensordot(counts, posterior.covariances, 1)
    return moments


def _scale_statistics(statistics: Statistics, weight: float) -> Statistics:
    views = [ViewStatistics._make(weight * total for total in view) for view in statistics.views]
    return Statistics._make([views, *(weight * total for total in statistics[1:])])


def compute_predictor_moments(
    view: ViewParameters, posterior: FactorPosterior, design: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of the linear predictor of each sample and feature."""
    regressors, factors = np.hstack([posterior.mean, design]), slice(posterior.mean.shape[1])
    loadings = view._replace(
        mean=view.mean[factors], variance=view.variance[factors], noise_precision=np.ones(1)
    )
    packed = _pack_regressors(np.zeros(posterior.covariances.shape[:2]), posterior.covariances)
    variance = _compute_squared_predictor(packed, _pack_loadings(loadings), factors.stop)
    return regressors @ view.mean, variance[posterior.patterns] + regressors**2 @ view.variance


def summarize_dispersions(views: Sequence[ViewParameters], batch: Batch) -> dict[int, np.ndarray]:
    """Return the sums of `summarize_dispersion` of each negative binomial view, by its index."""
    posterior = infer_factors(views, batch)
    return {
        index: summarize_dispersion(
            view, values, is_observed, *compute_predictor_moments(view, posterior, batch.design)
        )
        for index, (view, (_, values, is_observed)) in enumerate(
            zip(views, batch.views, strict=True)
        )
        if view.likelihood == "negative_binomial" and is_observed is not None
    }
