"""HSIC computed directly from its formulas."""

import numpy as np
from scipy.spatial.distance import cdist

from tests.kernel_reference import center_gram, compute_gram


def standardize_columns(values):
    values = np.asarray(values, float).reshape(len(values), -1)
    return (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)


def compute_median_gram(values):
    """Return the Gaussian kernel matrix of the standardized values, with the median bandwidth."""
    values = standardize_columns(values)
    distances = cdist(values, values)
    return compute_gram("gaussian", values, bandwidth=np.median(distances[distances > 0]))


def compute_biased_hsic(x_gram, y_gram):
    return np.trace(center_gram(x_gram) @ y_gram) / len(x_gram) ** 2


def compute_unbiased_hsic(x_gram, y_gram):
    """Return Song's estimator."""
    n = len(x_gram)
    k, m = (matrix - np.diag(matrix.diagonal()) for matrix in (x_gram, y_gram))
    terms = np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)
    return terms / (n * (n - 3))


def compute_joint_hsic(grams):
    grams = np.array(grams)
    return (
        grams.prod(axis=0).mean()
        + grams.mean(axis=(1, 2)).prod()
        - 2 * grams.mean(axis=2).prod(axis=0).mean()
    )
