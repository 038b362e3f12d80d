"""Multivariate outlier detection by a robust Mahalanobis distance."""

from typing import NamedTuple

import numpy as np

MAX_REWEIGHTING_STEPS = 30
REWEIGHTING_TOL = 0.01
MIN_VARIANCE = 1e-13
"""A direction with less variance is treated as constant."""
MAX_NEGLIGIBLE_INFLATION = 1.25
"""Outliers matter if they multiply the variance in some direction by more than this."""
MAX_BORDERLINE_FRACTION = 0.06
"""If more rows lie within five radii but outside the ellipsoid, they are a heavy tail and not
outliers, and the next of `SQUARED_RADIUS_FACTORS` is tried."""
SQUARED_RADIUS_FACTORS = (1, 10, 100)


class InlierEllipsoid(NamedTuple):
    """Robust moments of whitened data, and the Mahalanobis radius that separates the inliers."""

    mean: np.ndarray
    whitening: np.ndarray
    """The inverse square root of the robust covariance."""
    min_variance: float
    """The smallest eigenvalue of the robust covariance; that of the sample covariance is 1."""
    squared_radius: float

    @property
    def has_influential_outliers(self) -> bool:
        return self.min_variance * MAX_NEGLIGIBLE_INFLATION <= 1

    @property
    def is_singular(self) -> bool:
        """Whether only the outliers vary in some direction."""
        return self.min_variance <= MIN_VARIANCE

    def compute_squared_distances(self, points: np.ndarray) -> np.ndarray:
        """Return squared Mahalanobis distances. The last axis of `points` holds the features."""
        whitened = (points - self.mean) @ self.whitening
        return np.einsum("...i,...i->...", whitened, whitened)

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        return self.compute_squared_distances(points) < self.squared_radius


def fit_inlier_ellipsoid(points: np.ndarray) -> InlierEllipsoid:
    """Fit robust moments to `points`, which must be whitened by their sample moments."""
    n_features = points.shape[1]
    threshold = n_features + 5 * np.sqrt(2 * n_features)  # The mean of χ² plus 5 SD.
    ellipsoid = InlierEllipsoid(np.zeros(n_features), np.eye(n_features), 1.0, threshold)
    for factor in SQUARED_RADIUS_FACTORS:
        squared_radius = threshold * factor
        ellipsoid = _reweight_moments(points, ellipsoid._replace(squared_radius=squared_radius))
        distances = ellipsoid.compute_squared_distances(points)
        is_borderline = (squared_radius < distances) & (distances < 25 * squared_radius)
        if is_borderline.mean() <= MAX_BORDERLINE_FRACTION:
            break
    return ellipsoid


def _reweight_moments(points: np.ndarray, ellipsoid: InlierEllipsoid) -> InlierEllipsoid:
    """Iterate an M-estimator whose weights decay outside the ellipsoid as distance⁻⁶."""
    squared_radius, identity = ellipsoid.squared_radius, np.eye(points.shape[1])
    for _ in range(MAX_REWEIGHTING_STEPS):
        distances = ellipsoid.compute_squared_distances(points)
        weights = (squared_radius / np.maximum(distances, squared_radius)) ** 3
        weights /= weights.sum()
        mean = weights @ points
        variances, axes = np.linalg.eigh((points - mean).T * weights @ (points - mean))
        whitening = axes / np.sqrt(np.maximum(variances, MIN_VARIANCE)) @ axes.T
        change = np.abs(np.linalg.solve(ellipsoid.whitening, whitening) - identity).max()
        ellipsoid = InlierEllipsoid(mean, whitening, variances[0], squared_radius)
        if change < REWEIGHTING_TOL:
            break
    return ellipsoid
