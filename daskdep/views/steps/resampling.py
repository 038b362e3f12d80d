"""The step resample: the mean or the sum of the rows of each period."""

from dataclasses import dataclass, replace

import numpy as np

from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.sources import ArraySource
from daskdep.views.steps.operations import (
    FeatureIndexer,
    Operation,
    TransformedArray,
    map_tiles,
)

MAX_LOADED_BYTES = 64 * 2**20
"""A resampled view up to this size is kept in memory, so that its source is read only once."""


@dataclass(frozen=True)
class ResampleOperation(Operation):
    """Skips missing values, as xarray does. A period without any value is missing."""

    is_mean: bool
    outlier_bounds: OutlierBounds | None
    row_offsets: np.ndarray

    def apply(self, values: np.ndarray, rows: slice, features: FeatureIndexer) -> np.ndarray:
        if self.outlier_bounds is not None:
            values = self.outlier_bounds.select_features(features).mask_codes(values)
        offsets = self.row_offsets[rows.start : rows.stop + 1] - self.row_offsets[rows.start]
        sums, counts = sum_runs(values, offsets), np.diff(offsets)[:, None]
        if np.isnan(sums).any():
            is_missing = np.isnan(values)
            sums = sum_runs(np.where(is_missing, 0, values), offsets)
            counts = sum_runs(~is_missing, offsets)
        divisors = np.where(counts > 0, counts if self.is_mean else 1, np.nan)
        return (sums / divisors).astype(values.dtype)


def sum_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`np.add.reduceat` is several times slower along the first axis."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(values)), np.arange(len(values)), offsets)) @ values


def load_if_small(array: object, axis: int) -> object:
    """Read a small resampled array now, in tasks whose inputs have the usual size of a read."""
    source = ArraySource(array, axis)
    if not isinstance(array, TransformedArray):
        return array
    if source.row_count * source.feature_count * array.dtype.itemsize > MAX_LOADED_BYTES:
        return array
    tile_bytes = source.max_read_bytes * source.row_count // array.base.shape[axis]
    values = np.empty(array.shape, array.dtype)
    tiles = map_tiles(replace(source, max_read_bytes=tile_bytes), array.read, "resample")
    if any(absent_chunks for _, (_, absent_chunks) in tiles):
        return array  # The scan decides whether the absent chunks are an error.
    for region, (tile, _) in tiles:
        values[region] = tile
    return values
