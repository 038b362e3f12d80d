"""The trace tr(XXᵀ YYᵀ) for many row orders of X and Y.

Each of a orders of X is paired with each of b orders of Y, so a + b gathers and one matrix product
give a × b permutations. Under independence the entries of that table are exchangeable, so the rank
of the unpermuted entry gives an exact test.
"""

from typing import NamedTuple

import numpy as np

TILE_VALUES = 2**19
CENTERING_ITERATIONS = 6
MAX_CENTERED_LAG = 3
"""The lags at which a prewhitening filter correlates the rows of a series."""


class ResidualSpace(NamedTuple):
    """The row directions in which the views vary: those without stratum means and `removed`."""

    strata: np.ndarray
    removed: np.ndarray
    """An orthonormal basis, centered by stratum."""
    dof: int


def compute_traces_from_features(
    x: np.ndarray, y: np.ndarray, x_orders: np.ndarray, y_orders: np.ndarray
) -> np.ndarray:
    """Return ‖XᵀY‖² for each pair of orders. This is the faster form for few features."""
    x_width, y_width = len(x_orders) * x.shape[1], len(y_orders) * y.shape[1]
    products = np.zeros((x_width, y_width))
    tile_rows = max(TILE_VALUES // (x_width + y_width), 256)
    for start in range(0, len(x), tile_rows):
        rows = slice(start, start + tile_rows)
        x_tile, y_tile = x.take(x_orders[:, rows].T, axis=0), y.take(y_orders[:, rows].T, axis=0)
        products += x_tile.reshape(-1, x_width).T @ y_tile.reshape(-1, y_width)
    return (products**2).reshape(len(x_orders), x.shape[1], len(y_orders), -1).sum(axis=(1, 3))


def compute_traces_from_grams(
    x_gram: np.ndarray, y_gram: np.ndarray, x_orders: np.ndarray, y_orders: np.ndarray
) -> np.ndarray:
    """Return the inner product of two symmetric matrices for each pair of orders; for few rows."""
    row_count, traces = len(x_gram), np.zeros((len(x_orders), len(y_orders)))
    tile_rows = max(TILE_VALUES // (row_count * (len(x_orders) + len(y_orders))), 4)
    for start in range(0, row_count, tile_rows):
        stop = min(start + tile_rows, row_count)
        x_tile = _gather_lower_rows(x_gram, x_orders, start, stop)
        y_tile = _gather_lower_rows(y_gram, y_orders, start, stop)
        x_tile[..., :start] *= 2  # These entries also represent the upper triangle.
        traces += x_tile.reshape(len(x_tile), -1) @ y_tile.reshape(len(y_tile), -1).T
    return traces


def _gather_lower_rows(matrix: np.ndarray, orders: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return `permuted_matrix[start:stop, :stop]` for each order."""
    tile = np.empty((len(orders), stop - start, stop), matrix.dtype)
    for order, out in zip(orders, tile, strict=True):
        matrix.take(order[start:stop], axis=0).take(order[:stop], axis=1, out=out, mode="wrap")
    return tile


def compute_diagonal_products(
    x_diagonal: np.ndarray, y_diagonal: np.ndarray, x_orders: np.ndarray, y_orders: np.ndarray
) -> np.ndarray:
    """Return the inner product of two vectors for each pair of orders."""
    return np.asarray(x_diagonal[x_orders] @ y_diagonal[y_orders].T)


def compute_centered_grams(
    x: np.ndarray, y: np.ndarray, max_excluded_lag: int | None, space: ResidualSpace
) -> tuple[np.ndarray, np.ndarray]:
    """Return XXᵀ and YYᵀ without the structure that uncorrelated views would also share.

    `max_excluded_lag` is None unless the rows are a time series. With more effective features than
    rows, the Gram matrix of a series is close to its expectation, any remainder of which would
    dominate the test. The expectation is invariant under time reversal, so only the antisymmetric
    part of XXᵀ is then kept.
    """
    max_lag = min(max_excluded_lag or 0, MAX_CENTERED_LAG)
    x_gram, y_gram = (compute_u_centered_gram(view, space, max_lag) for view in (x, y))
    if max_excluded_lag is None:
        return x_gram, y_gram
    indices = np.arange(len(x))
    lags = np.abs(np.subtract.outer(indices, indices))
    for gram in x_gram, y_gram:
        gram -= (np.bincount(lags.ravel(), gram.ravel()) / np.bincount(lags.ravel()))[lags]
        gram[lags <= max_excluded_lag] = 0
    if np.vdot(x, x) * np.vdot(y, y) > len(x) * np.linalg.norm(x_gram) * np.linalg.norm(y_gram):
        x_gram = x_gram - x_gram[::-1, ::-1]
    return x_gram, y_gram


def compute_u_centered_gram(view: np.ndarray, space: ResidualSpace, max_lag: int) -> np.ndarray:
    """Subtract PBP, where P is the residual projection and the band matrix B zeroes that band.

    The expectation is then 0 for any variances of the rows, and any covariances up to `max_lag`.
    For an intercept alone and lag 0, this is the U-centering of Székely and Rizzo.
    """
    count, gram = len(view), view @ view.T
    # The multiple of P is subtracted exactly, because it is nearly all of a wide Gram matrix.
    variance, sizes = gram.trace() / space.dof, np.bincount(space.strata)[space.strata]
    gram += (variance * space.removed) @ space.removed.T
    gram += np.equal.outer(space.strata, space.strata) * (variance / sizes)
    gram[np.diag_indices(count)] -= variance
    basis = np.column_stack([np.full(count, count**-0.5), space.removed])
    rows = np.arange(count)[:, None]
    columns = rows + np.arange(-max_lag, max_lag + 1)
    is_inside, columns = (columns >= 0) & (columns < count), columns.clip(0, count - 1)
    band, neighbors = gram[rows, columns] * is_inside, basis[columns]
    original = band
    # PBP = B - half basisᵀ - basis halfᵀ. Each step alternates two projections, so it converges.
    for _ in range(CENTERING_ITERATIONS):
        half = (band[:, None] @ neighbors)[:, 0]
        half -= basis @ (basis.T @ half) / 2
        correction = neighbors @ half[..., None] + half[columns] @ basis[..., None]
        band = original + correction[..., 0] * is_inside
    gram += np.hstack([half, basis]) @ np.hstack([basis, half]).T
    gram[rows, columns] = 0
    return gram
