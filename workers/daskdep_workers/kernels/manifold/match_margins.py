"""The margin of each matched pair over its alternatives; see `matching_problem` for notation."""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.expansion import iter_row_slices
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.manifold.block_matching import choose_projection_rank
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem, invert_match

MAX_REGRESSION_FEATURES = 128
RIDGE_FRACTION = 0.1
"""Of the mean squared norm of a row."""
INVERSE_TEMPERATURE = 2.0
REFERENCE_ERROR_QUANTILE = 0.4
"""The quantile of the errors that is taken as typical of a correct pair."""


class MatchPredictions(NamedTuple):
    """Leave-one-out predictions of the matched rows of y, whitened by the residual covariance."""

    match: np.ndarray
    predicted: np.ndarray
    """One row for each row of x."""
    targets: np.ndarray
    """All rows of y, in the same coordinates."""


def predict_matched_rows(problem: MatchingProblem, match: np.ndarray) -> MatchPredictions:
    """Fit a ridge regression of y[match] on x, whose columns are orthogonal."""
    features, n_pairs = slice(MAX_REGRESSION_FEATURES), len(match)
    x, y = problem.x[:, features], problem.y[:, features]
    cross_scatter, scatter = (
        moment[features, features] for moment in problem.compute_moments(match)
    )
    spectrum = problem.x_scatter.diagonal()[features]
    inverse_spectrum = 1 / (spectrum + RIDGE_FRACTION * spectrum.sum() / n_pairs)
    coefficients = inverse_spectrum[:, None] * cross_scatter
    batches = list(iter_row_slices(n_pairs))
    mean = sum(y[match[rows]].sum(axis=0, dtype=np.float64) for rows in batches) / n_pairs

    def compute_residuals(rows: slice) -> np.ndarray:
        leverages = x[rows] ** 2 @ inverse_spectrum + 1 / n_pairs
        residuals = y[match[rows]] - mean - x[rows] @ coefficients
        return residuals / np.maximum(1 - leverages, 1e-3)[:, None]

    noise = np.sum([batch.T @ batch for batch in map(compute_residuals, batches)], axis=0)
    basis = _compute_signal_basis(scatter, noise, n_pairs)[:, -choose_projection_rank(len(y)) :]
    targets = y @ basis.astype(y.dtype)
    predicted = targets[match]
    for rows in batches:
        predicted[rows] -= compute_residuals(rows) @ basis
    return MatchPredictions(match, predicted, targets)


def _compute_signal_basis(scatter: np.ndarray, noise: np.ndarray, n_pairs: int) -> np.ndarray:
    """Whiten the regularized `noise` scatter; sort and weight the axes by signal-to-noise ratio."""
    order = len(noise)
    noise = noise + np.eye(order) * (noise.trace() / order * (0.05 + 2 * order / n_pairs) + 1e-12)
    whitening = np.linalg.inv(np.linalg.cholesky(noise)).T
    ratios, axes = np.linalg.eigh(whitening.T @ scatter @ whitening)
    ratios = np.maximum(ratios, 0)
    return whitening @ axes * np.sqrt(ratios / (1 + ratios))


def _compute_squared_errors(predictions: MatchPredictions) -> tuple[np.ndarray, float]:
    """Return each pair's squared error plus a floor that masks rounding, and that floor."""
    match, predicted, targets = predictions
    floor = 1e-9 * float(compute_squared_norms(targets).mean()) or 1.0
    errors = [
        compute_squared_norms(predicted[rows] - targets[match[rows]])
        for rows in iter_row_slices(len(match))
    ]
    return np.concatenate(errors) + floor, floor


def compute_excess_log_errors(predictions: MatchPredictions) -> np.ndarray:
    """Return each pair's log error above the typical one. It is large if no true match exists."""
    log_errors = np.log(_compute_squared_errors(predictions)[0], dtype=np.float64)
    return np.maximum(log_errors - np.quantile(log_errors, REFERENCE_ERROR_QUANTILE), 0)


def compute_swap_margins(
    predictions: MatchPredictions,
    x_indices: np.ndarray,
    candidates: np.ndarray,
    forbidden: np.ndarray,
) -> np.ndarray:
    """Return asinh(log odds / 2) of each row's match against swaps with its `candidates` in y.

    A swap's cost is the log of the factor by which it increases the squared errors of the two
    pairs. The costs are divided by their scale among the candidates (Hill's estimator), which
    removes the dependence on the dimension of the data. Two candidates of each row are skipped,
    including its own match and its `forbidden` one.
    """
    from scipy.special import logsumexp

    match, predicted, targets = predictions
    errors, floor = _compute_squared_errors(predictions)
    inverse_match = invert_match(match, len(targets))
    costs = np.empty((len(x_indices), candidates.shape[1] - 2), np.float32)
    for rows in iter_row_slices(len(x_indices)):
        indices, batch = x_indices[rows], candidates[rows]
        is_excluded = (batch == match[indices, None]) | (batch == forbidden[indices, None])
        alternatives = np.take_along_axis(batch, np.argsort(is_excluded, kind="stable")[:, :-2], 1)
        for column, y_indices in enumerate(alternatives.T):
            displaced = inverse_match[y_indices]
            is_matched = displaced >= 0
            new_errors = compute_squared_norms(predicted[indices] - targets[y_indices]) + floor
            displaced_errors = compute_squared_norms(predicted[displaced] - targets[match[indices]])
            after = new_errors + is_matched * (displaced_errors + floor)
            costs[rows, column] = np.log(after / (errors[indices] + is_matched * errors[displaced]))
    scale = float((costs.max(axis=1) - costs.mean(axis=1)).mean(dtype=np.float64))
    costs *= -INVERSE_TEMPERATURE / max(scale, 1e-3)
    log_odds = [-logsumexp(costs[rows], axis=1) for rows in iter_row_slices(len(costs))]
    return np.arcsinh(np.concatenate(log_odds) / 2, dtype=np.float64)
