"""Reads a count matrix in CSR format, either entirely or as a subsample of its rows."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array, vstack

from daskdep.errors import InputError
from daskdep.views import AlignedViews, BlockDataset, RowBlock, ViewMetadata
from daskdep.views.aligned import MIN_SAMPLES
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.seeding import draw_row_uniforms
from daskdep_workers.patterns import map_tasks

type _CsrArrays = tuple[tuple[np.ndarray, np.ndarray, np.ndarray], tuple[int, int]]
"""The arguments of `csr_array`. A checkpoint can hold these, but not the matrix."""

MAX_NONZEROS = 2**22
"""A dense or stored matrix with more nonzero entries is searched on a subsample of its rows."""


@dataclass(frozen=True)
class CountMatrix:
    data: BlockDataset
    subsample: csr_array
    normalizes_rows: bool
    """Whether each row is scaled to sum to 1."""

    @property
    def is_in_memory(self) -> bool:
        """Whether `subsample` holds all rows."""
        return self.subsample.shape[0] == self.data.n_samples

    @property
    def blocks(self) -> BlockCollection[csr_array]:
        if self.is_in_memory:
            return BlockCollection.from_block(self.subsample)
        return self.data.blocks.map(partial(convert_to_counts, self.normalizes_rows))


def read_count_matrix(
    inputs: AlignedViews, *, normalizes_rows: bool, max_nonzeros: int = MAX_NONZEROS
) -> CountMatrix:
    """Read x. A sparse input with only positive, finite entries is never made dense."""
    if (matrix := _read_valid_sparse_input(inputs, normalizes_rows)) is not None:
        return matrix
    data, fraction = inputs.scan(), 1.0
    if data.n_samples * data.views["x"].feature_count > max_nonzeros:
        fraction = max_nonzeros / max(data.reduce(_count_nonzeros, name="count"), 1)
    subsample_block = partial(_subsample_block, fraction, data.options.seed, normalizes_rows)
    parts = map_tasks(subsample_block, data.blocks, name="gather")
    subsample = vstack([csr_array(*arrays) for arrays in parts], format="csr")
    return CountMatrix(data, subsample, normalizes_rows)


def convert_to_counts(normalizes_rows: bool, rows: RowBlock) -> csr_array:
    """Return a block of x in CSR format. A negative value raises `InputError`."""
    counts = csr_array(rows["x"])
    if (counts.data < 0).any():
        row, column = np.argwhere(rows["x"] < 0)[0]
        raise InputError(
            f"x must hold non-negative counts, but has {rows['x'][row, column]:g} in row "
            f"{rows.indices[row]:,}, column {column:,}. For continuous data, use "
            "gaussian_bottleneck."
        )
    return _normalize_in_place(counts) if normalizes_rows else counts


def _read_valid_sparse_input(inputs: AlignedViews, normalizes_rows: bool) -> CountMatrix | None:
    """Skip the scan of dense blocks if x is sparse and needs no preprocessing."""
    view = inputs.views["x"]
    if not view.source.is_sparse or inputs.n_samples < MIN_SAMPLES:
        return None
    counts = view.source.read_sparse_rows(view.row_indices).astype(np.float64)
    counts.sum_duplicates()
    counts.eliminate_zeros()
    if not np.all(np.isfinite(counts.data) & (counts.data > 0)):
        return None
    metadata = ViewMetadata(
        features=view.features,
        used_indices=np.arange(counts.shape[1]),
        input_means=counts.sum(axis=0) / inputs.n_samples,
        input_scales=np.ones(counts.shape[1]),
        classes=None,
        sample_axis=view.source.axis,
        holds_class_codes=False,
        is_standardized=False,
    )
    counts = _normalize_in_place(counts) if normalizes_rows else counts
    return CountMatrix(inputs.preprocess_like_fit({"x": metadata}), counts, normalizes_rows)


def _count_nonzeros(rows: RowBlock) -> int:
    return int(np.count_nonzero(rows["x"]))


def _subsample_block(
    fraction: float, seed: int, normalizes_rows: bool, rows: RowBlock
) -> _CsrArrays:
    if fraction < 1:
        rows = rows.take(draw_row_uniforms(rows.indices, seed, "rows") < fraction)
    counts = convert_to_counts(normalizes_rows, rows)
    return (counts.data, counts.indices, counts.indptr), counts.shape


def _normalize_in_place(counts: csr_array) -> csr_array:
    counts.data /= np.repeat(counts.sum(axis=1), np.diff(counts.indptr))
    return counts
