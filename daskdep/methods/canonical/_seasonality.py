"""Notes on the components of a dated series that are mostly seasonal cycle or trend."""

from collections.abc import Mapping
from functools import partial
from operator import add

import numpy as np

from daskdep.methods.canonical._model import CcaModel
from daskdep.methods.canonical._scores import Projection
from daskdep.stats.exchangeable import orthonormalize
from daskdep.stats.folds import get_covariates
from daskdep.stats.linear import MIN_DIVISOR
from daskdep.stats.temporal_basis import make_temporal_basis
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.labels import has_dates
from daskdep_workers.kernels.seeding import draw_subsample

MIN_REPORTED_FRACTION = 0.5
MIN_ROWS = 12
MAX_PROJECTED_ROWS = 4096


def is_dated_series(data: BlockDataset) -> bool:
    return data.is_time_series and has_dates(data.labels)


def make_seasonality_notes(
    data: BlockDataset, indices: np.ndarray, scores: np.ndarray
) -> list[str]:
    """Name the columns of `scores`, for the samples at `indices`, that time mostly explains."""
    if not is_dated_series(data) or len(indices) < MIN_ROWS:
        return []
    basis, notes = make_temporal_basis(data.labels, indices), []
    trends = _compute_adjusted_r2(basis.trend, scores)
    totals = _compute_adjusted_r2(np.hstack([basis.trend, basis.calendar]), scores)
    for component in np.flatnonzero(totals > MIN_REPORTED_FRACTION):
        is_trend = trends[component] > totals[component] / 2
        source = "trend" if is_trend else "seasonal cycle"
        step = "detrend" if is_trend else "anomalies"
        notes.append(
            f"Component {component} is mostly {source}: the calendar and a trend explain "
            f"{totals[component]:.0%} of its scores' variance, and tests exclude that part. "
            f'View(source, steps=["{step}"]) removes it from the fit.'
        )
    return notes


def make_model_seasonality_notes(model: CcaModel) -> list[str]:
    """Use the sum of the views' scores on the subsample, or take a pass if it cannot give them."""
    solver = model.solver
    if not (is_dated_series(solver.data) and model.n_components):
        return []
    if solver.is_exact:
        scores = solver.subsample.compute_scores(model.whitened, model.components.fit.weights)
        indices = solver.subsample_block.indices
        return make_seasonality_notes(solver.data, indices, np.sum(scores, axis=0))
    views = zip(solver.view_names, model.components.covariances, strict=True)
    indices = draw_subsample(solver.data.n_samples, MAX_PROJECTED_ROWS, solver.data.options.seed)
    project = partial(_sum_scores, {name: view.projection for name, view in views}, indices)
    blocks = solver.data.reduce(project, add, name="seasonality")
    return make_seasonality_notes(solver.data, indices, np.vstack(blocks))


def _sum_scores(
    projections: Mapping[str, Projection], indices: np.ndarray, rows: RowBlock
) -> list[np.ndarray]:
    rows = rows.select_samples(indices)
    scores = [
        rows[name] @ weights - get_covariates(rows) @ (slopes.T @ weights)
        for name, (weights, slopes) in projections.items()
    ]
    return [np.sum(scores, axis=0)]


def _compute_adjusted_r2(regressors: np.ndarray, values: np.ndarray) -> np.ndarray:
    basis = orthonormalize(regressors - regressors.mean(axis=0))
    values = values - values.mean(axis=0)
    r2 = ((basis.T @ values) ** 2).sum(axis=0) / np.maximum((values**2).sum(axis=0), MIN_DIVISOR)
    return np.asarray(1 - (1 - r2) * (len(values) - 1) / (len(values) - 1 - basis.shape[1]))
