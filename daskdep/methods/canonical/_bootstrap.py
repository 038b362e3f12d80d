"""Bootstrap intervals for CCA, and the q-values of the cross-loadings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from daskdep.errors import InputError
from daskdep.methods.canonical._eigenproblem import (
    compute_shrinkages,
    match_components,
    solve_eigenproblem,
)
from daskdep.methods.canonical._folds import Folds
from daskdep.methods.canonical._model import CcaModel
from daskdep.methods.canonical._scores import ScoreCovariances
from daskdep.methods.canonical._solver import MAX_BOOTSTRAP_FOLDS, CoordinateFit
from daskdep.stats.bootstrap import (
    choose_block_length,
    compute_correlation_interval,
    compute_fisher_z,
    compute_percentile_interval,
    draw_bootstrap_counts,
)
from daskdep.stats.temporal_basis import make_temporal_basis
from daskdep.views import AlignedViews
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_replicates

MIN_RESAMPLING_UNITS = 4
MAX_ALWAYS_KEPT_ROWS = 4096
EXTRA_COMPONENT_COUNT = 2
"""A replicate fits further components, because their order may differ from the original fit's."""


class BootstrapResult(NamedTuple):
    intervals: dict[str, np.ndarray]
    """By output path."""
    standard_errors: list[np.ndarray]
    """Of each view's cross-loadings, on Fisher's z."""
    n_units: int
    fits: Sequence[CoordinateFit]


def choose_bootstrap_subsample_size(inputs: AlignedViews) -> int:
    """Keep all rows if they take no more memory than the folds' moments would, and else none."""
    max_rows = max(MAX_BOOTSTRAP_FOLDS * sum(inputs.feature_counts.values()), MAX_ALWAYS_KEPT_ROWS)
    return inputs.n_samples if inputs.n_samples <= max_rows else 0


def run_bootstrap(
    model: CcaModel, p_values: np.ndarray, n_bootstrap: int, confidence: float
) -> BootstrapResult:
    """Refit at the chosen ridge on resamples of rows, of groups, or of blocks of a time series."""
    solver, components = model.solver, model.components
    folds = solver.make_bootstrap_folds(_choose_block_length(model))
    if (n_units := int(np.count_nonzero(folds.sizes))) < MIN_RESAMPLING_UNITS:
        raise InputError(
            f"A bootstrap needs at least {MIN_RESAMPLING_UNITS} groups or samples; got {n_units}."
        )
    reference = folds.compute_score_covariances(np.ones(len(folds.sizes)), components.fit.weights)
    order = sum(folds.feature_counts)
    replicates = run_replicates(
        partial(
            _fit_replicate, folds, model.ridges, np.vstack([view.within for view in reference])
        ),
        n_bootstrap,
        name="bootstrap",
        seed=solver.data.options.seed,
        flops_per_replicate=max(order**2 * (order + len(folds.sizes)), 1e7),
    )
    fits, correlations = zip(*replicates, strict=True)
    summarize = partial(_summarize_view, confidence, n_units)
    summaries = solver.summarize_replicates(folds, fits, summarize)
    correlation_interval = compute_correlation_interval(
        components.correlation,
        np.array(correlations),
        confidence,
        n_units,
        _compute_residual_dof(model),
    )
    # Replicates are matched to a noise component, so they do not reproduce its overfitting.
    correlation_interval[np.fmax.accumulate(p_values) > 1 - confidence, 0] = 0
    intervals = {"correlation_interval": correlation_interval}
    for name, summary in zip(solver.view_names, summaries, strict=True):
        scale = solver.data.views[name].scale[:, None, None]
        intervals[f"{name}/weights_interval"] = summary["weights"] / scale
        intervals[f"{name}/loadings_interval"] = summary["loadings"]
    return BootstrapResult(intervals, [summary["error"] for summary in summaries], n_units, fits)


def _choose_block_length(model: CcaModel) -> int:
    solver = model.solver
    if not solver.scheme.is_time_series or not solver.is_exact:
        return 1
    scores = solver.subsample.compute_scores(model.whitened, model.components.fit.weights)
    return choose_block_length(np.hstack(scores), solver.data.n_samples)


def _compute_residual_dof(model: CcaModel) -> float:
    """Return the number of rows minus the effective number of weights under the ridge."""
    shrinkages = compute_shrinkages(model.whitened, model.ridges[None])
    return max(model.whitened.n_samples - sum((values**2).sum() for values in shrinkages), 1)


