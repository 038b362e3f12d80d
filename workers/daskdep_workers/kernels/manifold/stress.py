"""Low-dimensional unfolding: the stress of a graph's edges, minus the objective tr(ZᵀCZ)."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class ObjectiveMatrix(NamedTuple):
    """C = FFᵀ + variance_weight × (the centering matrix), for nodes that may be several rows."""

    counts: np.ndarray
    """The number of rows at each node."""
    target_features: np.ndarray
    """F, each node's sum of the centered kernel features of y. It has no columns without y."""
    variance_weight: float

    @classmethod
    def for_variance(cls, counts: np.ndarray, weight: float = 1.0) -> ObjectiveMatrix:
        return cls(counts, np.empty((len(counts), 0)), weight)

    @property
    def is_supervised(self) -> bool:
        return bool(self.target_features.size)

    def center_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates - self.counts @ coordinates / self.counts.sum()

    def __matmul__(self, coordinates: np.ndarray) -> np.ndarray:
        centered = self.center_coordinates(coordinates)
        target_term = self.target_features @ (self.target_features.T @ coordinates)
        return target_term + self.variance_weight * self.counts[:, None] * centered


class CompactClassObjective(NamedTuple):
    """The supervised objective minus the within-class scatter, on the first `n_axes` axes.

    The other axes maximize only variance; they absorb the edge lengths as each class contracts.
    """

    supervised: ObjectiveMatrix
    scatter_penalty: ObjectiveMatrix
    """The weighted between-class scatter minus the total, which is minus the within-class one."""
    n_axes: int

    def __matmul__(self, coordinates: np.ndarray) -> np.ndarray:
        counts, _, variance_weight = self.supervised
        variance = ObjectiveMatrix.for_variance(counts, variance_weight)
        leading, trailing = np.split(coordinates, [self.n_axes], axis=1)
        leading_term = self.supervised @ leading + self.scatter_penalty @ leading
        return np.hstack([leading_term, variance @ trailing])


class StressLoss(NamedTuple):
    """The loss Σ (|z_i - z_j| - length)² / 2 - tr(ZᵀCZ) / 2, with the sum over the edges (i, j)."""

    incidence: csr_array
    lengths: np.ndarray
    objective: ObjectiveMatrix | CompactClassObjective

    def evaluate_coordinates(self, flat_coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its flattened gradient."""
        coordinates = flat_coordinates.reshape(self.incidence.shape[1], -1)
        edges, objective_gradient = self.incidence @ coordinates, self.objective @ coordinates
        lengths = np.sqrt(compute_squared_norms(edges))
        residuals = lengths - self.lengths
        edges *= (residuals / np.maximum(lengths, 1e-300))[:, None]
        loss = (residuals @ residuals - np.vdot(coordinates, objective_gradient)) / 2
        return float(loss), (self.incidence.T @ edges - objective_gradient).ravel()

    def evaluate_coefficients(
        self, basis: np.ndarray, flat_coefficients: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the loss at Z = basis @ coefficients, and its gradient in the coefficients."""
        coordinates = basis @ flat_coefficients.reshape(basis.shape[1], -1)
        loss, gradient = self.evaluate_coordinates(coordinates)
        return loss, (basis.T @ gradient.reshape(len(basis), -1)).ravel()


def apply_laplacian_preconditioner(
    basis: np.ndarray, degrees: np.ndarray, flat_vectors: np.ndarray
) -> np.ndarray:
    """Approximate L⁻¹ by its inverse within a `basis` B with BᵀLB = I, plus the Jacobi term."""
    vectors = flat_vectors.reshape(len(basis), -1)
    return (basis @ (basis.T @ vectors) + vectors / degrees[:, None]).ravel()
