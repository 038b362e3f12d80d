"""Matches large sets: registration, greedy assignment, then exact assignments within groups."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from daskdep.methods.manifold._confidence import MatchResult
from daskdep.methods.manifold._dense_matching import run_restarts
from daskdep.stats.neighbors import find_approximate_neighbors, stream_tasks
from daskdep_workers.kernels.expansion import iter_row_slices
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.manifold.block_matching import (
    compute_shared_projections,
    match_by_bisection,
    match_within_group,
    partition_into_groups,
)
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem, invert_match
from daskdep_workers.kernels.manifold.moment_alignment import align_third_moments
from daskdep_workers.kernels.ranking import find_first_maximum
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import IterationResult, run_iterations

SUBPROBLEM_SIZE = 384
MAX_REGISTRATION_ROWS = 2048
REGISTRATION_STEPS = 4
GREEDY_ROUNDS = 3
MAX_PARTITION_AXES = 16
"""The sets are partitioned into groups along at most this many leading shared axes."""
MAX_ITER_NO_IMPROVEMENT = 3


class _SweepState(NamedTuple):
    match: np.ndarray
    alignment: float
    n_sweeps: int = 0
    n_iter_no_improvement: int = 0


def match_large_sets(
    problem: MatchingProblem,
    n_restarts: int,
    max_iter: int,
    tol: float,
    seed: int,
    subproblem_size: int = SUBPROBLEM_SIZE,
) -> MatchResult:
    """The annealing restarts run on subproblems with about `subproblem_size` rows."""
    start = _find_initial_match(problem, n_restarts, seed, subproblem_size)
    state = _SweepState(start, problem.compute_alignment(start))
    result = _run_sweeps(problem, state, max_iter, tol, seed)
    match = result.state.match

    null_problem = MatchingProblem(problem.x, problem.y, forbidden=match)
    cross_scatter, rng = problem.compute_moments(match)[0], make_generator(seed, "decoy")
    state = _SweepState(_match_greedily(null_problem, cross_scatter, GREEDY_ROUNDS, rng), -np.inf)
    null_match = _run_sweeps(null_problem, state, result.n_iter, tol, seed).state.match
    return MatchResult(match, null_match, result.converged)


def _select_best_match(problem: MatchingProblem, matches: list[np.ndarray]) -> np.ndarray:
    alignments = np.array([problem.compute_alignment(match) for match in matches])
    return matches[find_first_maximum(alignments)]


def _find_initial_match(
    problem: MatchingProblem, n_restarts: int, seed: int, subproblem_size: int
) -> np.ndarray:
    """Try one match for sets of the same shape, and one for sets that are merely dependent."""
    rng = make_generator(seed, "starts")
    from_random_rows, from_extreme_rows = (
        _solve_subproblem(subproblem, n_restarts, seed)
        for subproblem in _iter_subproblems(problem, subproblem_size, rng)
    )
    estimates = align_third_moments(problem, rng), from_random_rows, from_extreme_rows
    registrations = [_register_sets(problem, estimate, rng) for estimate in estimates]
    candidates = [
        _match_greedily(problem, min(registrations, key=itemgetter(1))[0], GREEDY_ROUNDS, rng),
        _match_greedily(problem, from_random_rows, 0, rng),
    ]
    return _select_best_match(problem, candidates)


def _solve_subproblem(problem: MatchingProblem, n_restarts: int, seed: int) -> np.ndarray:
    """Return the cross scatter of the best restart."""
    match = _select_best_match(problem, run_restarts(problem, n_restarts, seed))
    return problem.compute_moments(match)[0]


def _iter_subproblems(
    problem: MatchingProblem, size: int, rng: np.random.Generator
) -> Iterator[MatchingProblem]:
    """Yield a subproblem of random rows and one of the largest-norm rows, with some anchors.

    Random rows represent a set's distribution, but few of their true matches are sampled. The
    largest-norm rows of one set are mostly the true matches of those of the other.
    """
    sets, free_indices = (problem.x, problem.y), problem.find_free_indices()
    anchors = rng.permutation(problem.anchors)[: size // 2]
    x_count = min(size, len(free_indices[0]))
    random_indices = [rng.choice(indices, x_count, replace=False) for indices in free_indices]
    counts = x_count, min(x_count * len(problem.y) // len(problem.x), 2 * size)
    extreme_indices = [
        indices[np.argsort(-compute_squared_norms(points)[indices], kind="stable")[:count]]
        for points, indices, count in zip(sets, free_indices, counts, strict=True)
    ]
    for selections in (random_indices, extreme_indices):
        x, y = (
            points[np.concatenate([anchored, selected])].astype(np.float64)
            for points, anchored, selected in zip(sets, anchors.T, selections, strict=True)
        )
        yield MatchingProblem(x - x.mean(axis=0), y - y.mean(axis=0), np.indices(anchors.shape)[0])


def _register_sets(
    problem: MatchingProblem, cross_scatter: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Refine `cross_scatter` by iterative closest points; also return the mean squared distance."""
    for _ in range(REGISTRATION_STEPS):
        x_axes, y_axes = compute_shared_projections(problem, cross_scatter)
        x_indices = rng.permutation(len(problem.x))[:MAX_REGISTRATION_ROWS]
        x, y = problem.x[x_indices] @ x_axes, problem.y @ y_axes
        nearest = find_approximate_neighbors(y, x, 1, rng)[:, 0]
        anchors = problem.anchors[:MAX_REGISTRATION_ROWS]
        pairs = np.vstack([np.column_stack([x_indices, nearest]), anchors])
        cross_scatter = problem.x[pairs[:, 0]].T @ problem.y[pairs[:, 1]].astype(np.float64)
    return cross_scatter, float(compute_squared_norms(x - y[nearest]).mean())


