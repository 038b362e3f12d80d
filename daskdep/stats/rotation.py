"""Orthogonal rotation of loadings to a simple structure."""

import numpy as np

MAX_VARIMAX_ITERATIONS = 100
VARIMAX_TOLERANCE = 1e-4


def compute_varimax_rotation(loadings: np.ndarray) -> np.ndarray:
    """Return the orthogonal R that maximizes the variance of the squares of `loadings @ R`."""
    rotation, objective = np.eye(loadings.shape[1]), 0.0
    for _ in range(MAX_VARIMAX_ITERATIONS):
        rotated = loadings @ rotation
        squares = rotated**2
        left, values, right = np.linalg.svd(loadings.T @ (rotated * (squares - squares.mean(0))))
        rotation, previous, objective = left @ right, objective, values.sum()
        if objective <= previous * (1 + VARIMAX_TOLERANCE):
            break
    return rotation
