"""The smoothed objective of discriminative clustering (Klami 2008, equation 6.3)."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from daskdep.methods.metric._model_selection import estimate_fit_flops
from daskdep.methods.metric._supervision import NormalizationStatistics
from daskdep.stats.lbfgs import CurvatureHistory, LbfgsState, minimize_lbfgs
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.contingency import (
    compute_log_evidence,
    compute_soft_counts,
    count_pairs,
)
from daskdep_workers.kernels.kmeans import fit_kmeans, fit_kmeans_by_class
from daskdep_workers.kernels.memberships import (
    compute_membership_gradient,
    compute_mixture_likelihood,
    compute_soft_memberships,
    find_nearest_centers,
    iter_row_batches,
)
from daskdep_workers.kernels.metric.class_mixture import LabeledRows
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import IterationResult


@dataclass(frozen=True)
class ClusteringObjective:
    """Equation 6.3 with its regularizers, as a function of `prototypes.ravel() / scales.std`."""

    scales: NormalizationStatistics
    n_clusters: int
    prior: float
    balance: float
    bandwidth: float
    mixture_variance: float | None
    shrinks_common_factors: bool = False
    """Whether `scales.std` excludes strong common factors, which initialization then shrinks."""

    def shrink_common_factors(self, rows: np.ndarray) -> np.ndarray:
        """Scale the principal axes down to a standard deviation of at most `scales.std`.

        Applied twice, this maps a class mean to its linear discriminant direction.
        """
        if not self.shrinks_common_factors:
            return rows
        axes = self.scales.axes._replace(variances=np.sqrt(self.scales.axes.variances))
        return axes.precondition(rows, self.scales.std)

    def unflatten_prototypes(self, point: np.ndarray) -> np.ndarray:
        return point.reshape(self.n_clusters, -1) * self.scales.std

    def compute_loss(
        self, blocks: BlockCollection[LabeledRows], point: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Make one pass for the smoothed contingency table, and another for the gradient."""
        prototypes = self.unflatten_prototypes(point)
        table = blocks.reduce(partial(self._compute_soft_table, prototypes), name="labeled_rows")
        log_evidence, table_gradient = compute_log_evidence(table, self.prior, 1 + self.balance)
        row_count, log_likelihood, gradient = blocks.reduce(
            partial(self._compute_gradient, prototypes, table_gradient), name="labeled_rows"
        )
        factor = -1 / (row_count * self.scales.entropy)
        return factor * (log_evidence + log_likelihood), factor * self.scales.std * gradient.ravel()

    def compute_hard_loss(self, rows: LabeledRows, point: np.ndarray) -> float:
        """Return the unsmoothed loss, by which restarts are compared."""
        table = self.compute_hard_table(rows, point)
        return -compute_log_evidence(table, self.prior, 1 + self.balance)[0]

    def compute_hard_table(self, rows: LabeledRows, point: np.ndarray) -> np.ndarray:
        labels = find_nearest_centers(rows.x, self.unflatten_prototypes(point))
        return count_pairs(labels, rows.codes, (self.n_clusters, self.scales.class_count))

    def minimize_loss(
        self,
        blocks: BlockCollection[LabeledRows],
        max_iter: int,
        tol: float,
        initial_point: np.ndarray,
        history: CurvatureHistory = (),
    ) -> IterationResult[LbfgsState]:
        return minimize_lbfgs(
            partial(self.compute_loss, blocks),
            self._precondition,
            initial_point,
            history,
            name="discriminative_clustering",
            max_iter=max_iter,
            tol=tol,
        )

    def run_restart(
        self, rows: LabeledRows, max_iter: int, tol: float, seed: int, restart: int
    ) -> IterationResult[LbfgsState]:
        """Minimize from k-means centers: within each class if `restart` is even, else overall."""
        rng, x = make_generator(seed, "prototypes", restart), self.shrink_common_factors(rows.x)
        if restart % 2:
            centers = fit_kmeans(x, self.n_clusters, rng)
        else:
            centers = fit_kmeans_by_class(x, rows.codes, self.n_clusters, rng)
        initial_point = self.shrink_common_factors(centers).ravel() / self.scales.std
        return self.minimize_loss(BlockCollection.from_block(rows), max_iter, tol, initial_point)

    def estimate_restart_flops(self, rows: LabeledRows, max_iter: int) -> float:
        """An iteration computes memberships for the table, its gradient and the mixture."""
        return estimate_fit_flops(rows, 3 * self.n_clusters, max_iter)

    def _precondition(self, gradient: np.ndarray) -> np.ndarray:
        return self.scales.precondition(gradient.reshape(self.n_clusters, -1)).ravel()

    def _compute_soft_table(self, prototypes: np.ndarray, rows: LabeledRows) -> np.ndarray:
        table = np.zeros((self.n_clusters, self.scales.class_count))
        for batch in iter_row_batches(len(rows), 2 * self.n_clusters):
            memberships = compute_soft_memberships(rows.x[batch], prototypes, self.bandwidth)
            table += compute_soft_counts(memberships, rows.codes[batch], self.scales.class_count)
        return table

    def _compute_gradient(
        self, prototypes: np.ndarray, table_gradient: np.ndarray, rows: LabeledRows
    ) -> tuple[int, float, np.ndarray]:
        """Return the row count, the mixture's log-likelihood, and the objective's gradient."""
        log_likelihood, gradient = 0.0, np.zeros(prototypes.shape)
        for batch in iter_row_batches(len(rows), 2 * self.n_clusters):
            x, weights = rows.x[batch], table_gradient.take(rows.codes[batch], axis=1)
            gradient += compute_membership_gradient(x, prototypes, self.bandwidth, weights)
            if self.mixture_variance is not None:
                value, derivative = compute_mixture_likelihood(x, prototypes, self.mixture_variance)
                log_likelihood += value
                gradient += derivative
        return len(rows), log_likelihood, gradient
