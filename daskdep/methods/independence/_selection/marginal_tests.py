"""Tests a basis function of each feature against the target, from sums over the rows.

The statistic is R², the fraction of the function's variance that the target's columns explain.
After a correction for the skewness and kurtosis of both sides, its null distribution is that of
the F-test.
"""

from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._design_rows import MIN_P_VALUE
from daskdep.methods.independence._selection.table import SelectionTable
from daskdep.stats.null_distributions import ShapeMoments, compute_tail_correction
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.independence.selection_sums import MOMENT_COUNT, iter_column_blocks


class TargetSums(NamedTuple):
    sums: np.ndarray
    squares: np.ndarray
    fourth_powers: float
    """Σ ‖t‖⁴ for the whitened target t."""


def compute_target_sums(target: np.ndarray, variances: np.ndarray) -> TargetSums:
    squares = np.square(target, dtype=float)
    squared_norms = squares @ (1 / variances)
    sums = target.sum(axis=0, dtype=float)
    return TargetSums(sums, squares.sum(axis=0), squared_norms @ squared_norms)


def compute_marginal_significance(
    table: SelectionTable, basis_sums: np.ndarray, target: TargetSums
) -> np.ndarray:
    """Return each feature's -log p, from one basis function's part of `compute_basis_sums`."""
    from scipy.special import betainc

    n, power_sums, products = table.n_samples, basis_sums[:MOMENT_COUNT], basis_sums[MOMENT_COUNT:]
    variance, skewness, kurtosis = ShapeMoments.from_raw_moments(power_sums / n)
    covariances = (products - np.outer(target.sums / n, power_sums[0])) / n
    target_stds = np.sqrt(np.maximum(target.squares / n - (target.sums / n) ** 2, 1e-30))
    correlations = covariances / np.outer(target_stds, np.sqrt(variance))
    multiple_correlation = np.sqrt(compute_squared_norms(correlations.T))

    directions = correlations / np.maximum(multiple_correlation, 1e-30)
    third_moment, fourth_moment = _compute_directional_moments(table, directions, target)
    correction = compute_tail_correction(
        multiple_correlation, skewness * third_moment, kurtosis * (fourth_moment - 3)
    )
    r_squared = np.minimum(multiple_correlation * correction, 1) ** 2
    residual_degrees = np.maximum((n - 1) / table.variance_inflation - len(products), 1e-3)
    p_value = betainc(residual_degrees / 2, len(products) / 2, 1 - r_squared)
    # R² breaks the ties between p-values that underflow.
    return r_squared * (p_value < MIN_P_VALUE) - np.log(np.maximum(p_value, MIN_P_VALUE))


def _compute_directional_moments(
    table: SelectionTable, directions: np.ndarray, target: TargetSums
) -> np.ndarray:
    """Return the third and fourth moments of the whitened target along each of `directions`."""
    (values, probabilities), column_count = table.target_distribution, len(directions)
    whitened = values[:, :column_count] / np.sqrt(table.target_variances[:column_count])
    moments = np.empty((2, directions.shape[1]))
    for columns in iter_column_blocks(directions.shape[1], len(whitened)):
        projections = whitened @ directions[:, columns]
        squares = projections * projections
        moments[0, columns] = probabilities @ (squares * projections)
        moments[1, columns] = probabilities @ (squares * squares)
    # A subsample may miss the rare rows that determine the tail.
    subsample_fourth_moment = probabilities @ compute_squared_norms(whitened) ** 2
    moments[1] += max(target.fourth_powers / table.n_samples - subsample_fourth_moment, 0)
    return moments
