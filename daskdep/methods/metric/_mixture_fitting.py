"""Fits a `ClassMixture` of a given bandwidth by either likelihood (Klami 2008, 6.2.1).

Each component of the mixture is a Gaussian "kernel", as in kernel density estimation.
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from daskdep.methods.metric._supervision import NormalizationStatistics
from daskdep.stats.lbfgs import CurvatureHistory, minimize_lbfgs
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.contingency import compute_row_distributions, compute_soft_counts
from daskdep_workers.kernels.kmeans import compute_residual_variance, fit_kmeans_by_class
from daskdep_workers.kernels.memberships import apply_softmax, compute_soft_memberships
from daskdep_workers.kernels.metric.class_mixture import (
    ClassMixture,
    LabeledRows,
    MixtureStatistics,
    compute_mixture_statistics,
)
from daskdep_workers.patterns import run_iterations

PSEUDOCOUNT = 0.5
"""Per kernel, divided equally among the classes, so that no class has probability 0."""
CENTER_L2_PENALTY = 1e-3
"""The penalty on a center at one standard deviation from the mean."""
DEFAULT_TOLERANCE = 3e-5

Likelihood = Literal["conditional", "joint"]


class MixtureFit(NamedTuple):
    mixture: ClassMixture
    converged: bool = False
    history: CurvatureHistory = ()
    """The curvature pairs that warm-start L-BFGS on other rows."""


def initialize_mixture(
    rows: LabeledRows, kernel_count: int, scales: NormalizationStatistics, rng: np.random.Generator
) -> ClassMixture:
    """Put kernels at each class's k-means centers, with a nonzero gradient for every row."""
    centers = fit_kmeans_by_class(rows.x, rows.codes, kernel_count, rng)
    variance = max(compute_residual_variance(rows.x, centers), (0.1 * scales.std) ** 2)
    bandwidth = np.sqrt(variance * np.sqrt(rows.x.shape[1]))
    memberships = compute_soft_memberships(rows.x, centers, bandwidth / 3)
    counts = compute_soft_counts(memberships, rows.codes, scales.class_count)
    proportions = compute_row_distributions(counts, 0.05 * len(rows) / kernel_count)
    return ClassMixture.from_centers(centers, bandwidth, np.ones(kernel_count), proportions)


def reduce_mixture_statistics(
    blocks: BlockCollection[LabeledRows], mixture: ClassMixture, *, conditional: bool
) -> MixtureStatistics:
    summarize = partial(compute_mixture_statistics, mixture, conditional=conditional)
    return blocks.reduce(summarize, name="labeled_rows")


