"""The Dirichlet-process mixture sampler of `local_cca` (Klami 2008, section 5.4.1).

    G ~ DP(G₀, α),   (μ, Σ) ~ G for each sample,   [x, y] ~ N(μ, Σ),
    G₀:   Σ ~ IW(sI, ν₀),   μ ~ N(0, Σ/κ₀),   s ~ Gamma(a₀, b₀).

A CCA with all its components can have any joint covariance Σ. The conjugate prior on Σ gives each
cluster's marginal likelihood in closed form, which split-merge moves require.

The rows are augmented with an intercept, [1, x, y], and `products` holds the cross products of the
rows of each cluster.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from daskdep_workers.kernels.bayesian.split_merge import (
    AssignmentSummary,
    ClusterAssignment,
    SplitMergeProposal,
)
from daskdep_workers.kernels.gaussian_mixture import (
    GaussianMixture,
    compute_weighted_products,
    extract_cluster_moments,
)
from daskdep_workers.kernels.wishart import draw_regression

MAX_TRUNCATED_SAMPLES = 0.01
"""Stick breaking stops when the expected number of samples in the rest of G is at most this."""
MIN_PRIOR_SCALE = 1e-6
MAX_EM_ITERATIONS = 40
EM_TOLERANCE = 0.05
"""The change in log-likelihood at which the EM fit of a split proposal stops."""


class ClusterPrior(NamedTuple):
    """The normal-inverse-Wishart base measure G₀, with the hyperparameters ν₀, κ₀ and s."""

    dof: float
    mean_precision: float
    scale: float

    def add_prior_products(self, products: np.ndarray) -> np.ndarray:
        dimension = products.shape[-1] - 1
        return products + np.diag(np.r_[self.mean_precision, np.full(dimension, self.scale)])

    def estimate_clusters(self, products: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cluster's weight, posterior mean, and inverse of the expected precision."""
        counts, means, scatters = extract_cluster_moments(self.add_prior_products(products))
        return counts / counts.sum(), means, scatters / (counts + self.dof)[:, None, None]

    def compute_log_joint(self, products: np.ndarray, concentration: float) -> float:
        """Return these clusters' terms of log p(data, partition), with μ and Σ integrated out."""
        counts = np.round(products[:, 0, 0])
        prior_normalizer = self._compute_log_normalizer(np.zeros_like(products[:1]))
        log_marginals = self._compute_log_normalizer(products) - prior_normalizer
        log_partition_terms = np.log(concentration) + gammaln(counts)
        return float(np.sum(log_marginals + log_partition_terms))

    def _compute_log_normalizer(self, products: np.ndarray) -> np.ndarray:
        dimension, dof = products.shape[-1] - 1, np.round(products[:, 0, 0]) + self.dof
        cholesky_factors = np.linalg.cholesky(self.add_prior_products(products))
        log_diagonals = np.log(cholesky_factors.diagonal(0, 1, 2))
        log_gammas = gammaln((dof[:, None] - np.arange(dimension)) / 2).sum(axis=1)
        log_volumes = log_diagonals[:, 1:].sum(axis=1) + dimension * np.log(np.pi) / 2
        return log_gammas - dof * log_volumes - dimension * log_diagonals[:, 0]


class MixtureState(NamedTuple):
    products: np.ndarray
    """For the nonempty clusters."""
    scale: float
    """The hyperparameter s."""
    log_likelihood: float = 0.0
    log_evidence: float = 0.0
    """log p(data, labels) - log q(labels), which estimates the evidence for this cluster count."""


