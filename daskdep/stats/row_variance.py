"""Equalizes the variances of rows, which a permutation test would otherwise take for dependence.

If the same rows have the large variance in both views, their cross products vary more than those
of permuted rows. Each view is therefore whitened under a fitted model of its rows' variances, as in
feasible generalized least squares.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.exchangeable import ExchangeableSample, compute_group_means
from daskdep_workers.kernels.slicing import iter_row_batches

PRIOR_DOFS = (1e12, 16, 4, 1, 0.25)
"""Candidate weights of the pooled variance, in degrees of freedom. The first pools completely."""
PROPORTIONAL_FRACTIONS = (0, 0.25, 0.5, 0.75, 0.9, 1)
"""Candidate fractions of the random effect's variance that scale with the group's own variance."""
MODEL_DOF = 4
"""The weight of a group mean's modeled variance against its own squared norm, in features."""
MIN_RELATIVE_SQUARE = 0.02
"""Added before taking logarithms, relative to the current variance (Fuller 1996, section 9.3)."""
MIN_RELATIVE_ROW_VARIANCE = 1e-3
REWEIGHTING_ITERATIONS = 3

type _VarianceModel = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps whitened residuals, and the variances that whitened them, to better variances."""


class WithinGroupSums(NamedTuple):
    sizes: np.ndarray
    """With shape (groups, 1)."""
    squares: np.ndarray
    """The sums of squared residuals within the groups, with shape (groups, features)."""

    @classmethod
    def from_rows(cls, values: np.ndarray, sample: ExchangeableSample) -> WithinGroupSums:
        """The strata of `sample` are the groups."""
        squares = sample.remove_nuisance(values) ** 2
        mean_squares, sizes = compute_group_means(squares, sample.strata)
        return cls(sizes[:, None], mean_squares * sizes[:, None])

    def take(self, selection: np.ndarray) -> WithinGroupSums:
        return WithinGroupSums(self.sizes[selection], self.squares[selection])


def studentize_means(
    residuals: np.ndarray, within: WithinGroupSums, sample: ExchangeableSample, *, per_feature: bool
) -> np.ndarray:
    """Whiten the `residuals` of group means, whose groups may differ in size and in variance."""
    if not within.squares.any():
        return residuals
    model = partial(_fit_feature_variances if per_feature else _fit_view_variances, sample, within)
    return _whiten_iteratively(residuals, sample, model)


def remove_heteroscedasticity(residuals: np.ndarray, sample: ExchangeableSample) -> np.ndarray:
    """Whiten `residuals` whose log variance is linear in the strata and the nuisance basis."""
    if not (residuals.any() and sample.nuisance.size):
        return residuals
    return _whiten_iteratively(residuals, sample, partial(_fit_pooled_log_variances, sample))


def divide_by_fitted_scales(residuals: np.ndarray, sample: ExchangeableSample) -> np.ndarray:
    """Divide each column by its own log-linear standard deviation, without mixing rows."""
    squares, variances = _compute_squares(sample, residuals), np.ones_like(residuals)
    for _ in range(REWEIGHTING_ITERATIONS):
        variances = _fit_log_variances(sample, squares / variances, variances)
    return residuals / np.sqrt(variances)


def _whiten_iteratively(
    residuals: np.ndarray, sample: ExchangeableSample, model: _VarianceModel
) -> np.ndarray:
    """A residual has a part of other rows' variances, which each whitening reduces."""
    whitened, variances = residuals, np.ones((len(residuals), 1))
    for _ in range(REWEIGHTING_ITERATIONS):
        variances = model(whitened, variances)
        variances = np.maximum(variances / variances.mean(axis=0), MIN_RELATIVE_ROW_VARIANCE)
        whitened = sample.whiten_residuals(residuals, variances)
    return whitened


def _compute_squares(sample: ExchangeableSample, whitened: np.ndarray) -> np.ndarray:
    return whitened**2 / sample.residual_variances[:, None]


