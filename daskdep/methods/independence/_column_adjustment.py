"""Transforms the columns of a view so that they depend little on the nuisance regressors.

Any function of a column and the regressors preserves conditional independence. A kernel then
resolves the anomalies, and the conditional means of its features are smooth enough to be fitted.
"""

from dataclasses import replace

import numpy as np

from daskdep.methods.independence._kernel_families import compute_rank_fractions
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.resampling import MIN_RESIDUAL_DOF
from daskdep.stats.row_variance import divide_by_fitted_scales

MAX_RESIDUAL_RANGE = 0.9
"""Relative to a column's interquartile range."""
MAX_TIED_FRACTION = 0.1
FREQUENCY_COUNT = 4
MIN_IMPROVEMENT = 0.02
"""In explained variance. A fitted transformation adds noise, so the simpler one is preferred."""


def adjust_columns(
    values: np.ndarray, basis: np.ndarray, scale_basis: np.ndarray | None
) -> np.ndarray:
    """Replace each column that the orthonormal `basis` explains in part by residuals, at its scale.

    The values or their normal scores, studentized by a location-scale regression on the smaller
    `scale_basis`, are used if they depend less on `basis`. In a sparse column most residuals would
    be a function of the regressors, so it stays as it is.
    """
    from scipy.special import ndtri

    sample = ExchangeableSample("samples", [], np.zeros(len(values), np.int64), False, basis)
    if sample.residual_dof < MIN_RESIDUAL_DOF:
        return values
    residuals, ranges = sample.remove_nuisance(values), _compute_ranges(values)
    shrinkage = np.sqrt(1 - basis.shape[1] / len(values))
    residual_ranges = _compute_ranges(residuals)
    is_explained = residual_ranges < MAX_RESIDUAL_RANGE * shrinkage * ranges
    # Residuals that are rounding error become 0.
    scales = np.where(residual_ranges > 1e-6 * ranges, residual_ranges, np.inf)
    best = np.where(is_explained, residuals * (ranges / scales), values)
    if scale_basis is not None:
        min_explained = _compute_explained_fractions(best, sample)
        coarse = replace(sample, nuisance=scale_basis)
        for own in values, ndtri(compute_rank_fractions(values)):
            candidate = divide_by_fitted_scales(coarse.remove_nuisance(own), coarse)
            explained = _compute_explained_fractions(candidate, sample)
            is_better = explained < min_explained - MIN_IMPROVEMENT
            min_explained[is_better], candidate = explained[is_better], candidate[:, is_better]
            best[:, is_better] = candidate * ranges[is_better] / _compute_ranges(candidate)
    ordered, offset = np.sort(values, axis=0), max(int(MAX_TIED_FRACTION * len(values)), 1)
    return np.where((ordered[offset:] > ordered[:-offset]).all(axis=0), best, values)


def _compute_ranges(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.subtract(*np.quantile(values, [0.75, 0.25], axis=0)))


def _compute_explained_fractions(values: np.ndarray, sample: ExchangeableSample) -> np.ndarray:
    """Return for each column the mean adjusted R² of cosines of its ranks."""
    angles, total = np.pi * compute_rank_fractions(values), np.zeros(values.shape[1])
    for frequency in range(1, FREQUENCY_COUNT + 1):
        cosines = np.cos(frequency * angles)
        variances = cosines.var(axis=0, ddof=1)
        unexplained = (sample.remove_nuisance(cosines) ** 2).sum(axis=0) / sample.residual_dof
        total += np.maximum(variances - unexplained, 0) / np.where(variances > 0, variances, 1)
    return total / FREQUENCY_COUNT
