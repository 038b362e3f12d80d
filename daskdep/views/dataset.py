"""The aligned and preprocessed views that a method computes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from operator import getitem, methodcaller
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import DTypeLike

from daskdep.views.features import FeatureAxes
from daskdep.views.options import InputOptions
from daskdep.views.partitioning import Partition
from daskdep.views.preprocessing import (
    MissingValueFilter,
    OutlierBounds,
    Preprocessor,
    preprocess_block,
)
from daskdep.views.rows import RowBlock, concatenate_blocks
from daskdep.views.steps.fitted import FittedSteps
from daskdep_workers.collection import BlockCollection
from daskdep_workers.execution import Deferred, build_dask_array, get_chunk_refs, share_blocks
from daskdep_workers.kernels.seeding import assign_folds
from daskdep_workers.patterns import add_summaries

if TYPE_CHECKING:
    import dask.array as da

MAX_SUBDIVIDED_BYTES = 2**29
"""Larger data has at least 16 blocks, so subdividing them would only add tasks."""


@dataclass(frozen=True)
class ViewMetadata:
    """The fitted state of one view. A block holds `(values[:, used_indices] - mean) / scale`."""

    features: FeatureAxes
    used_indices: np.ndarray
    """The features that are neither entirely missing nor constant."""
    input_means: np.ndarray
    """The mean of every feature; NaN if it is entirely missing."""
    input_scales: np.ndarray
    classes: pd.Index | None
    sample_axis: int
    """The sample axis of an array without dimension names."""
    holds_class_codes: bool
    """Whether a block holds one integer per row, its index in `classes`."""
    is_standardized: bool
    class_hierarchy: np.ndarray | None = None
    """For nested labels, each class's ancestor codes: (classes, levels), outermost first."""
    outlier_bounds: OutlierBounds | None = None
    """Of all features, if any has outliers."""
    steps: FittedSteps = field(default_factory=FittedSteps)
    attrs: dict[str, str] = field(default_factory=dict)
    """The `units` and `long_name` of the values, if known."""
    input_stds: np.ndarray | None = None
    """Known during a fit."""
    all_rounding_variances: np.ndarray | None = None
    """Of every feature's rounding error, in the input's units. A stored result has none."""

    @property
    def variances(self) -> np.ndarray:
        """The variance of each preprocessed feature."""
        assert self.input_stds is not None
        return (self.input_stds[self.used_indices] / self.scale) ** 2

    @property
    def feature_count(self) -> int:
        return len(self.used_indices)

    @property
    def mean(self) -> np.ndarray:
        return self.input_means[self.used_indices]

    @property
    def scale(self) -> np.ndarray:
        return self.input_scales[self.used_indices]

    @property
    def rounding_variances(self) -> np.ndarray | None:
        """Of the features in a block; see `precision.exceeds_rounding`."""
        variances = self.all_rounding_variances
        return None if variances is None else variances[self.used_indices] / self.scale**2

    def make_preprocessor(self, columns: np.ndarray, *, imputes: bool) -> Preprocessor:
        """Return the preprocessor for raw blocks that hold the features in use in `columns`."""
        center = self.mean if self.is_standardized else np.zeros(self.feature_count)
        fill_values = self.mean - center if imputes else None
        bounds = self.outlier_bounds
        # Clipping protects the standardization. Ranks and copied columns take the values as given.
        if bounds is None or not (self.is_standardized or bounds.is_masked):
            return Preprocessor(columns, center, self.scale, fill_values, self.holds_class_codes)
        bounds = bounds.select_features(self.used_indices)
        return Preprocessor(
            columns, center, self.scale, fill_values, self.holds_class_codes, bounds
        )


type FittedViews = Mapping[str, ViewMetadata]


