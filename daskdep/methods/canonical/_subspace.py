"""A subspace of each view, with the covariances of all features with its coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskdep.methods.canonical._eigenproblem import WhiteningOptions, whiten_covariates
from daskdep.methods.canonical._folds import MomentFolds
from daskdep.methods.canonical._scores import ScoreCovariances
from daskdep_workers.kernels.canonical.weighted import ProjectionSums
from daskdep_workers.kernels.moments import Moments

MIN_ORTHOGONAL_NORM = 1e-7
"""A unit vector extends the subspace if its orthogonal part is longer than this."""


@dataclass(frozen=True)
class Subspace:
    """Lists run over the views, followed by the covariates if there are any.

    The preprocessed data has mean 0, so sums of products serve as scatter matrices.
    """

    bases: list[np.ndarray]
    """Orthonormal in the space of the weighted features."""
    products: list[list[np.ndarray]]
    """`products[i][j]` sums the products of the features of view i with the coordinates of j."""
    feature_weights: list[np.ndarray]
    """One column per view, and none for the covariates."""
    total_weight: float = 0
    row_count: int = 0

    @classmethod
    def create_empty(
        cls, feature_counts: Sequence[int], feature_weights: Sequence[np.ndarray | None]
    ) -> Subspace:
        bases = [np.empty((count, 0)) for count in feature_counts]
        columns = [np.ones((1, 1)) if item is None else item[:, None] for item in feature_weights]
        return cls(bases, [[basis] * len(bases) for basis in bases], columns)

    @property
    def view_count(self) -> int:
        return len(self.feature_weights)

    def to_weights(self, directions: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Convert directions to weights on the preprocessed features."""
        weights = map(np.multiply, directions, self.feature_weights)
        return [*weights, *directions[self.view_count :]]

    def orthonormalize_directions(self, directions: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return an orthonormal basis of the part of `directions` outside the subspace."""
        bases = map(_orthonormalize_against, self.bases, directions[: self.view_count])
        return [*bases, *directions[self.view_count :]]

    def add_directions(self, directions: Sequence[np.ndarray], sums: ProjectionSums) -> Subspace:
        """Extend the bases, given the `sums` of the new directions over the same rows."""
        bases = [np.hstack(pair) for pair in zip(self.bases, directions, strict=True)]
        products = [
            [np.hstack(pair) for pair in zip(old, _split_columns(new, directions), strict=True)]
            for old, new in zip(self.products, sums.products, strict=True)
        ]
        return Subspace(bases, products, self.feature_weights, sums.total_weight, sums.row_count)

    def add_rows(self, sums: ProjectionSums) -> Subspace:
        """Add the `sums` of further rows over the same directions."""
        products = [
            list(map(np.add, old, _split_columns(new, self.bases)))
            for old, new in zip(self.products, sums.products, strict=True)
        ]
        return replace(
            self,
            products=products,
            total_weight=self.total_weight + sums.total_weight,
            row_count=self.row_count + sums.row_count,
        )

    def to_folds(self, pc_counts: Sequence[int | None] | None = None) -> MomentFolds:
        """Return the moments of the coordinates as a single fold."""
        rows = zip(self.to_weights(self.bases), self.products, strict=True)
        scatter = np.block([[weights.T @ block for block in row] for weights, row in rows])
        origin = np.zeros(len(scatter))
        moments = Moments(self.total_weight, origin, origin, (scatter + scatter.T) / 2)  # type: ignore[arg-type]
        dimensions = [basis.shape[1] for basis in self.bases[: self.view_count]]
        options = [WhiteningOptions(n_pcs=count) for count in pc_counts or [None] * self.view_count]
        return MomentFolds([moments], np.array([self.row_count]), dimensions, options)

    def multiply_covariance(self, view: int, other: int, vectors: np.ndarray) -> np.ndarray:
        """Return the covariance of the weighted features of `view` with scores of `other`."""
        return self.feature_weights[view] * self._multiply_unweighted(view, other, vectors)

    def compute_captured_variance(self, view: int) -> float:
        """Return the variance of `view` that lies inside the subspace."""
        scatter = np.vdot(self.to_weights(self.bases)[view], self.products[view][view])
        return float(scatter / (self.total_weight - 1))

    def find_krylov_directions(self, view: int, min_norm: float) -> np.ndarray:
        """Return where the covariance maps the subspace outside itself by more than `min_norm`."""
        basis = self.bases[view]
        images = self.multiply_covariance(view, view, np.eye(basis.shape[1]))
        images -= basis @ (basis.T @ images)
        squared_norms, vectors = np.linalg.eigh(images.T @ images)
        return images @ vectors[:, squared_norms > min_norm**2][:, ::-1]

    def compute_residuals(
        self, view: int, eigenvectors: Sequence[np.ndarray], eigenvalues: np.ndarray, ridge: float
    ) -> np.ndarray:
        """Return one view's part of A w - λ B w."""
        terms = [
            self.multiply_covariance(view, other, part) for other, part in enumerate(eigenvectors)
        ]
        within = terms.pop(view) + ridge * (self.bases[view] @ eigenvectors[view])
        return sum(terms, -eigenvalues * within)

    def compute_score_covariances(
        self, weights: Sequence[np.ndarray], variances: Sequence[np.ndarray]
    ) -> list[ScoreCovariances]:
        """Convert `weights` on the coordinates, given the `variances` of all features."""
        covariances = []
        for view, variance in enumerate(variances):
            terms = [
                self._multiply_unweighted(view, other, part) for other, part in enumerate(weights)
            ]
            within, slopes = terms.pop(view), self._compute_covariate_slopes(view)
            explained = (slopes * self.products[view][-1]).sum(axis=1) if slopes.size else 0
            covariances.append(
                ScoreCovariances(
                    self.feature_weights[view] * (self.bases[view] @ weights[view]),
                    slopes,
                    variance - explained / (self.total_weight - 1),
                    within,
                    between=sum(terms[1:], terms[0]),
                )
            )
        return covariances

    def _multiply_unweighted(self, view: int, other: int, vectors: np.ndarray) -> np.ndarray:
        products = self.products[view][other] @ vectors
        if (slopes := self._compute_covariate_slopes(view)).size:
            products -= slopes @ (self.products[-1][other] @ vectors)
        return products / (self.total_weight - 1)

    def _compute_covariate_slopes(self, view: int) -> np.ndarray:
        if len(self.bases) == self.view_count:
            return self.bases[view][:, :0]
        basis = whiten_covariates(self.products[-1][-1])
        return self.products[view][-1] @ basis @ basis.T


def _split_columns(matrix: np.ndarray, bases: Sequence[np.ndarray]) -> list[np.ndarray]:
    return np.hsplit(matrix, np.cumsum([basis.shape[1] for basis in bases])[:-1])


def _orthonormalize_against(basis: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Project twice, because one projection loses orthogonality if little lies outside `basis`."""
    directions = directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)
    for min_norm in MIN_ORTHOGONAL_NORM, 0.5:
        directions = directions - basis @ (basis.T @ directions)
        if not directions.size:
            break
        vectors, norms, _ = np.linalg.svd(directions, full_matrices=False)
        directions = vectors[:, norms > min_norm]
    return directions
