"""The sequential information bottleneck: hard clusters of rows, and optionally of columns."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskdep_workers.kernels.clustering.bottleneck import (
    anneal_labels,
    compute_cluster_table,
    encode_one_hot,
    score_clusters,
    sweep_rows,
)
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import (
    IterationResult,
    map_tasks,
    run_iterations,
    run_parallel_iterations,
)

RESTART_TOL = 0.02
"""Restarts are compared once a sweep changes at most this fraction of the labels."""
WARMUP_SWEEPS = 5
"""The first row sweeps ignore the column clusters, which are random and would hide structure."""
BISECTION_SWEEPS = 4
MERGE_SPLIT_SWEEPS = 3
MAX_REJECTIONS = 3


class SweepState(NamedTuple):
    row_labels: np.ndarray
    column_labels: np.ndarray | None
    rng: np.random.Generator
    sweep_count: int = 0
    changed_fraction: float = 1.0
    """The fraction of the labels that the latest sweep changed."""
    rejection_count: int = 0
    """The number of consecutive rejected merge-split moves."""


@dataclass(frozen=True)
class SequentialBottleneck:
    """The search on an in-memory count matrix without all-zero rows."""

    counts: csr_array
    n_clusters: int
    n_column_clusters: int | None
    prior: float

    def fit(self, n_restarts: int, max_iter: int, seed: int) -> IterationResult[SweepState]:
        """Run the restarts, improve the best by merge-split moves, and sweep to convergence."""
        starts = map_tasks(partial(self._initialize_state, seed), range(n_restarts), name="starts")
        restarts = run_parallel_iterations(
            self._sweep,
            starts,
            name="restarts",
            max_iter=max_iter,
            until=partial(_has_converged, RESTART_TOL),
        )
        best = max((run.state for run in restarts), key=self._compute_objective)
        if self.n_clusters > 2:
            best = run_iterations(
                self._try_merge_split,
                best,
                name="merge_split",
                max_iter=min(max_iter, 2 * self.n_clusters),
                until=lambda state: state.rejection_count == MAX_REJECTIONS,
            ).state
        return run_iterations(
            self._sweep, best, name="sweeps", max_iter=max_iter, until=partial(_has_converged, 0)
        )

    def _initialize_state(self, seed: int, restart: int) -> SweepState:
        """Anneal, which suits sparse rows. Every fourth start is random, as annealing can fail."""
        rng, n_clusters = make_generator(seed, "start", restart), self.n_clusters
        row_count, column_count = self.counts.shape
        row_labels = rng.permutation(row_count) % n_clusters
        if restart % 4 < 3:
            table = compute_cluster_table(self.counts, row_labels, n_clusters)
            row_labels = anneal_labels(self.counts, table)
            row_labels[rng.choice(row_count, n_clusters, replace=False)] = range(n_clusters)
        if not self.n_column_clusters:
            return SweepState(row_labels, None, rng)
        return SweepState(row_labels, rng.permutation(column_count) % self.n_column_clusters, rng)

    def _sweep(self, state: SweepState) -> SweepState:
        """Sweep over the rows, and then over the columns."""
        row_labels, column_labels, rng = state.row_labels, state.column_labels, state.rng
        is_warmup = column_labels is not None and state.sweep_count < WARMUP_SWEEPS
        counts = self.counts if is_warmup else self._aggregate_columns(column_labels)
        order = rng.permutation(len(row_labels))
        row_labels = sweep_rows(counts, row_labels, self.n_clusters, self.prior, order)
        changed_fraction = 1.0 if is_warmup else float(np.mean(row_labels != state.row_labels))
        if column_labels is not None and self.n_column_clusters:
            table = compute_cluster_table(self.counts, row_labels, self.n_clusters)
            column_labels = sweep_columns(
                table, column_labels, self.n_column_clusters, self.prior, rng
            )
            is_changed = column_labels != state.column_labels
            changed_fraction = max(changed_fraction, float(is_changed.mean()))
        return state._replace(
            row_labels=row_labels,
            column_labels=column_labels,
            sweep_count=state.sweep_count + 1,
            changed_fraction=changed_fraction,
        )

    def _compute_objective(self, state: SweepState) -> float:
        """Return the criterion, up to a constant."""
        counts = self._aggregate_columns(state.column_labels)
        table = compute_cluster_table(counts, state.row_labels, self.n_clusters)
        pooled_score = score_clusters(table.sum(axis=0), self.prior * self.n_clusters)
        return float(score_clusters(table, self.prior).sum() - pooled_score)

    def _aggregate_columns(self, column_labels: np.ndarray | None) -> csr_array:
        if column_labels is None or not self.n_column_clusters:
            return self.counts
        return self.counts @ encode_one_hot(column_labels, self.n_column_clusters)

    def _try_merge_split(self, state: SweepState) -> SweepState:
        """Accept a merge-split move if it has the higher objective after a few sweeps."""
        proposal = state._replace(row_labels=self._propose_merge_split(state), rejection_count=0)
        for _ in range(MERGE_SPLIT_SWEEPS):
            proposal = self._sweep(proposal)
        if state.changed_fraction:
            state = self._sweep(state)
        is_better = self._compute_objective(proposal) > self._compute_objective(state)
        if is_better and len(np.unique(proposal.row_labels)) == self.n_clusters:
            return proposal
        return state._replace(rejection_count=state.rejection_count + 1)

    def _propose_merge_split(self, state: SweepState) -> np.ndarray:
        """Merge two clusters and bisect a third, which single-row moves cannot do.

        After each rejection, the next best merge and split are proposed.
        """
        counts, labels = self._aggregate_columns(state.column_labels), state.row_labels.copy()
        table = compute_cluster_table(counts, labels, self.n_clusters)
        scores = score_clusters(table, self.prior)
        merge_losses = np.array(
            [
                score + scores - score_clusters(row + table, self.prior)
                for score, row in zip(scores, table, strict=True)
            ]
        )
        merge_losses[np.tril_indices(self.n_clusters)] = np.inf
        rank = min(state.rejection_count, self.n_clusters - 1)
        merge = np.argsort(merge_losses, axis=None, kind="stable")[rank]
        kept, freed = np.unravel_index(merge, merge_losses.shape)
        clusters = [np.flatnonzero(labels == label) for label in range(self.n_clusters)]
        bisections = [self._bisect_cluster(counts[rows], state.rng) for rows in clusters]
        split_gains = np.array([score for score, _ in bisections]) - scores
        split_gains[[kept, freed]] = -np.inf
        split = np.argsort(-split_gains, kind="stable")[min(rank, self.n_clusters - 3)]
        labels[clusters[freed]] = kept
        labels[clusters[split][bisections[split][1] == 1]] = freed
        return labels

    def _bisect_cluster(
        self, counts: csr_array, rng: np.random.Generator
    ) -> tuple[float, np.ndarray]:
        """Return the total score of two clusters of these rows, and their labels."""
        labels = rng.permutation(counts.shape[0]) % 2
        for _ in range(BISECTION_SWEEPS):
            labels = sweep_rows(counts, labels, 2, self.prior, rng.permutation(len(labels)))
        return score_clusters(compute_cluster_table(counts, labels, 2), self.prior).sum(), labels


def sweep_columns(
    table: np.ndarray, labels: np.ndarray, n_clusters: int, prior: float, rng: np.random.Generator
) -> np.ndarray:
    """Sweep once, in random order, over the columns of the row clusters' table."""
    return sweep_rows(csr_array(table.T), labels, n_clusters, prior, rng.permutation(len(labels)))


def _has_converged(tol: float, state: SweepState) -> bool:
    return state.changed_fraction <= tol