@dataclass(frozen=True)
class DirichletProcessSampler:
    augmented: np.ndarray
    """The subsample from which proposals are made."""
    sample_indices: np.ndarray
    """The sorted sample indices of `augmented`."""
    view_projections: tuple[np.ndarray, np.ndarray]
    """The maps from a row to the whitened coordinates of each view."""
    concentration: float
    max_clusters: int
    mean_precision: float = 0.05
    extra_dof: float = 2
    """ν₀ minus the dimension."""
    scale_prior: tuple[float, float] = (1, 0.1)
    """The shape a₀ and the rate b₀."""

    @property
    def prior_dof(self) -> float:
        return self.augmented.shape[1] - 1 + self.extra_dof

    def make_prior(self, scale: float) -> ClusterPrior:
        return ClusterPrior(self.prior_dof, self.mean_precision, scale)

    def make_single_cluster_state(self) -> MixtureState:
        return MixtureState((self.augmented.T @ self.augmented)[None], 1.0)

    def compute_log_bayes_factor(self, log_evidence: float) -> float:
        """Compare `log_evidence` with that of one cluster, using s = ν₀ for its whitened rows."""
        products = self.make_single_cluster_state().products
        prior = self.make_prior(self.prior_dof)
        return log_evidence - prior.compute_log_joint(products, self.concentration)

    def run_sweep(
        self,
        state: MixtureState,
        rng: np.random.Generator,
        run_pass: Callable[[ClusterAssignment], AssignmentSummary] | None = None,
        *,
        propose_split_merge: bool = True,
        favor_merges: bool = False,
    ) -> MixtureState:
        """Draw G and s, then all labels in one pass, which also evaluates one split or merge.

        The pass covers the subsample unless `run_pass` is given. `favor_merges` accepts merges more
        often than detailed balance allows, to remove overlapping clusters during warmup.
        """
        mixture, prior = self._draw_mixture(state, rng)
        assignment = ClusterAssignment(mixture, int(rng.integers(2**63)))
        if propose_split_merge:
            proposal = self._draw_proposal(assignment, prior, rng, favor_merges)
            assignment = assignment._replace(proposal=proposal)
        if run_pass is None:
            summary = assignment.summarize_rows(self.augmented, self.sample_indices)
        else:
            summary = run_pass(assignment)
        products = _drop_empty_clusters(summary.products)
        log_joint = prior.compute_log_joint(products, self.concentration)
        if propose_split_merge and self._accept_proposal(proposal, summary, prior, rng):
            products = _apply_proposal(proposal, summary)
        log_evidence = log_joint - summary.label_log_probability
        return MixtureState(products, prior.scale, summary.log_likelihood, log_evidence)

    def _draw_mixture(
        self, state: MixtureState, rng: np.random.Generator
    ) -> tuple[GaussianMixture, ClusterPrior]:
        """Draw the nonempty clusters given the labels, then s, then new ones by stick breaking."""
        prior, counts = self.make_prior(state.scale), np.round(state.products[:, 0, 0])
        posterior_products = prior.add_prior_products(state.products)
        clusters = [
            draw_regression(products, 1, count + prior.dof, rng)
            for products, count in zip(posterior_products, counts, strict=True)
        ]

        shape, rate = self.scale_prior
        shape += len(clusters) * prior.dof * len(clusters[0].noise_factor) / 2
        rate += sum(float(np.vdot(draw.whitener, draw.whitener)) for draw in clusters) / 2
        prior = self.make_prior(max(rng.standard_gamma(shape) / rate, MIN_PRIOR_SCALE))

        *weights, remainder = rng.dirichlet(np.r_[counts, self.concentration])
        prior_products = prior.add_prior_products(np.zeros_like(state.products[0]))
        while remainder * counts.sum() > MAX_TRUNCATED_SAMPLES and len(weights) < self.max_clusters:
            weights.append(remainder * rng.beta(1, self.concentration))
            clusters.append(draw_regression(prior_products, 1, prior.dof, rng))
            remainder -= weights[-1]
        means, _, whiteners = map(np.array, zip(*clusters, strict=True))
        return GaussianMixture.from_whiteners(np.array(weights), means[..., 0], whiteners), prior

    def _draw_proposal(
        self,
        assignment: ClusterAssignment,
        prior: ClusterPrior,
        rng: np.random.Generator,
        favor_merges: bool,
    ) -> SplitMergeProposal:
        labels = assignment.compute_labels(self.augmented, self.sample_indices)
        anchors = rng.choice(len(labels), 2, replace=False)
        first, second = clusters = labels[anchors]
        if favor_merges and first != second:
            subcluster_mixture = assignment.mixture.take(clusters)
        else:
            members = self.augmented[(labels == first) | (labels == second)]
            subcluster_mixture = self._fit_subclusters(members, self.augmented[anchors], prior, rng)
        return SplitMergeProposal(self.sample_indices[anchors], clusters, subcluster_mixture)

    def _fit_subclusters(
        self,
        members: np.ndarray,
        anchors: np.ndarray,
        prior: ClusterPrior,
        rng: np.random.Generator,
    ) -> GaussianMixture:
        """Fit two Gaussians by EM. It ignores the current labels, so a merge reverses a split.

        EM starts from each row's similarity to the anchors, either in location or, with equal
        probability, in the dependency between the views.
        """
        center = members.mean(axis=0)
        x_similarity, y_similarity = (
            (members - center) @ projection @ ((anchors - center) @ projection).T
            for projection in self.view_projections
        )
        uses_dependency = rng.random() < 0.5
        similarity = x_similarity * y_similarity if uses_dependency else x_similarity + y_similarity
        responsibilities, log_likelihood = np.eye(2)[:, similarity.argmax(axis=1)], -math.inf
        for _ in range(MAX_EM_ITERATIONS):
            products = compute_weighted_products(members, responsibilities)
            mixture = GaussianMixture.from_covariances(*prior.estimate_clusters(products))
            responsibilities, log_densities = mixture.compute_responsibilities(members)
            if abs(log_densities.sum() - log_likelihood) < EM_TOLERANCE:
                break
            log_likelihood = log_densities.sum()
        log_odds = -np.diff(mixture.compute_log_densities(anchors), axis=0)[0]
        return mixture if log_odds[0] >= log_odds[1] else mixture.take([1, 0])

    def _accept_proposal(
        self,
        proposal: SplitMergeProposal,
        summary: AssignmentSummary,
        prior: ClusterPrior,
        rng: np.random.Generator,
    ) -> bool:
        """Return the outcome of the Metropolis-Hastings test."""
        if proposal.is_split and np.count_nonzero(summary.products[:, 0, 0]) >= self.max_clusters:
            return False
        subclusters = summary.subcluster_products
        log_split = prior.compute_log_joint(subclusters, self.concentration)
        log_merged = prior.compute_log_joint(subclusters.sum(axis=0)[None], self.concentration)
        log_ratio = log_split - summary.subcluster_log_probability - log_merged
        return bool(-rng.standard_exponential() < (log_ratio if proposal.is_split else -log_ratio))


def _apply_proposal(proposal: SplitMergeProposal, summary: AssignmentSummary) -> np.ndarray:
    """Return the products of the nonempty clusters after the split or merge."""
    subclusters = summary.subcluster_products
    replacements = subclusters if proposal.is_split else subclusters.sum(axis=0)[None]
    unchanged = np.delete(summary.products, proposal.clusters, axis=0)
    return np.concatenate([_drop_empty_clusters(unchanged), replacements])


def _drop_empty_clusters(products: np.ndarray) -> np.ndarray:
    return products[products[:, 0, 0] > 0]
