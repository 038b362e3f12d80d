"""The Gaussian mixture with pairwise constraints, and the search over its initializations."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import scipy.linalg

from daskdep.methods.clustering._bimodality import are_clusters_separated
from daskdep.methods.clustering._constraints import PairConstraints
from daskdep.methods.clustering._mixture_estimation import (
    CovarianceType,
    EmState,
    has_converged,
    run_m_step,
)
from daskdep.methods.clustering._mixture_search import (
    ELBO_TIE_TOL,
    MAX_EXTRA_CLUSTERS,
    SEARCH_MAX_ITER,
    SEARCH_TOL,
)
from daskdep.methods.clustering._preparation import (
    MAX_AUTO_CLUSTERS,
    AugmentedBlocks,
    PreparedViews,
    Subsample,
    sum_over_batches,
    whiten_rows,
)
from daskdep_workers.kernels.clustering.initialization import fit_kmeans_labels
from daskdep_workers.kernels.clustering.view_mixture import MixtureStatistics, ViewMixture
from daskdep_workers.kernels.contingency import count_pairs
from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import add_summaries, run_parallel_iterations


class ConstrainedState(NamedTuple):
    em_state: EmState
    node_labels: np.ndarray
    """The labels of the nodes of the constraint graph; empty before the first step."""

    @property
    def n_clusters(self) -> int:
        return len(self.em_state.statistics.counts)

    @property
    def shares_covariance(self) -> bool:
        return self.em_state.statistics.views[0].shares_covariance

    def compute_mixture(self) -> ViewMixture:
        return run_m_step(self.em_state.statistics)[0]


def has_state_converged(tol: float, state: ConstrainedState) -> bool:
    return has_converged(tol, state.em_state)


@dataclass(frozen=True)
class ConstrainedMixture:
    """A variational mixture in which the labels of the constrained samples are parameters."""

    unconstrained_blocks: AugmentedBlocks
    constrained_rows: np.ndarray
    constraints: PairConstraints

    @classmethod
    def from_subsample(
        cls, prepared: PreparedViews, constraints: PairConstraints
    ) -> ConstrainedMixture:
        """Model all constrained samples, and the unconstrained samples of the subsample."""
        subsample, indices = prepared.subsample, constraints.sample_indices
        points = subsample.augmented_views[0][:0]
        if len(indices):
            (points,) = whiten_rows(prepared.bases, prepared.data.load_rows(indices))
        unconstrained = subsample.take(~np.isin(subsample.rows.indices, indices))
        return cls(unconstrained.augmented_blocks, points, constraints)

    def take_step(self, state: ConstrainedState) -> ConstrainedState:
        """Run an M step, label the constrained samples jointly, and run an E step on the others."""
        mixture, kl_divergence = run_m_step(state.em_state.statistics)
        graph, nodes = self.constraints.graph, self.constraints.nodes
        log_joint = mixture.compute_log_joint([self.constrained_rows])
        costs = -sum_by_label(log_joint.T, nodes, graph.n_nodes)
        previous = state.node_labels if len(state.node_labels) else None
        labels = graph.assign_labels(np.ascontiguousarray(costs), previous)
        constrained = MixtureStatistics.from_labels(
            [self.constrained_rows], labels[nodes], state.n_clusters, state.shares_covariance
        )
        cost = costs[np.arange(len(labels)), labels].sum() + graph.compute_penalties(labels).sum()
        log_likelihood = mixture.views[0].compute_common_term(constrained.views[0].products) - cost
        statistics = add_summaries(
            sum_over_batches(self.unconstrained_blocks, mixture.run_e_step),
            constrained._replace(log_likelihood=log_likelihood),
        )
        return ConstrainedState(state.em_state.advance_to(statistics, kl_divergence), labels)

    def count_predicted_violations(self, state: ConstrainedState) -> float:
        """Count the pairs that unconstrained predictions violate; inf if `state` is infeasible."""
        if self.constraints.has_hard_violations(state.node_labels):
            return np.inf
        labels = state.compute_mixture().predict_labels([self.constrained_rows])
        return sum(int(mask.sum()) for mask in self.constraints.find_violations(labels))


class _Candidate(NamedTuple):
    state: ConstrainedState
    violation_count: float


@dataclass
class ConstrainedSearch:
    """Selects the highest ELBO among the fits whose predictions violate the fewest constraints.

    The ELBO alone is insufficient: strong clusters that contradict the constraints may have a
    higher one, even with the penalties.
    """

    subsample: Subsample
    model: ConstrainedMixture
    covariance: CovarianceType | Literal["auto"]
    seed: int
    _candidates: list[_Candidate] = field(default_factory=list)

    def select_fit(self, n_clusters: int | None, n_restarts: int) -> ConstrainedState:
        """Return the best fit. An automatic `n_clusters` requires separated clusters."""
        projection = self._project_on_constraint_directions()
        max_clusters = min(MAX_AUTO_CLUSTERS, len(self.subsample))
        for count in [n_clusters] if n_clusters else range(2, max_clusters + 1):
            starts = [self._draw_labels(projection, count, index) for index in range(n_restarts)]
            latest = self._fit_candidates(starts, count, self.covariance != "per_cluster")
            if self.covariance == "auto" and self._has_unequal_covariances(_rank_states(latest)[0]):
                self._fit_candidates(starts, count, shares_covariance=False)
            ranked = _rank_states(self._candidates)
            is_feasible = any(candidate.violation_count < np.inf for candidate in self._candidates)
            if is_feasible and count >= ranked[0].n_clusters + MAX_EXTRA_CLUSTERS:
                break
        if n_clusters:
            return ranked[0]
        return next(filter(self._has_separated_clusters, ranked), ranked[0])

    def _project_on_constraint_directions(self) -> np.ndarray:
        """Project the subsample to maximize cannot-link distances relative to must-link ones."""
        constraints, whitened = self.model.constraints, self.model.constrained_rows[:, 1:]
        identity, prior_count = np.eye(whitened.shape[1]), whitened.shape[1] / 2
        covariances = []
        for pairs in constraints.cannot_link, constraints.must_link:
            differences = (whitened[pairs[:, 0]] - whitened[pairs[:, 1]]) / np.sqrt(2)
            # Shrink toward the identity, which is the expectation for random pairs.
            scatter = differences.T @ differences + prior_count * identity
            covariances.append(scatter / (len(pairs) + prior_count))
        variance_ratios, directions = scipy.linalg.eigh(*covariances)
        scales = np.sqrt(np.maximum(variance_ratios - 1, 0.01))
        return self.subsample.whitened_views[0] @ (directions * scales)[:, ::-1]

    def _draw_labels(self, projection: np.ndarray, n_clusters: int, restart: int) -> np.ndarray:
        """Run k-means on the projection for even restarts, and on the features for odd ones."""
        leading = projection[:, : max(n_clusters - 1, 1) + restart]
        points = self.subsample.preprocessed_views[0] if restart % 2 else leading
        rng = make_generator(self.seed, "start", n_clusters, restart)
        return fit_kmeans_labels(points, n_clusters, rng)

    def _initialize_state(
        self, labels: np.ndarray, n_clusters: int, shares_covariance: bool
    ) -> ConstrainedState:
        statistics = MixtureStatistics.from_labels(
            self.subsample.augmented_views, labels, n_clusters, shares_covariance
        )
        return ConstrainedState(EmState(statistics), np.empty(0, np.int64))

    def _fit_candidates(
        self, starts: list[np.ndarray], n_clusters: int, shares_covariance: bool
    ) -> list[_Candidate]:
        """Fit from each of the initial labels, and return the new candidates."""
        runs = run_parallel_iterations(
            self.model.take_step,
            [self._initialize_state(labels, n_clusters, shares_covariance) for labels in starts],
            name="search",
            max_iter=SEARCH_MAX_ITER,
            until=partial(has_state_converged, SEARCH_TOL),
        )
        candidates = [
            _Candidate(run.state, self.model.count_predicted_violations(run.state)) for run in runs
        ]
        self._candidates += candidates
        return candidates

    def _has_unequal_covariances(self, state: ConstrainedState) -> bool:
        """Return whether the same clusters have a higher ELBO with one covariance each."""
        labels = state.compute_mixture().predict_labels(self.subsample.augmented_views)
        start = self._initialize_state(labels, state.n_clusters, shares_covariance=False)
        return self.model.take_step(start).em_state.objective > state.em_state.objective

    def _has_separated_clusters(self, state: ConstrainedState) -> bool:
        """Return whether each cluster pair is bimodal or has more cannot-links than must-links."""
        constraints, mixture = self.model.constraints, state.compute_mixture()
        constrained_labels = mixture.predict_labels([self.model.constrained_rows])
        shape = state.n_clusters, state.n_clusters
        cannot_counts, must_counts = (
            count_pairs(constrained_labels[pairs[:, 0]], constrained_labels[pairs[:, 1]], shape)
            for pairs in (constraints.cannot_link, constraints.must_link)
        )
        return are_clusters_separated(
            self.subsample.whitened_views[0],
            mixture.predict_labels(self.subsample.augmented_views),
            is_exempt=cannot_counts + cannot_counts.T > must_counts + must_counts.T,
        )


def _rank_states(candidates: list[_Candidate]) -> list[ConstrainedState]:
    """Sort by ELBO the fits within two Poisson standard errors of the fewest violations.

    Fits that tie for the highest ELBO keep their order.
    """
    min_count = min(candidate.violation_count for candidate in candidates)
    max_count = min_count + 2 * np.sqrt(min_count + 1)
    states = [state for state, violation_count in candidates if violation_count <= max_count]
    elbos = np.array([state.em_state.objective for state in states])
    order = np.argsort(-np.minimum(elbos, elbos.max() - ELBO_TIE_TOL), kind="stable")
    return [states[index] for index in order]
