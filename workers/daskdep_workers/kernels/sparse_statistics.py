"""The marginals and outlier summaries of sparse rows, in time linear in their entries.

Each equals the summary of the dense rows. The entries must be finite and without duplicates.
"""

from typing import TYPE_CHECKING

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.missing_values import NO_INDEX
from daskdep_workers.kernels.moments import Marginals, merge_marginals
from daskdep_workers.kernels.outliers import (
    GROUP_COUNT,
    REFERENCE_ROW_COUNT,
    DistinctValues,
    ScreeningSummary,
    TailSummary,
    compute_max_distinct_outliers,
    draw_reference_indices,
)
from daskdep_workers.kernels.sparse_rows import get_components

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def has_finite_entries(matrix: csr_array) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return matrix.dtype.kind != "f" or bool(np.isfinite(matrix.data.sum()))


def compute_sparse_marginals(matrix: csr_array) -> Marginals:
    """Merge the marginals of the stored entries with those of the zeros."""
    sums = np.zeros((matrix.shape[1], 4))
    _sum_columns(*get_components(matrix)[1:], sums)
    counts, shift, totals, squares = sums.T
    offset, zeros = totals / np.maximum(counts, 1), np.zeros(len(counts))
    stored = Marginals(counts.astype(np.int64), shift, offset, squares - totals * offset)
    return merge_marginals(stored, Marginals(matrix.shape[0] - stored.counts, zeros, zeros, zeros))


@compile_lazily
def _sum_columns(indices: np.ndarray, data: np.ndarray, sums: np.ndarray) -> None:
    """Each row of `sums` gets a column's count, first value, and sums of powers relative to it."""
    for entry in range(len(data)):
        column, value = indices[entry], np.float64(data[entry])
        if sums[column, 0] == 0:
            sums[column, 1] = value
        difference = value - sums[column, 1]
        sums[column, 0] += 1
        sums[column, 2] += difference
        sums[column, 3] += difference * difference


def summarize_sparse_for_screening(
    matrix: csr_array, start: int, subsample_indices: np.ndarray
) -> ScreeningSummary:
    """See `summarize_for_screening`."""
    extremes = np.empty((GROUP_COUNT, matrix.shape[1], 3))
    extremes[:] = 0, np.inf, -np.inf
    _find_group_extremes(*get_components(matrix), start, extremes)
    counts, minima, maxima = np.moveaxis(extremes, 2, 0)
    sizes = np.bincount((start + np.arange(matrix.shape[0])) % GROUP_COUNT, minlength=GROUP_COUNT)
    zeros = np.where(counts < sizes[:, None], 0, np.nan)
    minima, maxima = (np.where(counts > 0, values, np.nan) for values in (minima, maxima))
    subsample = _select_rows(matrix, start, subsample_indices)
    return ScreeningSummary(subsample, np.fmin(minima, zeros), np.fmax(maxima, zeros))


@compile_lazily
def _find_group_extremes(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, start: int, extremes: np.ndarray
) -> None:
    """Each group's rows are visited together, so that its extremes stay in the cache."""
    for first_row in range(len(extremes)):
        group = extremes[(start + first_row) % len(extremes)]
        for row in range(first_row, len(indptr) - 1, len(extremes)):
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                column, value = indices[entry], np.float64(data[entry])
                group[column, 0] += 1
                group[column, 1] = value if value < group[column, 1] else group[column, 1]
                group[column, 2] = value if value > group[column, 2] else group[column, 2]


def _select_rows(matrix: csr_array, start: int, indices: np.ndarray) -> np.ndarray:
    first, last = np.searchsorted(indices, [start, start + matrix.shape[0]])
    values = matrix[indices[first:last] - start].toarray().astype(np.float64)
    return np.where(np.isinf(values), np.nan, values)


def summarize_sparse_tails(matrix: csr_array, start: int, n_samples: int) -> TailSummary:
    """See `summarize_tails`. The entries need not be finite."""
    shape = 2 * matrix.shape[1], compute_max_distinct_outliers(n_samples) + 1
    tails = DistinctValues(
        np.full(shape, np.nan), np.zeros(shape, np.int64), np.full(shape, NO_INDEX)
    )
    finite_counts = np.full(matrix.shape[1], matrix.shape[0])
    columns = matrix.tocsc()
    _find_tails(
        columns.indptr, columns.indices, columns.data, start, matrix.shape[0], *tails, finite_counts
    )
    subsample = _select_rows(matrix, start, draw_reference_indices(n_samples, REFERENCE_ROW_COUNT))
    return TailSummary(tails, subsample, finite_counts)


@compile_lazily
def _find_tails(
    indptr: np.ndarray,
    rows: np.ndarray,
    data: np.ndarray,
    start: int,
    row_count: int,
    values: np.ndarray,
    counts: np.ndarray,
    first_rows: np.ndarray,
    finite_counts: np.ndarray,
) -> None:
    """Insert each entry, and each run of zeros before it, into its column's two sorted tails."""
    column_count, size = len(indptr) - 1, values.shape[1]
    for variable in range(2 * column_count):
        column, sign = variable % column_count, 1.0 if variable < column_count else -1.0
        length, next_row, stop = 0, 0, indptr[column + 1]
        for entry in range(indptr[column], stop + 1):
            row = int(rows[entry]) if entry < stop else row_count
            stored = sign * data[entry] if entry < stop else np.nan
            finite_counts[column] -= entry < stop and sign > 0 and not np.isfinite(stored)
            for value, count, first_row in ((0.0, row - next_row, next_row), (stored, 1, row)):
                if not (count and np.isfinite(value)) or (
                    length == size and value > values[variable, -1]
                ):
                    continue
                rank = np.searchsorted(values[variable, :length], value)
                if rank == length or values[variable, rank] != value:
                    length = min(length + 1, size)
                    for later in range(length - 1, rank, -1):
                        values[variable, later] = values[variable, later - 1]
                        counts[variable, later] = counts[variable, later - 1]
                        first_rows[variable, later] = first_rows[variable, later - 1]
                    values[variable, rank], counts[variable, rank] = value, 0
                    first_rows[variable, rank] = start + first_row
                counts[variable, rank] += count
            next_row = row + 1
