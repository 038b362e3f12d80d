"""The hard and smoothed contingency tables of the Voronoi partitions of two views."""

from collections.abc import Sequence

import numpy as np

from daskdep_workers.kernels.contingency import count_pairs
from daskdep_workers.kernels.memberships import (
    compute_center_gradient,
    compute_soft_memberships,
    find_nearest_centers,
    iter_row_batches,
    sum_by_label,
)

type ArrayPair = Sequence[np.ndarray]
"""One array for each of the two views."""


def compute_hard_table(prototypes: ArrayPair, views: ArrayPair) -> np.ndarray:
    """Count the rows for each pair of nearest prototypes."""
    x_labels, y_labels = map(find_nearest_centers, views, prototypes)
    return count_pairs(x_labels, y_labels, (len(prototypes[0]), len(prototypes[1])))


def compute_table_and_sums(
    prototypes: ArrayPair, views: ArrayPair
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the hard table and, for each view, the sum of the rows of each cluster."""
    labels = list(map(find_nearest_centers, views, prototypes))
    shape = len(prototypes[0]), len(prototypes[1])
    return count_pairs(labels[0], labels[1], shape), list(map(sum_by_label, views, labels, shape))


def compute_soft_table(
    prototypes: ArrayPair, bandwidths: Sequence[float], views: ArrayPair
) -> np.ndarray:
    """Sum the outer products of the two views' soft memberships over the rows."""
    table = np.zeros((len(prototypes[0]), len(prototypes[1])))
    for rows in iter_row_batches(len(views[0]), sum(table.shape)):
        batches = [view[rows] for view in views]
        x_memberships, y_memberships = map(
            compute_soft_memberships, batches, prototypes, bandwidths
        )
        table += x_memberships @ y_memberships.T
    return table


def compute_prototype_gradients(
    prototypes: ArrayPair, bandwidths: Sequence[float], table_gradient: np.ndarray, views: ArrayPair
) -> list[np.ndarray]:
    """Backpropagate a gradient with respect to the soft table to each view's prototypes."""
    gradients = [np.zeros(view_prototypes.shape) for view_prototypes in prototypes]
    for rows in iter_row_batches(len(views[0]), 2 * sum(table_gradient.shape)):
        batches = [view[rows] for view in views]
        memberships = list(map(compute_soft_memberships, batches, prototypes, bandwidths))
        upstream = table_gradient @ memberships[1], table_gradient.T @ memberships[0]
        for index, gradient in enumerate(upstream):
            # The softmax Jacobian, applied in place, gives the gradient in the logits.
            gradient -= np.einsum("kn,kn->n", memberships[index], gradient)
            gradient *= memberships[index]
            gradients[index] += (
                compute_center_gradient(batches[index], prototypes[index], gradient)
                / bandwidths[index] ** 2
            )
    return gradients
