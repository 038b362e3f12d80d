"""Operations on a view that is either a dense array or `SparseRows`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.kernels.sparse_rows import SparseRows, to_dense

MIN_RELATIVE_EIGENVALUE = 1e-13
"""Of the landmarks' inner products; a smaller one is rounding error."""


def select_columns(view: Any, columns: np.ndarray) -> Any:
    if not isinstance(view, SparseRows):
        return view.take(columns, axis=1)
    return SparseRows(view.matrix, view.columns[columns], view.center[columns], view.scale[columns])


def sum_column_squares(view: Any) -> np.ndarray:
    if isinstance(view, SparseRows):
        return view.compute_column_powers(np.ones(len(view)))[1]
    return np.asarray(np.einsum("ij,ij->j", view, view))


def cast_dense_view(view: Any, dtype: type) -> Any:
    return view if isinstance(view, SparseRows) else view.astype(dtype, copy=False)


def concatenate_rows(blocks: Sequence[Any]) -> Any:
    """Concatenate blocks of one view, which share their scale but not always their center."""
    if not all(isinstance(block, SparseRows) for block in blocks):
        return np.concatenate(list(map(to_dense, blocks)))
    from scipy.sparse import csr_array, vstack

    center, scale = blocks[0].center, blocks[0].scale
    matrices = [
        block.matrix[:, block.columns]
        + csr_array(np.ones((len(block), 1))) @ csr_array((center - block.center)[None])
        for block in blocks
    ]
    return SparseRows(vstack(matrices, format="csr"), np.arange(len(center)), center, scale)


@dataclass(frozen=True)
class LandmarkEmbedding:
    """Gives sparse rows few dense coordinates that preserve their kernel values at the landmarks.

    They are the projection on the landmarks' span, and the distance from that span.
    """

    nystrom: NystromMap

    @cached_property
    def _principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        landmarks = self.nystrom.landmarks
        values, vectors = np.linalg.eigh(landmarks @ landmarks.T)
        is_kept = values > MIN_RELATIVE_EIGENVALUE * values[-1]
        return np.sqrt(values[is_kept]), vectors[:, is_kept]

    def embed_rows(self, view: Any) -> tuple[NystromMap, np.ndarray]:
        """Return the map and the rows in the same coordinates. A dense view keeps its own."""
        if not isinstance(view, SparseRows) or self.nystrom.kernel.name == "delta":
            return self.nystrom, to_dense(view)
        norms, vectors = self._principal_axes
        projections = view @ self.nystrom.landmarks.T @ (vectors / norms)
        squared_norms = view.compute_squared_norms()
        squares = squared_norms - np.einsum("ij,ij->i", projections, projections)
        distances = np.sqrt(np.where(squares > MIN_RELATIVE_EIGENVALUE * squared_norms, squares, 0))
        landmarks = np.pad(vectors * norms, [(0, 0), (0, 1)])
        return self.nystrom._replace(landmarks=landmarks), np.column_stack([projections, distances])
