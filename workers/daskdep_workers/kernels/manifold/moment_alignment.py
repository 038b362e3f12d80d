"""Estimates the cross scatter M of `matching_problem` without any matched pairs.

If x and y have the same distribution, they have the same principal components, up to signs and
rotations among components of similar variance. Third moments resolve both.
"""

import numpy as np

from daskdep_workers.kernels.expansion import iter_row_slices
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem

MAX_MOMENT_FEATURES = 24
SIGN_RESTARTS = 64
SIGN_SWEEPS = 6
PROCRUSTES_STEPS = 20


def align_third_moments(problem: MatchingProblem, rng: np.random.Generator) -> np.ndarray:
    """Return M for the rotation that best aligns the third-moment tensors of x and y."""
    rank = min(problem.x.shape[1], problem.y.shape[1], MAX_MOMENT_FEATURES)
    x, y = problem.x[:, :rank], problem.y[:, :rank]
    x_moments, y_moments = _compute_third_moments(x), _compute_third_moments(y)
    rotation = np.diag(_optimize_signs(x_moments * y_moments, rng))
    for _ in range(PROCRUSTES_STEPS):
        rotated = rotation @ y_moments @ rotation.T
        gradient = x_moments.reshape(rank, -1) @ rotated.reshape(rank, -1).T
        left, _, right = np.linalg.svd(gradient + 1e-9 * rotation)
        rotation = left @ right
    cross_scatter = np.zeros((problem.x.shape[1], problem.y.shape[1]))
    norms = np.outer(np.sqrt(compute_squared_norms(x.T)), np.sqrt(compute_squared_norms(y.T)))
    cross_scatter[:rank, :rank] = rotation * norms * np.sqrt(len(x) / len(y))
    return cross_scatter


def _compute_third_moments(points: np.ndarray) -> np.ndarray:
    sums = np.zeros((points.shape[1],) * 3)
    for rows in iter_row_slices(len(points)):
        batch = points[rows].astype(np.float64)
        sums += [(batch.T * column) @ batch for column in batch.T]
    return sums / len(points) / compute_squared_norms(points).mean() ** 1.5


def _optimize_signs(tensor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Maximize Σ tensor[a, b, c] s_a s_b s_c by coordinate ascent from random signs s."""
    signs, indices = rng.choice([-1.0, 1.0], (SIGN_RESTARTS, len(tensor))), np.arange(len(tensor))
    # A term with a repeated index is linear in the remaining sign.
    linear = 3 * np.einsum("abb->a", tensor) - 2 * tensor[indices, indices, indices]
    cubic = tensor.copy()
    cubic[indices, indices] = cubic[indices, :, indices] = cubic[:, indices, indices] = 0
    for index in np.tile(indices, SIGN_SWEEPS):
        derivatives = linear[index] + 3 * ((signs @ cubic[index]) * signs).sum(axis=1)
        signs[:, index] = np.where(derivatives < 0, -1, 1)
    return signs[np.einsum("abc,ta,tb,tc->t", tensor, signs, signs, signs).argmax()]
