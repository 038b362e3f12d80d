"""The E step of a mixture in which the views are conditionally independent given the cluster.

Each view has its own Gaussian components. In the flat model, component k belongs to cluster k. In
the two-level model, a matrix holds p(component | cluster). Each view's rows are augmented with a
leading column of ones, as in `gaussian_mixture`. Per-row results are clusters by rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gaussian_mixture import GaussianMixture, compute_weighted_products
from daskdep_workers.kernels.memberships import apply_softmax

type AugmentedViews = Sequence[np.ndarray]
"""The same rows of each view, with a leading column of ones."""

MIN_SUBCLUSTER_WEIGHT = 1e-30
"""Keeps the logarithm of each cluster's likelihood finite."""


class ViewStatistics(NamedTuple):
    """The sufficient statistics of one view."""

    sums: np.ndarray
    """The weighted sum of the rows of each component. Column 0 is its expected count."""
    products: np.ndarray
    """The weighted sum of outer products, per component or, with a shared covariance, in total."""
    joint_counts: np.ndarray
    """The expected counts, clusters by components; empty in the flat model."""

    @classmethod
    def from_responsibilities(
        cls,
        augmented: np.ndarray,
        responsibilities: np.ndarray,
        shares_covariance: bool,
        joint_counts: np.ndarray | None = None,
    ) -> ViewStatistics:
        joint_counts = np.zeros(0) if joint_counts is None else joint_counts
        if shares_covariance:
            return cls(responsibilities @ augmented, (augmented.T @ augmented)[None], joint_counts)
        products = compute_weighted_products(augmented, responsibilities)
        return cls(products[:, 0], products, joint_counts)

    @property
    def shares_covariance(self) -> bool:
        return len(self.products) == 1


class MixtureStatistics(NamedTuple):
    """The result of an E step. Statistics of disjoint rows add."""

    log_likelihood: float
    counts: np.ndarray
    """The expected number of rows in each cluster."""
    views: tuple[ViewStatistics, ...]

    @classmethod
    def from_labels(
        cls, augmented: AugmentedViews, labels: np.ndarray, n_clusters: int, shares_covariance: bool
    ) -> MixtureStatistics:
        """Return the statistics of the flat model for known labels, with a log-likelihood of 0."""
        indicators = make_indicators(labels, n_clusters)
        views = tuple(
            ViewStatistics.from_responsibilities(augmented_view, indicators, shares_covariance)
            for augmented_view in augmented
        )
        return cls(0.0, indicators.sum(axis=1), views)


