"""The HSIC between kernel features and cluster labels, under a structure among the clusters.

The objective is defined on groups: the clusters themselves, followed by any unions of clusters.
With s_g the sum of a group's centered features and n_g its size, let u_g = s_g / √n_g. The
objective is Σ A_gh u_g·u_h, which is tr(HKH PAPᵀ) for the unit-norm group indicators P.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.memberships import sum_by_label


class ClusterSums(NamedTuple):
    """Each cluster's sum of features, and its size. Summaries of disjoint rows add."""

    sums: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_labels(cls, features: np.ndarray, labels: np.ndarray, n_clusters: int) -> ClusterSums:
        sizes = np.bincount(labels, minlength=n_clusters)
        return cls(sum_by_label(features, labels, n_clusters), sizes)

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.sizes[:, None]


class LabelStructure(NamedTuple):
    """The groups of clusters, and the similarity between groups."""

    membership: np.ndarray
    """Groups by clusters: 1 where the cluster is in the group."""
    similarity: np.ndarray
    """The matrix A, groups by groups. It is diagonal if there are unions."""

    @classmethod
    def from_label_kernel(cls, label_kernel: np.ndarray) -> LabelStructure:
        return cls(np.eye(len(label_kernel)), label_kernel)

    @classmethod
    def make_flat(cls, n_clusters: int) -> LabelStructure:
        """Return the structure of kernel k-means."""
        return cls.from_label_kernel(np.eye(n_clusters))

    @property
    def n_clusters(self) -> int:
        return self.membership.shape[1]

    @property
    def is_nested(self) -> bool:
        return len(self.membership) > self.n_clusters

    def compute_label_kernel(self, sizes: np.ndarray) -> np.ndarray:
        """Return the A between single clusters that gives the same objective at these `sizes`."""
        loadings = self.membership * np.sqrt(sizes / (self.membership @ sizes)[:, None])
        return loadings.T @ self.similarity @ loadings

    def compute_objective(self, clusters: ClusterSums) -> float:
        """Return the objective, or -inf if a cluster is empty."""
        if not clusters.sizes.all():
            return -np.inf
        u, _ = self._normalize_group_sums(clusters)
        return float(np.vdot(u, self.similarity @ u))

    def linearize_objective(self, clusters: ClusterSums) -> tuple[np.ndarray, np.ndarray]:
        """Return W and b such that adding a row φ to each cluster gains approximately φW + b."""
        u, sizes = self._normalize_group_sums(clusters)
        weighted = self.similarity @ u
        offsets = -np.einsum("gd,gd->g", u, weighted) / sizes
        return (2 * weighted.T / np.sqrt(sizes)) @ self.membership, offsets @ self.membership

    def compute_move_gains(
        self, features: np.ndarray, norms: np.ndarray, labels: np.ndarray, clusters: ClusterSums
    ) -> np.ndarray:
        """Return the exact gain from moving a single row to another cluster, rows by clusters.

        When the row φ joins or leaves a group, u changes by αφ + βu. `norms` holds each |φ|².
        """
        u, sizes = self._normalize_group_sums(clusters)
        row_groups, diagonal = self.membership.T[labels], self.similarity.diagonal()
        products, gram = features @ u.T, u @ u.T
        new_sqrt_sizes = np.sqrt([sizes + 1, np.maximum(sizes - 1, 1)])  # Joining, then leaving.
        alphas, betas = [[1], [-1]] / new_sqrt_sizes, np.sqrt(sizes) / new_sqrt_sizes - 1
        is_member = row_groups > 0
        alpha, beta = (np.where(is_member, leave, join) for join, leave in (alphas, betas))
        off_diagonal = self.similarity - np.diag(diagonal)
        weighted = products @ self.similarity if off_diagonal.any() else products * diagonal
        changes = 2 * (alpha * weighted + beta * (self.similarity * gram).sum(axis=1))
        changes += diagonal * (alpha * (alpha * norms[:, None] + 2 * beta * products))
        changes += beta**2 * (diagonal * gram.diagonal())
        removal_gains = (changes * row_groups).sum(axis=1, keepdims=True)
        gains = np.where(is_member, -changes, changes) @ self.membership + removal_gains
        if off_diagonal.any():
            # The inner product of the changes of the source and the destination cluster.
            source_products = np.take_along_axis(products, labels[:, None], 1)
            source_alpha, source_beta = alphas[1, labels, None], betas[1, labels, None]
            with_row = source_alpha * norms[:, None] + source_beta * source_products
            with_destination = source_alpha * products + source_beta * gram[labels]
            gains += 2 * off_diagonal[labels] * (alpha * with_row + beta * with_destination)
        gains[clusters.sizes[labels] == 1] = 0
        return gains

    def _normalize_group_sums(self, clusters: ClusterSums) -> tuple[np.ndarray, np.ndarray]:
        """Return u_g and n_g."""
        sizes = self.membership @ clusters.sizes
        return self.membership @ clusters.sums / np.sqrt(sizes)[:, None], sizes
