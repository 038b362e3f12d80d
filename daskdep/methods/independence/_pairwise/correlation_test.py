"""The tests of the correlations of all pairs of features, from sums over their complete rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._pairwise.measure import PairwiseResult, divide_or_zero
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep.stats.null_distributions import ShapeMoments, compute_tail_correction

MAX_GAUSSIAN_SKEWNESS = 3
"""In standard errors of a Gaussian sample's skewness."""
MAX_GAUSSIAN_KURTOSIS = 8
"""In the same unit."""
TAIL_OVERESTIMATE_FACTOR = 2
"""The tail probability after `compute_tail_correction` is too large by about this factor."""
MIN_RELATIVE_VARIANCE = 1e-13
"""Relative to the mean square. Below it a feature is constant in a pair's rows, up to rounding."""
MIN_TESTED_ROWS = 3

type _TailFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class CorrelationSums(NamedTuple):
    """The last two axes are those of the pairs, as in `PairRows`."""

    counts: np.ndarray
    products: np.ndarray
    x_powers: np.ndarray
    """The sums of the first four powers."""
    y_powers: np.ndarray

    @classmethod
    def from_values(cls, x: np.ndarray, y: np.ndarray, rows: PairRows) -> CorrelationSums:
        """`x` and `y` are features by rows."""
        x, y = rows.fill_missing(x, y)
        y_powers = compute_power_sums(y, rows.x).mT
        return cls(rows.count_rows(), x @ y.T, compute_power_sums(x, rows.y), y_powers)

    def compute_result(self, effective_size: np.ndarray) -> PairwiseResult:
        """Apply Student's t-test. A pair with a constant feature gets NaN."""
        n, x, y = np.maximum(self.counts, 1), self.x_powers, self.y_powers
        norms = _compute_centered_norms(x, n) * _compute_centered_norms(y, n)
        correlation = np.clip(divide_or_zero(self.products - x[0] / n * y[0], norms), -1, 1)
        p_value = compute_p_values(_compute_t_tail, correlation, x, y, n, effective_size)
        return PairwiseResult(correlation, p_value).mask_pairs(norms == 0)


def compute_power_sums(values: np.ndarray, other_mask: np.ndarray | None = None) -> np.ndarray:
    """Return the sums of the first four powers, by power, row of `values` and row of the mask."""
    squares = values * values
    if other_mask is not None:
        sum_terms = PairRows(values.shape[1], y=other_mask).sum_x
        return np.array([*map(sum_terms, (values, squares, squares * values, squares * squares))])
    cubes, fourth_powers = (np.einsum("ij,ij->i", squares, factor) for factor in (values, squares))
    return np.array([values.sum(axis=1), squares.sum(axis=1), cubes, fourth_powers])[..., None]


def _compute_centered_norms(power_sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    squares = power_sums[1] - power_sums[0] ** 2 / counts
    return np.sqrt(np.where(squares > MIN_RELATIVE_VARIANCE * power_sums[1], squares, 0))


def _compute_t_tail(correlation: np.ndarray, effective_size: np.ndarray) -> np.ndarray:
    from scipy.special import betainc

    degrees_of_freedom = np.maximum(effective_size - 2, 0.1)
    return betainc(degrees_of_freedom / 2, 0.5, (1 - correlation) * (1 + correlation))


def compute_normal_tail(correlation: np.ndarray, effective_size: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return 2 * ndtr(-np.abs(correlation) * np.sqrt(effective_size - 1))


def compute_p_values(
    compute_tail: _TailFunction,
    correlation: np.ndarray,
    x_powers: np.ndarray,
    y_powers: np.ndarray,
    counts: np.ndarray,
    effective_size: np.ndarray,
) -> np.ndarray:
    """Return the two-sided p-values, corrected where both features are clearly non-Gaussian."""
    (x_mask, *x_moments), (y_mask, *y_moments) = (
        _find_non_gaussian(powers, counts) for powers in (x_powers, y_powers)
    )
    pairs = np.nonzero(np.broadcast_to(x_mask & y_mask, correlation.shape))
    x_skewness, x_kurtosis, y_skewness, y_kurtosis, sizes = (
        np.broadcast_to(values, correlation.shape)[pairs]
        for values in (*x_moments, *y_moments, effective_size)
    )
    p_value, selected = compute_tail(correlation, effective_size), correlation[pairs]
    factors = compute_tail_correction(selected, x_skewness * y_skewness, x_kurtosis * y_kurtosis)
    corrected = compute_tail(selected * factors, sizes)
    p_value[pairs] = np.maximum(p_value[pairs], corrected / TAIL_OVERESTIMATE_FACTOR)
    np.copyto(p_value, np.nan, where=counts < MIN_TESTED_ROWS)
    return p_value


def _find_non_gaussian(power_sums: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a mask, the skewnesses, and the positive part of the excess kurtoses."""
    standard_error = np.sqrt(6 * np.maximum(n - 2, 1) / ((n + 1) * (n + 3)))
    _, skewness, kurtosis = ShapeMoments.from_raw_moments(power_sums / n)
    is_skewed = np.abs(skewness) > MAX_GAUSSIAN_SKEWNESS * standard_error
    is_heavy_tailed = kurtosis > MAX_GAUSSIAN_KURTOSIS * standard_error
    return is_skewed | is_heavy_tailed, skewness, np.maximum(kurtosis, 0)
