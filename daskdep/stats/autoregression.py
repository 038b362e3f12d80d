"""Prewhitening of time series by autoregression.

A circular shift has a discontinuity where the series wraps around, which the original order lacks.
With many autocorrelated features, that alone would make the original order significant.
"""

from collections.abc import Sequence

import numpy as np

MAX_AR_ORDER = 3
MIN_ROWS_PER_LAG = 15
AR_RIDGE = 1e-4
"""Keeps the normal equations regular, relative to the variance of the series."""
COCHRANE_ORCUTT_ITERATIONS = 3


def find_lagged_rows(series_ids: np.ndarray) -> np.ndarray:
    """Return the indices of each row and its predecessors, as (lags, rows), within each series.

    `series_ids` is sorted. The first rows of a series lack a full history, and are omitted.
    """
    mean_length = len(series_ids) // len(np.unique(series_ids))
    order = min(MAX_AR_ORDER, len(series_ids) // MIN_ROWS_PER_LAG, mean_length // 3)
    rows = order + np.flatnonzero(series_ids[order:] == series_ids[: len(series_ids) - order])
    return rows - np.arange(order + 1)[:, None]


def refit_regression(
    residuals: np.ndarray, basis: np.ndarray, series_ids: np.ndarray
) -> np.ndarray:
    """Convert least-squares residuals on the orthonormal `basis` to those under AR(1) errors.

    For a persistent series, least squares leaves a large error along a regressor that is not
    smooth. Prewhitening would move that error out of the span of `basis`, in the same directions
    for all views. This is the Cochrane-Orcutt iteration, for the loss ρ‖Δr‖² + (1 - ρ)²‖r‖².
    """
    is_step = series_ids[1:] == series_ids[:-1]
    basis_steps = np.diff(basis, axis=0)[is_step]
    roughness, axes = np.linalg.eigh(basis_steps.T @ basis_steps)
    steps = np.diff(residuals, axis=0)[is_step]
    gradients, roughness = axes.T @ (basis_steps.T @ steps), roughness[:, None]
    squares, step_squares = (np.einsum("ij,ij->j", own, own) for own in (residuals, steps))
    corrections = np.zeros_like(gradients)
    for _ in range(COCHRANE_ORCUTT_ITERATIONS):
        changes = (corrections * (roughness * corrections - 2 * gradients)).sum(axis=0)
        totals = np.where(squares > 0, squares, 1) + (corrections**2).sum(axis=0)
        rho = np.clip(1 - (step_squares + changes) / (2 * totals), 0, 1)
        corrections = rho * gradients / (rho * roughness + (1 - rho) ** 2 + AR_RIDGE)
    return residuals - basis @ (axes @ corrections)


def prewhiten_views(
    views: Sequence[np.ndarray], lagged_rows: np.ndarray, *, per_feature: bool
) -> list[np.ndarray]:
    """Return the autoregression residuals of the centered `views`, for `lagged_rows[0]`.

    A filter for each feature whitens best. One filter for all features of all views preserves
    the rank of their cross-covariance, which a step-down test needs.
    """
    products = [_compute_lag_products(view, lagged_rows) for view in views]
    if not per_feature:
        pooled = sum(_normalize_trace(own.sum(axis=0, keepdims=True)) for own in products)
        products = [np.asarray(pooled)] * len(views)
    residuals = []
    for view, own in zip(views, map(_normalize_trace, products), strict=True):
        order = own.shape[1] - 1
        normal_matrices = own[:, 1:, 1:] + AR_RIDGE / (order + 1) * np.eye(order)
        coefficients = np.linalg.solve(normal_matrices, own[:, 1:, :1])[..., 0].T
        lags = zip(coefficients, lagged_rows[1:], strict=True)
        residuals.append(view[lagged_rows[0]] - sum(weight * view[rows] for weight, rows in lags))
    return residuals


def _compute_lag_products(view: np.ndarray, lagged_rows: np.ndarray) -> np.ndarray:
    """Return the sums of products between lags, with shape (features, lags, lags)."""
    lagged = view[lagged_rows]
    return np.einsum("itf,jtf->fij", lagged, lagged)


def _normalize_trace(matrices: np.ndarray) -> np.ndarray:
    traces = np.trace(matrices, axis1=1, axis2=2)[:, None, None]
    return matrices / np.where(traces > 0, traces, 1)
