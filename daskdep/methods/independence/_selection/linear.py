"""The criteria that are HSIC with a linear kernel, and need only means and covariances."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._selection.search import FeatureRanking, PathPoint
from daskdep.methods.independence._selection.table import SelectionTable
from daskdep.views import RowBlock
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.independence.sparse_columns import to_float32
from daskdep_workers.kernels.moments import Moments, compute_moments, merge_moments
from daskdep_workers.kernels.sparse_rows import SparseRows
from daskdep_workers.patterns import run_iterations

CLASS_CRITERIA = ("mean_difference", "t", "snr")
MIN_RELATIVE_VARIANCE = 1e-12
MIN_VARIANCE = 1e-300


def compute_feature_scores(table: SelectionTable, criterion: str, class_count: int) -> np.ndarray:
    """Return each feature's score. With a linear kernel, a subset's HSIC is the sum of these."""
    if criterion in CLASS_CRITERIA:
        class_sums = table.blocks.reduce(partial(_sum_by_class, class_count), name="classes")
        return _compute_class_scores(class_sums, criterion)
    n, sums, squares, target_sums, products = table.blocks.reduce(_sum_products, name="covariances")
    squared_covariances = np.square((products - np.outer(target_sums, sums / n)) / n)
    if criterion == "hsic":
        return squared_covariances.sum(axis=0)
    min_variances = MIN_RELATIVE_VARIANCE * squares / n + MIN_VARIANCE
    variances = np.maximum(squares / n - (sums / n) ** 2, min_variances)
    explained = (squared_covariances / table.target_variances[:, None]).sum(axis=0)
    return explained / variances * n / (n - 1)


def _sum_products(rows: RowBlock) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    target = rows["target"].astype(float)
    (sums,), (squares,) = _sum_weighted_powers(np.ones((1, len(rows))), rows["x"])
    return len(rows), sums, squares, target.sum(axis=0), target.T @ rows["x"]


def _sum_weighted_powers(weights: np.ndarray, x: np.ndarray | SparseRows) -> np.ndarray:
    """Return the sums and the sums of squares, each by row of `weights` and feature."""
    if isinstance(x, SparseRows):
        return np.stack([x.compute_column_powers(own) for own in weights], axis=1)
    x = x.astype(float)
    return np.array([weights @ x, weights @ x**2])


def _sum_by_class(class_count: int, rows: RowBlock) -> np.ndarray:
    """Return the counts, sums and sums of squares, each by class and feature."""
    indicators = (rows["y"] == np.arange(class_count)[:, None]).astype(float)
    counts = indicators.sum(axis=1)[:, None]
    return np.array(np.broadcast_arrays(counts, *_sum_weighted_powers(indicators, rows["x"])))


def _compute_class_scores(class_sums: np.ndarray, criterion: str) -> np.ndarray:
    """Return the squared one-vs-rest statistic, averaged over the classes that occur."""
    class_sums = class_sums[:, class_sums[0, :, 0] > 0]
    rest_sums = class_sums.sum(axis=1, keepdims=True) - class_sums
    counts, sums, squares = np.stack([class_sums, rest_sums], axis=1)
    means = sums / np.maximum(counts, 1)
    variances = np.maximum(squares - sums * means, 0) / np.maximum(counts - 1, 1)
    scores = (means[0] - means[1]) ** 2
    if criterion == "mean_difference":
        return scores.mean(axis=0)
    if criterion == "t":
        denominators = (variances / np.maximum(counts, 1)).sum(axis=0)
    else:
        denominators = np.sqrt(variances).sum(axis=0) ** 2
    scores /= np.maximum(denominators, MIN_RELATIVE_VARIANCE * scores + MIN_VARIANCE)
    return scores.mean(axis=0)


def rank_by_scores(scores: np.ndarray, is_promoted: np.ndarray) -> FeatureRanking:
    """Rank the features in the mask `is_promoted` first."""
    order = np.lexsort((-scores, ~is_promoted))
    totals = enumerate(scores[order].cumsum().tolist(), 1)
    return FeatureRanking(order, [PathPoint(size, total) for size, total in totals])


class _EliminationState(NamedTuple):
    order: np.ndarray
    size: int
    """The number of features at the start of `order` that remain."""
    path: list[PathPoint]


def run_ridge_elimination(
    table: SelectionTable,
    ridge: float,
    step_fraction: float,
    n_features: int | None,
    is_promoted: np.ndarray,
) -> FeatureRanking:
    """Run backward elimination with the kernel K(K + λI)⁻¹, for linear K and λ = (n - 1) ridge.

    The derivative of its HSIC in a feature's weight is λ times the square of that feature's ridge
    regression coefficient, so this is recursive feature elimination. The features in the mask
    `is_promoted` are removed last.
    """
    x, target = _factorize_covariance(table)
    state = run_iterations(
        partial(_remove_features, x, target, ridge, step_fraction, n_features or 0, is_promoted),
        _EliminationState(np.arange(table.feature_count), table.feature_count, []),
        name="elimination",
        max_iter=table.feature_count,
        until=lambda state: state.size == 0,
    ).state
    path = [point._replace(hsic=point.hsic / table.n_samples) for point in reversed(state.path)]
    return FeatureRanking(state.order, path)


def _factorize_covariance(table: SelectionTable) -> tuple[np.ndarray, np.ndarray]:
    """Return A and B with the fewest rows such that AᵀA = cov(x) and AᵀB = cov(x, target)."""
    if table.n_samples <= table.feature_count:
        rows = table.load_rows().subsample
        x, target = (rows[name].astype(float) for name in ("x", "target"))
        return (x - x.mean(axis=0)) / np.sqrt(len(x) - 1), target / np.sqrt(len(x) - 1)
    moments = table.blocks.reduce(_compute_joint_moments, merge_moments, name="covariances")
    eigenvalues, eigenvectors = np.linalg.eigh(moments.covariance)
    factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T
    return factor[:, : table.feature_count], factor[:, table.feature_count :]


def _compute_joint_moments(rows: RowBlock) -> Moments:
    return compute_moments([to_float32(rows["x"]), rows["target"]])


def _remove_features(
    x: np.ndarray,
    target: np.ndarray,
    ridge: float,
    step_fraction: float,
    required_size: int,
    is_promoted: np.ndarray,
    state: _EliminationState,
) -> _EliminationState:
    included, excluded = np.split(state.order, [state.size])
    x = x[:, included]
    if state.size > len(x):
        coefficients = x.T @ np.linalg.solve(x @ x.T + ridge * np.eye(len(x)), target)
    else:
        coefficients = np.linalg.solve(x.T @ x + ridge * np.eye(state.size), x.T @ target)
    included = included[np.lexsort((-compute_squared_norms(coefficients), ~is_promoted[included]))]
    size = min(int(state.size * (1 - step_fraction)), state.size - 1)
    size = max(size, required_size if required_size < state.size else 0, int(state.size > 1))
    point = PathPoint(state.size, float(np.vdot(x @ coefficients, target)))
    return _EliminationState(np.r_[included, excluded], size, [*state.path, point])
