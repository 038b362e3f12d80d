"""Evaluates a measure on all pairs of features, in column groups that fit in memory.

Columns that can be loaded whole are measured exactly, one tile of features per task. Longer
columns are streamed through encoders that are fitted on a subsample.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from daskdep.methods.independence._design_rows import select_columns, split_columns
from daskdep.methods.independence._pairwise.binary_pairs import BinaryFeatures
from daskdep.methods.independence._pairwise.correlation_test import CorrelationSums
from daskdep.methods.independence._pairwise.correlations import SpearmanCorrelation
from daskdep.methods.independence._pairwise.measure import (
    DependenceMeasure,
    FeatureEncoder,
    PairwiseResult,
)
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.independence.feature_maps import BinEncoder
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import map_tasks, reduce_pairs

type AnyMeasure = DependenceMeasure[Any, Any]

MAX_LOADED_VALUES = 2**23
"""Of one view at a time."""
MAX_REFERENCE_ROWS = 50_000
MAX_TILE_FEATURES = 1024
MAX_TILE_SUMS = 2**19
MAX_TILE_FLOPS = 3e9
MAX_STREAMED_SUMS = 2**22
MISSING_SUMS_FACTOR = 4
"""With missing values, the sums of single features are kept for each pair too."""


class SizeLimits(NamedTuple):
    loaded_values: int = MAX_LOADED_VALUES
    reference_rows: int = MAX_REFERENCE_ROWS
    tile_features: int = MAX_TILE_FEATURES


class _ColumnBlock(NamedTuple):
    """Consecutive features of one view."""

    columns: slice
    encoder: FeatureEncoder
    encoded: np.ndarray
    """Empty if the rows are streamed."""
    is_observed: np.ndarray | None = None
    """Features by rows. None if the rows are streamed or complete."""
    binary: BinaryFeatures | None = None


class Evaluation(NamedTuple):
    statistic: np.ndarray
    p_value: np.ndarray
    """For independent rows."""
    counts: np.ndarray | None
    """The number of complete rows of each pair, if values are missing."""


type _TileResult = tuple[PairwiseResult, np.ndarray]
"""With the counts of `PairRows`."""


@dataclass(frozen=True)
class PairwiseEvaluator:
    data: BlockDataset
    measure: AnyMeasure
    limits: SizeLimits = field(default_factory=SizeLimits)

    def count_classes(self, view: str) -> int:
        """Return the number of codes if `view` is treated as one categorical feature, else 0.

        The last code is for missing values.
        """
        metadata = self.data.views[view]
        is_categorical = metadata.classes is not None and not self.measure.is_monotonic
        return metadata.feature_count + 1 if is_categorical else 0

    def count_features(self, view: str) -> int:
        return 1 if self.count_classes(view) else self.data.views[view].feature_count

    @property
    def _loads_rows(self) -> bool:
        return not self.measure.is_streamed or self.measure.needs_reference

    def evaluate_pairs(self) -> Evaluation:
        """Return the result for the features in use."""
        shape = self.count_features("x"), self.count_features("y")
        statistic, p_value = np.empty((2, *shape))
        counts = np.empty(shape) if self.data.incomplete_views else None
        for x, y, (result, tile_counts) in self._iter_tile_results():
            statistic[x.columns, y.columns], p_value[x.columns, y.columns] = result
            if counts is not None:
                counts[x.columns, y.columns] = tile_counts
        return Evaluation(statistic, p_value, counts)

    def _iter_tile_results(self) -> Iterator[tuple[_ColumnBlock, _ColumnBlock, _TileResult]]:
        group_shape, tile_shape = self._choose_shapes()
        for x_group in split_columns(slice(0, self.count_features("x")), group_shape[0]):
            x_blocks = self._prepare_group("x", x_group, tile_shape[0])
            for y_group in split_columns(slice(0, self.count_features("y")), group_shape[1]):
                y_blocks = self._prepare_group("y", y_group, tile_shape[1])
                if self.measure.is_streamed:
                    (x,), (y,) = x_blocks, y_blocks
                    yield x, y, self._stream_tile(x, y)
                    continue
                evaluate = partial(_evaluate_tile, self.measure)
                results = reduce_pairs(evaluate, or_, x_blocks, y_blocks, name="dependence")
                for x, y in product(x_blocks, y_blocks):
                    yield x, y, results[x.columns.start, y.columns.start]

    def _choose_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the numbers of features of x and y in a column group, and in one of its tiles."""
        measure, n_samples, limits = self.measure, self.data.n_samples, self.limits
        sums_per_pair = measure.sums_per_pair
        for view in "xy":
            sums_per_pair *= max(self.count_classes(view) // 8, 1)
        flops_per_row = measure.flops_per_row
        if self.data.incomplete_views:
            flops_per_row += measure.missing_flops_per_row
            sums_per_pair *= MISSING_SUMS_FACTOR
        row_count = min(n_samples, limits.reference_rows) if measure.is_streamed else n_samples
        loaded_features = max(limits.loaded_values // row_count, 1)
        if measure.is_streamed:
            max_features = loaded_features if self._loads_rows else MAX_STREAMED_SUMS
            shape = self.choose_tile_shape(MAX_STREAMED_SUMS / sums_per_pair, max_features)
            return shape, shape
        pair_flops = flops_per_row * n_samples
        pair_count = min(MAX_TILE_SUMS / sums_per_pair, MAX_TILE_FLOPS / pair_flops)
        tile_shape = self.choose_tile_shape(pair_count, limits.tile_features)
        return (loaded_features, loaded_features), tile_shape

    def choose_tile_shape(self, pair_count: float, max_features: int) -> tuple[int, int]:
        """Return a shape of about `pair_count` pairs of features, as square as the views allow."""
        side = np.sqrt(pair_count)
        x_size, y_size = (max(side, pair_count / self.count_features(other)) for other in "yx")
        return int(np.clip(x_size, 1, max_features)), int(np.clip(y_size, 1, max_features))

    def select_columns(self, columns: dict[str, slice]) -> BlockDataset:
        """Return the named views with `columns`. A categorical view keeps all its classes."""
        columns = {
            name: slice(None) if self.count_classes(name) else own for name, own in columns.items()
        }
        return select_columns(self.data, columns)

    def _prepare_group(self, view: str, group: slice, tile_size: int) -> list[_ColumnBlock]:
        """Fit the encoders of a column group, in blocks of `tile_size` features."""
        data, class_count = self.select_columns({view: group}), self.count_classes(view)
        reference, indices = np.empty((0, 0)), None
        if self.measure.is_streamed:
            indices = draw_subsample(data.n_samples, self.limits.reference_rows, data.options.seed)
        if self._loads_rows:
            reference = _get_values(data.load_rows(indices), view, class_count)
        items = [
            (columns, reference[:, columns.start - group.start : columns.stop - group.start])
            for columns in split_columns(group, tile_size)
        ]
        prepare = partial(_prepare_block, self.measure, class_count)
        blocks = map_tasks(prepare, items, name="dependence_maps", checkpoint=False)
        if self.measure.is_streamed and isinstance(self.measure, SpearmanCorrelation):
            return [_refit_ranks(data, view, block) for block in blocks]
        return blocks

    def _stream_tile(self, x: _ColumnBlock, y: _ColumnBlock) -> _TileResult:
        data = self.select_columns({"x": x.columns, "y": y.columns})
        class_counts = self.count_classes("x"), self.count_classes("y")
        summarize = partial(
            _sum_row_block, self.measure, x.encoder, y.encoder, class_counts, data.incomplete_views
        )
        sums, counts = data.reduce(summarize, name="dependence")
        return self.measure.compute_result(sums, x.encoder, y.encoder), counts


def _get_values(rows: RowBlock, view: str, class_count: int) -> np.ndarray:
    """Return a view's values; if `class_count` is not 0, its indicators as one column of codes."""
    values = rows[view]
    if not class_count:
        return values
    largest = values.max(axis=1)
    codes = np.where(largest > 0, values.argmax(axis=1), class_count - 1)
    return np.where(np.isnan(largest), np.nan, codes)[:, None]


def _mask_missing(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `values` with NaN for infinities, and the mask for `PairRows`."""
    if (is_observed := np.isfinite(values)).all():
        return values, None
    return np.where(is_observed, values, np.nan), is_observed.T


def _prepare_block(
    measure: AnyMeasure, class_count: int, item: tuple[slice, np.ndarray]
) -> _ColumnBlock:
    columns, (reference, is_observed) = item[0], _mask_missing(item[1])
    encoder = measure.fit_encoder(reference, class_count)
    if measure.is_streamed:
        return _ColumnBlock(columns, encoder, np.empty(0))
    encoded, binary = (
        measure.encode_values(encoder, reference),
        BinaryFeatures.from_values(reference),
    )
    return _ColumnBlock(columns, encoder, encoded, is_observed, binary)


def _refit_ranks(data: BlockDataset, view: str, block: _ColumnBlock) -> _ColumnBlock:
    """Rank the bins among all rows, because ranks in a subsample have its sampling error."""
    assert isinstance(block.encoder, BinEncoder)
    histograms = data.reduce(partial(_count_samples, block.encoder, view), name="dependence_ranks")
    return block._replace(encoder=block.encoder.convert_to_ranks(histograms))


def _count_samples(encoder: BinEncoder, view: str, rows: RowBlock) -> list[np.ndarray]:
    return encoder.count_samples(_mask_missing(rows[view])[0])


def _evaluate_tile(
    measure: AnyMeasure, x: _ColumnBlock, y: _ColumnBlock
) -> dict[tuple[int, int], _TileResult]:
    rows = PairRows(measure.n_samples, x.is_observed, y.is_observed)
    sums = measure.compute_sums(x.encoder, x.encoded, y.encoder, y.encoded, rows)
    result = measure.compute_result(sums, x.encoder, y.encoder)
    if x.binary and y.binary and not isinstance(sums, CorrelationSums):
        x.binary.bound_p_values(result.p_value, y.binary, rows)
    return {(x.columns.start, y.columns.start): (result, rows.count_rows())}


def _sum_row_block(
    measure: AnyMeasure,
    x_encoder: FeatureEncoder,
    y_encoder: FeatureEncoder,
    class_counts: tuple[int, int],
    incomplete_views: frozenset[str],
    block: RowBlock,
) -> tuple[object, np.ndarray]:
    """The sums of complete and incomplete blocks differ in shape, and add by broadcasting."""
    encoded, masks = [], []
    for view, encoder, class_count in zip("xy", (x_encoder, y_encoder), class_counts, strict=True):
        values = _get_values(block, view, class_count)
        values, mask = _mask_missing(values) if view in incomplete_views else (values, None)
        encoded.append(measure.encode_values(encoder, values))
        masks.append(mask)
    rows = PairRows(len(block), *masks)
    return measure.compute_sums(
        x_encoder, encoded[0], y_encoder, encoded[1], rows
    ), rows.count_rows()
