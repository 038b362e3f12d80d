"""Mergeable means and scatter matrices that stay accurate when the mean is large.

A mean is stored as a shift, which is a value of the data, plus a small offset. The rounding error
of a difference of means is then relative to the standard deviation, not to the values, and the
scatter of a constant feature is exactly zero.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.slicing import CACHE_VALUE_COUNT, iter_row_batches, iter_slices

MIN_TILE_ROWS = 1024


class Moments(NamedTuple):
    """The number of rows, their mean and their centered sums of products."""

    n_samples: int
    shift: np.ndarray
    offset: np.ndarray
    scatter: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.shift + self.offset

    @property
    def covariance(self) -> np.ndarray:
        return self.scatter / (self.n_samples - 1)

    def compute_mean_difference(self, other: Moments) -> np.ndarray:
        """Return `self.mean - other.mean` without cancellation."""
        return (self.shift - other.shift) + (self.offset - other.offset)

    def select_features(self, columns: np.ndarray | slice) -> Moments:
        scatter = self.scatter[columns][:, columns]
        return Moments(self.n_samples, self.shift[columns], self.offset[columns], scatter)


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Return the moments of the union of two sets of rows."""
    if not (first.n_samples and second.n_samples):
        return first if first.n_samples else second
    n_samples = first.n_samples + second.n_samples
    with np.errstate(invalid="ignore", over="ignore"):
        delta = second.compute_mean_difference(first)
        scatter = np.outer(delta, delta * (first.n_samples * second.n_samples / n_samples))
        scatter += first.scatter
        scatter += second.scatter
        offset = first.offset + delta * (second.n_samples / n_samples)
        return Moments(n_samples, first.shift, offset, scatter)


def pool_moments(moments: Iterable[Moments]) -> Moments:
    """Return the moments of the union of any number of sets of rows."""
    return reduce(merge_moments, moments)


def compute_moments(arrays: Sequence[np.ndarray], rows: np.ndarray | None = None) -> Moments:
    """Return the joint moments of the columns of `arrays`, over `rows` or by default all rows.

    The shifted rows are copied to a cache-sized float64 tile whose last column is 1, so that one
    symmetric product also gives the sums. A non-finite value affects only its own feature.
    """
    rows = np.arange(len(arrays[0])) if rows is None else rows
    column_offsets = [0, *accumulate(array.shape[1] for array in arrays)]
    n_samples, n_features = len(rows), column_offsets[-1]
    if n_samples == 0:
        return Moments(0, np.zeros(n_features), np.zeros(n_features), np.zeros((n_features,) * 2))
    shift = np.concatenate([array[rows[0]] for array in arrays], dtype=np.float64)
    tile_rows = min(n_samples, max(MIN_TILE_ROWS, CACHE_VALUE_COUNT // n_features))
    buffer = np.empty((tile_rows, n_features + 1))
    buffer[:, -1] = 1
    products = np.zeros((n_features + 1, n_features + 1))
    with np.errstate(invalid="ignore", over="ignore"):
        for batch in iter_slices(n_samples, tile_rows):
            tile = buffer[: batch.stop - batch.start]
            for array, (start, stop) in zip(arrays, pairwise(column_offsets), strict=True):
                np.subtract(array[rows[batch]], shift[start:stop], out=tile[:, start:stop])
            products += tile.T @ tile
        sums = products[-1, :-1]
        offset = sums / n_samples
        return Moments(n_samples, shift, offset, products[:-1, :-1] - np.outer(sums, offset))


class Marginals(NamedTuple):
    """Each feature's number of finite values, their mean and their centered sum of squares."""

    counts: np.ndarray
    shift: np.ndarray
    offset: np.ndarray
    sum_of_squares: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.counts > 0, self.shift + self.offset, np.nan)


def merge_marginals(first: Marginals, second: Marginals) -> Marginals:
    """Return the marginals of the union of two sets of rows."""
    counts = first.counts + second.counts
    shift = np.where(first.counts > 0, first.shift, second.shift)
    second_fraction = second.counts / np.maximum(counts, 1)
    with np.errstate(invalid="ignore", over="ignore"):
        delta = (second.shift - shift) + (second.offset - first.offset)
        between_groups = delta**2 * first.counts * second_fraction
        sum_of_squares = first.sum_of_squares + second.sum_of_squares + between_groups
        return Marginals(counts, shift, first.offset + delta * second_fraction, sum_of_squares)


def extract_marginals(moments: Moments, columns: slice) -> Marginals:
    """Return the marginals of some features from their joint moments."""
    sum_of_squares = moments.scatter.diagonal()[columns].copy()
    counts = np.full(len(sum_of_squares), moments.n_samples)
    return Marginals(counts, moments.shift[columns], moments.offset[columns], sum_of_squares)


def compute_marginals(values: np.ndarray, mask: np.ndarray | None = None) -> Marginals:
    """Return the marginals of the entries where `mask` is true, by default all entries."""
    n_samples, n_features = values.shape
    if mask is None:
        counts, shift = np.full(n_features, n_samples), values[0].astype(np.float64)
    else:
        counts = mask.sum(axis=0)
        first_values = values[mask.argmax(axis=0), np.arange(n_features)]
        shift = np.where(counts > 0, first_values, 0).astype(np.float64)
    sums, sum_of_squares = np.zeros(n_features), np.zeros(n_features)
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in iter_row_batches(n_samples, n_features, min_rows=8):
            tile = values[rows] - shift
            if mask is not None:
                tile[~mask[rows]] = 0
            sums += np.ones(len(tile)) @ tile
            sum_of_squares += np.einsum("ij,ij->j", tile, tile)
        offset = sums / np.maximum(counts, 1)
        return Marginals(counts, shift, offset, sum_of_squares - sums * offset)
