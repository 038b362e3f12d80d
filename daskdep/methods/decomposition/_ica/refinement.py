"""Maximum likelihood without the orthogonality constraint, with a fitted score for each source.

Whitening forces the sample correlations of the sources to zero, although those of independent
sources are of order 1/√n; any orthogonal method therefore has an error of that order. With lags,
the likelihood is that of each source's innovations under an autoregressive model.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.decomposition._ica.newton import (
    QuadraticModel,
    UnmixingEstimate,
    compute_log_determinant,
    minimize_newton,
)
from daskdep.methods.decomposition._ica.series import WindowedSeries
from daskdep_workers.kernels.decomposition.linear_prediction import (
    compute_innovations,
    fit_prediction_filters,
)
from daskdep_workers.kernels.decomposition.score_fitting import (
    KernelBasis,
    fit_score_functions,
    make_kernel_bases,
)
from daskdep_workers.kernels.decomposition.source_scores import (
    AsinhGrid,
    LikelihoodSums,
    ScoreFunctions,
    compute_histograms,
    compute_likelihood_sums,
)
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.patterns import run_iterations

MAX_ITER_PER_SCORE_FIT = 25
MAX_IDENTIFIED_STANDARD_ERROR = 0.1
MIN_HESSIAN_MARGIN = 0.01
"""Two Gaussian sources have a singular 2 × 2 Hessian block; this keeps it positive definite."""


class SourceModel(NamedTuple):
    """Each source's prediction filter (see `PredictionFilters`) and innovation density."""

    filters: np.ndarray
    gains: np.ndarray
    scores: ScoreFunctions


def maximize_likelihood(
    series: WindowedSeries,
    initial_unmixing: np.ndarray,
    kernel_name: str,
    max_iter: int,
    tol: float,
) -> UnmixingEstimate:
    """Alternately fit the scores and the unmixing, until it changes by under a standard error."""
    return run_iterations(
        partial(_update_scores_and_unmixing, series, make_kernel_bases(kernel_name), max_iter, tol),
        UnmixingEstimate(initial_unmixing),
        name="ica_refine",
        max_iter=max_iter,
        until=lambda estimate: estimate.converged or estimate.n_iter >= max_iter,
    ).state


def _update_scores_and_unmixing(
    series: WindowedSeries,
    bases: list[KernelBasis],
    max_iter: int,
    tol: float,
    estimate: UnmixingEstimate,
) -> UnmixingEstimate:
    source_model = fit_source_model(series, bases, estimate.unmixing)
    result = minimize_newton(
        partial(evaluate_likelihood, series, source_model),
        estimate.unmixing,
        name="ica_newton",
        max_iter=min(max_iter - estimate.n_iter, MAX_ITER_PER_SCORE_FIT),
        tol=tol,
    )
    assert result.state.model is not None
    is_within_noise = 2 * (result.trace[0] - result.trace[-1]) <= result.state.model.noise_decrement
    return UnmixingEstimate(
        result.state.unmixing,
        estimate.n_iter + result.n_iter,
        result.converged and is_within_noise,
        source_model.scores.bandwidths,
        _count_unidentified_sources(source_model, series.n_windows),
    )


def _count_unidentified_sources(model: SourceModel, n_windows: int) -> int:
    """With curvature H, the weight of source j in source i has variance H_ji / n(H_ij H_ji - 1)."""
    curvature = model.gains * (model.scores.fisher_information / model.gains.diagonal())[:, None]
    precision = n_windows * (curvature * curvature.T - 1)
    is_unidentified = precision < MAX_IDENTIFIED_STANDARD_ERROR**-2
    np.fill_diagonal(is_unidentified, False)
    return int(is_unidentified.any(axis=1).sum())


def fit_source_model(
    series: WindowedSeries, bases: list[KernelBasis], unmixing: np.ndarray
) -> SourceModel:
    """Fit the filters on the subsample, and the scores in one pass over all windows."""
    sources = series.subsample.compute_sources(unmixing)
    filters, gains = fit_prediction_filters(sources)
    grid = AsinhGrid.from_sample(compute_innovations(filters, sources))
    summarize = partial(_compute_block_histograms, grid, filters, unmixing)
    histograms = series.blocks.reduce(summarize, name="ica_histograms")
    return SourceModel(filters, gains, fit_score_functions(grid, histograms, bases))


def _compute_block_histograms(
    grid: AsinhGrid, filters: np.ndarray, unmixing: np.ndarray, windows: LagWindows
) -> np.ndarray:
    return compute_histograms(grid, filters, windows.iter_source_tiles(unmixing))


def _compute_block_likelihood(
    model: SourceModel, unmixing: np.ndarray, windows: LagWindows
) -> LikelihoodSums:
    return compute_likelihood_sums(model.scores, model.filters, windows.iter_source_tiles(unmixing))


def evaluate_likelihood(
    series: WindowedSeries, model: SourceModel, unmixing: np.ndarray, _: QuadraticModel | None
) -> QuadraticModel:
    """Expand the mean negative log-likelihood. The scales are fixed, so a step's diagonal is 0."""
    summarize = partial(_compute_block_likelihood, model, unmixing)
    sums = series.blocks.reduce(summarize, name="ica_likelihood")
    n_windows, n_sources = sums.n_windows, len(unmixing)
    loss = sums.loss / n_windows - compute_log_determinant(unmixing)
    gradient = sums.gradient / n_windows
    np.fill_diagonal(gradient, 0)
    curvature = model.gains * sums.information / n_windows + 1e-12
    curvature *= np.maximum((1 + MIN_HESSIAN_MARGIN) / np.sqrt(curvature * curvature.T), 1)
    return QuadraticModel(loss, gradient, curvature, 1, n_sources * (n_sources - 1) / n_windows)
