"""Step-down tests of canonical correlations by Wilks' lambda."""

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc

MAX_EXCESS_VARIANCE = 0.1
"""The tolerated relative excess of the statistic's null variance over the Gaussian case."""
MIN_INFLATION_Z_SCORE = 1.645
"""The one-sided 5% point."""


def has_light_tails(whitened_views: Sequence[np.ndarray], n_samples: int | None = None) -> bool:
    """Return whether Wilks' null holds, which fails if outliers of two views may coincide.

    Under permutations, the variance of the sum of the squared correlations exceeds that of Gaussian
    views by the fraction κx κy / 2npq, where κ is a view's excess of Mardia's kurtosis. The views
    may be m of the `n_samples` rows on which they were whitened. Variance d that those lack is in
    a fraction of the rows below about 1 / m, which adds at least m d² to the kurtosis.
    """
    excesses = []
    for view in whitened_views:
        (row_count, rank), squared_norms = view.shape, np.einsum("ij,ij->i", view, view)
        kurtosis = np.mean(squared_norms**2)
        if n_samples and row_count < n_samples:
            kurtosis += row_count * max(rank - squared_norms.mean(), 0) ** 2
        excesses.append(max(kurtosis / rank - rank - 2, 0))
    first, second = sorted(excesses)[-2:]
    return bool(first * second / (2 * (n_samples or len(whitened_views[0]))) <= MAX_EXCESS_VARIANCE)


def estimate_variance_inflation(x: np.ndarray, y: np.ndarray) -> float:
    """Return how much a per-sample variance factor of both whitened views inflates Wilks' test.

    It is 1 + κ for elliptical views with the kurtosis parameter κ, and 1 unless the squared norms
    of the rows covary significantly beyond what the correlations explain.
    """
    x_norms, y_norms = (np.einsum("ij,ij->i", view, view) for view in (x, y))
    products = (x_norms - x_norms.mean()) * (y_norms - y_norms.mean())
    excess = products.mean() - 2 * np.sum((x.T @ y / len(x)) ** 2)
    if excess <= MIN_INFLATION_Z_SCORE * products.std() / np.sqrt(len(x)):
        return 1
    return float(1 + excess / (x_norms.mean() * y_norms.mean()))


def compute_wilks_p_values(
    correlations: np.ndarray, n_samples: int, x_rank: int, y_rank: int, inflation: float = 1
) -> np.ndarray:
    """Return for each k the p-value of "correlation k and all later ones are 0", by Rao's F.

    `correlations` must hold all min(x_rank, y_rank) values, from `n_samples` independent rows.
    """
    unexplained = np.maximum(1 - correlations**2, np.finfo(float).eps)
    log_lambda = np.cumsum(np.log(unexplained)[::-1])[::-1]
    # Rao's s = √((p²q² - 4) / (p² + q² - 5)), with the ranks p and q that remain at each step.
    p, q = (rank - np.arange(len(correlations), dtype=float) for rank in (x_rank, y_rank))
    s = np.sqrt(np.maximum(p**2 * q**2 - 4, 1) / np.maximum(p**2 + q**2 - 5, 1))
    numerator_dof = p * q
    denominator_dof = (n_samples - 1.5 - (x_rank + y_rank) / 2) * s - numerator_dof / 2 + 1
    f_statistic = np.expm1(-log_lambda / (s * inflation)) * denominator_dof / numerator_dof
    return fdtrc(numerator_dof, denominator_dof, f_statistic)
