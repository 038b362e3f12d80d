"""Fits the prototypes of two Voronoi partitions by maximizing the smoothed Bayes factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.clustering._mixture_search import compute_initial_variates
from daskdep.methods.clustering._preparation import Subsample, ViewWhitening
from daskdep.stats.contingency_tests import compute_log_bayes_factor
from daskdep.stats.lbfgs import LbfgsState, minimize_lbfgs
from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.clustering.voronoi_tables import (
    ArrayPair,
    compute_hard_table,
    compute_prototype_gradients,
    compute_soft_table,
)
from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.pca import PrincipalAxes
from daskdep_workers.patterns import IterationResult

INITIAL_TEMPERATURE = 3.0
"""The initial soft memberships are a linear discriminant's probabilities at this temperature."""
DISCRIMINANT_SHRINKAGE = 0.3
"""The weight of an isotropic covariance, as a multiple of dimensions / samples."""


class ViewInitialization(NamedTuple):
    """One view's initial prototypes, and the scales that are fixed during optimization."""

    prototypes: np.ndarray
    bandwidth: float
    step_size: float
    """Moving a prototype by this distance changes its logit by about 1."""
    principal_axes: PrincipalAxes
    mean_variance: float


def initialize_prototypes(
    features: np.ndarray,
    whitened: np.ndarray,
    whitening: ViewWhitening,
    labels: np.ndarray,
    n_clusters: int,
) -> ViewInitialization:
    """Return prototypes whose Voronoi regions approximate the linear discriminant of `labels`.

    Prototypes m₀ + c·w give the logits w·x - w·m₀ - c|w|²/2. The weights w are therefore exact,
    and c and m₀ are fitted to the intercepts.
    """
    mean_variance = features.var(axis=0).mean() or 1
    weights, intercepts = _fit_linear_discriminant(whitened, whitening, labels, n_clusters)
    norms = (weights**2).sum(axis=1)
    is_degenerate = not norms.sum() > 1e-20 / mean_variance
    c = mean_variance if is_degenerate else -2 * intercepts.sum() / norms.sum()
    targets = -intercepts - c * norms / 2
    m0 = np.linalg.lstsq(weights - weights.mean(axis=0), targets - targets.mean(), rcond=0.1)[0]
    directions, singular_values, _ = np.linalg.svd(whitening.loadings, full_matrices=False)
    return ViewInitialization(
        prototypes=features.mean(axis=0) + m0 + c * weights,
        bandwidth=np.sqrt(INITIAL_TEMPERATURE * c),
        step_size=INITIAL_TEMPERATURE * c / np.sqrt(mean_variance),
        principal_axes=PrincipalAxes(directions, singular_values**2),
        mean_variance=mean_variance,
    )


