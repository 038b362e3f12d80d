"""Matches sets whose score matrix fits in a task, by annealing from several initializations."""

from functools import partial

import numpy as np

from daskdep.methods.manifold._confidence import MatchResult
from daskdep_workers.kernels.manifold.annealing import anneal_match, refine_match
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem
from daskdep_workers.kernels.manifold.moment_alignment import align_third_moments
from daskdep_workers.kernels.ranking import find_first_maximum
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import map_tasks

MAX_DENSE_PAIRS = 1024**2
HIGH_TEMPERATURE = 1.0
"""Relative to the critical temperature, at which the initialization has little effect."""
LOW_TEMPERATURE = 0.25
MIN_NEAR_OPTIMAL_FRACTION = 0.98
"""A restart counts toward the agreement if its alignment is at least this fraction of the best."""


def match_dense_sets(problem: MatchingProblem, n_restarts: int, seed: int) -> MatchResult:
    matches = run_restarts(problem, n_restarts, seed)
    alignments = np.array([problem.compute_alignment(match) for match in matches])
    match = matches[find_first_maximum(alignments)]
    near_optimal = np.array(matches)[alignments >= MIN_NEAR_OPTIMAL_FRACTION * alignments.max()]
    null_problem = MatchingProblem(problem.x, problem.y, forbidden=match)
    null_match = _anneal_and_refine(
        null_problem, problem.compute_moments(match)[0], LOW_TEMPERATURE
    )
    return MatchResult(
        match, null_match, converged=True, agreement=(near_optimal == match).mean(axis=0)
    )


def run_restarts(problem: MatchingProblem, n_restarts: int, seed: int) -> list[np.ndarray]:
    return map_tasks(partial(_run_restart, problem, seed), range(n_restarts), name="anneal")


def _run_restart(problem: MatchingProblem, seed: int, index: int) -> np.ndarray:
    return _anneal_and_refine(problem, *_initialize_restart(problem, seed, index))


def _initialize_restart(
    problem: MatchingProblem, seed: int, index: int
) -> tuple[np.ndarray, float]:
    """Return an initial cross scatter and its relative temperature.

    The restarts begin, in order, from the anchors if there are any; from the third moments; from
    the nearly uniform assignment; and from the third moments with their leading signs flipped.
    """
    if n_anchors := len(problem.anchors):
        if index == 0:
            cross_scatter = problem.x[problem.anchors[:, 0]].T @ problem.y[problem.anchors[:, 1]]
            return cross_scatter * len(problem.x) / n_anchors, LOW_TEMPERATURE
        index -= 1
    rng = make_generator(seed, "anneal", index)
    cross_scatter = align_third_moments(problem, rng)
    if index == 1:
        return 0.01 * cross_scatter, HIGH_TEMPERATURE
    if index:
        # Enumerate the seven flips of three signs, and then draw six signs at random.
        signs = 1 - 2 * ((index - 1) >> np.arange(3) & 1) if index <= 8 else rng.choice([-1, 1], 6)
        cross_scatter[len(signs) :] = 0
        cross_scatter[: len(signs)] *= signs[: len(cross_scatter), None]
    return cross_scatter, LOW_TEMPERATURE


def _anneal_and_refine(
    problem: MatchingProblem, cross_scatter: np.ndarray, relative_temperature: float
) -> np.ndarray:
    return refine_match(problem, anneal_match(problem, cross_scatter, relative_temperature))