class RowOutput(NamedTuple):
    """The shape and dtype of one row of an output of `BlockDataset.map_rows`."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64


@dataclass(frozen=True)
class BlockDataset:
    """Paired samples with indices 0..n-1, in blocks of rows.

    It stays on the driver: pass tasks the arrays that they need, not this object.
    """

    views: dict[str, ViewMetadata]
    labels: pd.Index
    sample_coords: dict[str, xr.Variable]
    """Non-index coordinates along the sample dimension."""
    partition: Partition
    preprocessors: dict[str, Preprocessor]
    options: InputOptions
    is_time_series: bool
    is_lazy: bool
    dropped_counts: dict[str, int]
    """The number of excluded samples of each view."""
    notes: list[str]
    subsample: RowBlock | None = None
    """The seeded subsample that `AlignedViews.scan` collected."""
    leading_rows: RowBlock | None = None
    """The first rows, which the scan collects if it is unknown whether they are a series."""
    missing_value_filter: MissingValueFilter | None = None
    """Set for data that was not scanned; its blocks hold only their complete rows."""
    incomplete_views: frozenset[str] = frozenset()
    """The views whose blocks hold non-finite values, under `missing="pairwise"`."""
    values_per_row: Mapping[str, int] = field(default_factory=dict)
    """The memory of a row of a sparse view, in float64 values."""
    _persisted: BlockCollection[RowBlock] | None = field(default=None, repr=False)

    @property
    def n_samples(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        sizes = (
            self.values_per_row.get(name, view.feature_count) for name, view in self.views.items()
        )
        return 8 * self.n_samples * sum(sizes)

    @property
    def has_imputed_values(self) -> bool:
        return any(step.fill_values is not None for step in self.preprocessors.values())

    @property
    def view_slices(self) -> dict[str, slice]:
        """Each view's columns when the views are concatenated, as in the joint moments."""
        offsets = np.cumsum([0, *(view.feature_count for view in self.views.values())]).tolist()
        return {
            name: slice(*span) for name, span in zip(self.views, pairwise(offsets), strict=True)
        }

    @property
    def blocks(self) -> BlockCollection[RowBlock]:
        if self._persisted is not None:
            return self._persisted
        preprocess = partial(preprocess_block, self.preprocessors)
        blocks = BlockCollection[RowBlock](self.partition.zip_views(preprocess, self.preprocessors))
        if self.missing_value_filter is None:
            return blocks
        labels = (self.labels[start:stop] for start, stop in pairwise(self.partition.block_offsets))
        return blocks.map(self.missing_value_filter, labels)

    def select_views(self, *names: str) -> BlockDataset:
        """Return the same samples with only the named views, which spares reading the others."""
        row_filter = self.missing_value_filter
        if row_filter is not None:
            row_filter = replace(row_filter, features={v: row_filter.features[v] for v in names})
        return replace(
            self,
            views={name: self.views[name] for name in names},
            preprocessors={name: self.preprocessors[name] for name in names},
            missing_value_filter=row_filter,
            _persisted=None,
        )

    def with_preprocessor(self, view: str, preprocessor: Preprocessor) -> BlockDataset:
        preprocessors = self.preprocessors | {view: preprocessor}
        return replace(self, preprocessors=preprocessors, _persisted=None)

    def persist(self, max_block_rows: int | None = None) -> BlockDataset:
        """Cache the preprocessed blocks for repeated passes, if they fit in memory.

        `max_block_rows` subdivides the blocks, to parallelize expensive work on few rows; `blocks`
        then no longer match `partition`. The subdivision does not depend on whether they fit.
        """
        unpersisted = replace(self, _persisted=None).blocks
        blocks = unpersisted.persist(self.nbytes, allow_mmap=self.is_lazy)
        sizes = np.diff(self.partition.block_offsets).tolist()
        if max_block_rows and max(sizes) > max_block_rows and self.nbytes <= MAX_SUBDIVIDED_BYTES:
            items = share_blocks(blocks, "read") if blocks is unpersisted else blocks
            blocks = BlockCollection(
                [
                    item.take(rows)
                    if isinstance(item, RowBlock)
                    else Deferred(RowBlock.take, item, rows)
                    for item, size in zip(items, sizes, strict=True)
                    for rows in _split_evenly(size, max_block_rows)
                ]
            )
            if len(sizes) == 1 and isinstance(blocks[0], RowBlock):
                # A single block is read on the driver, so send its parts to the workers once.
                blocks = blocks.persist(self.nbytes, allow_mmap=False)
        return replace(self, _persisted=blocks)

    def make_fold_assigner(self, n_folds: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return a picklable function from sample indices to fold indices."""
        return make_fold_assigner(self.n_samples, n_folds, self.options, self.is_time_series)

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        merge: Callable[[Summary, Summary], Summary] = add_summaries,
        *,
        name: str,
    ) -> Summary:
        """Make one pass over the blocks; see `BlockCollection.reduce`."""
        return self.blocks.reduce(summarize, merge, name=name)

    def load_rows(self, indices: np.ndarray | None = None) -> RowBlock:
        """Load the samples with sorted, distinct `indices` into memory; by default all."""
        blocks = self.blocks
        if indices is None:
            return concatenate_blocks(blocks.map(RowBlock.to_dense).compute(name="load"))
        if self._persisted is None:
            block_indices = np.searchsorted(self.partition.block_offsets, indices, "right") - 1
            blocks = blocks.select_blocks(np.unique(block_indices))
        selected = blocks.map(methodcaller("select_samples", indices))
        return concatenate_blocks(selected.compute(name="subsample", checkpoint=True))

    def map_rows(
        self,
        function: Callable[[RowBlock], Mapping[str, np.ndarray]],
        outputs: Mapping[str, RowOutput],
        *,
        name: str,
    ) -> dict[str, np.ndarray | da.Array]:
        """Compute per-sample arrays. For lazy input they are Dask arrays, which workers write.

        A row that the missing-value filter drops gets NaN, or -1 in an integer output.
        """
        spans = list(pairwise(self.partition.block_offsets))
        blocks = replace(self, _persisted=None).blocks.map(
            partial(_map_block, function, outputs), spans
        )
        if not self.is_lazy:
            values = blocks.compute(name=name)
            return {key: np.concatenate([block[key] for block in values]) for key in outputs}
        sizes = [stop - start for start, stop in spans]
        indexed: dict[tuple[int, ...], object] = {(i,): block for i, block in enumerate(blocks)}
        chunks = get_chunk_refs(build_dask_array(indexed, [sizes], object, name))
        return {
            key: build_dask_array(
                {
                    (*index, *[0] * len(shape)): Deferred(getitem, chunk, key)
                    for index, chunk in chunks.items()
                },
                [sizes, *([size] for size in shape)],
                dtype,
                f"{name}_split",
            )
            for key, (shape, dtype) in outputs.items()
        }


def make_fold_assigner(
    n_samples: int, n_folds: int, options: InputOptions, is_time_series: bool
) -> Callable[[np.ndarray], np.ndarray]:
    return partial(
        assign_folds, n=n_samples, n_folds=n_folds, seed=options.seed, contiguous=is_time_series
    )


def _split_evenly(size: int, max_size: int) -> list[slice]:
    count = -(-size // max_size)
    return [slice(size * index // count, size * (index + 1) // count) for index in range(count)]


def _map_block(
    function: Callable[[RowBlock], Mapping[str, np.ndarray]],
    outputs: Mapping[str, RowOutput],
    rows: RowBlock,
    span: tuple[int, int],
) -> dict[str, np.ndarray]:
    start, stop = span
    values = function(rows) if len(rows) else {}
    if len(rows) == stop - start:
        return {key: np.asarray(values[key], output.dtype) for key, output in outputs.items()}
    block = {}
    for key, (shape, dtype) in outputs.items():
        fill_value = {"f": np.nan, "i": -1}.get(np.dtype(dtype).kind, 0)
        block[key] = np.full((stop - start, *shape), fill_value, dtype)
        block[key][rows.indices - start] = values.get(key, fill_value)
    return block
