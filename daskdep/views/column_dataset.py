"""Validation and preprocessing by column blocks, for views with far more features than samples."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from daskdep.views.aligned import AlignedViews
from daskdep.views.classes import encode_one_hot
from daskdep.views.column_blocks import RawColumnBlock, partition_columns
from daskdep.views.dataset import BlockDataset
from daskdep.views.input_statistics import InputStatistics
from daskdep.views.opened_view import OpenedView
from daskdep.views.outliers import find_contaminations
from daskdep.views.partitioning import Partition
from daskdep.views.rows import AbsentChunks, RawBlock, RowBlock
from daskdep.views.validation import InputValidator
from daskdep_workers.execution import Deferred, identity
from daskdep_workers.kernels.missing_values import (
    MissingValueSummary,
    summarize_complete_block,
    summarize_missing_values,
)
from daskdep_workers.kernels.moments import Marginals, compute_marginals
from daskdep_workers.kernels.outliers import Contamination, Outliers, find_column_outliers
from daskdep_workers.patterns import map_tasks


class ColumnBlock(NamedTuple):
    """Some features of one view, preprocessed as in a `RowBlock`."""

    indices: np.ndarray
    """Each column's index among the features in use."""
    values: np.ndarray
    feature_data: np.ndarray | None
    """These features' entries of the array that was passed to `ColumnDataset.make_blocks`."""