def _match_greedily(
    problem: MatchingProblem, cross_scatter: np.ndarray, n_rounds: int, rng: np.random.Generator
) -> np.ndarray:
    """In each round, every unmatched row proposes its nearest free row of y, and the closest wins.

    The rows that remain after `n_rounds` are matched by recursive bisection.
    """
    x_axes, y_axes = compute_shared_projections(problem, cross_scatter)
    (x_indices, y_indices), match = problem.find_free_indices(), problem.make_anchor_match()
    for _ in range(n_rounds):
        if not len(x_indices):
            break
        x = _project_rows(problem.x, x_indices, x_axes)
        y = _project_rows(problem.y, y_indices, y_axes)
        neighbors = find_approximate_neighbors(y, x, 1 if problem.forbidden is None else 2, rng)
        proposals = neighbors[:, 0]
        if problem.forbidden is not None:
            is_forbidden = y_indices[proposals] == problem.forbidden[x_indices]
            proposals = np.where(is_forbidden, neighbors[:, 1], proposals)
        accepted = _find_closest_proposers(x, y, proposals)
        match[x_indices[accepted]] = y_indices[proposals[accepted]]
        x_indices = np.delete(x_indices, accepted)
        y_indices = np.delete(y_indices, proposals[accepted])
    x = _project_rows(problem.x, x_indices, x_axes[:, :MAX_PARTITION_AXES])
    y = _project_rows(problem.y, y_indices, y_axes[:, :MAX_PARTITION_AXES])
    match[x_indices] = y_indices[match_by_bisection(x, y)]
    return match


def _find_closest_proposers(x: np.ndarray, y: np.ndarray, proposals: np.ndarray) -> np.ndarray:
    distances = np.concatenate(
        [compute_squared_norms(x[rows] - y[proposals[rows]]) for rows in iter_row_slices(len(x))]
    )
    order = np.argsort(distances, kind="stable")
    return order[np.unique(proposals[order], return_index=True)[1]]


def _project_rows(points: np.ndarray, indices: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return `points[indices] @ axes` without copying all of `points[indices]`."""
    projected = np.empty((len(indices), axes.shape[1]), axes.dtype)
    for rows in iter_row_slices(len(indices)):
        projected[rows] = points[indices[rows]] @ axes
    return projected


def _run_sweeps(
    problem: MatchingProblem, start: _SweepState, max_iter: int, tol: float, seed: int
) -> IterationResult[_SweepState]:
    return run_iterations(
        partial(_sweep_groups, problem, tol, seed),
        start,
        name="assignments" if problem.forbidden is None else "null_match",
        max_iter=max_iter,
        objective=attrgetter("alignment"),
        until=lambda state: state.n_iter_no_improvement >= MAX_ITER_NO_IMPROVEMENT,
    )


def _sweep_groups(
    problem: MatchingProblem, tol: float, seed: int, state: _SweepState
) -> _SweepState:
    """Maximize the linearized alignment within each group of nearby pairs."""
    cross_scatter, penalties = problem.linearize_alignment(state.match)
    y_groups = _group_pairs(problem, cross_scatter, state, seed)
    inverse_match = invert_match(state.match, len(problem.y))
    x_groups = [inverse_match[group][inverse_match[group] >= 0] for group in y_groups]
    forbidden = np.full(len(problem.x), -1) if problem.forbidden is None else problem.forbidden
    arguments = (
        (problem.x[x_group], problem.y[y_group], penalties[y_group], y_group, forbidden[x_group])
        for x_group, y_group in zip(x_groups, y_groups, strict=True)
    )
    match = state.match.copy()
    assignments = stream_tasks(partial(match_within_group, cross_scatter), arguments, "groups")
    for x_group, assignment in zip(x_groups, assignments, strict=True):
        match[x_group] = assignment
    alignment = problem.compute_alignment(match)
    stall_count = 0 if alignment > state.alignment * (1 + tol) else state.n_iter_no_improvement + 1
    if not alignment >= state.alignment:
        match, alignment = state.match, state.alignment
    return _SweepState(match, alignment, state.n_sweeps + 1, stall_count)


def _group_pairs(
    problem: MatchingProblem, cross_scatter: np.ndarray, state: _SweepState, seed: int
) -> list[np.ndarray]:
    """Group the free rows of y by proximity: in y for even sweeps, and in x for odd ones."""
    x_axes, y_axes = compute_shared_projections(problem, cross_scatter)
    coordinates, free = problem.y @ y_axes[:, :MAX_PARTITION_AXES], problem.find_free_indices()[1]
    if state.n_sweeps % 2:
        coordinates[state.match] = problem.x @ x_axes[:, :MAX_PARTITION_AXES]
    rng = make_generator(seed, "sweep", state.n_sweeps)
    return [free[group] for group in partition_into_groups(coordinates[free], rng)]