def _fit_linear_discriminant(
    whitened: np.ndarray, whitening: ViewWhitening, labels: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights on the centered features and the intercepts of shrinkage LDA."""
    (n_samples, dimension), (basis, loadings) = whitened.shape, whitening
    sizes, centered = np.bincount(labels, minlength=n_clusters), whitened - whitened.mean(axis=0)
    means = sum_by_label(centered, labels, n_clusters) / np.maximum(sizes, 1)[:, None]
    within = (centered.T @ centered - (means.T * sizes) @ means) / n_samples
    isotropic = basis.T @ basis * np.vdot(loadings @ within, loadings) / len(basis)
    shrinkage = DISCRIMINANT_SHRINKAGE * dimension / n_samples
    covariance = within + shrinkage * isotropic + 1e-4 * np.eye(dimension)
    weights = np.linalg.solve(covariance, means.T).T
    return weights @ basis.T, -0.5 * (weights * means).sum(axis=1)


@dataclass(frozen=True)
class BayesFactorLoss:
    """The negative smoothed log Bayes factor plus a ridge penalty, per sample.

    Its argument `point` holds the flattened displacements of the prototypes, in step sizes.
    """

    initializations: Sequence[ViewInitialization]
    prior: float
    ridge: float

    @property
    def bandwidths(self) -> list[float]:
        return [view.bandwidth for view in self.initializations]

    def compute_prototypes(self, point: np.ndarray) -> list[np.ndarray]:
        return [
            view.prototypes + view.step_size * displacements
            for view, displacements in self._split_by_view(point)
        ]

    def compute_loss_and_gradient(
        self, blocks: BlockCollection[RowBlock], n_samples: int, point: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Make one pass for the soft table, and one to backpropagate its gradient."""
        prototypes = self.compute_prototypes(point)
        table = sum_over_views(blocks, partial(compute_soft_table, prototypes, self.bandwidths))
        value, table_gradient = compute_log_bayes_factor(table, self.prior)
        view_gradients = sum_over_views(
            blocks,
            partial(compute_prototype_gradients, prototypes, self.bandwidths, table_gradient),
        )
        pairs = zip(self.initializations, view_gradients, strict=True)
        gradient = np.concatenate([view.step_size * values.ravel() for view, values in pairs])
        penalty = self.ridge / 2 * point @ point
        return (penalty - value) / n_samples, (self.ridge * point - gradient) / n_samples

    def minimize(
        self,
        blocks: BlockCollection[RowBlock],
        n_samples: int,
        max_iter: int,
        tol: float,
        warm_start: LbfgsState | None = None,
    ) -> VoronoiFit:
        """Run L-BFGS from the initial prototypes, or from the point and history of `warm_start`."""
        origin = np.zeros(sum(view.prototypes.size for view in self.initializations))
        run = minimize_lbfgs(
            partial(self.compute_loss_and_gradient, blocks, n_samples),
            self._precondition,
            origin if warm_start is None else warm_start.point,
            () if warm_start is None else warm_start.history,
            name="associative_clustering",
            max_iter=max_iter,
            tol=tol,
        )
        return VoronoiFit(self, run)

    def _split_by_view(self, point: np.ndarray) -> list[tuple[ViewInitialization, np.ndarray]]:
        parts = np.split(point, [self.initializations[0].prototypes.size])
        pairs = zip(self.initializations, parts, strict=True)
        return [(view, part.reshape(view.prototypes.shape)) for view, part in pairs]

    def _precondition(self, gradient: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                view.principal_axes.precondition(part, view.mean_variance).ravel()
                for view, part in self._split_by_view(gradient)
            ]
        )


class VoronoiFit(NamedTuple):
    loss: BayesFactorLoss
    run: IterationResult[LbfgsState]

    @property
    def prototypes(self) -> list[np.ndarray]:
        return self.loss.compute_prototypes(self.run.state.point)


@dataclass(frozen=True)
class VoronoiEstimator:
    """Fits both partitions to a subsample."""

    whitenings: list[ViewWhitening]
    cluster_counts: list[int]
    prior: float
    ridge: float
    tol: float

    def fit_from_labels(self, subsample: Subsample, max_iter: int, labels: ArrayPair) -> VoronoiFit:
        initializations = map(
            initialize_prototypes,
            subsample.preprocessed_views,
            subsample.whitened_views,
            self.whitenings,
            labels,
            self.cluster_counts,
        )
        loss = BayesFactorLoss(list(initializations), self.prior, self.ridge)
        blocks = BlockCollection.from_block(subsample.rows)
        return loss.minimize(blocks, len(subsample), max_iter, self.tol)

    def fit_from_variates(
        self, subsample: Subsample, max_iter: int, rng: np.random.Generator
    ) -> VoronoiFit:
        """Return the better of the fits from linear and from nonlinear canonical variates."""
        fits = []
        for is_nonlinear in False, True:
            variates = compute_initial_variates(subsample, rng, is_nonlinear=is_nonlinear)
            labels_by_count = {
                count: variates.assign_labels(count, rng)
                for count in sorted({*self.cluster_counts})
            }
            labels = [labels_by_count[count] for count in self.cluster_counts]
            fits.append(self.fit_from_labels(subsample, max_iter, labels))
        return self.select_best_fit(subsample, fits)

    def select_best_fit(self, subsample: Subsample, fits: list[VoronoiFit]) -> VoronoiFit:
        """Return the fit whose hard table has the largest Bayes factor; of ties, the first."""
        tables = (compute_hard_table(fit.prototypes, subsample.preprocessed_views) for fit in fits)
        values = np.array([compute_log_bayes_factor(table, self.prior)[0] for table in tables])
        return fits[np.argmax(values >= values.max() - 1e-6)]


def sum_over_views[S](blocks: BlockCollection[RowBlock], summarize: Callable[[ArrayPair], S]) -> S:
    """Make one pass, and add `summarize((x, y))` over the blocks."""
    return blocks.reduce(partial(_summarize_views, summarize), name="contingency")


def _summarize_views[S](summarize: Callable[[ArrayPair], S], rows: RowBlock) -> S:
    return summarize((rows["x"], rows["y"]))
