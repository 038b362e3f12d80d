"""Literal implementations of the formulas that the clustering methods are compared with."""

import numpy as np
from scipy.spatial.distance import pdist, squareform
from scipy.special import rel_entr


def compute_centered_gaussian_kernel(x, bandwidth=None):
    """Return HKH. The default bandwidth is the median distance."""
    distances = pdist(x)
    bandwidth = bandwidth or np.median(distances[distances > 0])
    centering = np.eye(len(x)) - 1 / len(x)
    return centering @ np.exp(-(squareform(distances) ** 2) / (2 * bandwidth**2)) @ centering


def compute_objective(kernel, labels, label_kernel):
    """Return tr(K PAPᵀ) for the unit-norm cluster indicators P and the label kernel A."""
    indicators = np.eye(len(label_kernel))[np.asarray(labels)]
    indicators /= np.sqrt(indicators.sum(axis=0))
    return np.trace(kernel @ indicators @ np.asarray(label_kernel) @ indicators.T)


def compute_information(table):
    """Return the mutual information between the rows and the columns of a table of counts."""
    joint = table / table.sum()
    return rel_entr(joint, np.outer(joint.sum(axis=1), joint.sum(axis=0))).sum()
