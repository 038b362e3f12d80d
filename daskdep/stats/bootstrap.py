"""Bootstrap resampling, block lengths for time series, and confidence intervals."""

import numpy as np
from scipy.special import ndtri, stdtrit

MIN_BLOCK_COUNT = 8
BLOCK_LENGTH_FACTOR = 4
"""The block length, in units of the correlation time of the statistic's terms."""
MAX_CORRELATION = 1 - 1e-12
"""Keeps Fisher's z finite."""


def draw_bootstrap_counts(unit_sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resample the non-empty units with replacement, and return each unit's multiplicity."""
    units = np.flatnonzero(unit_sizes)
    return np.bincount(rng.choice(units, len(units)), minlength=len(unit_sizes))


def choose_block_length(series: np.ndarray, n_samples: int) -> int:
    """Return the block length for correlations between the centered columns of `series`.

    For AR(1) columns with coefficient ρ, their products have the correlation time 2ρ² / (1 - ρ²).
    `series` may be a subsample of the `n_samples` rows, whose steps are then longer.
    """
    variances = np.maximum((series**2).sum(axis=0), 1e-9)
    autocorrelations = (series[1:] * series[:-1]).sum(axis=0) / variances
    squared = min(float(autocorrelations.max()) ** 2, 0.999)
    correlation_time = 2 * squared / (1 - squared) * n_samples / len(series)
    length = max(BLOCK_LENGTH_FACTOR * correlation_time, n_samples ** (1 / 3))
    return max(min(round(length), n_samples // MIN_BLOCK_COUNT), 1)


def compute_percentile_interval(
    replicates: np.ndarray, confidence: float, n_units: int | None = None
) -> np.ndarray:
    """Replace the last axis, of replicates, by the lower and upper bounds.

    The quantiles have rank level × (count + 1); NumPy's default is too narrow for few replicates.
    Resampling few `n_units` gives too narrow an interval too, so it is widened to a t interval.
    """
    levels = _compute_levels(confidence)
    median, *bounds = np.quantile(replicates, [0.5, *levels], axis=-1, method="weibull")
    factor = 1.0
    if n_units:
        factor = (
            np.sqrt(n_units / (n_units - 1)) * stdtrit(n_units - 1, levels[1]) / ndtri(levels[1])
        )
    return np.stack([median + factor * (bound - median) for bound in bounds], axis=-1)


def compute_correlation_interval(
    estimates: np.ndarray,
    replicates: np.ndarray,
    confidence: float,
    n_units: int,
    residual_dof: float,
) -> np.ndarray:
    """Return bias-corrected t intervals on Fisher's z for maximized correlations, one per row.

    `replicates` has one row per resample of the `n_units` units. Maximization adds a constant to
    the squared correlation, which biases a low correlation more than a high one. Noise components
    compress the replicates of a weak component, so the variance is at least that of an ordinary
    correlation with `residual_dof` degrees of freedom.
    """
    center, replicates = compute_fisher_z(estimates), compute_fisher_z(replicates)
    count, mean = len(replicates), replicates.mean(axis=0)
    variance = replicates.var(axis=0) * count / max(count - 1, 1) * n_units / (n_units - 1)
    t_quantiles = stdtrit(max(min(count, n_units) - 1, 1), _compute_levels(confidence))[:, None]
    bounds = center + t_quantiles * np.sqrt(np.maximum(variance, 1 / residual_dof))
    bounds = np.maximum(bounds + np.maximum(center - mean, 0), 0)
    bias_of_square = np.maximum(mean, center) ** 2 - center**2
    return np.tanh(np.sqrt(np.maximum(bounds**2 - bias_of_square, 0))).T


def compute_fisher_z(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(correlations, -MAX_CORRELATION, MAX_CORRELATION))


def _compute_levels(confidence: float) -> np.ndarray:
    return np.array([1 - confidence, 1 + confidence]) / 2