def make_indicators(labels: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return one-hot responsibilities, clusters by rows."""
    return (labels == np.arange(n_clusters)[:, None]).astype(np.float64)


class ViewComponents(NamedTuple):
    """One view's Gaussian components, with a shared covariance or one each."""

    means: np.ndarray
    covariances: np.ndarray
    subcluster_weights: np.ndarray | None
    densities: GaussianMixture
    """The components or, with a shared covariance, one Gaussian with zero mean."""
    discriminants: np.ndarray | None
    """With a shared covariance, the log densities are linear in the row up to a common term."""

    @classmethod
    def from_parameters(
        cls,
        means: np.ndarray,
        covariances: np.ndarray,
        subcluster_weights: np.ndarray | None,
        log_offsets: np.ndarray | float = 0.0,
    ) -> ViewComponents:
        """Precompute the densities. `log_offsets` are added to the log densities."""
        subcluster_weights = (
            None
            if subcluster_weights is None
            else np.maximum(subcluster_weights, MIN_SUBCLUSTER_WEIGHT)
        )
        if len(covariances) > 1:
            densities = GaussianMixture.from_covariances(np.ones(len(means)), means, covariances)
            densities = densities._replace(
                log_densities_at_means=densities.log_densities_at_means + log_offsets
            )
            return cls(means, covariances, subcluster_weights, densities, None)
        origin = np.zeros_like(means[:1])
        densities = GaussianMixture.from_covariances(np.ones(1), origin, covariances)
        whitener = densities.whiteners[0, :, 1:]
        whitened_means = means @ whitener.T
        intercepts = log_offsets - 0.5 * (whitened_means**2).sum(axis=1)
        discriminants = np.column_stack([intercepts, whitened_means @ whitener])
        return cls(means, covariances, subcluster_weights, densities, discriminants)

    def compute_log_likelihoods(
        self, augmented: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return log p(row | cluster) without the common term.

        The two-level model also returns the component densities, normalized to sum to 1 per row.
        """
        if self.discriminants is None:
            values = self.densities.compute_log_densities(augmented)
        else:
            values = self.discriminants @ augmented.T
        if self.subcluster_weights is None:
            return values, None
        log_normalizers = apply_softmax(values)
        return np.log(self.subcluster_weights @ values) + log_normalizers, values

    def compute_common_term(self, products: np.ndarray) -> float:
        """Sum the term that `compute_log_likelihoods` omits, over the rows of `products`."""
        if self.discriminants is None:
            return 0.0
        whitener, total = self.densities.whiteners[0], products[0]
        return total[0, 0] * self.densities.log_densities_at_means[0] - 0.5 * np.vdot(
            whitener @ total, whitener
        )

    def compute_statistics(
        self, augmented: np.ndarray, responsibilities: np.ndarray, densities: np.ndarray | None
    ) -> ViewStatistics:
        """Summarize the rows, given the normalized `densities` of `compute_log_likelihoods`."""
        shares_covariance, joint_counts = self.discriminants is not None, None
        if self.subcluster_weights is not None and densities is not None:
            ratios = responsibilities / (self.subcluster_weights @ densities)
            joint_counts = self.subcluster_weights * (ratios @ densities.T)
            responsibilities = densities * (self.subcluster_weights.T @ ratios)
        return ViewStatistics.from_responsibilities(
            augmented, responsibilities, shares_covariance, joint_counts
        )


class ViewMixture(NamedTuple):
    """The cluster weights, and the components of each view."""

    log_weights: np.ndarray
    views: tuple[ViewComponents, ...]

    def compute_log_joint(self, augmented: AugmentedViews) -> np.ndarray:
        """Return log p(row, cluster), up to a term that is common to all clusters."""
        return sum(self._compute_view_log_likelihoods(augmented), self.log_weights[:, None])

    def predict_labels(self, augmented: AugmentedViews) -> np.ndarray:
        return self.compute_log_joint(augmented).argmax(axis=0)

    def compute_responsibilities(self, augmented: AugmentedViews) -> np.ndarray:
        responsibilities = self.compute_log_joint(augmented)
        apply_softmax(responsibilities)
        return responsibilities

    def run_e_step(self, augmented: AugmentedViews, is_co_em: bool = False) -> MixtureStatistics:
        """Summarize the rows. In Co-EM, each view's responsibilities come from the other views."""
        log_likelihoods, densities = zip(
            *map(ViewComponents.compute_log_likelihoods, self.views, augmented), strict=True
        )
        joint = sum(log_likelihoods, self.log_weights[:, None])
        responsibilities = [joint - values if is_co_em else joint for values in log_likelihoods]
        if is_co_em:
            for values in responsibilities:
                apply_softmax(values)
        log_likelihood = apply_softmax(joint).sum()  # This also normalizes `joint` in place.
        statistics = tuple(
            map(
                ViewComponents.compute_statistics,
                self.views,
                augmented,
                responsibilities,
                densities,
            )
        )
        log_likelihood += sum(
            view.compute_common_term(view_statistics.products)
            for view, view_statistics in zip(self.views, statistics, strict=True)
        )
        return MixtureStatistics(float(log_likelihood), joint.sum(axis=1), statistics)

    def compute_dependence(self, augmented: AugmentedViews) -> float:
        """Return Σ log(p(all views) / Π p(view)): the captured mutual information times n."""
        log_prior = self.log_weights[:, None].copy()
        log_prior -= apply_softmax(log_prior.copy())
        log_likelihoods = self._compute_view_log_likelihoods(augmented)
        log_marginals = sum(apply_softmax(values + log_prior).sum() for values in log_likelihoods)
        return float(apply_softmax(sum(log_likelihoods, log_prior)).sum() - log_marginals)

    def _compute_view_log_likelihoods(self, augmented: AugmentedViews) -> list[np.ndarray]:
        return [
            view.compute_log_likelihoods(augmented_view)[0]
            for view, augmented_view in zip(self.views, augmented, strict=True)
        ]
