"""Steps for matching large sets without an n × n array; see `matching_problem` for the notation."""

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem

MAX_GROUP_ROWS = 256
MAX_PROJECTION_VALUES = 2**22
MIN_PROJECTION_RANK = 48


def choose_projection_rank(row_count: int) -> int:
    """Return the maximum number of columns of a temporary projection of a set."""
    return max(MAX_PROJECTION_VALUES // row_count, MIN_PROJECTION_RANK)


def compute_shared_projections(
    problem: MatchingProblem, cross_scatter: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return matrices that map x and y to a and b with equal variance and a_i·b_j ∝ x_i M y_j."""
    left, singular_values, right = np.linalg.svd(cross_scatter, full_matrices=False)
    rank = max(np.count_nonzero(singular_values > 1e-9 * singular_values[0]), 1)
    rank = min(rank, choose_projection_rank(len(problem.y)))
    weights = np.sqrt(singular_values[:rank]) if singular_values[0] else np.ones(1)
    return (
        _normalize_projection(left[:, :rank] * weights, problem.x, problem.x_scatter),
        _normalize_projection(right[:rank].T * weights, problem.y, problem.y_scatter),
    )


def _normalize_projection(axes: np.ndarray, points: np.ndarray, scatter: np.ndarray) -> np.ndarray:
    return (axes / np.sqrt(np.vdot(axes, scatter @ axes) / len(points))).astype(points.dtype)


def match_by_bisection(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Match approximately, by recursively halving both sets along the first principal axis of x."""
    if len(x) <= 1 or len(y) <= MAX_GROUP_ROWS:
        y = y.astype(np.float64)
        return _maximize_assignment(x @ y.T - compute_squared_norms(y) / 2)
    direction = np.linalg.svd(x[:: len(x) // 64 + 1] - x.mean(axis=0), full_matrices=False)[2][0]
    split = len(x) // 2
    x_halves = np.split(np.argsort(x @ direction), [split])
    y_halves = np.split(np.argsort(y @ direction), [split * len(y) // len(x)])
    match = np.empty(len(x), np.int64)
    for x_indices, y_indices in zip(x_halves, y_halves, strict=True):
        match[x_indices] = y_indices[match_by_bisection(x[x_indices], y[y_indices])]
    return match


def match_within_group(
    cross_scatter: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    penalties: np.ndarray,
    y_indices: np.ndarray,
    forbidden: np.ndarray,
) -> np.ndarray:
    """Assign `y_indices` to the rows of `x`, maximizing the sum of x_i M y_j - penalty_j."""
    scores = x @ cross_scatter @ y.T - penalties
    return y_indices[_maximize_assignment(scores, forbidden[:, None] == y_indices)]


def _maximize_assignment(scores: np.ndarray, is_forbidden: np.ndarray | None = None) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    if len(scores) == scores.shape[1] > 0:  # Centering keeps the optimum and speeds up the solver.
        scores -= scores.mean(axis=0)
    if is_forbidden is not None:
        scores[is_forbidden] = -np.inf
    return linear_sum_assignment(scores, maximize=True)[1]


def partition_into_groups(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the indices in each leaf of a random projection tree."""
    groups, stack = [], [np.arange(len(points))]
    while stack:
        indices = stack.pop()
        if len(indices) <= MAX_GROUP_ROWS:
            groups.append(indices)
            continue
        first, second = points[rng.choice(indices, 2, replace=False)]
        order = np.argsort(points[indices] @ (first - second), kind="stable")
        stack += np.split(indices[order], [int(len(indices) * rng.uniform(0.35, 0.65))])
    return groups