type ColumnFunction = Callable[[ColumnBlock], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class ColumnDataset:
    """Aligned views in column blocks. `data` holds their metadata, and has no row blocks."""

    data: BlockDataset
    raw_blocks: dict[str, list[RawColumnBlock]]
    inputs: AlignedViews
    sample_indices: np.ndarray
    """The indices in `inputs` of the samples that are not excluded."""

    def make_blocks(self, name: str, feature_data: np.ndarray | None = None) -> list[Deferred]:
        """Return the deferred `ColumnBlock`s of a view, as items for the patterns."""
        view, imputes = self.data.views[name], self.data.preprocessors[name].fill_values is not None
        preprocessor = view.make_preprocessor(view.used_indices, imputes=imputes)
        arrays = preprocessor.center, preprocessor.scale, preprocessor.fill_values, feature_data
        index_among_used = np.full(view.features.size, -1)
        index_among_used[view.used_indices] = np.arange(view.feature_count)
        blocks = []
        for features, block in self.raw_blocks[name]:
            columns = np.flatnonzero(index_among_used[features] >= 0)
            if len(indices := index_among_used[features[columns]]):
                selected = (None if array is None else array[indices] for array in arrays)
                blocks.append(Deferred(_preprocess_columns, block, columns, indices, *selected))
        return blocks

    def map_features(
        self, function: ColumnFunction, blocks: list[Deferred], *, name: str
    ) -> dict[str, np.ndarray]:
        """Apply `function` to each block, and return its arrays with one row per feature in use."""
        results = map_tasks(partial(_apply_to_columns, function), blocks, name=name)
        order = np.argsort(np.concatenate([indices for indices, _ in results]), kind="stable")
        return {
            key: np.concatenate([outputs[key] for _, outputs in results])[order]
            for key in results[0][1]
        }

    def load_view(self, view: str) -> np.ndarray:
        """Load a view with few features into memory, in the format of a `RowBlock`."""
        outputs = self.map_features(_transpose_block, self.make_blocks(view), name="load")
        values = outputs["values"].T
        return values[:, 0].astype(np.int64) if self.data.views[view].holds_class_codes else values

    def to_row_dataset(self) -> BlockDataset:
        """Return the same data in row blocks, which may require a scratch copy."""
        excluded = np.setdiff1d(np.arange(self.inputs.n_samples), self.sample_indices)
        return replace(self.data, partition=self.inputs.make_partition().drop_samples(excluded))


def scan_by_columns(inputs: AlignedViews) -> ColumnDataset:
    """Run `AlignedViews.scan` in one pass over column blocks.

    Excluding samples takes another pass, and outliers take one or two.
    """
    full_blocks = {name: _partition_view(view) for name, view in inputs.views.items()}
    remaining, blocks, sample_indices = inputs, full_blocks, np.arange(inputs.n_samples)
    while True:
        remaining.require_min_samples()
        statistics, outliers = _compute_statistics(blocks, remaining)
        validator = InputValidator(statistics, remaining.views, remaining.labels, inputs.options)
        excluded, notes = validator.find_excluded_samples()
        if len(excluded):
            remaining = remaining.exclude_samples(excluded, notes)
            sample_indices = np.delete(sample_indices, excluded)
        elif outliers:
            remaining = remaining.with_outliers(outliers | _find_contaminated(blocks, outliers))
        else:
            data = remaining.fit_dataset(validator, Partition([0, remaining.n_samples], {}))
            return ColumnDataset(data, blocks, inputs, sample_indices)
        blocks = {
            name: [_clean_block(block, sample_indices, view) for block in full_blocks[name]]
            for name, view in remaining.views.items()
        }


def _clean_block(
    raw_block: RawColumnBlock, sample_indices: np.ndarray, view: OpenedView
) -> RawColumnBlock:
    """Select the samples and replace the outliers, lazily."""
    features, block = (
        raw_block.feature_indices,
        Deferred(_take_rows, raw_block.block, sample_indices),
    )
    if view.outlier_bounds is not None:
        block = Deferred(view.outlier_bounds.select_features(features).apply_to_block, block)
    return RawColumnBlock(features, block)


def _partition_view(view: OpenedView) -> list[RawColumnBlock]:
    if not view.is_one_hot:
        return partition_columns(replace(view.source, keeps_sparsity=False), view.row_indices)
    indicators = encode_one_hot(view.source.array, view.features.size)
    return [RawColumnBlock(np.arange(view.features.size), RawBlock(indicators, {}))]


def _compute_statistics(
    blocks: Mapping[str, list[RawColumnBlock]], inputs: AlignedViews
) -> tuple[InputStatistics, dict[str, Outliers]]:
    """Entirely missing rows are known only after the last block; a second pass ignores them."""
    screened_views = inputs.unscreened_views
    statistics, outliers = _scan_blocks(blocks, np.zeros(inputs.n_samples, bool), screened_views)
    empty_rows = [summary.empty_rows for summary in statistics.missing_values.values()]
    is_empty = np.isin(np.arange(inputs.n_samples), np.concatenate(empty_rows))
    return _scan_blocks(blocks, is_empty, ())[0] if is_empty.any() else statistics, outliers


def _scan_blocks(
    blocks: Mapping[str, list[RawColumnBlock]],
    is_excluded: np.ndarray,
    screened_views: Collection[str],
) -> tuple[InputStatistics, dict[str, Outliers]]:
    calls = [
        Deferred(_summarize_block, block, is_excluded, name in screened_views)
        for name, view_blocks in blocks.items()
        for _, block in view_blocks
    ]
    results = iter(map_tasks(identity, calls, name="scan"))
    missing_values, absent_chunks, outliers = {}, {}, {}
    for name, view_blocks in blocks.items():
        summaries, absent, block_outliers = zip(*islice(results, len(view_blocks)), strict=True)
        order = np.argsort(np.concatenate([features for features, _ in view_blocks]), kind="stable")
        missing_values[name] = _concatenate_summaries(summaries, order)
        absent_chunks[name] = {key: chunk for chunks in absent for key, chunk in chunks.items()}
        if found := _concatenate_outliers(view_blocks, block_outliers):
            outliers[name] = found
    no_rows = RowBlock(np.empty(0, np.int64), {})
    return InputStatistics(missing_values, absent_chunks, [], no_rows, {}), outliers


def _summarize_block(
    block: RawBlock, is_excluded: np.ndarray, finds_outliers: bool
) -> tuple[MissingValueSummary, AbsentChunks, Outliers | None]:
    values, summary = block.values, None
    if not is_excluded.any():
        summary = summarize_complete_block(values, 0, compute_marginals(values))
    if summary is None:
        summary = summarize_missing_values(values, 0, np.isnan(values).all(axis=1), is_excluded)
    return summary, block.absent_chunks, find_column_outliers(values) if finds_outliers else None


def _find_contaminated(
    blocks: Mapping[str, list[RawColumnBlock]], outliers: Mapping[str, Outliers]
) -> dict[str, Outliers]:
    """Apply the outlier rule again to the views that have `Contamination`."""
    extended = {}
    for name, contamination in find_contaminations(outliers).items():
        items = [block for _, block in blocks[name]]
        found = map_tasks(partial(_find_block_outliers, contamination), items, name="outliers")
        extended[name] = _concatenate_outliers(blocks[name], found) or outliers[name]
    return extended


def _find_block_outliers(contamination: Contamination, block: RawBlock) -> Outliers | None:
    return find_column_outliers(block.values, contamination)


def _concatenate_outliers(
    blocks: Sequence[RawColumnBlock], block_outliers: Sequence[Outliers | None]
) -> Outliers | None:
    found = [
        outliers._replace(features=features[outliers.features])
        for (features, _), outliers in zip(blocks, block_outliers, strict=True)
        if outliers is not None and len(outliers.features)
    ]
    return Outliers(*map(np.concatenate, zip(*found, strict=True))) if found else None


def _concatenate_summaries(
    summaries: Sequence[MissingValueSummary], feature_order: np.ndarray
) -> MissingValueSummary:
    """Combine the summaries of different features of the same rows."""

    def concatenate_features(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))[feature_order]

    marginal_fields = zip(*(summary.marginals for summary in summaries), strict=True)
    empty_counts = np.bincount(np.concatenate([summary.empty_rows for summary in summaries]))
    return MissingValueSummary(
        summaries[0].start,
        summaries[0].stop,
        Marginals(*map(concatenate_features, marginal_fields)),
        concatenate_features(summary.is_empty_feature for summary in summaries),
        concatenate_features(summary.first_nonfinite_rows for summary in summaries),
        np.flatnonzero(empty_counts == len(summaries)),
        np.unique(np.concatenate([summary.incomplete_rows for summary in summaries])),
    )


def _take_rows(block: RawBlock, rows: np.ndarray) -> RawBlock:
    return RawBlock(block.values[rows], block.absent_chunks)


def _preprocess_columns(
    block: RawBlock,
    columns: np.ndarray,
    indices: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    fill_values: np.ndarray | None,
    feature_data: np.ndarray | None,
) -> ColumnBlock:
    """Unlike `Preprocessor`, impute empty rows too: other blocks may hold their values."""
    values = block.values
    values = values if len(columns) == values.shape[1] else values.take(columns, axis=1)
    standardized = np.subtract(values, center, dtype=np.float64)
    standardized *= 1 / scale
    if fill_values is not None:
        np.copyto(standardized, fill_values, where=~np.isfinite(standardized))
    return ColumnBlock(indices, standardized, feature_data)


def _apply_to_columns(
    function: ColumnFunction, block: ColumnBlock
) -> tuple[np.ndarray, Mapping[str, np.ndarray]]:
    return block.indices, function(block)


def _transpose_block(block: ColumnBlock) -> dict[str, np.ndarray]:
    return {"values": block.values.T}
