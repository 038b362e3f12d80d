"""Estimates the factor count and the noise of a view from the eigenvalues of its covariance."""

import numpy as np

from daskdep.methods.bayesian._statistics import PrincipalAxes

MAX_FACTORS_PER_VIEW = 20
MIN_SAMPLES_PER_FACTOR = 4
CLIPPING_ITERATIONS = 30


def count_factors(axes: PrincipalAxes, n_samples: int) -> int:
    """Return the number of eigenvalues above the Marchenko-Pastur edge of the residual noise."""
    noise_variances = _estimate_noise_variances(axes, n_samples)
    edges = _compute_noise_edge(axes, n_samples) * noise_variances[1:]
    is_above_edge = axes.variances[: len(edges)] > edges
    return int(np.flatnonzero(is_above_edge).max(initial=-1)) + 1


def estimate_noise_variance(axes: PrincipalAxes, n_samples: int) -> float:
    """Return the residual variance per feature after `count_factors` factors."""
    return _estimate_noise_variances(axes, n_samples)[count_factors(axes, n_samples)]


def _estimate_noise_variances(axes: PrincipalAxes, n_samples: int) -> np.ndarray:
    """Return the residual variance per feature after 0, 1, ... factors, up to the maximum."""
    max_count = min(MAX_FACTORS_PER_VIEW, axes.rank // 2, n_samples // MIN_SAMPLES_PER_FACTOR)
    residual_variances = np.cumsum(axes.variances[::-1])[::-1][: max_count + 1]
    dofs = [_compute_residual_dof(axes, n_samples, count) for count in range(max_count + 1)]
    return residual_variances / dofs


def _compute_residual_dof(axes: PrincipalAxes, n_samples: int, n_factors: int) -> float:
    """Return the residual degrees of freedom per sample, after the mean and `n_factors` factors."""
    return (axes.n_features - n_factors) * (n_samples - 1 - n_factors) / n_samples


def _compute_noise_edge(axes: PrincipalAxes, n_samples: int) -> float:
    """Return the Marchenko-Pastur edge: the largest sample eigenvalue of unit-variance noise."""
    return (1 + np.sqrt(axes.n_features / n_samples)) ** 2


def estimate_factor_deviance(axes: PrincipalAxes, n_samples: int) -> float:
    """Return Akaike's estimate of a new sample's deviance under probabilistic PCA.

    Constant terms are omitted.
    """
    n_factors, n_features = count_factors(axes, n_samples), axes.n_features
    noise_rank = n_features - n_factors
    log_determinant = np.log(axes.variances[:n_factors]).sum()
    log_determinant += noise_rank * np.log(axes.variances[n_factors:].sum() / noise_rank)
    n_parameters = n_features + 1 + n_factors * (n_features - (n_factors - 1) / 2)
    penalty = 2 * n_parameters / max(n_samples - n_factors - 2, 1)
    return float(log_determinant + n_features + penalty)


def estimate_full_deviance(axes: PrincipalAxes, n_samples: int) -> float:
    """Return the same estimate as `estimate_factor_deviance`, for a full covariance."""
    expected_distance = axes.rank * (n_samples + 1) / max(n_samples - axes.rank - 2, 1)
    return np.log(axes.variances).sum() + expected_distance


def clip_excess_variances(axes: PrincipalAxes, n_samples: int) -> np.ndarray:
    """Return the eigenvalues, with those of factors beyond the maximum count clipped to the noise.

    If both views had more factors than the model, it would use shared factors to fit them, and the
    views would appear dependent. So the excess factors are treated as a known noise covariance.
    """
    n_factors, variances = count_factors(axes, n_samples), axes.variances.copy()
    edge = _compute_noise_edge(axes, n_samples)
    if variances[n_factors] > edge * estimate_noise_variance(axes, n_samples):
        # Many eigenvalues exactly at the edge would still be detected as factors, so clip one
        # standard deviation of the Marchenko-Pastur distribution below it.
        max_ratio = edge - np.sqrt(axes.n_features / n_samples)
        dof = _compute_residual_dof(axes, n_samples, n_factors)
        for _ in range(CLIPPING_ITERATIONS):
            noise_variance = variances[n_factors:].sum() / dof
            variances[n_factors:] = np.minimum(variances[n_factors:], max_ratio * noise_variance)
    return variances


def estimate_noise_anisotropy(axes: PrincipalAxes, n_samples: int) -> float:
    """Return 1 - (tr N)² / (p tr N²) for the p × p noise covariance N, corrected for sampling."""
    n_factors = count_factors(axes, n_samples)
    residual = axes.variances[n_factors:]
    mean = residual.sum() / (axes.n_features - n_factors)
    sampling_bias = residual.sum() / (n_samples - n_factors - 1)
    weighted_mean = residual @ residual / residual.sum() - sampling_bias
    return float(1 - mean / max(weighted_mean, mean))


def compute_null_angle(x_rank: int, y_rank: int, n_samples: float) -> float:
    """Return the arcsine of the largest canonical correlation of independent views (Wachter)."""
    ratios = np.minimum([x_rank / n_samples, y_rank / n_samples], 1)
    return float(np.arcsin(np.sqrt(ratios)).sum())
