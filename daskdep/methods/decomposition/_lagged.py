"""The time-delay embedding of x, after projecting out nuisance directions."""

from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.execution import Deferred, make_list


@dataclass(frozen=True)
class LaggedDataset(BlockDataset):
    """Each row of x is preceded by the `lags` rows before it; the first row is repeated as padding.

    This cannot be a `Preprocessor`, which sees one block and runs before incomplete rows are
    dropped. As a subclass, it also applies to the datasets that `select_views` derives.
    """

    lags: int = 0
    removed_directions: np.ndarray | None = None
    """Orthonormal rows, which are projected out."""

    @property
    def blocks(self) -> BlockCollection[RowBlock]:
        blocks = super().blocks
        if "x" not in self.views:
            return blocks
        starts = np.array(self.partition.block_offsets[:-1])
        first_indices = np.searchsorted(starts, np.maximum(starts - self.lags, 0), side="right") - 1
        tails = blocks.map(partial(copy_last_rows, self.lags))
        preceding = (
            Deferred(make_list, *tails[first:index]) for index, first in enumerate(first_indices)
        )
        return blocks.map(partial(_embed_block, self.lags, self.removed_directions), preceding)


def make_lagged_dataset(
    data: BlockDataset, lags: int, removed_directions: np.ndarray | None
) -> BlockDataset:
    """Wrap `data`, and reload its subsample, if it has one, with the embedding applied."""
    if not lags and removed_directions is None:
        return data
    attributes = {field.name: getattr(data, field.name) for field in fields(data)}
    lagged = LaggedDataset(**attributes, lags=lags, removed_directions=removed_directions)
    if data.subsample is None:
        return lagged
    return replace(lagged, subsample=lagged.load_rows(data.subsample.indices))


def copy_last_rows(row_count: int, rows: RowBlock) -> np.ndarray:
    return rows["x"][-row_count:].copy()


def _embed_block(
    lags: int, removed_directions: np.ndarray | None, rows: RowBlock, preceding: list[np.ndarray]
) -> RowBlock:
    """The windows are overlapping views, so they take no more memory than the block."""
    if not len(rows):
        return rows
    x = np.concatenate([*preceding, rows["x"]])[-len(rows) - lags :]
    x = np.pad(x, ((len(rows) + lags - len(x), 0), (0, 0)), mode="edge")
    if removed_directions is not None:
        x -= x @ removed_directions.T @ removed_directions
    feature_count = x.shape[1]
    windows = sliding_window_view(x.ravel(), (lags + 1) * feature_count)[::feature_count]
    return RowBlock(rows.indices, rows.values | {"x": windows})
