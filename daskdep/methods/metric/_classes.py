"""Encodes y, which holds class labels or numbers, as integer class codes."""

from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.views import AlignedViews, RowBlock

MAX_CLASSES = 256
MAX_DEFAULT_BINS = 6
MIN_ROWS_PER_DEFAULT_BIN = 30


class ClassEncoder(NamedTuple):
    class_count: int
    bin_edges: np.ndarray | None = None
    """The boundaries between the classes of a numeric y."""

    @classmethod
    def from_quantiles(cls, y: np.ndarray, n_bins: int | None) -> ClassEncoder:
        """Put the edges between distinct values, so that ties share a bin and no bin is empty."""
        n_bins = n_bins or int(np.clip(len(y) // MIN_ROWS_PER_DEFAULT_BIN, 2, MAX_DEFAULT_BINS))
        values, counts = np.unique(y, return_counts=True)
        edges, counts_below = (values[:-1] + values[1:]) / 2, np.cumsum(counts)[:-1]
        if len(values) > n_bins:
            target_counts = len(y) * np.arange(1, n_bins) / n_bins
            edges = edges[np.unique(np.abs(counts_below - target_counts[:, None]).argmin(axis=1))]
        return cls(len(edges) + 1, edges)

    def encode_rows(self, rows: RowBlock) -> np.ndarray:
        """Return each row's class code, or -1 if its y is missing."""
        if self.bin_edges is None:
            return rows["y"]
        return np.where(has_label(rows), np.searchsorted(self.bin_edges, rows["y"][:, 0]), -1)

    def count_classes(self, rows: RowBlock) -> np.ndarray:
        return np.bincount(self.encode_rows(rows) + 1, minlength=self.class_count + 1)[1:]


def has_label(rows: RowBlock) -> np.ndarray:
    return rows["y"] >= 0 if rows["y"].ndim == 1 else ~np.isnan(rows["y"][:, 0])


def validate_target(inputs: AlignedViews, n_bins: int | None) -> None:
    classes, column_count = inputs.views["y"].classes, inputs.feature_counts["y"]
    if column_count != 1:
        raise InputError(f"y must be one column of classes or numbers; got {column_count} columns.")
    if n_bins is not None and not 2 <= n_bins <= MAX_CLASSES:
        raise InputError(f"n_bins must be from 2 to {MAX_CLASSES}; got n_bins={n_bins}.")
    if classes is not None and len(classes) > MAX_CLASSES:
        raise InputError(f"y may have at most {MAX_CLASSES} classes; got {len(classes):,}.")