def _fit_replicate(
    folds: Folds, ridges: np.ndarray, reference_covariances: np.ndarray, rng: np.random.Generator
) -> tuple[CoordinateFit, np.ndarray]:
    """Return one fit and its correlations, matched to the original scores in order and sign."""
    counts = draw_bootstrap_counts(folds.sizes, rng)
    whitened = folds.whiten_views(counts, for_ridge=bool(ridges.any()))
    n_components = reference_covariances.shape[1] + EXTRA_COMPONENT_COUNT
    weights = solve_eigenproblem(whitened, ridges[None], n_components).weights
    similarity = reference_covariances.T @ np.hstack(weights)[0]
    order = match_components(similarity)
    signs = np.where(similarity[:, order].diagonal() < 0, -1, 1)
    fit = CoordinateFit(counts, [by_ridge[0][:, order] * signs for by_ridge in weights])
    x_covariances = folds.compute_score_covariances(*fit)[0]
    return fit, (x_covariances.weights * x_covariances.between).sum(axis=0)


def _summarize_view(
    confidence: float, n_units: int, replicates: Iterable[ScoreCovariances]
) -> dict[str, np.ndarray]:
    by_replicate = (
        (fit.weights, fit.to_correlations(fit.within), fit.to_correlations(fit.between))
        for fit in replicates
    )
    weights, loadings, cross_loadings = (
        np.stack(arrays, axis=-1) for arrays in zip(*by_replicate, strict=True)
    )
    return {
        "weights": compute_percentile_interval(weights, confidence, n_units),
        "loadings": compute_percentile_interval(loadings, confidence, n_units).clip(-1, 1),
        "error": compute_fisher_z(cross_loadings).std(axis=-1),
    }


def compute_cross_loading_maps(
    model: CcaModel, p_values: np.ndarray, bootstrap: BootstrapResult | None
) -> dict[str, np.ndarray]:
    """Return each view's cross-loadings, and Benjamini-Hochberg q-values within each component.

    For dependent or weighted rows, the standard errors come from a bootstrap. A score is fitted to
    correlate with the other view, so no q-value is below the component's p-value.
    """
    from scipy.stats import false_discovery_control

    solver, outputs = model.solver, {}
    cross_loadings = [view.to_correlations(view.between) for view in model.components.covariances]
    fisher_z = list(map(compute_fisher_z, cross_loadings))
    if bootstrap is None or solver.has_independent_rows:
        dof = max(model.whitened.n_samples - 2, 1)
        t_statistics = [np.sinh(values) * np.sqrt(dof) for values in fisher_z]
    else:
        errors, n_units = bootstrap.standard_errors, bootstrap.n_units
        if solver.scheme.is_time_series:
            fisher_z, errors, n_units = _bootstrap_partial_cross_loadings(model, bootstrap.fits)
        dof = max(n_units - 2, 1)
        t_statistics = [
            values / np.maximum(error, 1e-12) * np.sqrt(dof / n_units)
            for values, error in zip(fisher_z, errors, strict=True)
        ]
    # Without any test the q-values have no lower bound; for an untested component they are NaN.
    lower_bounds = p_values if np.isfinite(p_values).any() else 0
    for name, loadings, t in zip(solver.view_names, cross_loadings, t_statistics, strict=True):
        q_values = false_discovery_control(2 * stdtr(dof, -np.abs(t)), axis=0)
        outputs[f"{name}/cross_loadings"] = loadings
        outputs[f"{name}/q_value"] = np.maximum(q_values, lower_bounds)
    return outputs


def _bootstrap_partial_cross_loadings(
    model: CcaModel, fits: Sequence[CoordinateFit]
) -> tuple[list[np.ndarray], list[np.ndarray], int]:
    """Return Fisher's z given the calendar and a trend, its errors, and the number of units."""
    solver = model.solver
    folds = solver.split_subsample(_choose_block_length(model))
    basis = make_temporal_basis(solver.data.labels, solver.subsample_block.indices)
    folds = replace(folds, covariates=np.hstack([folds.covariates, basis.trend, basis.calendar]))
    if len(folds) < solver.data.n_samples:  # The replicates resampled other units.
        rng = make_generator(solver.data.options.seed, "maps")
        fits = [fit._replace(counts=draw_bootstrap_counts(folds.sizes, rng)) for fit in fits]
    original = CoordinateFit(np.ones(len(folds.sizes)), model.components.fit.weights)
    views = solver.summarize_replicates(folds, [original, *fits], _summarize_cross_loadings)
    n_units = int(np.count_nonzero(folds.sizes))
    return [view["estimate"] for view in views], [view["error"] for view in views], n_units


def _summarize_cross_loadings(fits: Iterable[ScoreCovariances]) -> dict[str, np.ndarray]:
    estimate, *replicates = (compute_fisher_z(fit.to_correlations(fit.between)) for fit in fits)
    return {"estimate": estimate, "error": np.std(replicates, axis=0)}
