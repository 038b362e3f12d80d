"""The input as lag windows: in blocks for passes, and as a subsample in memory."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.decomposition._lagged import copy_last_rows
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import map_tasks

MAX_LAGS = 64
MIN_SUBSAMPLE_SIZE = 4096
MAX_SUBSAMPLE_SIZE = 2**16
MAX_SUBSAMPLE_BYTES = 16 * 2**20
SEARCH_WINDOWS_PER_SOURCE = 256
MAX_SEARCH_VALUES = 2**19
"""The bound on windows × sources in the restarts and the first HSIC iterations."""


class WindowedSeries(NamedTuple):
    blocks: BlockCollection[LagWindows]
    n_windows: int
    subsample: LagWindows

    @classmethod
    def from_windows(cls, windows: LagWindows) -> WindowedSeries:
        return cls(BlockCollection.from_block(windows), windows.n_windows, windows)


def resolve_lags(lags: int | list[int], n_samples: int) -> np.ndarray:
    """Validate the `lags` parameter, and return the increasing lags of a window, from 0."""
    requested = range(1, lags + 1) if isinstance(lags, int) else sorted(set(lags))
    if len(requested) > MAX_LAGS:
        raise InputError(
            f"At most {MAX_LAGS} lags are supported; got {len(requested):,}. To cover a long "
            "interval, pass a list such as lags=[1, 2, 5, 20, 100]."
        )
    if requested and 2 * requested[-1] >= n_samples:
        raise InputError(
            f"The largest of lags must be less than n_samples / 2; got lag {requested[-1]:,} "
            f"with n_samples={n_samples:,}."
        )
    return np.array([0, *requested])


def choose_subsample_size(inputs: AlignedViews, n_lags: int) -> int:
    """Return the number of windows to hold in memory."""
    max_count = MAX_SUBSAMPLE_BYTES // (8 * inputs.feature_counts["x"] * n_lags)
    return min(max(max_count, MIN_SUBSAMPLE_SIZE), MAX_SUBSAMPLE_SIZE, inputs.n_samples)


def choose_search_size(n_sources: int) -> int:
    """Return the number of windows for the restarts and the first HSIC iterations."""
    size = min(SEARCH_WINDOWS_PER_SOURCE * n_sources, MAX_SEARCH_VALUES // n_sources)
    return max(size, MIN_SUBSAMPLE_SIZE)


def subsample_windows(windows: LagWindows, size: int, seed: int) -> LagWindows:
    if size >= windows.n_windows:
        return windows
    return windows.select_windows(draw_subsample(windows.n_windows, size, seed, "ica_fewer"))


def make_windowed_series(
    data: BlockDataset, lags: np.ndarray, subsample_size: int
) -> WindowedSeries:
    """Without lags, the subsample is `data.subsample`, which the first pass collected."""
    max_lag = int(lags[-1])
    n_windows = data.n_samples - max_lag
    if max_lag:
        end_indices = max_lag + draw_subsample(n_windows, subsample_size, data.options.seed)
        rows = data.load_rows(np.unique(end_indices[:, None] - lags))
        row_indices = np.searchsorted(rows.indices, end_indices[:, None] - lags[::-1])
        subsample = LagWindows.from_array(rows["x"][row_indices])
    else:
        assert data.subsample is not None
        subsample = LagWindows.from_array(data.subsample["x"][:, None])
    if subsample.n_windows == n_windows:
        return WindowedSeries.from_windows(subsample)
    blocks = data.persist().blocks
    preceding = _load_preceding_rows(blocks, max_lag, data.views["x"].feature_count)
    return WindowedSeries(blocks.map(partial(_make_windows, lags), preceding), n_windows, subsample)


def _load_preceding_rows(
    blocks: BlockCollection[RowBlock], row_count: int, feature_count: int
) -> list[np.ndarray]:
    """Return the `row_count` rows before each block, which may span several short blocks."""
    preceding = [np.empty((0, feature_count))]
    if not row_count:
        return preceding * len(blocks)
    for tail in map_tasks(partial(copy_last_rows, row_count), blocks[:-1], name="ica_borders"):
        preceding.append(np.concatenate([preceding[-1], tail])[-row_count:])
    return preceding


def _make_windows(lags: np.ndarray, rows: RowBlock, preceding: np.ndarray) -> LagWindows:
    return LagWindows.from_block(rows["x"], preceding, lags)
