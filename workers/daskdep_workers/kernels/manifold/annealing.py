"""Dense matching by deterministic annealing of a soft assignment, then exact assignments.

See `matching_problem` for the notation.
"""

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem

MAX_DENSE_PRODUCT_ROWS = 512
"""Larger sets multiply by their kernel matrix through `MAX_ANNEALING_FEATURES` features."""
MAX_ANNEALING_FEATURES = 128
COOLING_FACTOR = 0.92
MAX_ANNEALING_STEPS = 100
MAX_REFINEMENT_STEPS = 100
MAX_MEAN_PEAK_PROBABILITY = 0.8
"""Annealing stops when the mean of the rows' largest probabilities exceeds this."""
SINKHORN_STEPS = 10
DIAGONAL_WEIGHT = 0.5
MIN_LOGIT = -30.0


class _OffDiagonalKernel:
    """A kernel matrix without its diagonal, through which each pair would reinforce itself."""

    def __init__(self, features: np.ndarray) -> None:
        self.is_dense = len(features) <= MAX_DENSE_PRODUCT_ROWS
        feature_count = None if self.is_dense else MAX_ANNEALING_FEATURES
        self.features = features[:, :feature_count].astype(np.float32)
        self.diagonal = compute_squared_norms(self.features)
        self.matrix = self.features @ self.features.T
        np.fill_diagonal(self.matrix, 0)

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        if self.is_dense:
            return self.matrix @ other
        product = self.features @ (self.features.T @ other)
        product -= self.diagonal[:, None] * other
        return product


def anneal_match(
    problem: MatchingProblem, cross_scatter: np.ndarray, relative_temperature: float
) -> np.ndarray:
    """Track the entropy-regularized optimum from M = `cross_scatter` while cooling; then round it.

    The initial temperature is `relative_temperature` times the critical temperature, below which
    the uniform assignment is unstable.
    """
    x, y = problem.x, problem.y
    x_kernel, y_kernel = _OffDiagonalKernel(x), _OffDiagonalKernel(y)
    diagonal_scores = np.outer(DIAGONAL_WEIGHT * x_kernel.diagonal, y_kernel.diagonal)
    squared_y_kernel = y_kernel.matrix**2 if problem.is_rectangular else None
    scores = (x @ cross_scatter @ y.T).astype(np.float32)
    top_eigenvalues = float(compute_squared_norms(x.T).max() * compute_squared_norms(y.T).max())
    temperature = relative_temperature * top_eigenvalues / len(y)
    potentials = np.zeros(len(y), np.float32)
    for _ in range(MAX_ANNEALING_STEPS):
        probabilities, potentials = _run_sinkhorn(problem, scores, potentials, temperature)
        scores = x_kernel @ (y_kernel @ probabilities.T).T
        if squared_y_kernel is None:
            scores += diagonal_scores
        else:
            column_sums = probabilities.sum(axis=0)
            penalties = squared_y_kernel @ column_sums
            weight = np.vdot(probabilities, scores) / (2 * penalties @ column_sums or 1)
            scores -= penalties * weight
        if probabilities.max(axis=1).mean() > MAX_MEAN_PEAK_PROBABILITY:
            break
        temperature *= COOLING_FACTOR
    return _solve_assignment(problem, scores if problem.is_rectangular else scores + potentials)


def _run_sinkhorn(
    problem: MatchingProblem, scores: np.ndarray, potentials: np.ndarray, temperature: float
) -> tuple[np.ndarray, np.ndarray]:
    """Scale exp(scores / T) so that rows sum to 1 and columns to at most 1.

    `potentials` are the columns' dual variables, which warm-start the scaling and are updated.
    """
    matrix = problem.mask_forbidden_pairs(scores + potentials)
    matrix[:, problem.anchors[:, 1]] = -np.inf
    matrix[problem.anchors[:, 0]] = -np.inf
    matrix[tuple(problem.anchors.T)] = 0
    matrix -= matrix.max(axis=1, keepdims=True)
    matrix *= 1 / temperature
    np.exp(np.maximum(matrix, MIN_LOGIT, out=matrix), out=matrix)
    max_scale = np.exp(np.minimum(-potentials / temperature, 15)) if problem.is_rectangular else 1e6
    column_scales = np.ones_like(potentials)
    for _ in range(SINKHORN_STEPS):
        column_scales = np.minimum(1 / (1 / (matrix @ column_scales) @ matrix), max_scale)
    matrix *= column_scales
    matrix *= 1 / matrix.sum(axis=1, keepdims=True)
    return matrix, potentials + temperature * np.log(column_scales)


def refine_match(problem: MatchingProblem, match: np.ndarray) -> np.ndarray:
    """Repeatedly maximize the linearized alignment, while the alignment increases."""
    alignment = problem.compute_alignment(match)
    for _ in range(MAX_REFINEMENT_STEPS):
        cross_scatter, penalties = problem.linearize_alignment(match)
        candidate = _solve_assignment(problem, problem.x @ cross_scatter @ problem.y.T - penalties)
        candidate_alignment = problem.compute_alignment(candidate)
        if not candidate_alignment > alignment * (1 + 1e-14):
            break
        match, alignment = candidate, candidate_alignment
    return match


def _solve_assignment(problem: MatchingProblem, scores: np.ndarray) -> np.ndarray:
    """Return the feasible match with the largest sum of `scores`."""
    from scipy.optimize import linear_sum_assignment

    (x_indices, y_indices), match = problem.find_free_indices(), problem.make_anchor_match()
    scores = problem.mask_forbidden_pairs(scores)[np.ix_(x_indices, y_indices)]
    match[x_indices] = y_indices[linear_sum_assignment(scores, maximize=True)[1]]
    return match