@dataclass(frozen=True)
class ConditionalLikelihood:
    """Maximizes Σ log p(y | x) by L-BFGS.

    Scaling the centers up is equivalent to reducing `bandwidth`, so they have an L2 penalty.
    On the coefficients μ / σ², it is a ridge penalty proportional to σ⁴.
    """

    scales: NormalizationStatistics
    bandwidth: float
    tol: float = DEFAULT_TOLERANCE

    def fit(
        self, blocks: BlockCollection[LabeledRows], initial_fit: MixtureFit, max_iter: int
    ) -> MixtureFit:
        kernel_count = initial_fit.mixture.kernel_count
        result = minimize_lbfgs(
            partial(self.compute_flat_loss, blocks, kernel_count),
            partial(self._precondition, kernel_count),
            self.flatten_mixture(initial_fit.mixture),
            initial_fit.history,
            name="conditional_likelihood",
            max_iter=max_iter,
            tol=self.tol,
        )
        mixture = self.unflatten_mixture(result.state.point, kernel_count)
        return MixtureFit(mixture, result.converged, result.state.history)

    def compute_loss(
        self, blocks: BlockCollection[LabeledRows], mixture: ClassMixture
    ) -> tuple[float, ClassMixture]:
        """Return the penalized mean log loss, divided by the entropy of y, and its gradient.

        The gradient is in the parameters of `flatten_mixture`, arranged like a mixture.
        """
        statistics = reduce_mixture_statistics(blocks, mixture, conditional=True)
        std, factor = self.scales.std, 1 / (statistics.row_count * self.scales.entropy)
        ridge = CENTER_L2_PENALTY * (self.bandwidth / std) ** 4
        prior, proportions = PSEUDOCOUNT / self.scales.class_count, mixture.class_proportions
        coefficients, counts = mixture.coefficients * std, statistics.class_counts + prior
        loss = -factor * (statistics.log_likelihood + prior * np.log(proportions).sum())
        gradient = ClassMixture(
            ridge * coefficients - factor * statistics.weighted_sums / std,
            -factor * statistics.weights,
            -factor * (counts - proportions * counts.sum(axis=1, keepdims=True)),
        )
        return loss + 0.5 * ridge * (coefficients**2).sum(), gradient

    def compute_flat_loss(
        self, blocks: BlockCollection[LabeledRows], kernel_count: int, point: np.ndarray
    ) -> tuple[float, np.ndarray]:
        loss, gradient = self.compute_loss(blocks, self.unflatten_mixture(point, kernel_count))
        return loss, np.column_stack(gradient).ravel()

    def flatten_mixture(self, mixture: ClassMixture) -> np.ndarray:
        """Return each kernel's standardized coefficients, offset and log class proportions."""
        coefficients, log_proportions = (
            mixture.coefficients * self.scales.std,
            np.log(mixture.class_proportions),
        )
        return np.column_stack([coefficients, mixture.offsets, log_proportions]).ravel()

    def unflatten_mixture(self, point: np.ndarray, kernel_count: int) -> ClassMixture:
        matrix, class_count = point.reshape(kernel_count, -1), self.scales.class_count
        proportions = matrix[:, -class_count:].copy()
        apply_softmax(proportions.T)
        coefficients = matrix[:, : -class_count - 1] / self.scales.std
        return ClassMixture(coefficients, matrix[:, -class_count - 1], proportions)

    def _precondition(self, kernel_count: int, gradient: np.ndarray) -> np.ndarray:
        matrix, feature_count = gradient.reshape(kernel_count, -1), self.scales.feature_count
        coefficients = self.scales.precondition(matrix[:, :feature_count])
        return np.column_stack([coefficients, 4 * matrix[:, feature_count:]]).ravel()


class EmState(NamedTuple):
    mixture: ClassMixture
    log_likelihood: float = 0.0
    """The mean per row, before the last M-step."""
    change: float = np.inf
    """The absolute change of `log_likelihood` in the last iteration."""


@dataclass(frozen=True)
class JointLikelihood:
    """Maximizes Σ log p(x, y) by EM, which is mixture discriminant analysis."""

    scales: NormalizationStatistics
    bandwidth: float
    tol: float = DEFAULT_TOLERANCE

    def fit(
        self, blocks: BlockCollection[LabeledRows], initial_fit: MixtureFit, max_iter: int
    ) -> MixtureFit:
        result = run_iterations(
            partial(self._take_em_step, blocks),
            EmState(initial_fit.mixture),
            name="joint_likelihood",
            max_iter=max_iter,
            objective=attrgetter("log_likelihood"),
            until=self._has_converged,
        )
        return MixtureFit(result.state.mixture, result.converged)

    def _take_em_step(self, blocks: BlockCollection[LabeledRows], state: EmState) -> EmState:
        statistics = reduce_mixture_statistics(blocks, state.mixture, conditional=False)
        sizes = statistics.weights + PSEUDOCOUNT
        centers = statistics.weighted_sums / np.maximum(statistics.weights, 1e-300)[:, None]
        counts = statistics.class_counts + PSEUDOCOUNT / self.scales.class_count
        mixture = ClassMixture.from_centers(
            centers, self.bandwidth, sizes / sizes.sum(), counts / sizes[:, None]
        )
        log_likelihood = statistics.log_likelihood / statistics.row_count
        return EmState(mixture, log_likelihood, abs(log_likelihood - state.log_likelihood))

    def _has_converged(self, state: EmState) -> bool:
        return state.change < 10 * self.tol


LIKELIHOODS: dict[Likelihood, type[ConditionalLikelihood | JointLikelihood]] = {
    "conditional": ConditionalLikelihood,
    "joint": JointLikelihood,
}
