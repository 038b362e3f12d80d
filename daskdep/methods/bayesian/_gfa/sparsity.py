"""Fits Gaussian loadings first, and then switches to the spike-and-slab prior.

A sparse prior from the start fixes chance zeros before the factors are sorted into views, and ends
in a local optimum. A Gaussian prior finds the views of each factor, but not the rotation among
factors with the same views, for which varimax gives a second candidate.
"""

from functools import partial

import numpy as np

from daskdep.methods.bayesian._gfa.inference import BoundOptimizer, FitState, transform_factors
from daskdep.methods.bayesian._gfa.loadings import ViewPosterior
from daskdep.stats.rotation import compute_varimax_rotation
from daskdep_workers.kernels.bayesian.gfa_factors import Statistics
from daskdep_workers.patterns import run_iterations

MAX_GAUSSIAN_ITERATIONS = 10
GAUSSIAN_TOLERANCE_FACTOR = 20
"""Relative to `tol`."""
INITIAL_SLAB_PROBABILITY = 0.7
CANDIDATE_SWEEPS = 2


def fit_gaussian_loadings(optimizer: BoundOptimizer, state: FitState) -> FitState:
    return run_iterations(
        partial(_take_step, optimizer),
        state,
        name="gaussian_prior",
        max_iter=MAX_GAUSSIAN_ITERATIONS,
        until=lambda state: state.is_converged,
    ).state


def _take_step(optimizer: BoundOptimizer, state: FitState) -> FitState:
    updated = optimizer.run_pass(optimizer.update_loadings(state))
    min_gain = GAUSSIAN_TOLERANCE_FACTOR * optimizer.min_gain
    return updated._replace(is_converged=bool(updated.bound - state.bound < min_gain))


def enable_sparsity(optimizer: BoundOptimizer, state: FitState) -> FitState:
    """Return the better of the current and the varimax rotation under the sparse prior."""
    probabilities = np.full(state.factor_count, INITIAL_SLAB_PROBABILITY)
    views = [
        view._replace(prior=view.prior._replace(probability=probabilities)) for view in state.views
    ]
    rotation = _rotate_within_patterns(state)
    candidates = [
        (views, state.statistics),
        transform_factors(state._replace(views=views), rotation),
    ]
    return max(
        (_refit_loadings(optimizer, *item) for item in candidates), key=lambda fit: fit.bound
    )


def _refit_loadings(
    optimizer: BoundOptimizer, views: list[ViewPosterior], statistics: Statistics
) -> FitState:
    for _ in range(CANDIDATE_SWEEPS):
        state, _ = optimizer.sweep_views(views, statistics)
        views = state.views
    return state


def _rotate_within_patterns(state: FitState) -> np.ndarray:
    parameters = [view.parameters for view in state.views]
    loadings = np.hstack([item.mean * np.sqrt(item.noise_precision) for item in parameters])
    activity, rotation = np.array([view.is_active for view in state.views]).T, np.eye(len(loadings))
    for pattern in np.unique(activity, axis=0):
        factors = np.flatnonzero((activity == pattern).all(axis=1))
        rotation[np.ix_(factors, factors)] = compute_varimax_rotation(loadings[factors].T).T
    return rotation
