"""Selects the penalty of the ridge regression of a target on kernel features."""

import numpy as np

from daskdep_workers.kernels.expansion import compute_leading_eigenpairs

RIDGE_CANDIDATES = np.logspace(-10, 1, 45)
"""As fractions of the largest variance."""
GCV_INFLATION = 1.2
"""Multiplies the degrees of freedom in generalized cross-validation, to prevent interpolation."""


def select_penalty_by_gcv(
    spectrum: np.ndarray, cross_scatter: np.ndarray, target_trace: float, n_samples: int
) -> float:
    """Return the penalty on the scatter matrix, by generalized cross-validation."""
    penalties = RIDGE_CANDIDATES * spectrum[0]
    shrinkage = spectrum / (spectrum + penalties[:, None])
    explained = (shrinkage * (2 - shrinkage)) @ ((cross_scatter**2).sum(axis=1) / spectrum)
    residuals = np.maximum(target_trace - explained, 1e-12 * target_trace)
    residual_dof = np.maximum(n_samples - 1 - GCV_INFLATION * shrinkage.sum(axis=1), 1e-9)
    return float(penalties[np.argmin(residuals / residual_dof**2)])


def cross_validate_ridge(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> float:
    """Return the penalty on the covariance matrix with the least squared error on `folds`."""
    features = features - features.mean(axis=0)
    scatter = features.T @ features
    ridges = RIDGE_CANDIDATES * compute_leading_eigenpairs(scatter, 1)[0].sum() / len(features)
    errors = sum(
        _compute_fold_errors(features, targets, folds == fold, ridges) for fold in np.unique(folds)
    )
    return float(ridges[np.argmin(errors)])


def _compute_fold_errors(
    features: np.ndarray, targets: np.ndarray, is_heldout: np.ndarray, ridges: np.ndarray
) -> np.ndarray:
    """Return the held-out sum of squared errors for each of `ridges`."""
    x, y = (values - values[~is_heldout].mean(axis=0) for values in (features, targets))
    training = x[~is_heldout]
    spectrum, axes = compute_leading_eigenpairs(training.T @ training, x.shape[1])
    cross_scatter, scores = axes.T @ (training.T @ y[~is_heldout]), x[is_heldout] @ axes
    predictions = (scores / (spectrum + ridge * len(training)) @ cross_scatter for ridge in ridges)
    return np.array([np.sum((y[is_heldout] - predicted) ** 2) for predicted in predictions])
