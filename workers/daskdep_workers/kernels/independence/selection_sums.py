"""The sums for feature selection, in single precision because they only rank features.

K is the kernel on a subset of the features, and L the centered kernel of the target. S is the
derivative kernel, proportional to the derivative of K with respect to the squared distance; for a
Gaussian kernel it is K. M = L ∘ S is their elementwise product.

Squaring a Gaussian or Laplace kernel narrows its bandwidth. Bandwidth level k is K squared k times.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import GramMatrix
from daskdep_workers.kernels.independence.kernel_sums import Tile, iter_segment_batches, iter_tiles
from daskdep_workers.kernels.independence.sparse_columns import (
    compute_sparse_power_sums,
    map_sparse_values,
    to_float32,
)
from daskdep_workers.kernels.sparse_rows import SparseRows

TILE_SHAPE = (224, 448)
BATCH_ROWS = 512
PRODUCT_BATCH_ROWS = 4096
MAX_COLUMN_BLOCK_VALUES = 2**17
"""A block of this size stays in the CPU cache."""
BASIS_FUNCTION_COUNT = 3
MOMENT_COUNT = 4
MAX_Z_SCORE = 4


class HsicGradient(NamedTuple):
    """Sums over pairs of distinct rows: HSIC, and its derivative's terms for each tested column u.

    The derivative in the weight of u is -Σ M (u - u')² / 2 = `cross_terms` - `square_terms`.
    """

    hsic: np.ndarray
    """Σ L ∘ K, by bandwidth level."""
    cross_terms: np.ndarray
    """uᵀMu."""
    square_terms: np.ndarray
    """(u²)ᵀM1."""


def iter_bandwidth_levels(kernel: np.ndarray, level_count: int) -> Iterator[np.ndarray]:
    """Yield `kernel` and its successive squares, in place, which avoids further calls of `exp`."""
    for level in range(level_count):
        yield np.square(kernel, out=kernel) if level else kernel


def _iter_target_tiles(
    left: np.ndarray, right: np.ndarray, is_diagonal: bool
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Yield each tile, L = left rightᵀ on it with a zero diagonal, and a buffer of its shape."""
    buffers = np.empty((2, TILE_SHAPE[0] * TILE_SHAPE[1]), np.float32)
    for tile in iter_tiles((len(left), len(right)), TILE_SHAPE, is_diagonal=is_diagonal):
        shape = tile.shape
        target, buffer = (values[: shape[0] * shape[1]].reshape(shape) for values in buffers)
        np.matmul(left[tile.rows], right[tile.columns].T, out=target)
        if tile.multiplicity == 1:
            np.fill_diagonal(target, 0)
        yield tile, target, buffer


def compute_block_hsic(
    grams: Sequence[GramMatrix],
    level_count: int,
    target_factors: tuple[np.ndarray, np.ndarray],
    *,
    is_diagonal: bool,
) -> np.ndarray:
    """Return Σ L ∘ K by kernel and bandwidth level, over one block and its transpose."""
    hsic = np.zeros((len(grams), level_count))
    for tile, target, buffer in _iter_target_tiles(*target_factors, is_diagonal):
        for sums, gram in zip(hsic, grams, strict=True):
            widest = gram.compute_tile(tile.rows, tile.columns, buffer)
            sums += [
                tile.multiplicity * np.dot(kernel.ravel(), target.ravel())
                for kernel in iter_bandwidth_levels(widest, level_count)
            ]
    return hsic


def compute_block_gradient(
    gram: GramMatrix,
    level_count: int,
    derivative: GramMatrix | int,
    target_factors: tuple[np.ndarray, np.ndarray],
    tested_columns: tuple[np.ndarray, np.ndarray],
    *,
    is_diagonal: bool,
) -> HsicGradient:
    """Return the sums over one block and its transpose.

    `derivative` is S, or the bandwidth level at which K equals S. `tested_columns` holds their
    values in the block's rows and in its columns.
    """
    u, v = tested_columns
    hsic, weighted_v = np.zeros(level_count), np.zeros_like(u)
    row_sums, column_sums = np.zeros(len(u), np.float32), np.zeros(len(v), np.float32)
    ones = np.ones(max(TILE_SHAPE), np.float32)
    for tile, target, buffer in _iter_target_tiles(*target_factors, is_diagonal):
        rows, columns, multiplicity = tile
        widest = gram.compute_tile(rows, columns, buffer)
        for level, kernel in enumerate(iter_bandwidth_levels(widest, level_count)):
            hsic[level] += multiplicity * np.dot(kernel.ravel(), target.ravel())
            if level == derivative:
                weights = kernel * target
        if isinstance(derivative, GramMatrix):
            weights = derivative.compute_tile(rows, columns, buffer) * target
        if multiplicity == 1:
            weights /= 2
        weighted_v[rows] += weights @ v[columns]
        row_sums[rows] += np.dot(weights, ones[: weights.shape[1]])
        column_sums[columns] += np.dot(ones[: len(weights)], weights)
    cross_terms = 2 * np.einsum("ij,ij->j", u, weighted_v).astype(float)
    square_terms = row_sums @ np.square(u) + column_sums @ np.square(v)
    return HsicGradient(hsic, cross_terms, square_terms.astype(float))


def compute_landmark_products(
    gram: GramMatrix, level_count: int, target: np.ndarray, fold_offsets: Sequence[int]
) -> np.ndarray:
    """Return Kᵀ target by bandwidth level and fold, for K of rows by landmarks."""
    sums = np.zeros((level_count, len(fold_offsets) - 1, gram.shape[1], target.shape[1]))
    for fold, rows in iter_segment_batches(fold_offsets, BATCH_ROWS):
        for level, kernel in enumerate(iter_bandwidth_levels(gram.compute_tile(rows), level_count)):
            sums[level, fold] += kernel.T @ target[rows]
    return sums


def compute_landmark_moments(
    gram: GramMatrix, target: np.ndarray, tested_columns: np.ndarray, fold_offsets: Sequence[int]
) -> np.ndarray:
    """Return Σ k t w by fold, landmark, target column t, and w in (1, each u, each u²)."""
    ones = np.ones(len(tested_columns), np.float32)
    powers = np.column_stack([ones, tested_columns, np.square(tested_columns)])
    sums = np.zeros((len(fold_offsets) - 1, gram.shape[1], target.shape[1] * powers.shape[1]))
    for fold, rows in iter_segment_batches(fold_offsets, BATCH_ROWS):
        products = target[rows, :, None] * powers[rows, None]
        sums[fold] += gram.compute_tile(rows).T @ products.reshape(len(products), -1)
    return sums.reshape(len(sums), gram.shape[1], target.shape[1], -1)


def iter_column_blocks(column_count: int, row_count: int) -> Iterator[slice]:
    """Yield slices of the columns that stay in the CPU cache."""
    size = max(MAX_COLUMN_BLOCK_VALUES // max(row_count, 1), 1)
    return (slice(start, start + size) for start in range(0, column_count, size))


def compute_basis_sums(
    x: np.ndarray | SparseRows, target: np.ndarray, centers: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return, for each basis function u, the sums of u, u², u³, u⁴ and u times each target column.

    The last axis is the features. The basis functions are z, |z| and sin 2z, where z is the
    standardized and clipped feature.
    """
    evaluate = partial(_evaluate_basis, centers, scales)
    if isinstance(x, SparseRows):
        weights, bases = target.T.astype(float), map_sparse_values(evaluate, x)
        return np.array([np.vstack([compute_sparse_power_sums(u), weights @ u]) for u in bases])
    sums = np.zeros((BASIS_FUNCTION_COUNT, MOMENT_COUNT + target.shape[1], x.shape[1]))
    for _, rows in iter_segment_batches([0, len(x)], BATCH_ROWS):
        weights = target[rows].T
        ones = np.ones(weights.shape[1], np.float32)
        for columns in iter_column_blocks(x.shape[1], len(ones)):
            for totals, u in zip(
                sums[..., columns], evaluate(x[rows, columns], columns), strict=True
            ):
                squares = u * u
                powers = u, squares, squares * u, squares**2
                totals[:MOMENT_COUNT] += [ones @ power for power in powers]
                totals[MOMENT_COUNT:] += weights @ u
    return sums


def _evaluate_basis(
    centers: np.ndarray, scales: np.ndarray, values: np.ndarray, columns: slice | np.ndarray
) -> tuple[np.ndarray, ...]:
    z = np.clip((values - centers[columns]) / scales[columns], -MAX_Z_SCORE, MAX_Z_SCORE)
    return z, np.abs(z), np.sin(2 * z)


def compute_interaction_sums(
    x: np.ndarray | SparseRows, target: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return Σ tuv and Σ (tuv)², by target column t and by scaled features u and v."""
    sums = np.zeros((2, target.shape[1], x.shape[1], x.shape[1]), np.float32)
    for _, rows in iter_segment_batches([0, len(x)], PRODUCT_BATCH_ROWS):
        scaled = to_float32(x[rows]) / scales
        for column, weights in enumerate(target[rows].T):
            weighted = scaled * weights[:, None]
            sums[0, column] += weighted.T @ scaled
            weighted *= scaled
            sums[1, column] += weighted.T @ weighted
    return sums
