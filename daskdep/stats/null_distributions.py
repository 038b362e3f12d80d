"""Moments and tail probabilities of the null distributions of HSIC and of a correlation."""

from typing import NamedTuple

import numpy as np

type FloatOrArray = float | np.ndarray

CHI2_SKEWNESS = np.sqrt(8)
"""Of χ² with one degree of freedom, which has the heaviest tail of any weighted sum of them."""
MIN_SADDLEPOINT_Z_SCORE = 1.5
"""Nearer the mean a three-moment fit is as accurate, and has no singularity."""
BISECTION_STEPS = 40


class KernelTraces(NamedTuple):
    """Sums over a centered kernel matrix C = HKH. Array fields describe many kernels at once."""

    trace: FloatOrArray
    squared_norm: FloatOrArray
    """tr C², the squared Frobenius norm."""
    diagonal_squared_norm: FloatOrArray

    def compute_diagonal_kurtosis(self, n_samples: int) -> FloatOrArray:
        """Return the diagonal's variance over the mean squared entry; outliers make it large."""
        return (n_samples * self.diagonal_squared_norm - self.trace**2) / self.squared_norm


def compute_permutation_moments(
    x: KernelTraces, y: KernelTraces, n_samples: FloatOrArray
) -> tuple[FloatOrArray, FloatOrArray]:
    """Return the exact mean and variance of tr(HKHL)/n² over all permutations of the rows."""
    n = 1.0 * n_samples
    x_dispersion, y_dispersion = ((n - 1) * view.squared_norm - view.trace**2 for view in (x, y))
    x_excess, y_excess = (
        n * (n + 1) * view.diagonal_squared_norm - (n - 1) * (view.trace**2 + 2 * view.squared_norm)
        for view in (x, y)
    )
    variance = 2 * x_dispersion * y_dispersion / (n - 1) + x_excess * y_excess / (n * (n - 3))
    variance = variance / ((n + 1) * (n - 1) * (n - 2))
    return x.trace * y.trace / (n - 1) / n**2, variance / n**4


def compute_gamma_tail(z_score: FloatOrArray, skewness: FloatOrArray) -> np.ndarray:
    """Return P(Z ≥ z_score) for a standardized gamma variable Z with the given `skewness`."""
    from scipy.special import gammaincc

    shape = 4 / np.maximum(skewness, 1e-3) ** 2
    return gammaincc(shape, np.maximum(shape + z_score * np.sqrt(shape), 0))


def compute_spectral_tail(z_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return P(Z ≥ z) for Z = Σ w (χ² - 1) / √2, with each z's weights w ≥ 0 along the last axis.

    A normal term replaces the omitted weights, and brings the variance to 1.
    """
    tail = compute_gamma_tail(z_scores, CHI2_SKEWNESS * (weights * weights * weights).sum(axis=-1))
    is_in_tail = (z_scores > MIN_SADDLEPOINT_Z_SCORE) & weights.any(axis=-1)
    tail[is_in_tail] = _compute_saddlepoint_tail(
        z_scores[is_in_tail], weights[is_in_tail] / np.sqrt(2)
    )
    return tail


def _compute_saddlepoint_tail(z: np.ndarray, a: np.ndarray) -> np.ndarray:
    """Apply Barndorff-Nielsen's formula to K(t) = ρt²/2 - Σ [log(1 - 2at)/2 + at].

    K is the cumulant generating function, ρ the variance of the normal term, and t the solution
    of K'(t) = z.
    """
    from scipy.special import ndtr

    term_variances = 2 * a * a
    normal_variance = np.maximum(1 - term_variances.sum(axis=1), 0)
    t, step = np.zeros(len(z)), np.minimum(1 / (2 * a.max(axis=1)), z)
    for _ in range(BISECTION_STEPS):
        step = step / 2
        candidate = t + step
        tilted_variances = term_variances / (1 - 2 * a * candidate[:, None])
        derivative = candidate * (normal_variance + tilted_variances.sum(axis=1))
        t = np.where(derivative < z, candidate, t)
    at = a * t[:, None]
    cumulant = normal_variance * t**2 / 2 - (np.log1p(-2 * at) / 2 + at).sum(axis=1)
    curvature = normal_variance + (term_variances / (1 - 2 * at) ** 2).sum(axis=1)
    signed_root = np.sqrt(2 * (t * z - cumulant))
    return ndtr(-signed_root - np.log(t * np.sqrt(curvature) / signed_root) / signed_root)


class ShapeMoments(NamedTuple):
    """The variance, skewness and excess kurtosis of each of several variables."""

    variance: np.ndarray
    skewness: np.ndarray
    excess_kurtosis: np.ndarray

    @classmethod
    def from_raw_moments(cls, raw_moments: np.ndarray) -> ShapeMoments:
        """Convert the means of the first four powers. A constant gets an infinite variance."""
        mean, second, third, fourth = raw_moments
        variance = second - mean**2
        variance = np.where(variance > 1e-5 * second, variance, np.inf)
        third_central = third - 3 * mean * second + 2 * mean**3
        fourth_central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        return cls(variance, third_central / variance**1.5, fourth_central / variance**2 - 3)


def compute_tail_correction(
    correlation: np.ndarray, skewness_product: np.ndarray, kurtosis_product: np.ndarray
) -> np.ndarray:
    """Return the factor that scales `correlation` to an equally improbable one between Gaussians.

    If both variables are skewed or heavy-tailed, a few rows can produce a large correlation by
    chance. The factor follows from Bennett's rate function for a Poisson sum, given the products
    of the two variables' skewnesses and excess kurtoses.
    """
    from scipy.special import xlog1py

    kurtosis_jump = np.abs(correlation) * np.sqrt(np.maximum(kurtosis_product, 0))
    jump = np.maximum(correlation * skewness_product, kurtosis_jump)
    clipped = np.maximum(jump, 1e-4)
    factor = np.sqrt(2 * (xlog1py(1 + clipped, clipped) - clipped)) / clipped
    return np.where(jump > 1e-4, factor, 1)
