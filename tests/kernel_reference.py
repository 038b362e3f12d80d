"""Kernel matrices, computed directly from their definitions."""

import numpy as np
from scipy.spatial.distance import cdist


def compute_gram(name, a, b=None, bandwidth=1.0, degree=2):
    """Return the kernel matrix between the rows of `a` and of `b`, which defaults to `a`."""
    b = a if b is None else b
    distances, norm = cdist(a, b), np.linalg.norm
    return {
        "gaussian": lambda: np.exp(-(distances**2) / (2 * bandwidth**2)),
        "laplace": lambda: np.exp(-distances / bandwidth),
        "linear": lambda: a @ b.T,
        "polynomial": lambda: (1 + a @ b.T / bandwidth**2) ** degree,
        "distance": lambda: (norm(a, axis=1)[:, None] + norm(b, axis=1) - distances) / 2,
        "delta": lambda: (distances == 0) * 1.0,
    }[name]()


def center_gram(matrix):
    centering = np.eye(len(matrix)) - 1 / len(matrix)
    return centering @ matrix @ centering
