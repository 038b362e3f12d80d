"""Fisher's exact test as a lower bound for the p-values of pairs of binary features.

With rare events the null distribution has few values, and a continuous approximation gives the
observed one only a part of its probability.
"""

from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._pairwise.correlation_test import CorrelationSums
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep.stats.null_distributions import ShapeMoments

MAX_BOUNDED_P_VALUE = 0.2
"""Larger p-values are kept, because the exact tail is slow to compute."""
BINARY_TOLERANCE = 1e-8


class BinaryFeatures(NamedTuple):
    indices: np.ndarray
    is_larger: np.ndarray
    """Features by rows: whether the feature has the larger of its two values."""

    @classmethod
    def from_values(cls, values: np.ndarray) -> BinaryFeatures:
        """`values` is rows by features, with NaN for missing values."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        indices = np.flatnonzero(~((values > low) & (values < high)).any(axis=0))
        return cls(indices, (values[:, indices] == high[indices]).T)

    def bound_p_values(self, p_values: np.ndarray, y: BinaryFeatures, rows: PairRows) -> None:
        """Apply `bound_p_values` for a measure that has no sums of powers. This is the view x."""
        if not (len(self.indices) and len(y.indices)):
            return
        x_mask = None if rows.x is None else rows.x[self.indices]
        y_mask = None if rows.y is None else rows.y[y.indices]
        rows, pairs = PairRows(rows.row_count, x_mask, y_mask), np.ix_(self.indices, y.indices)
        selected = p_values[pairs]
        bound_p_values(
            selected, CorrelationSums.from_values(1.0 * self.is_larger, 1.0 * y.is_larger, rows)
        )
        p_values[pairs] = selected


def bound_p_values(p_values: np.ndarray, sums: CorrelationSums) -> None:
    """Raise the small `p_values` of binary pairs to their one-sided hypergeometric tail."""
    counts = np.maximum(sums.counts, 1)
    (is_x_binary, *x), (is_y_binary, *y) = (
        _fit_bernoulli(powers / counts) for powers in (sums.x_powers, sums.y_powers)
    )
    if not (is_x_binary.any() and is_y_binary.any()):
        return
    from scipy.stats import hypergeom

    pairs = np.nonzero(is_x_binary & is_y_binary & (p_values < MAX_BOUNDED_P_VALUE))
    n, products, x_mean, x_rate, x_step, y_mean, y_rate, y_step = (
        np.broadcast_to(values, p_values.shape)[pairs] for values in (counts, sums.products, *x, *y)
    )
    covariance = (products / n - x_mean * y_mean) / (x_step * y_step)
    # The lower tail is the upper tail of the table with y's values exchanged.
    y_rate = np.where(covariance > 0, y_rate, 1 - y_rate)
    both, x_count, y_count = np.round(
        n * np.array([np.abs(covariance) + x_rate * y_rate, x_rate, y_rate])
    )
    p_values[pairs] = np.maximum(p_values[pairs], hypergeom.sf(both - 1, n, x_count, y_count))


def _fit_bernoulli(raw_moments: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return whether there are two values, the mean, the larger value's rate and their difference.

    Only a distribution on two values attains Pearson's bound, kurtosis = skewness² + 1.
    """
    variance, skewness, excess_kurtosis = ShapeMoments.from_raw_moments(raw_moments)
    slack = np.abs(excess_kurtosis + 2 - skewness**2) / (1 + skewness**2)
    root = np.sqrt(skewness**2 + 4)
    return (
        slack < BINARY_TOLERANCE,
        raw_moments[0],
        (1 - skewness / root) / 2,
        np.sqrt(variance) * root,
    )
