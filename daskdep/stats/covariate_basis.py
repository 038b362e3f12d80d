"""A nonlinear expansion of covariates, for tests of conditional independence.

A regression on it estimates a conditional mean, as in RCoT (Strobl, Zhang and Visweswaran, 2019).
The number of terms grows with the number of samples, so the bias of that estimate vanishes.
"""

import numpy as np

from daskdep.stats.exchangeable import orthonormalize
from daskdep_workers.kernels.gram import Kernel, compute_median_distance

MAX_TERMS = 192
MIN_SAMPLES_PER_TERM = 4
TERMS_PER_ROOT_SAMPLE = 3
SPLINE_TERMS_PER_CUBE_ROOT = 2
SPLINE_DEGREE = 3
MAX_MAIN_EFFECT_TERMS = 20
"""Per covariate, if interactions share the budget. They converge more slowly than a spline."""
SAMPLES_PER_INDEX_TERM = 32
MAX_KNOT_SCORE = 2.5
"""Knots are evenly spaced in normal scores up to this value, so that the tails get knots too."""


def expand_covariates(
    covariates: np.ndarray, rng: np.random.Generator, *, sample_count: int | None = None
) -> np.ndarray:
    """Return regressors of order 1: the covariates, a spline of each, and interaction terms.

    The interaction terms are Gaussian kernels at random rows. The number of nonlinear terms follows
    from `sample_count`, by default the number of rows; pass the number of groups for a regression
    of group means.
    """
    count = len(covariates) if sample_count is None else sample_count
    varying = covariates[:, np.ptp(covariates, axis=0) > 0]
    linear = (varying - varying.mean(axis=0)) / varying.std(axis=0)
    budget = min(MAX_TERMS, count // MIN_SAMPLES_PER_TERM, int(TERMS_PER_ROOT_SAMPLE * count**0.5))
    budget -= linear.shape[1]
    if budget <= 0 or not linear.size:
        return linear
    nonbinary = [column for column in linear.T if len(np.unique(column)) > 2]
    has_interactions = linear.shape[1] > 1
    spline_budget = 2 * budget // 3 if has_interactions else budget
    spline_size = min(
        spline_budget // max(len(nonbinary), 1), int(SPLINE_TERMS_PER_CUBE_ROOT * count ** (1 / 3))
    )
    spline_size = min(spline_size, MAX_MAIN_EFFECT_TERMS) if has_interactions else spline_size
    terms = [_make_spline_terms(column, spline_size) for column in nonbinary]
    if has_interactions:
        terms.append(_make_kernel_terms(linear, budget - spline_size * len(nonbinary), rng))
    return np.hstack([linear, *terms])


def make_index_terms(covariates: np.ndarray, scores: np.ndarray, sample_count: int) -> np.ndarray:
    """Return a spline of the linear combination of `covariates` that best predicts `scores`.

    This is a single-index model. A nonlinear function of a sum of several covariates, as in any
    generalized linear model, would take very many interaction terms.
    """
    varying = covariates[:, np.ptp(covariates, axis=0) > 0]
    size = min(sample_count // SAMPLES_PER_INDEX_TERM, MAX_MAIN_EFFECT_TERMS)
    if varying.shape[1] < 2 or not size:
        return varying[:, :0]
    basis = orthonormalize((varying - varying.mean(axis=0)) / varying.std(axis=0))
    direction = np.linalg.svd(basis.T @ scores, full_matrices=False)[0][:, 0]
    # Single precision keeps the ties of discrete covariates.
    return _make_spline_terms((basis @ direction).astype(np.float32).astype(float), size)


def _make_spline_terms(values: np.ndarray, size: int) -> np.ndarray:
    """Return B-splines that add at most `size` dimensions to the linear functions of `values`."""
    from scipy.interpolate import BSpline
    from scipy.special import ndtr

    levels = np.unique(values)
    if len(levels) <= size + 2:
        return (values[:, None] == levels[2:]).astype(float)
    degree = min(SPLINE_DEGREE, size + 1)
    scores = np.linspace(-MAX_KNOT_SCORE, MAX_KNOT_SCORE, size - degree + 3)[1:-1]
    interior = np.unique(np.quantile(levels, ndtr(scores)))
    knots = np.pad(interior, degree + 1, constant_values=(levels[0], levels[-1]))
    return BSpline.design_matrix(values, knots, degree).toarray()[:, 1:-1]


def _make_kernel_terms(points: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    distinct = np.unique(points, axis=0)
    centers = rng.choice(distinct, min(size, len(distinct)), replace=False)
    return Kernel("gaussian", compute_median_distance(centers) or 1.0)(points, centers)
