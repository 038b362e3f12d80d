"""Feature selection, outlier handling, standardization and imputation of each block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.features import FeatureAxes
from daskdep.views.labels import format_label
from daskdep.views.rows import AbsentChunks, RawBlock, RowBlock
from daskdep.views.sparse import is_sparse
from daskdep_storage.arrays import make_absent_chunk_error
from daskdep_workers.kernels.sparse_rows import SparseRows, replace_data, to_dense
from daskdep_workers.kernels.sparse_statistics import has_finite_entries

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_IMPLICIT_CENTER = 100
"""Implicit centering loses two digits at this many standard deviations. Beyond it, a column has no
zeros in practice, and is centered explicitly."""


class OutlierBounds(NamedTuple):
    """The range of each feature's inliers, in the input's units. An open end is infinite."""

    lower: np.ndarray
    upper: np.ndarray
    fill_values: np.ndarray
    """The replacement for finite values outside the range; NaN to clip them to the range."""
    is_masked: bool = False
    """Whether they become missing values instead."""

    def select_features(self, indices: slice | np.ndarray) -> OutlierBounds:
        return OutlierBounds(
            self.lower[indices], self.upper[indices], self.fill_values[indices], self.is_masked
        )

    def replace_outliers(self, values: np.ndarray) -> np.ndarray:
        is_outlier = ((values < self.lower) | (values > self.upper)) & np.isfinite(values)
        if not is_outlier.any():
            return values
        if self.is_masked:
            return np.where(is_outlier, np.nan, values)
        clipped = np.clip(values, self.lower, self.upper)
        replacements = np.where(np.isnan(self.fill_values), clipped, self.fill_values)
        return np.where(is_outlier, replacements, values)

    def mask_codes(self, values: np.ndarray) -> np.ndarray:
        """Like `replace_outliers`, with NaN where it would insert a fill value."""
        is_outlier = (values < self.lower) | (values > self.upper)
        is_code = is_outlier & ~np.isnan(self.fill_values) & np.isfinite(values)
        return np.where(is_code, np.nan, self.replace_outliers(values))

    def apply_to_block(self, block: RawBlock) -> RawBlock:
        values = block.values
        if is_sparse(values) and not ((self.lower > 0) | (self.upper < 0)).any():
            has_bounds = np.isfinite(self.lower) | np.isfinite(self.upper)
            entries, data = (
                np.flatnonzero(has_bounds[values.indices]),
                values.data.astype(np.float64),
            )
            data[entries] = self.select_features(values.indices[entries]).replace_outliers(
                data[entries]
            )
            return RawBlock(replace_data(values, data), {})
        return RawBlock(self.replace_outliers(to_dense(values)), block.absent_chunks)


@dataclass(frozen=True)
class Preprocessor:
    """Maps one view's raw blocks to the values that a method fits.

    It is fitted in the first pass and stored in the result, from which `transform` rebuilds it.
    """

    columns: np.ndarray
    """The columns of a raw block that hold the features in use."""
    center: np.ndarray
    scale: np.ndarray
    fill_values: np.ndarray | None
    """The replacements for missing values, after standardization; None to keep them."""
    holds_class_codes: bool
    outlier_bounds: OutlierBounds | None = None

    def __call__(self, block: RawBlock) -> Any:
        require_stored_chunks(block.absent_chunks, self.columns)
        if is_sparse(block.values) and (rows := self._preprocess_sparse(block.values)) is not None:
            return rows
        block = RawBlock(to_dense(block.values), block.absent_chunks)
        values = block.values
        if not np.array_equal(self.columns, np.arange(values.shape[1])):
            values = values.take(self.columns, axis=1)
        if self.holds_class_codes:
            return np.nan_to_num(values[:, 0], nan=-1).astype(np.int64)
        if self.outlier_bounds is not None:
            values = self.outlier_bounds.replace_outliers(values)
        standardized = np.subtract(values, self.center, dtype=np.float64, order="C")
        standardized *= 1 / self.scale
        if self.fill_values is not None:
            all_values = values if values.shape == block.values.shape else block.values
            has_values = ~np.isnan(all_values).all(axis=1, keepdims=True)
            is_missing = ~np.isfinite(standardized) & has_values
            np.copyto(standardized, self.fill_values, where=is_missing)
        return standardized

    def _preprocess_sparse(self, matrix: csr_array) -> SparseRows | None:
        """Return None if missing values remain, or if zeros are outliers."""
        columns, center = self.columns, self.center
        if self.outlier_bounds is not None or not has_finite_entries(matrix):
            matrix, columns = matrix[:, columns], np.arange(len(columns))
            matrix.sort_indices()
            if self.outlier_bounds is not None:
                matrix = self.outlier_bounds.apply_to_block(RawBlock(matrix, {})).values
            if is_sparse(matrix) and self.fill_values is not None:
                matrix = impute_entries(matrix, center + self.fill_values * self.scale)
            if not (is_sparse(matrix) and has_finite_entries(matrix)):
                return None
        if (np.abs(center) > MAX_IMPLICIT_CENTER * np.minimum(self.scale, 1)).any():
            is_full = np.bincount(matrix.indices, minlength=matrix.shape[1]) == matrix.shape[0]
            shifts = np.zeros(matrix.shape[1])
            shifts[columns] = np.where(is_full[columns], center, 0)
            matrix, center = (
                replace_data(matrix, matrix.data - shifts[matrix.indices]),
                center - shifts[columns],
            )
        return SparseRows(matrix, columns, center, self.scale)


def impute_entries(values: Any, means: np.ndarray) -> Any:
    """Replace the non-finite values of an array or a CSR matrix by their columns' `means`."""
    if not is_sparse(values):
        return np.where(np.isfinite(values), values, means)
    return replace_data(
        values, np.where(np.isfinite(values.data), values.data, means[values.indices])
    )


