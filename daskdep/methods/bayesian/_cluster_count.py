"""Infers the number of clusters: restarts on a subsample, then one Dirichlet-process chain."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import scipy.linalg

from daskdep.methods.bayesian._assignment import AssignmentPass
from daskdep.methods.bayesian._dirichlet_process import DirichletProcessSampler, MixtureState
from daskdep.methods.bayesian._posterior import compute_diagnostics
from daskdep.methods.bayesian._statistics import JointStatistics
from daskdep.methods.bayesian._subspace import ClusterSubspace, find_non_gaussian_subspace
from daskdep.stats.linear import compute_signs, compute_whitening
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_iterations, run_parallel_iterations

MIN_CLUSTER_FRACTION = 0.005
SWEEPS_PER_PROPOSAL = 5
"""The interval between split-merge proposals after warmup."""
MAX_LOG_LIKELIHOOD_R_HAT = 1.1
MAX_SAMPLING_ROUNDS = 3

_get_log_evidence = attrgetter("state.log_evidence")


class JointWhitening(NamedTuple):
    """Linear maps of rows that are augmented with an intercept."""

    from_features: np.ndarray
    """From [1, x, y] to coordinates in which both views together have identity covariance."""
    to_axes: np.ndarray
    """From those coordinates to the principal axes of each view."""
    view_projections: tuple[np.ndarray, np.ndarray]
    """The columns of `to_axes` for x and for y."""


class ClusterCountPosterior(NamedTuple):
    counts: np.ndarray
    """The cluster count in each draw."""
    log_likelihoods: np.ndarray
    best_state: MixtureState
    """The draw with the highest evidence among those with the most probable count."""
    max_nonempty_count: int
    """The largest number of clusters in any draw, including those below the minimum size."""
    converged: bool


class _MixtureChain(NamedTuple):
    state: MixtureState
    rng: np.random.Generator
    history: list[tuple[int, int, float]]
    """The cluster count, the number of nonempty clusters and the log-likelihood of each draw."""
    best_states: dict[str, MixtureState]
    """The state with the highest evidence for each cluster count."""


def compute_joint_whitening(statistics: JointStatistics) -> JointWhitening:
    n_paired, y_start = statistics.n_paired, 1 + statistics.ranks[0]
    dual_basis = scipy.linalg.block_diag(*(axes.dual_basis for axes in statistics.axes))
    covariance_with_axes = dual_basis @ statistics.paired_products[1:, 1:] / n_paired
    basis = compute_whitening(covariance_with_axes @ dual_basis.T, n_paired).basis
    basis = basis * compute_signs(basis)
    to_axes = scipy.linalg.block_diag(1, basis.T @ covariance_with_axes)
    view_projections = to_axes[:, 1:y_start], to_axes[:, y_start:]
    return JointWhitening(scipy.linalg.block_diag(1, basis), to_axes, view_projections)


def compute_min_cluster_size(n_samples: int, ranks: tuple[int, int]) -> float:
    """Return the size from which a cluster is counted.

    A Dirichlet process has a few smaller clusters at any `n_samples`.
    """
    return max(MIN_CLUSTER_FRACTION * n_samples, sum(ranks) + 2)


def _count_clusters(state: MixtureState, min_size: float) -> int:
    return max(int((state.products[:, 0, 0] >= min_size).sum()), 1)


def search_initial_state(
    sampler: DirichletProcessSampler, min_size: float, *, n_restarts: int, n_sweeps: int, seed: int
) -> tuple[ClusterSubspace, MixtureState]:
    """Return the subspace in which to count clusters and an initial state, from the subsample.

    The full space is used unless a subspace gives both more clusters and higher evidence.
    """
    run_restarts = partial(_run_restarts, n_restarts=n_restarts, n_sweeps=n_sweeps, seed=seed)
    state, log_bayes_factor = run_restarts(sampler)
    if subspace := find_non_gaussian_subspace(sampler, make_generator(seed, "subspace")):
        subspace_state, subspace_log_factor = run_restarts(subspace.sampler)
        if (
            _count_clusters(subspace_state, min_size) > _count_clusters(state, min_size)
            and subspace_log_factor - subspace.description_length > log_bayes_factor
        ):
            return subspace, subspace_state
    return ClusterSubspace(sampler, np.eye(sampler.augmented.shape[1]), 0), state


def _run_restarts(
    sampler: DirichletProcessSampler, *, n_restarts: int, n_sweeps: int, seed: int
) -> tuple[MixtureState, float]:
    """Return the final state of the best run, and its log Bayes factor against one cluster."""
    initial_state = sampler.make_single_cluster_state()
    chains = [
        _MixtureChain(initial_state, make_generator(seed, "search", index), [], {})
        for index in range(n_restarts)
    ]
    step = partial(_run_warmup_sweep, sampler, None)
    runs = run_parallel_iterations(
        step, chains, name="search", max_iter=n_sweeps, objective=_get_log_evidence
    )
    log_evidences = [float(np.mean(run.trace[-(n_sweeps // 10 + 1) :])) for run in runs]
    best_chain = runs[np.argmax(log_evidences)].state
    return best_chain.state, sampler.compute_log_bayes_factor(max(log_evidences))


def _run_warmup_sweep(
    sampler: DirichletProcessSampler, run_pass: AssignmentPass | None, chain: _MixtureChain
) -> _MixtureChain:
    state = sampler.run_sweep(chain.state, chain.rng, run_pass, favor_merges=True)
    return chain._replace(state=state)


def sample_cluster_count(
    sampler: DirichletProcessSampler,
    run_pass: AssignmentPass,
    initial_state: MixtureState,
    *,
    min_size: float,
    n_warmup: int,
    n_draws: int,
    seed: int,
) -> ClusterCountPosterior:
    """Warm up on all samples, then run rounds of `n_draws` until split R-hat is acceptable."""
    warm_up = partial(_run_warmup_sweep, sampler, run_pass)
    record_draw = partial(_record_draw, sampler, run_pass, min_size)
    chain = _MixtureChain(initial_state, make_generator(seed, "census"), [], {})
    chain = run_iterations(warm_up, chain, name="warm_up", max_iter=n_warmup).state
    for _ in range(MAX_SAMPLING_ROUNDS):
        chain = _MixtureChain(chain.state, chain.rng, [], {})
        chain = run_iterations(record_draw, chain, name="count_clusters", max_iter=n_draws).state
        counts, nonempty_counts, log_likelihoods = map(np.array, zip(*chain.history, strict=True))
        r_hat = compute_diagnostics(log_likelihoods[None, :, None]).r_hat[0]
        if converged := bool(r_hat <= MAX_LOG_LIKELIHOOD_R_HAT):
            break
    best_state = chain.best_states[str(np.bincount(counts).argmax())]
    return ClusterCountPosterior(
        counts, log_likelihoods, best_state, nonempty_counts.max(), converged
    )


def _record_draw(
    sampler: DirichletProcessSampler,
    run_pass: AssignmentPass,
    min_size: float,
    chain: _MixtureChain,
) -> _MixtureChain:
    is_proposal_due = len(chain.history) % SWEEPS_PER_PROPOSAL == 0
    state = sampler.run_sweep(chain.state, chain.rng, run_pass, propose_split_merge=is_proposal_due)
    count = _count_clusters(state, min_size)
    best = max(state, chain.best_states.get(str(count), state), key=attrgetter("log_evidence"))
    history = [*chain.history, (count, len(state.products), state.log_likelihood)]
    return _MixtureChain(state, chain.rng, history, chain.best_states | {str(count): best})
