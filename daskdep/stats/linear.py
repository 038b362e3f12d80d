"""Linear algebra shared by the methods: whitening, sign convention, projection, truncated SVD."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep.views.precision import exceeds_rounding

if TYPE_CHECKING:
    import dask.array as da

MAX_FULL_DECOMPOSITION_ORDER = 32
MIN_DIVISOR = 1e-150
"""The lower bound of a divisor. Its square is still above the subnormal range."""
RANK_TOLERANCE = 4 * np.finfo(np.float64).eps
SIGN_TIE_TOLERANCE = 1e-6


class Whitening(NamedTuple):
    """A basis B of the range of a view's covariance C, with BᵀCB = I."""

    basis: np.ndarray
    squared_norms: np.ndarray
    """The diagonal of BᵀB. In this basis, a ridge penalty λI is λ times this diagonal."""

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def select_columns(self, mask: np.ndarray) -> Whitening:
        return self if mask.all() else Whitening(self.basis[:, mask], self.squared_norms[mask])


def compute_whitening(
    covariance: np.ndarray,
    n_samples: int,
    *,
    for_ridge: bool = False,
    rounding_variances: np.ndarray | None = None,
) -> Whitening:
    """Whiten a sample covariance. The rank is that of the correlation matrix, which has no units.

    If the variances are unequal, BᵀB is diagonal only with `for_ridge`. Directions within the
    features' `rounding_variances` are excluded.
    """
    stds = np.sqrt(covariance.diagonal())[:, None]
    values, vectors = np.linalg.eigh(covariance / stds / stds.T)
    rank = min(int((values > RANK_TOLERANCE * len(values) * values[-1]).sum()), n_samples - 1)
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    basis = vectors / np.sqrt(values) / stds
    if not (is_signal := exceeds_rounding(basis, rounding_variances, n_samples)).all():
        basis, vectors = basis[:, is_signal], vectors[:, is_signal]
    if for_ridge and np.ptp(stds) > 1e-12 * stds.max():
        # The minimum-norm weights lie in the range of C, and a rotation makes BᵀB diagonal.
        if basis.shape[1] < len(stds):
            range_basis = np.linalg.qr(vectors * stds)[0]
            basis = range_basis @ (range_basis.T @ basis)
        basis = basis @ np.linalg.svd(basis, full_matrices=False)[2].T
    return Whitening(basis, np.einsum("ij,ij->j", basis, basis))


def compute_signs(loadings: np.ndarray) -> np.ndarray:
    """Return the sign of each column's entry of largest magnitude; of tied entries, the first."""
    magnitudes = np.abs(loadings)
    rows = (magnitudes >= magnitudes.max(axis=0) * (1 - SIGN_TIE_TOLERANCE)).argmax(axis=0)
    return np.where(loadings[rows, np.arange(len(rows))] < 0, -1.0, 1.0)


def project_view(
    data: BlockDataset, view: str, matrix: np.ndarray, offset: np.ndarray | float = 0, *, name: str
) -> np.ndarray | da.Array:
    """Return `rows[view] @ matrix + offset` for all samples; lazily if the input is lazy."""
    project = partial(_project_block, view, matrix, offset)
    outputs = {"projected": RowOutput(matrix.shape[1:])}
    return data.select_views(view).map_rows(project, outputs, name=name)["projected"]


def _project_block(
    view: str, matrix: np.ndarray, offset: np.ndarray | float, rows: RowBlock
) -> dict[str, np.ndarray]:
    return {"projected": rows[view] @ matrix + offset}


def compute_scores(
    data: BlockDataset, weights: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray | da.Array]:
    """Return the `VIEW/scores` outputs, for `weights` of centered data in the input's units."""
    return {
        f"{name}/scores": project_view(
            data, name, weights[name] * view.scale[:, None], name="scores"
        )
        for name, view in data.views.items()
        if name in weights
    }


def compute_leading_svd(
    matrices: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `count` leading left vectors, singular values and right vectors of each matrix.

    For a few vectors of a large matrix, decomposing the smaller Gram matrix is several times as
    fast as the SVD.
    """
    row_count, column_count = matrices.shape[1:]
    if min(row_count, column_count) <= max(MAX_FULL_DECOMPOSITION_ORDER, 2 * count):
        left, values, right_transposed = np.linalg.svd(matrices, full_matrices=False)
        return left[..., :count], values[:, :count], right_transposed.mT[..., :count]
    if row_count > column_count:
        right, values, left = compute_leading_svd(matrices.mT, count)
        return left, values, right
    left = compute_leading_eigh(np.array([matrix @ matrix.T for matrix in matrices]), count)[1]
    right = matrices.mT @ left
    values = np.linalg.norm(right, axis=1)
    return left, values, right / np.maximum(values, MIN_DIVISOR)[:, None]


def compute_leading_eigh(matrices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` leading eigenpairs of each symmetric matrix, from its lower triangle."""
    order = matrices.shape[1]
    if order > max(MAX_FULL_DECOMPOSITION_ORDER, 4 * count):
        from scipy.linalg import eigh

        index_range = (order - count, order - 1)
        pairs = [eigh(each, subset_by_index=index_range, check_finite=False) for each in matrices]
        # LAPACK may return too few eigenpairs from a cluster of equal eigenvalues.
        if all(len(values) == count for values, _ in pairs):
            values, vectors = map(np.array, zip(*pairs, strict=True))
            return values[:, ::-1], vectors[..., ::-1]
    values, vectors = np.linalg.eigh(matrices)
    return values[:, ::-1][:, :count], vectors[..., ::-1][..., :count]
