"""Block Lanczos iteration with full reorthogonalization (Golub and Underwood 1977).

The caller multiplies `next_block` by the symmetric matrix, typically in one pass over the data.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy.linalg


class LanczosState(NamedTuple):
    """An orthonormal basis of a block Krylov subspace, and the matrix projected on it."""

    blocks: list[np.ndarray]
    projected: np.ndarray
    next_block: np.ndarray
    """It has no columns once the subspace is the whole space."""

    @classmethod
    def from_directions(cls, directions: np.ndarray) -> Self:
        return cls([], np.empty((0, 0)), _orthonormalize(directions, 0))

    def add_product(self, product: np.ndarray) -> Self:
        """Extend the subspace by `next_block`, whose product with the matrix is `product`."""
        blocks, product = [*self.blocks, self.next_block], product.astype(self.next_block.dtype)
        # In exact arithmetic the product is orthogonal to all but the last two blocks.
        coefficients = [block.T @ product for block in blocks[-2:]]
        for block, block_coefficients in zip(blocks[-2:], coefficients, strict=True):
            product -= block @ block_coefficients
        column = np.vstack(coefficients)
        projected = np.pad(self.projected, (0, column.shape[1]))
        projected[-len(column) :, -column.shape[1] :] = column
        # The product is as ill-conditioned as the matrix, and a Gram matrix would square that.
        next_block = scipy.linalg.qr(product, mode="economic", check_finite=False)[0]
        for block in blocks:
            next_block -= block @ (block.T @ next_block)
        return type(self)(blocks, projected, _orthonormalize(next_block, 0.5))

    def compute_eigenvalues(self, count: int) -> np.ndarray:
        """Return the leading Ritz values, in descending order."""
        return np.linalg.eigvalsh(self.projected, "U")[::-1][:count]

    def compute_eigenvectors(self, count: int) -> np.ndarray:
        """Return the leading Ritz vectors, in float64."""
        order = len(self.projected)
        leading = (max(order - count, 0), order - 1)
        vectors = scipy.linalg.eigh(self.projected, lower=False, subset_by_index=leading)[1][
            :, ::-1
        ]
        offsets = np.cumsum([block.shape[1] for block in self.blocks])[:-1]
        parts = np.vsplit(vectors.astype(self.blocks[0].dtype), offsets)
        return _orthonormalize(np.asarray(sum(map(np.matmul, self.blocks, parts)), np.float64), 0)


def _orthonormalize(vectors: np.ndarray, min_norm: float) -> np.ndarray:
    """Return a basis of the directions in which `vectors` exceed `min_norm`."""
    if not vectors.size:
        return vectors
    values, rotation = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
    is_kept = values > max(min_norm**2, len(values) * np.finfo(vectors.dtype).eps * values[-1])
    return vectors @ (rotation[:, is_kept] / np.sqrt(values[is_kept])).astype(vectors.dtype)
