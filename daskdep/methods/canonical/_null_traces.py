"""The studentized trace of two views for every permutation, from features or Gram matrices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.linear import MIN_DIVISOR
from daskdep_workers.execution import Deferred, identity
from daskdep_workers.kernels.canonical.traces import (
    ResidualSpace,
    compute_centered_grams,
    compute_diagonal_products,
    compute_traces_from_features,
    compute_traces_from_grams,
)
from daskdep_workers.patterns import map_tasks

MAX_GRAM_ROWS = 4000
MAX_SHORT_SAMPLE_ROWS = 500
"""Short samples prefer Gram matrices, whose centering matters when the features are many. For
longer ones, products of the features are faster up to two feature pairs per row."""
MAX_EXCLUDED_LAG = 8
"""Pairs of rows this close in time are excluded, for autocorrelation that prewhitening misses."""
MIN_ROWS_PER_EXCLUDED_LAG = 16
PERMUTATION_BATCH_SIZE = 32
"""The maximum number of row orders of one view that are evaluated together."""
MIN_RELATIVE_ERROR = 0.25
"""Relative to the mean standard error. Sparse rows that never coincide would give 0."""


class Permutations(NamedTuple):
    """Row orders of x and of y. Each pair is one permutation; the first is the identity."""

    x: np.ndarray
    y: np.ndarray


def _restore_variance(residuals: np.ndarray, removed: np.ndarray, dof: int) -> np.ndarray:
    """Append columns that give the `removed` row directions the mean variance of the `dof` others.

    Both views lack those directions, and that similarity would be detected as dependence. The
    random values of `ExchangeableSample.make_exchangeable` would add noise to a wide Gram matrix.
    """
    if not removed.size:
        return residuals
    return np.hstack(
        [residuals, removed * np.sqrt(max(np.vdot(residuals, residuals) / dof, MIN_DIVISOR))]
    )


def compute_null_traces(
    view_pairs: Sequence[Sequence[np.ndarray]],
    permutations: Permutations,
    space: ResidualSpace,
    is_serial: bool,
) -> np.ndarray:
    """Return the studentized traces, as (view pairs, permutations); the first is unpermuted."""
    (x_orders, y_orders), (x, y) = permutations, view_pairs[0]
    row_count, removed_count = space.removed.shape
    feature_pair_count = (x.shape[1] + removed_count) * (y.shape[1] + removed_count)
    min_pair_count = row_count / 8 if row_count <= MAX_SHORT_SAMPLE_ROWS else 2 * row_count
    uses_grams = row_count <= MAX_GRAM_ROWS and feature_pair_count > min_pair_count
    max_lag = min(row_count // MIN_ROWS_PER_EXCLUDED_LAG, MAX_EXCLUDED_LAG) if is_serial else None
    batches = np.array_split(x_orders, math.ceil(len(x_orders) / PERMUTATION_BATCH_SIZE))
    compute_tables = (
        partial(_compute_gram_tables, space, max_lag)
        if uses_grams
        else partial(_compute_feature_tables, space)
    )
    calls = [
        Deferred(compute_tables, x, y, Permutations(batch, y_orders))
        for x, y in view_pairs
        for batch in batches
    ]
    flops = 8 * row_count * min(row_count, feature_pair_count) * len(batches[0])
    tables = map_tasks(identity, calls, name="permute", flops_per_item=flops)
    traces, errors = np.hstack(tables).reshape(2, len(view_pairs), -1)
    traces -= traces.mean(axis=1, keepdims=True)
    min_errors = MIN_RELATIVE_ERROR * errors.mean(axis=1, keepdims=True) + MIN_DIVISOR
    return np.asarray(traces / np.maximum(errors, min_errors))


def _compute_gram_tables(
    space: ResidualSpace, max_lag: int | None, x: np.ndarray, y: np.ndarray, orders: Permutations
) -> np.ndarray:
    """Return the traces, and their standard errors up to a factor: (2, x orders, y orders)."""
    # Centered Gram matrices of unit norm lose nothing to cancellation, so float32 suffices.
    x_gram, y_gram = (
        (gram / max(np.linalg.norm(gram), MIN_DIVISOR)).astype(np.float32)
        for gram in compute_centered_grams(x, y, max_lag, space)
    )
    x_norms, y_norms = (np.einsum("ij,ij->i", own, own, dtype=float) for own in (x_gram, y_gram))
    errors = compute_diagonal_products(x_norms, y_norms, *orders)
    return np.array([compute_traces_from_grams(x_gram, y_gram, *orders), errors])


def _compute_feature_tables(
    space: ResidualSpace, x: np.ndarray, y: np.ndarray, orders: Permutations
) -> np.ndarray:
    x, y = (_restore_variance(view, space.removed, space.dof) for view in (x, y))
    x_norms, y_norms = (np.einsum("ij,ij->i", view, view) for view in (x, y))
    errors = compute_diagonal_products(x_norms, y_norms, *orders)
    return np.array([compute_traces_from_features(x, y, *orders) - errors, errors])
