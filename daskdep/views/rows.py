"""Blocks of rows, as stored and as a task receives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskdep_workers.kernels.sparse_rows import to_dense

type AbsentChunks = dict[int, tuple[str, np.ndarray]]
"""For each feature range with an absent chunk, by its first index: a chunk name and the range."""


class RawBlock(NamedTuple):
    """Rows of one view before preprocessing: samples by features, in the input's dtype."""

    values: Any
    """An array, or after `AlignedViews.keep_sparse` possibly a CSR matrix."""
    absent_chunks: AbsentChunks


@dataclass(frozen=True)
class RowBlock:
    """Preprocessed rows of every view. `rows["x"]` is float64, samples by features, or class codes.

    After `AlignedViews.keep_sparse`, a view may be `SparseRows` instead. Tasks may share the
    arrays, so they must not be modified.
    """

    indices: np.ndarray
    """Each row's index among all samples."""
    values: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, view: str) -> np.ndarray:
        return self.values[view]

    def take(self, selection: slice | np.ndarray) -> RowBlock:
        """Select rows by a slice, a mask or indices within this block."""
        values = {name: array[selection] for name, array in self.values.items()}
        return RowBlock(self.indices[selection], values)

    def select_samples(self, sample_indices: np.ndarray) -> RowBlock:
        """Select the rows of this block that are among the distinct `sample_indices`, as dense."""
        return self.take(np.isin(self.indices, sample_indices, assume_unique=True)).to_dense()

    def to_dense(self) -> RowBlock:
        return RowBlock(self.indices, {name: to_dense(rows) for name, rows in self.values.items()})


def concatenate_blocks(blocks: Sequence[RowBlock]) -> RowBlock:
    if len(blocks) == 1:
        return blocks[0]
    values = {name: np.concatenate([rows[name] for rows in blocks]) for name in blocks[0].values}
    return RowBlock(np.concatenate([rows.indices for rows in blocks]), values)
