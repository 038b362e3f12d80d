"""Products of sparse rows with each other, in time proportional to the pairs of their entries."""

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.moments import Moments
from daskdep_workers.kernels.sparse_rows import SparseRows, get_components, replace_data


def compute_sparse_moments(arrays: Sequence[Any], rows: np.ndarray) -> Moments:
    """See `compute_moments`. Each of `arrays` is dense or a CSR matrix, and all are finite."""
    if not len(rows):
        zeros = np.zeros(sum(array.shape[1] for array in arrays))
        return Moments(0, zeros, zeros, np.outer(zeros, zeros))
    shifted, shifts = zip(*(_shift_columns(array[rows]) for array in arrays), strict=True)
    ones = np.ones(len(rows))
    offset = np.concatenate([ones @ values for values in shifted]) / len(rows)
    scatter = compute_joint_products(shifted, ones)
    scatter -= np.outer(len(rows) * offset, offset)
    return Moments(len(rows), np.concatenate(shifts), offset, scatter)


def _shift_columns(values: Any) -> tuple[np.ndarray | SparseRows, np.ndarray]:
    """Subtract the first row from the columns without zeros, whose mean may be very large."""
    if isinstance(values, np.ndarray):
        shift = values[0].astype(np.float64)
        return values - shift, shift
    count = values.shape[1]
    is_full = np.bincount(values.indices, minlength=count) == values.shape[0]
    shift = np.where(is_full, values[[0]].toarray()[0], 0).astype(np.float64)
    shifted = replace_data(values, values.data - shift[values.indices])
    return SparseRows(shifted, np.arange(count), np.zeros(count), np.ones(count)), shift


def compute_joint_products(arrays: Sequence[Any], weights: np.ndarray) -> np.ndarray:
    """Return the weighted sums of products of all columns of dense arrays and `SparseRows`."""
    offsets = [0, *accumulate(array.shape[1] for array in arrays)]
    slices, products = [slice(*span) for span in pairwise(offsets)], np.empty((offsets[-1],) * 2)
    for i, j in combinations_with_replacement(range(len(arrays)), 2):
        product = multiply_transposed(arrays[i], arrays[j], weights)
        products[slices[i], slices[j]] = product
        if i != j:
            products[slices[j], slices[i]] = product.T
    return products


def multiply_transposed(left: Any, right: Any, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `left.T @ diag(weights) @ right`, for dense arrays or `SparseRows`."""
    if isinstance(right, np.ndarray):
        return left.T @ (right if weights is None else right * weights[:, None])
    if isinstance(left, np.ndarray):
        return multiply_transposed(right, left, weights).T
    weights = np.ones(len(left)) if weights is None else weights
    product, columns = np.zeros((left.matrix.shape[1], right.matrix.shape[1])), left.matrix.tocsc()
    weighted = replace_data(columns, columns.data * weights[columns.indices])
    _multiply_sparse(
        *get_components(weighted), *get_components(right.matrix), left is right, product
    )
    if left is right:
        product += np.triu(product, 1).T
    if not (left.has_all_columns and right.has_all_columns):
        product = product[np.ix_(left.columns, right.columns)]
    if left.center.any() or right.center.any():
        left_sums, right_sums = ((weights @ each.matrix)[each.columns] for each in (left, right))
        left_terms = np.column_stack([left_sums - weights.sum() * left.center, left.center])
        product -= left_terms @ np.vstack([right.center, right_sums])
    if (left.scale != 1).any() or (right.scale != 1).any():
        product *= np.outer(1 / left.scale, 1 / right.scale)
    return product


@compile_lazily
def _multiply_sparse(
    column_indptr: np.ndarray,
    rows: np.ndarray,
    left_data: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    is_symmetric: bool,
    product: np.ndarray,
) -> None:
    """Gustavson's algorithm, with a dense row of `product` in the cache.

    If `is_symmetric`, each row's start advances past the columns done, giving the upper triangle.
    """
    starts = indptr[:-1].astype(np.uint64)
    for column in range(len(column_indptr) - 1):
        target = product[column]
        for left_entry in range(column_indptr[column], column_indptr[column + 1]):
            row, value = rows[left_entry], np.float64(left_data[left_entry])
            for entry in range(starts[row], np.uint64(indptr[row + 1])):
                target[indices[entry]] += value * data[entry]
            starts[row] += np.uint64(is_symmetric)
