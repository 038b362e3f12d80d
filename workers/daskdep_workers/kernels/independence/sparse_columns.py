"""Power sums and ranks of the columns of sparse matrices, in time that follows their entries."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.sparse_rows import SparseRows, get_components, replace_data, to_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def drop_unused_columns(rows: SparseRows) -> SparseRows:
    """Return the same values with a matrix of only `rows.columns`."""
    if rows.has_all_columns:
        return rows
    return SparseRows(
        rows.matrix[:, rows.columns], np.arange(rows.shape[1]), rows.center, rows.scale
    )


def take_columns(x: np.ndarray | SparseRows, columns: np.ndarray) -> np.ndarray | SparseRows:
    if isinstance(x, np.ndarray):
        return x.take(columns, axis=1)
    return drop_unused_columns(
        SparseRows(x.matrix, x.columns[columns], x.center[columns], x.scale[columns])
    )


def to_float32(x: np.ndarray | SparseRows) -> np.ndarray:
    return to_dense(x).astype(np.float32, copy=False)


def map_sparse_values(
    function: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]], rows: SparseRows
) -> Iterator[SparseRows]:
    """Yield each result of an elementwise `function` of values and their column indices.

    The values are passed in single precision. A result is sparse, minus its value at the zeros.
    """
    rows = drop_unused_columns(rows)
    columns, scale = rows.matrix.indices, np.ones(rows.shape[1])
    values = (rows.matrix.data - rows.center[columns]) / rows.scale[columns]
    at_zeros = function((-rows.center / rows.scale).astype(np.float32), rows.columns)
    for entries, zero in zip(function(values.astype(np.float32), columns), at_zeros, strict=True):
        shifted = replace_data(rows.matrix, np.subtract(entries, zero[columns], dtype=float))
        yield SparseRows(shifted, rows.columns, -zero.astype(float), scale)


def compute_sparse_power_sums(rows: SparseRows) -> np.ndarray:
    """Return the sums of the first four powers, by power and column."""
    centers = np.zeros(rows.matrix.shape[1])
    centers[rows.columns] = rows.center
    sums = _sum_entry_powers(*get_components(rows.matrix)[1:], centers)[rows.columns].T
    powers = np.arange(1, 5)[:, None]
    return np.asarray(
        (sums[1:] + (len(rows) - sums[0]) * (-rows.center) ** powers) / rows.scale**powers
    )


@compile_lazily
def _sum_entry_powers(columns: np.ndarray, data: np.ndarray, centers: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(centers), 5))
    for entry in range(len(data)):
        column = columns[entry]
        deviation, power = data[entry] - centers[column], 1.0
        for exponent in range(5):
            sums[column, exponent] += power
            power *= deviation
    return sums


def rank_sparse_columns(matrix: csr_array) -> SparseRows:
    """Return each column's mid-ranks, scaled from -0.5 to 0.5. Minus that of 0, they are sparse."""
    from scipy.sparse import csc_array

    (row_count, column_count), columns = matrix.shape, matrix.tocsc()
    ordered = columns.data.copy()
    for start, stop in zip(columns.indptr[:-1].tolist(), columns.indptr[1:].tolist(), strict=True):
        ordered[start:stop].sort()  # NumPy's vectorized sort is several times faster than Numba's.
    ranks, zero_ranks = _rank_entries(columns.indptr, columns.data, ordered, row_count)
    shifted = csc_array((ranks, columns.indices, columns.indptr), shape=matrix.shape).tocsr()
    scales = np.full(column_count, float(row_count))
    return SparseRows(shifted, np.arange(column_count), row_count / 2 - zero_ranks, scales)


@compile_lazily
def _rank_entries(
    offsets: np.ndarray, data: np.ndarray, ordered: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mid-ranks minus that of 0, and that of 0. `ordered` is sorted by column."""
    ranks, zero_ranks = np.empty(len(data)), np.empty(len(offsets) - 1)
    levels, level_ranks = np.empty(row_count, data.dtype), np.empty(row_count)
    for column in range(len(zero_ranks)):
        start, stop = offsets[column], offsets[column + 1]
        own, absent_count = ordered[start:stop], row_count - (stop - start)
        zero_rank = (np.searchsorted(own, 0) + np.searchsorted(own, 0, "right") + absent_count) / 2
        first = level_count = 0
        for last in range(1, len(own) + 1):
            if last == len(own) or own[last] != own[first]:
                rank = (first + last + absent_count * (1 + np.sign(own[first]))) / 2
                levels[level_count], level_ranks[level_count] = own[first], rank - zero_rank
                first, level_count = last, level_count + 1
        distinct, zero_ranks[column] = levels[:level_count], zero_rank
        for entry in range(start, stop):
            ranks[entry] = level_ranks[np.searchsorted(distinct, data[entry])]
    return ranks, zero_ranks
