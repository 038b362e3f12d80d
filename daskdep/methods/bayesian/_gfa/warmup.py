"""Fits what the bound holds fixed: the views' weights, and the dispersions of counts.

The model takes the features of a view for independent given the factors. In real data they are not,
so a view of thousands of features overstates its evidence: it gets loadings on factors of other
views, and fills those factors with its own noise wherever the other views are missing. As in a
composite likelihood, each view's part of the bound therefore has a weight of at most 1.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.bayesian._gfa.batches import sum_batches
from daskdep.methods.bayesian._gfa.inference import BoundOptimizer, FitState
from daskdep.methods.bayesian._gfa.loadings import ViewPosterior
from daskdep.stats.exchangeable import orthonormalize
from daskdep_workers.kernels.bayesian.gfa_factors import (
    Batch,
    ObservedView,
    infer_factors,
    summarize_dispersions,
)
from daskdep_workers.kernels.bayesian.gfa_likelihoods import (
    ViewParameters,
    compute_pearson_residuals,
)
from daskdep_workers.patterns import run_iterations

MAX_WARMUP_ITERATIONS = 30
WARMUP_TOLERANCE = 0.1
"""The change of the logarithm of a weight, and of the median dispersion, that ends the warm-up."""
MIN_LEADING_PRECISION = 30.0
"""The weighted precision that a view keeps for its strongest factor, which is shrunk by 3%."""
MAX_CORRELATED_WEIGHT = 0.9
"""Sampling error does not take the weight of a view with independent noise below this."""
MIN_DISPERSION = 0.05
MAX_DISPERSION_TO_MEAN = 20.0
"""This adds 5% to the variance of a Poisson count. The logistic bound is loose beyond it."""


class WarmupState(NamedTuple):
    fit: FitState
    weights: np.ndarray
    change: float


def run_warmup(
    optimizer: BoundOptimizer, views: list[ViewPosterior], subsample: Batch, group_count: int
) -> FitState:
    """Iterate without weights until their estimates from `subsample` converge, then set them."""
    start = WarmupState(optimizer.run_pass(views), np.ones(len(views)), np.inf)
    fit, weights, _ = run_iterations(
        partial(_take_step, optimizer, subsample, group_count),
        start,
        name="warmup",
        max_iter=MAX_WARMUP_ITERATIONS,
        until=lambda state: state.change < WARMUP_TOLERANCE,
    ).state
    weighted = [
        view._replace(parameters=view.parameters._replace(weight=float(weight)))
        for view, weight in zip(fit.views, weights, strict=True)
    ]
    return FitState(weighted, fit.statistics, -np.inf)


def has_correlated_noise(state: FitState) -> bool:
    return any(view.parameters.weight < MAX_CORRELATED_WEIGHT for view in state.views)


def _take_step(
    optimizer: BoundOptimizer, subsample: Batch, group_count: int, state: WarmupState
) -> WarmupState:
    views = optimizer.update_loadings(state.fit)
    parameters, changes = [view.parameters for view in views], [0.0]
    if any(view.likelihood == "negative_binomial" for view in parameters):
        summarize = partial(summarize_dispersions, parameters)
        for index, sums in sum_batches(optimizer.batches, summarize, name="dispersion").items():
            updated = _update_dispersion(views[index], sums, group_count)
            ratios = updated.dispersion / parameters[index].dispersion
            changes.append(float(np.median(np.abs(np.log(ratios)))))
            views[index], parameters[index] = views[index]._replace(parameters=updated), updated
    weights = estimate_weights(parameters, subsample)
    change = max(*changes, np.abs(np.log(weights / state.weights)).max())
    return WarmupState(optimizer.run_pass(views), weights, float(change))


def _update_dispersion(view: ViewPosterior, sums: np.ndarray, group_count: int) -> ViewParameters:
    """The mean is r exp(η), so the intercepts compensate for the change of r."""
    excess, squared_means, means, counts = sums
    max_dispersion = np.maximum(MAX_DISPERSION_TO_MEAN * means / counts, MIN_DISPERSION)
    dispersion = 1 / np.clip(excess / squared_means, 1 / max_dispersion, 1 / MIN_DISPERSION)
    mean, start = view.parameters.mean.copy(), len(view.inclusion)
    mean[start : start + group_count] -= np.log(dispersion / view.parameters.dispersion)
    return view.parameters._replace(mean=mean, dispersion=dispersion)


def estimate_weights(views: list[ViewParameters], batch: Batch) -> np.ndarray:
    """Return for each view the weight at which its residuals look like independent noise."""
    factors = infer_factors(views, batch).mean
    regressors, weights = np.hstack([factors, batch.design]), []
    for view, observed in zip(views, batch.views, strict=True):
        inflation = _estimate_variance_inflation(view, observed, regressors[observed.rows])
        precisions = view.mean[: factors.shape[1]] ** 2 @ view.noise_precision
        max_inflation = precisions.max(initial=0) / MIN_LEADING_PRECISION
        weights.append(1 / max(min(inflation, max_inflation), 1))
    return np.array(weights)


def _estimate_variance_inflation(
    view: ViewParameters, observed: ObservedView, regressors: np.ndarray
) -> float:
    """Return D / D', if D' independent features would have the residuals' leading component.

    That component explains the fraction (1/√D' + 1/√n)² of the variance (Marchenko and Pastur).
    """
    residuals = compute_pearson_residuals(view, observed.values, regressors @ view.mean)
    if observed.is_observed is not None:
        has_values = observed.is_observed.any(axis=1)
        residuals = (residuals * observed.is_observed)[has_values]
        regressors = regressors[has_values]
    if len(residuals) < 2:
        return 1.0
    basis = orthonormalize(regressors)
    if (dof := len(residuals) - basis.shape[1]) < 1:
        return 1.0
    # A sample or feature with a large variance would have a component of its own.
    for axis in (1, 0):
        residuals /= np.sqrt(np.maximum(np.mean(residuals**2, axis, keepdims=True), 1))
    residuals -= basis @ (basis.T @ residuals)
    row_count, feature_count = residuals.shape
    gram = residuals @ residuals.T if row_count < feature_count else residuals.T @ residuals
    singular_value = np.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0))
    return max(singular_value - np.sqrt(feature_count), 0) ** 2 / dof
