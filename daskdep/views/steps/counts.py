"""The steps for counts, which learn nothing from other samples: normalize_total, log1p and clr."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from daskdep.errors import InputError
from daskdep.views.partitioning import MAX_BLOCK_BYTES
from daskdep.views.sources import ArraySource
from daskdep.views.sparse import is_sparse
from daskdep.views.steps.operations import FeatureIndexer, Operation, map_tiles
from daskdep_storage.arrays import Region, make_absent_chunk_error
from daskdep_workers.kernels.sparse_rows import replace_data


def _get_stored_values(values: Any) -> np.ndarray:
    return values.data if is_sparse(values) else values


def _replace_stored_values(values: Any, stored: np.ndarray) -> Any:
    return replace_data(values, stored) if is_sparse(values) else stored


def _require_counts(view: str, step: str, values: Any) -> None:
    if (stored := _get_stored_values(values)).size and (stored < 0).any():
        raise InputError(
            f"The step {step} needs counts, but {view} has the value {np.nanmin(stored):g}. Is it "
            "normalized already, or does it have a missing-value code?"
        )


@dataclass(frozen=True)
class Log1pOperation(Operation):
    view: str
    keeps_sparsity = True

    def apply(self, values: Any, rows: slice, features: FeatureIndexer) -> Any:
        stored = _get_stored_values(values)
        if (stored <= -1).any():
            raise InputError(
                f"The step log1p needs values above -1, but {self.view} has {np.nanmin(stored):g}."
            )
        return _replace_stored_values(values, np.log1p(stored))


@dataclass(frozen=True)
class RowOperation(Operation):
    """An operation that needs sums over all features of each row."""

    view: str
    constant: float
    row_sums: np.ndarray | None = None
    """The sums of all rows, if the chunks are too large to read whole rows."""

    @property
    def needs_all_features(self) -> bool:  # type: ignore[override]
        return self.row_sums is None

    @abstractmethod
    def compute_sums(self, values: Any) -> np.ndarray:
        """Return an array with one row for each of `values`, which is additive over features."""

    def get_sums(self, values: Any, rows: slice) -> np.ndarray:
        return self.compute_sums(values) if self.row_sums is None else self.row_sums[rows]

    def adapt_to_chunks(self, source: ArraySource) -> Self:
        """Compute the sums in a pass of their own, if `source` is chunked by columns."""
        row_chunk_bytes = source.chunk_rows * source.feature_count * source.bytes_per_value
        if not source.is_stored or row_chunk_bytes <= MAX_BLOCK_BYTES:
            return self
        tiles = map_tiles(source, partial(self._sum_tile, source), "row_sums")
        row_sums = np.zeros((source.row_count, tiles[0][1].shape[1]))
        for region, sums in tiles:
            row_sums[region[source.axis]] += sums
        return replace(self, row_sums=row_sums)

    def _sum_tile(self, source: ArraySource, region: Region) -> np.ndarray:
        block = replace(source, keeps_sparsity=self.keeps_sparsity).read_region(region)
        for name, _ in block.absent_chunks.values():
            raise make_absent_chunk_error(name)
        return self.compute_sums(block.values)


class NormalizeTotalOperation(RowOperation):
    """Scales each row to the total `constant`. A row of zeros is unchanged."""

    keeps_sparsity = True

    def compute_sums(self, values: Any) -> np.ndarray:
        _require_counts(self.view, "normalize_total", values)
        stored = _get_stored_values(values)
        totals = values @ np.ones(values.shape[1])
        if np.isnan(totals).any():
            values = _replace_stored_values(values, np.where(np.isnan(stored), 0, stored))
            totals = values @ np.ones(values.shape[1])
        return totals[:, None]

    def apply(self, values: Any, rows: slice, features: FeatureIndexer) -> Any:
        totals = self.get_sums(values, rows)
        factors = (self.constant / np.where(totals > 0, totals, 1)).astype(values.dtype)
        if is_sparse(values):
            factors = factors.repeat(np.diff(values.indptr))
        return _replace_stored_values(values, _get_stored_values(values) * factors)


class ClrOperation(RowOperation):
    """The centered log-ratio transform (Aitchison 1982), with the pseudocount `constant`."""

    def compute_sums(self, values: np.ndarray) -> np.ndarray:
        _require_counts(self.view, "clr", values)
        logarithms = np.log(values + self.constant, dtype=np.float64)
        return np.column_stack([np.nansum(logarithms, axis=1), (~np.isnan(values)).sum(axis=1)])

    def apply(self, values: np.ndarray, rows: slice, features: FeatureIndexer) -> np.ndarray:
        sums, counts = self.get_sums(values, rows).T
        means = (sums / np.maximum(counts, 1)).astype(values.dtype)
        return np.log(values + self.constant) - means[:, None]
