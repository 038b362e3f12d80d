"""Initialization and selection of the number of clusters for the dependency-seeking mixture.

The evidence lower bound (ELBO) also increases when clusters model view-specific structure. Every
initialization is therefore derived from the canonical variates, and the ELBO ranks only fits that
capture comparable dependence between the views.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.clustering._mixture_estimation import (
    EmState,
    has_converged,
    run_m_step,
    take_em_step,
)
from daskdep.methods.clustering._preparation import Subsample, sum_over_batches
from daskdep.stats.permutation_threshold import SharedComponentTest
from daskdep.stats.subsample_design import format_cluster_limit_note
from daskdep_workers.kernels.clustering.initialization import (
    CanonicalVariates,
    compute_canonical_variates,
    compute_rbf_features,
    split_into_subclusters,
)
from daskdep_workers.kernels.clustering.view_mixture import (
    MixtureStatistics,
    ViewStatistics,
    make_indicators,
)
from daskdep_workers.kernels.contingency import count_pairs
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_parallel_iterations

MAX_EXTRA_CLUSTERS = 3
"""A search stops this many clusters beyond the best number so far."""
SEARCH_MAX_ITER = 40
SEARCH_TOL = 3e-4
ELBO_TIE_TOL = 1e-6
RBF_RIDGE = 0.01


class MixtureCandidate(NamedTuple):
    """A fit to the subsample."""

    state: EmState
    dependence: float
    """The mutual information between the views under the fit, summed over the rows."""
    labels: np.ndarray
    pruned_labels: np.ndarray
    """The labels without the cluster whose removal decreases the likelihood least."""


def compute_initial_variates(
    subsample: Subsample, rng: np.random.Generator, *, is_nonlinear: bool
) -> CanonicalVariates:
    """Return the canonical variates of the whitened views, if `is_nonlinear` with RBF features."""
    if not is_nonlinear:
        return compute_canonical_variates(subsample.whitened_views)
    views = [
        np.hstack([whitened, compute_rbf_features(features, rng)])
        for whitened, features in zip(
            subsample.whitened_views, subsample.preprocessed_views, strict=True
        )
    ]
    return compute_canonical_variates(views, RBF_RIDGE)


@dataclass
class MixtureSearch:
    """Fits mixtures to the subsample, and keeps the best candidate for each number of clusters."""

    subsample: Subsample
    seed: int
    conditional_test: SharedComponentTest | None = None
    """Bounds an automatic number of clusters, if the samples are not independent."""
    shares_covariance: bool = True
    n_subclusters: list[int] | None = None
    candidates: dict[int, MixtureCandidate] = field(default_factory=dict)

    def select_cluster_count(
        self, n_clusters: int | None, max_clusters: int, n_restarts: int
    ) -> int:
        """Add clusters by splitting, remove them by pruning, and restart at the selected number."""
        limit = n_clusters + 2 if n_clusters else max_clusters
        limit = min(limit, len(self.subsample), *(self.n_subclusters or []))
        count = 1
        self._fit_candidates(count, [np.zeros(len(self.subsample), np.int64)])
        while count < limit and (
            n_clusters or count < self._find_best_count() + MAX_EXTRA_CLUSTERS
        ):
            count += 1
            restarts = [] if n_clusters else self._draw_initial_labels(count, range(2))
            self._fit_candidates(count, [self._split_cluster(count - 1), *restarts])
        while count > max(n_clusters or self._find_best_count() - 1, 1):
            count -= 1
            self._fit_candidates(count, [self.candidates[count + 1].pruned_labels])
        count = n_clusters or self._find_best_count()
        self._fit_candidates(count, self._draw_initial_labels(count, range(2, 2 + n_restarts)))
        return n_clusters or self._find_best_count()

    def report_cluster_limit(self) -> list[str]:
        """Return a note if `conditional_test` reduced the automatic number of clusters."""
        count = self._find_best_count()
        is_limited = count < self._find_best_count_up_to(max(self.candidates))
        return [format_cluster_limit_note(count)] if is_limited else []

    def initialize_statistics(self, labels: np.ndarray, n_clusters: int) -> MixtureStatistics:
        """Summarize `labels`. Subclusters start nested in clusters, to preserve the dependence."""
        subsample, shares_covariance = self.subsample, self.shares_covariance
        if self.n_subclusters is None:
            return MixtureStatistics.from_labels(
                subsample.augmented_views, labels, n_clusters, shares_covariance
            )
        rng, views = make_generator(self.seed, "subclusters", n_clusters), []
        for features, augmented, count in zip(
            subsample.preprocessed_views, subsample.augmented_views, self.n_subclusters, strict=True
        ):
            subclusters = split_into_subclusters(features, labels, count, rng)
            joint_counts = count_pairs(labels, subclusters, (n_clusters, count)).astype(np.float64)
            views.append(
                ViewStatistics.from_responsibilities(
                    augmented, make_indicators(subclusters, count), shares_covariance, joint_counts
                )
            )
        sizes = np.bincount(labels, minlength=n_clusters).astype(np.float64)
        return MixtureStatistics(0.0, sizes, tuple(views))

    @cached_property
    def _variates(self) -> list[CanonicalVariates]:
        rng = make_generator(self.seed, "cells")
        return [
            compute_initial_variates(self.subsample, rng, is_nonlinear=is_nonlinear)
            for is_nonlinear in (False, True)
        ]

    @cached_property
    def _dependence_penalty(self) -> float:
        """An upper bound on the dependence that one more cluster gains by overfitting."""
        dimensions = np.array([whitened.shape[1] for whitened in self.subsample.whitened_views])
        covariance_term = 0 if self.shares_covariance else dimensions @ (dimensions + 1) / 4
        return dimensions.sum() + covariance_term + np.log(len(self.subsample))

    def _find_best_count(self) -> int:
        test = self.conditional_test
        return self._find_best_count_up_to(test.shared_count + 1 if test else max(self.candidates))

    def _find_best_count_up_to(self, max_count: int) -> int:
        """Return the number of clusters with the highest ELBO among those that add dependence."""
        best_count = 1
        for count, candidate in sorted(self.candidates.items()):
            if count > max_count:
                break
            best = self.candidates[best_count]
            penalty = (count - best_count) * self._dependence_penalty
            adds_dependence = candidate.dependence > best.dependence + penalty
            if adds_dependence and candidate.state.objective > best.state.objective:
                best_count = count
        return best_count

    def _draw_initial_labels(self, n_clusters: int, restarts: range) -> list[np.ndarray]:
        """Run k-means on the linear and the nonlinear canonical variates in turn."""
        return [
            self._variates[restart % 2].assign_labels(
                n_clusters, make_generator(self.seed, "start", n_clusters, restart)
            )
            for restart in restarts
        ]

    def _split_cluster(self, n_clusters: int) -> np.ndarray:
        """Bisect the cluster with the most residual dependence, on its first canonical variate."""
        labels = self.candidates[n_clusters].labels.copy()
        clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        variates = [
            compute_canonical_variates(
                [whitened[rows] for whitened in self.subsample.whitened_views]
            )
            for rows in clusters
        ]
        index = int(np.argmax([fit.bias_corrected_information or -np.inf for fit in variates]))
        halves = variates[index].assign_labels(2, make_generator(self.seed, "split", n_clusters))
        labels[clusters[index][halves == 1]] = n_clusters
        return labels

    def _fit_candidates(self, n_clusters: int, initial_labels: list[np.ndarray]) -> None:
        runs = run_parallel_iterations(
            partial(take_em_step, self.subsample.augmented_blocks, "variational"),
            [EmState(self.initialize_statistics(labels, n_clusters)) for labels in initial_labels],
            name="search",
            max_iter=SEARCH_MAX_ITER,
            until=partial(has_converged, SEARCH_TOL),
        )
        for run in runs:
            candidate, best = self._evaluate_state(run.state), self.candidates.get(n_clusters)
            if best is None or self._is_better(candidate, best):
                self.candidates[n_clusters] = candidate

    def _is_better(self, candidate: MixtureCandidate, best: MixtureCandidate) -> bool:
        if abs(candidate.dependence - best.dependence) > self._dependence_penalty:
            return candidate.dependence > best.dependence
        return candidate.state.objective > best.state.objective + ELBO_TIE_TOL

    def _evaluate_state(self, state: EmState) -> MixtureCandidate:
        mixture, _ = run_m_step(state.statistics)
        responsibilities = mixture.compute_responsibilities(self.subsample.augmented_views)
        dependence = sum_over_batches(self.subsample.augmented_blocks, mixture.compute_dependence)
        labels = responsibilities.argmax(axis=0)
        pruned_labels = _prune_cluster(responsibilities)
        return MixtureCandidate(state, dependence, labels, pruned_labels)


def _prune_cluster(responsibilities: np.ndarray) -> np.ndarray:
    """Return the labels without the cluster whose removal decreases the likelihood least."""
    if len(responsibilities) > 1:
        # Removing a cluster multiplies a row's density by (1 - responsibility) / (1 - weight).
        log_ratios = np.log(np.maximum(1 - responsibilities, 1e-12))
        log_ratios -= np.log(np.maximum(1 - responsibilities.mean(axis=1, keepdims=True), 1e-12))
        responsibilities = np.delete(responsibilities, log_ratios.sum(axis=1).argmax(), axis=0)
    return responsibilities.argmax(axis=0)