def preprocess_block(
    preprocessors: Mapping[str, Preprocessor], start: int, *raw_blocks: RawBlock
) -> RowBlock:
    """Return the block whose first sample has index `start`, from one raw block per view."""
    pairs = zip(preprocessors.items(), raw_blocks, strict=True)
    values = {name: preprocess(raw_block) for (name, preprocess), raw_block in pairs}
    return RowBlock(start + np.arange(raw_blocks[0].values.shape[0]), values)


def require_stored_chunks(absent_chunks: AbsentChunks, feature_indices: np.ndarray) -> None:
    """Raise `InputError` if an absent chunk holds any of `feature_indices`."""
    for name, features in absent_chunks.values():
        if np.isin(features, feature_indices).any():
            raise make_absent_chunk_error(name)


def make_missing_value_error(view: str, sample: object, feature: str, problem: str) -> InputError:
    return InputError(
        f"{view} has {problem} at sample {format_label(sample)}, feature {feature}. Pass "
        'missing="drop" to exclude such samples, "drop_features" to exclude such features, or '
        '"mean" to impute the mean.'
    )


@dataclass(frozen=True)
class MissingValueFilter:
    """Applies the `missing` option to new data, which has no first pass."""

    features: dict[str, tuple[FeatureAxes, np.ndarray]]
    """Each view's feature axes, and the indices of the features in use."""
    raises_on_missing: bool
    optional_views: frozenset[str]
    """The numeric views whose entirely missing rows are kept, as NaN."""
    incomplete_views: frozenset[str] = frozenset()
    """The views that keep their missing values, under `missing="pairwise"`."""

    def __call__(self, rows: RowBlock, labels: pd.Index) -> RowBlock:
        """Return the complete rows of a block whose samples have `labels`."""
        is_complete = np.ones(len(rows), bool)
        for name, (features, used_indices) in self.features.items():
            if isinstance(values := rows[name], SparseRows) or name in self.incomplete_views:
                continue
            is_finite = np.isfinite(values) if values.ndim == 2 else values[:, None] >= 0
            if is_finite.all():
                continue
            is_empty = np.isnan(values).all(axis=1) if values.ndim == 2 else False
            is_complete &= is_finite.all(axis=1) | (is_empty & (name in self.optional_views))
            is_missing = ~is_finite & ~np.c_[is_empty]
            if self.raises_on_missing and values.ndim == 2 and is_missing.any():
                row, column = np.unravel_index(is_missing.argmax(), is_missing.shape)
                problem = "a missing value" if np.isnan(values[row, column]) else "an infinity"
                feature = features.format_label(used_indices[column])
                raise make_missing_value_error(name, labels[row], feature, problem)
        return rows if is_complete.all() else rows.take(is_complete)
