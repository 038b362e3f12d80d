"""One block's part of a Dirichlet-process sweep: draws labels and evaluates a split or merge.

Labels are never stored. They are a function of the drawn mixture and of a uniform random number
seeded by the sample index, so every task, and the driver on a subsample, computes the same ones.
The rows are augmented with an intercept: [1, x, y].
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gaussian_mixture import (
    GaussianMixture,
    compute_cluster_products,
    draw_labels,
)
from daskdep_workers.kernels.seeding import draw_row_uniforms


class SplitMergeProposal(NamedTuple):
    """A split of the cluster of two anchor samples, or a merge of theirs (Jain and Neal 2004)."""

    anchor_indices: np.ndarray
    """The sample indices of the anchors. Each anchor is fixed in its own subcluster."""
    clusters: np.ndarray
    """The labels of the anchors."""
    subcluster_mixture: GaussianMixture
    """Allocates the other samples of `clusters` to the two subclusters."""

    @property
    def is_split(self) -> bool:
        return bool(self.clusters[0] == self.clusters[1])


class AssignmentSummary(NamedTuple):
    """Sums over samples, which merge by addition."""

    products: np.ndarray
    """The cross products of the rows of each cluster."""
    log_likelihood: float
    label_log_probability: float
    """The log probability of the drawn labels."""
    subcluster_products: np.ndarray
    """The cross products of the two subclusters of the proposal."""
    subcluster_log_probability: float
    """The log probability that the proposal allocates the samples to those subclusters."""


class ClusterAssignment(NamedTuple):
    """The parameters that determine the label of every sample in one pass."""

    mixture: GaussianMixture
    seed: int
    proposal: SplitMergeProposal | None = None

    def compute_labels(self, augmented: np.ndarray, indices: np.ndarray) -> np.ndarray:
        responsibilities, _ = self.mixture.compute_responsibilities(augmented)
        return self._draw_labels(responsibilities, indices, "labels")

    def summarize_rows(self, augmented: np.ndarray, indices: np.ndarray) -> AssignmentSummary:
        """Label the rows with the sample indices `indices`, and sum over each cluster."""
        responsibilities, log_densities = self.mixture.compute_responsibilities(augmented)
        labels = self._draw_labels(responsibilities, indices, "labels")
        return AssignmentSummary(
            compute_cluster_products(augmented, labels, len(responsibilities)),
            log_densities.sum(),
            _sum_log_probabilities(responsibilities, labels),
            *self._summarize_subclusters(augmented, indices, labels),
        )

    def _summarize_subclusters(
        self, augmented: np.ndarray, indices: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, float]:
        if self.proposal is None:
            return np.zeros(0), 0.0
        anchor_indices, (first, second), subcluster_mixture = self.proposal
        members = np.flatnonzero((labels == first) | (labels == second))
        augmented, indices = augmented.take(members, axis=0), indices[members]
        responsibilities, _ = subcluster_mixture.compute_responsibilities(augmented)
        for subcluster, anchor_index in enumerate(anchor_indices):
            responsibilities[:, indices == anchor_index] = np.eye(2)[:, [subcluster]]
        if self.proposal.is_split:
            sublabels = self._draw_labels(responsibilities, indices, "sides")
        else:
            sublabels = (labels[members] == second).astype(np.int64)
        products = compute_cluster_products(augmented, sublabels, 2)
        return products, _sum_log_probabilities(responsibilities, sublabels)

    def _draw_labels(
        self, responsibilities: np.ndarray, indices: np.ndarray, purpose: str
    ) -> np.ndarray:
        return draw_labels(responsibilities, draw_row_uniforms(indices, self.seed, purpose))


def _sum_log_probabilities(responsibilities: np.ndarray, labels: np.ndarray) -> float:
    return np.log(responsibilities[labels, np.arange(len(labels))]).sum()
