"""The result of an exact or approximate evaluation of HSIC, with its null moments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.null_distributions import KernelTraces, compute_permutation_moments

MAX_EIGENVALUES = 32
MIN_SAMPLES = 4
"""The unbiased estimate divides by n - 3."""


class HsicEstimate(NamedTuple):
    """HSIC of a sample. Its null distribution is close to a weighted sum of χ² variables."""

    n_samples: int
    statistic: float
    null_mean: float
    null_variance: float
    null_weights: np.ndarray
    """The largest weights of that sum, divided by the norm of all weights."""
    outlier_variance_ratio: float
    """The relative null variance that is due to rare or extreme rows, which that sum omits."""
    unbiased: float | None = None
    normalized: float | None = None


def make_two_view_estimate(
    n_samples: int,
    inner_product: float,
    diagonal_product: float,
    traces: Sequence[KernelTraces],
    spectra: Sequence[np.ndarray],
) -> HsicEstimate:
    """Combine the inner products of two centered kernel matrices and of their diagonals."""
    n, (x, y) = n_samples, traces
    inner_product = max(inner_product, 0.0)
    null_mean, null_variance = compute_permutation_moments(x, y, n)
    u_centered_product = (
        inner_product - diagonal_product * n / (n - 2) + x.trace * y.trace / ((n - 1) * (n - 2))
    )
    return HsicEstimate(
        n_samples,
        statistic=inner_product / n**2,
        null_mean=float(null_mean),
        null_variance=float(null_variance),
        null_weights=np.outer(*spectra).ravel(),
        outlier_variance_ratio=compute_outlier_variance_ratio(traces, n),
        unbiased=float(u_centered_product / (n * (n - 3))),
        normalized=min(float(inner_product / np.sqrt(x.squared_norm * y.squared_norm)), 1.0),
    )


def compute_outlier_variance_ratio(traces: Sequence[KernelTraces], n_samples: int) -> float:
    """Return `HsicEstimate.outlier_variance_ratio`, from the two views with the heaviest tails."""
    *_, second, first = sorted(view.compute_diagonal_kurtosis(n_samples) for view in traces)
    return float(first * second / (2 * n_samples))


def compute_normalized_spectrum(matrix: np.ndarray, count: int = MAX_EIGENVALUES) -> np.ndarray:
    """Return a symmetric matrix's `count` largest eigenvalues, divided by the norm of all."""
    eigenvalues = np.linalg.eigvalsh(matrix)[::-1]
    if not eigenvalues[0] > 0:
        return np.ones(1)
    return np.maximum(eigenvalues[:count], 0) / np.linalg.norm(eigenvalues)


def require_min_samples(n_samples: int) -> None:
    if n_samples < MIN_SAMPLES:
        raise InputError(
            f"HSIC requires at least {MIN_SAMPLES} samples; got n_samples={n_samples}."
        )


def require_nonconstant_kernel(view: str, centered_squares: float, raw_squares: float) -> None:
    """Raise `InputError` if centering the kernel matrix leaves only rounding error."""
    if not centered_squares > 1e-13 * raw_squares:
        raise InputError(
            f"The kernel matrix of {view} is constant to within rounding error. Pass a smaller "
            'bandwidth, or bandwidth="median".'
        )
