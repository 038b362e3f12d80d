"""Lag windows of a time series: each sample together with some of the samples before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

TILE_VALUE_COUNT = 2**13
"""64 kB of float64 per lag, so that a tile and its temporaries stay in the CPU cache."""
MIN_TILE_ROWS = 256


class LagWindows(NamedTuple):
    """Window t holds the rows `values[end_indices[t] - lags]`. The first lag is 0."""

    values: np.ndarray
    end_indices: np.ndarray
    lags: np.ndarray

    @classmethod
    def from_array(cls, windows: np.ndarray) -> LagWindows:
        """Wrap an array of shape (windows, rows, channels), with the earliest row first."""
        n_windows, length, n_channels = windows.shape
        end_indices = length * np.arange(1, n_windows + 1) - 1
        return cls(windows.reshape(-1, n_channels), end_indices, np.arange(length))

    @classmethod
    def from_block(cls, rows: np.ndarray, preceding: np.ndarray, lags: np.ndarray) -> LagWindows:
        """Return every complete window that ends in `rows`, given the rows `preceding` them."""
        values = np.concatenate([preceding, rows]) if len(preceding) else rows
        return cls(values, np.arange(max(len(preceding), lags[-1]), len(values)), lags)

    @property
    def n_windows(self) -> int:
        return len(self.end_indices)

    def select_windows(self, indices: np.ndarray) -> LagWindows:
        """Return a copy that holds only the rows of the windows at `indices`."""
        row_indices = self.end_indices[indices, None] - self.lags[::-1]
        return LagWindows.from_array(self.values.take(row_indices, axis=0))

    def compute_sources(self, unmixing: np.ndarray, selection: slice = slice(None)) -> np.ndarray:
        """Return shape (lags, windows, sources). The last column of `unmixing` is an intercept."""
        row_indices = self.end_indices[selection] - self.lags[:, None]
        sources = self.values.take(row_indices, axis=0) @ unmixing[:, :-1].T
        sources += unmixing[:, -1]
        return sources

    def iter_source_tiles(self, unmixing: np.ndarray) -> Iterator[np.ndarray]:
        """Yield `compute_sources` in cache-sized tiles: at least one, which may be empty."""
        tile_rows = max(TILE_VALUE_COUNT // len(unmixing), MIN_TILE_ROWS)
        for start in range(0, self.n_windows or 1, tile_rows):
            yield self.compute_sources(unmixing, slice(start, start + tile_rows))