def _fit_pooled_log_variances(
    sample: ExchangeableSample, whitened: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    squares = _compute_squares(sample, whitened).sum(axis=1, keepdims=True)
    return _fit_log_variances(sample, squares, variances)


def _fit_log_variances(
    sample: ExchangeableSample, squares: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Regress each column's log squares, and shrink the fit by James and Stein's factor."""
    means = squares.mean(axis=0)
    logs = np.log(variances * (squares + MIN_RELATIVE_SQUARE * np.where(means > 0, means, 1)))
    errors = sample.remove_nuisance(logs)
    fit = logs - logs.mean(axis=0) - errors
    noise = (errors**2).sum(axis=0) * ((sample.row_count - 1) / sample.residual_dof - 1)
    signal = (fit**2).sum(axis=0)
    return np.exp(fit * np.maximum(signal - noise, 0) / np.where(signal > 0, signal, 1))


def _fit_feature_variances(
    sample: ExchangeableSample, within: WithinGroupSums, whitened: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    return _fit_random_effects(variances * _compute_squares(sample, whitened), within)


def _fit_view_variances(
    sample: ExchangeableSample, within: WithinGroupSums, whitened: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """With many features any error of the model is significant, but each norm is accurate."""
    squares = variances * _compute_squares(sample, whitened).sum(axis=1, keepdims=True)
    pooled = within._replace(squares=within.squares.sum(axis=1, keepdims=True))
    modeled = _fit_random_effects(squares, pooled)
    if not squares.any():
        return modeled
    weight = 1 / (1 + MODEL_DOF * _estimate_inverse_dimension(whitened, sample.residual_dof))
    return weight * squares + (1 - weight) * modeled * np.mean(squares / modeled)


def _estimate_inverse_dimension(rows: np.ndarray, dof: int) -> float:
    """Estimate tr Σ² / (tr Σ)² from the moments of a Wishart matrix."""
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    ratio = np.vdot(gram, gram) / np.trace(gram) ** 2
    return max(float(ratio * dof - 1) / (dof + 1 - 2 * ratio), 0)


def _fit_random_effects(squares: np.ndarray, within: WithinGroupSums) -> np.ndarray:
    """Return the relative variances of group means under which `squares` are most likely.

    A mean is a random effect plus the mean of the group's errors. The errors have the group's own
    variance, shrunk toward the pooled one as in limma (Smyth 2004), and the variance of the random
    effect may be proportional to it.
    """
    pooled = within.squares.sum(axis=0) / max((within.sizes - 1).sum(), 1)
    fitted, variances = np.flatnonzero((pooled > 0) & squares.any(axis=0)), np.ones_like(squares)
    candidate_values = len(PRIOR_DOFS) * len(PROPORTIONAL_FRACTIONS) * len(squares)
    for batch in iter_row_batches(len(fitted), candidate_values, min_rows=1):
        columns = fitted[batch]
        relative = (
            values[:, columns].T / pooled[columns, None] for values in (squares, within.squares)
        )
        variances[:, columns] = _select_variances(within.sizes[:, 0], *relative).T
    return variances


def _select_variances(sizes: np.ndarray, squares: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The arguments are features by groups, in units of the pooled variance within groups."""
    prior_dofs = np.reshape(PRIOR_DOFS, (-1, 1, 1, 1))
    fractions = np.reshape(PROPORTIONAL_FRACTIONS, (-1, 1, 1))
    own = (sums + prior_dofs) / (sizes - 1 + prior_dofs)
    between = np.maximum((squares - own / sizes).mean(axis=-1, keepdims=True), 0)
    effects = between * (1 + fractions * (own / own.mean(axis=-1, keepdims=True) - 1))
    candidates = (effects + own / sizes).reshape(-1, *squares.shape)
    # The negative Gaussian log-likelihood, minimized over a common factor.
    losses = np.log((squares / candidates).mean(axis=-1)) + np.log(candidates).mean(axis=-1)
    return candidates[losses.argmin(axis=0), np.arange(len(squares))]
