"""The sufficient statistics of HSIC: sums over pairs of rows, or over rows against landmarks."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import ALL_INDICES, GramMatrix
from daskdep_workers.kernels.slicing import iter_slices

TILE_SHAPE = (128, 1280)
LANDMARK_BATCH_ROWS = 1024


class Tile(NamedTuple):
    """A tile of a symmetric matrix."""

    rows: slice
    columns: slice
    multiplicity: int
    """1 on the diagonal; 2 off it, where the tile also stands for its transpose."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


def iter_tiles(
    block_shape: tuple[int, int], tile_shape: tuple[int, int], *, is_diagonal: bool
) -> Iterator[Tile]:
    """Yield the tiles of a block; for a block on the diagonal, those of its upper triangle."""
    (row_count, column_count), (tile_rows, tile_columns) = block_shape, tile_shape
    for first_row in range(0, row_count, tile_rows):
        rows = slice(first_row, min(first_row + tile_rows, row_count))
        if is_diagonal:
            yield Tile(rows, rows, 1)
        for first_column in range(rows.stop if is_diagonal else 0, column_count, tile_columns):
            yield Tile(rows, slice(first_column, min(first_column + tile_columns, column_count)), 2)


def iter_segment_batches(offsets: Sequence[int], batch_rows: int) -> Iterator[tuple[int, slice]]:
    """Yield the row batches of the segments between `offsets`, each with its segment's index."""
    for segment, (start, stop) in enumerate(pairwise(offsets)):
        for first_row in range(start, stop, batch_rows):
            yield segment, slice(first_row, min(first_row + batch_rows, stop))


class PairSums(NamedTuple):
    """Sums over pairs of rows of each view's kernel matrix K."""

    product: float
    """The sum of the elementwise product of all views' K."""
    squared_norms: np.ndarray
    """The sum of the squared entries, by view."""
    row_sums: np.ndarray
    """K1, by view and row."""


def compute_pair_sums(
    grams: Sequence[GramMatrix], *, is_diagonal: bool
) -> tuple[PairSums, np.ndarray]:
    """Return the sums of one block of each kernel matrix and its transpose, and its column sums.

    For a block on the diagonal, the complete row sums are `row_sums` plus the column sums.
    """
    view_count, (row_count, column_count) = len(grams), grams[0].shape
    product, squared_norms = 0.0, np.zeros(view_count)
    row_sums, column_sums = np.zeros((view_count, row_count)), np.zeros((view_count, column_count))
    buffer, ones = np.empty(view_count * TILE_SHAPE[0] * TILE_SHAPE[1]), np.ones(max(TILE_SHAPE))
    for tile in iter_tiles(grams[0].shape, TILE_SHAPE, is_diagonal=is_diagonal):
        height, width = tile.shape
        kernels = buffer[: view_count * height * width].reshape(view_count, height, width)
        # np.dot releases the GIL, which @ does not when its result is small.
        for view, (gram, kernel) in enumerate(zip(grams, kernels, strict=True)):
            entries = gram.compute_tile(tile.rows, tile.columns, kernel).ravel()
            squared_norms[view] += tile.multiplicity * np.dot(entries, entries)
            row_sums[view, tile.rows] += np.dot(kernel, ones[:width])
            if tile.multiplicity == 2:
                column_sums[view, tile.columns] += np.dot(ones[:height], kernel)
        other_views = reduce(np.multiply, kernels[1:])
        product += tile.multiplicity * np.dot(other_views.ravel(), kernels[0].ravel())
    return PairSums(product, squared_norms, row_sums), column_sums


class LandmarkSums(NamedTuple):
    """Sums over rows of k, the vector of a row's kernel values with the landmarks and a final 1."""

    outer_products: list[np.ndarray]
    """Σ kkᵀ, for each view."""
    cross_products: np.ndarray
    """Σ klᵀ for two views, and for more the sum of the elementwise product of all k."""

    @property
    def row_count(self) -> int:
        return round(self.outer_products[0][-1, -1])


def compute_landmark_sums(grams: Sequence[GramMatrix]) -> LandmarkSums:
    """Return the sums of `grams`, which are each view's landmarks by rows."""
    sizes = [gram.shape[0] + 1 for gram in grams]
    outer_products = [np.zeros((size, size)) for size in sizes]
    cross_products = np.zeros(sizes if len(grams) == 2 else sizes[0])
    buffers = [np.empty(size * LANDMARK_BATCH_ROWS) for size in sizes]
    for rows in iter_slices(grams[0].shape[1], LANDMARK_BATCH_ROWS):
        kernels = []
        for view, (gram, size) in enumerate(zip(grams, sizes, strict=True)):
            kernel = buffers[view][: size * (rows.stop - rows.start)].reshape(size, -1)
            gram.compute_tile(ALL_INDICES, rows, kernel[:-1])
            kernel[-1] = 1
            outer_products[view] += kernel @ kernel.T
            kernels.append(kernel)
        if len(grams) == 2:
            cross_products += kernels[0] @ kernels[1].T
        else:
            cross_products += reduce(np.multiply, kernels).sum(axis=1)
    return LandmarkSums(outer_products, cross_products)


def apply_u_centering(matrix: np.ndarray) -> np.ndarray:
    """Return the U-centered matrix, which has a zero diagonal and zero row sums.

    The inner product of two such matrices, divided by n(n - 3), is the unbiased HSIC.
    """
    n = len(matrix)
    row_sums = matrix.sum(axis=1) - matrix.diagonal()
    offsets = row_sums / (n - 2) - row_sums.sum() / (2 * (n - 1) * (n - 2))
    centered = matrix - offsets
    centered -= offsets[:, None]
    np.fill_diagonal(centered, 0)
    return centered
