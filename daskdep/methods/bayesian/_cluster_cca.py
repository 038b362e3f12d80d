"""A mixture of a fixed number of Bayesian CCAs: its Gibbs sampler and its predictive mixture."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskdep.methods.bayesian._assignment import AssignmentPass
from daskdep.methods.bayesian._dirichlet_process import ClusterPrior
from daskdep.methods.bayesian._draws import ChainDraws, DrawRecorder
from daskdep.methods.bayesian._priors import MIN_NOISE_VARIANCE, make_full_noise_sampler
from daskdep.methods.bayesian._statistics import JointStatistics
from daskdep_workers.kernels.bayesian.full_noise import FullNoiseSampler, FullNoiseState
from daskdep_workers.kernels.bayesian.latent_products import (
    PatternStatistics,
    SufficientStatistics,
    ViewParameters,
    sum_expected_products,
)
from daskdep_workers.kernels.bayesian.split_merge import ClusterAssignment
from daskdep_workers.kernels.gaussian_mixture import GaussianMixture, extract_cluster_moments
from daskdep_workers.kernels.wishart import add_diagonal, compute_whitener
from daskdep_workers.patterns import run_iterations

SWEEPS_PER_PASS = 3
PROPORTIONAL_FITTING_ITERATIONS = 3
MIN_RELATIVE_VARIANCE = 1e-7
"""A cluster is constant along an axis with less, as for discrete data, so it predicts nothing."""


class ClusterPosterior(NamedTuple):
    """The draws of the clusters, in descending order of size."""

    draws: list[ChainDraws]
    products: np.ndarray
    """The cross products of [1, x, y], by draw and cluster."""

    @property
    def mean_sizes(self) -> np.ndarray:
        return self.products[..., 0, 0].mean(axis=0)


class _ClusterChain(NamedTuple):
    rng: np.random.Generator
    products: np.ndarray
    states: list[FullNoiseState]
    history: list[tuple[np.ndarray, list[list[ViewParameters]]]]
    """The cross products and the parameters of every cluster after each pass."""


def separate_small_clusters(
    statistics: JointStatistics,
    products: np.ndarray,
    prior: ClusterPrior,
    to_axes: np.ndarray,
    min_size: float,
) -> tuple[np.ndarray, GaussianMixture]:
    """Return the products of the clusters of at least `min_size`, and the mixture of the others.

    `to_axes` maps `products` to the principal axes of the views, in which both results are given.
    """
    is_small, transform = products[:, 0, 0] < min_size, to_axes[1:, 1:]
    weights, means, covariances = prior.estimate_clusters(products)
    covariances = transform.T @ covariances @ transform
    covariances += MIN_NOISE_VARIANCE * np.eye(transform.shape[1])
    mixture = GaussianMixture.from_covariances(weights, means @ transform, covariances)
    if is_small.all():
        return statistics.paired_products[None], mixture.take([])
    return to_axes.T @ products[~is_small] @ to_axes, mixture.take(is_small)


@dataclass(frozen=True)
class CcaMixtureSampler:
    run_pass: AssignmentPass
    ranks: tuple[int, int]
    n_components: int
    outlier_clusters: GaussianMixture
    """Small clusters with fixed parameters, which absorb outliers."""

    def sample_posterior(
        self, initial_products: np.ndarray, n_warmup: int, n_draws: int, rng: np.random.Generator
    ) -> ClusterPosterior:
        """Run one chain from clusters with the cross products `initial_products`."""
        states = [
            self._make_cca_sampler(products).draw_initial_state(rng)
            for products in initial_products
        ]
        chain = _ClusterChain(rng, initial_products, states, [])
        chain = run_iterations(
            self._advance_chain, chain, name="cluster_cca", max_iter=n_warmup + n_draws
        ).state
        recorders = [DrawRecorder(self.n_components) for _ in initial_products]
        for _, clusters in chain.history[n_warmup:]:
            for recorder, views in zip(recorders, clusters, strict=True):
                recorder.record_draw(views, keep_weights=False)
        product_draws = np.array([products for products, _ in chain.history[n_warmup:]])
        order = np.argsort(-product_draws[..., 0, 0].sum(axis=0), kind="stable")
        draws = [recorders[cluster].compute_draws() for cluster in order]
        return ClusterPosterior(draws, product_draws[:, order])

    def _make_cca_sampler(self, products: np.ndarray) -> FullNoiseSampler:
        """Return a sampler that draws Ψ at any rank, because the labels are drawn given Ψ."""
        statistics = SufficientStatistics((PatternStatistics.from_products(products),), self.ranks)
        sampler = make_full_noise_sampler(statistics, self.n_components)
        return replace(sampler, max_explicit_noise_rank=np.inf)

    def _advance_chain(self, chain: _ClusterChain) -> _ClusterChain:
        """Draw the parameters of each cluster given the labels, then the labels given those."""
        states, clusters, rng = [], [], chain.rng
        for products, state in zip(chain.products, chain.states, strict=True):
            sampler = self._make_cca_sampler(products)
            for _ in range(SWEEPS_PER_PASS):
                state = sampler.run_sweep(state, rng)
            states.append(state)
            clusters.append(sampler.extract_parameters(state))
        mixture = self._make_mixture(rng.dirichlet(chain.products[:, 0, 0]), clusters)
        summary = self.run_pass(ClusterAssignment(mixture, int(rng.integers(2**63))))
        products = summary.products[: len(states)]
        # A cluster with too few samples for a covariance has an improper posterior, so it keeps its
        # previous samples.
        products = np.where(products[:, :1, :1] > len(products[0]), products, chain.products)
        return _ClusterChain(rng, products, states, [*chain.history, (products, clusters)])

    def _make_mixture(
        self, weights: np.ndarray, clusters: list[list[ViewParameters]]
    ) -> GaussianMixture:
        """Return the mixture of `clusters`, followed by the outlier clusters."""
        moments = [
            sum_expected_products(
                np.vstack([x.coefficients, y.coefficients])[None],
                [x.noise_covariance, y.noise_covariance],
            )
            for x, y in clusters
        ]
        _, means, covariances = extract_cluster_moments(np.array(moments))
        mixture = GaussianMixture.from_covariances(weights, means, covariances)
        fields = zip(mixture, self.outlier_clusters, strict=True)
        return GaussianMixture(*map(np.concatenate, fields))


def compute_predictive_mixture(
    posterior: ClusterPosterior, ranks: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the proportions, means and covariances of the mixture that labels the samples.

    Most parameters describe the marginal distribution of one view. Shrinking the marginals toward
    their pooled value, to the extent that the clusters agree in them, reduces the variance of the
    labels. Iterative proportional fitting imposes the shrunk marginals on each cluster's posterior
    predictive distribution while preserving the dependency between the views.
    """
    sizes = posterior.mean_sizes
    moments = np.array([draws.product_sums / draws.product_sums[0, 0] for draws in posterior.draws])
    targets = []
    for columns in SufficientStatistics((), ranks).columns:
        indices = np.r_[0, columns]
        shrinkage = _estimate_marginal_shrinkage(posterior.products[..., indices, :][..., indices])
        marginals = moments[:, indices][..., indices]
        pooled = np.average(marginals, 0, sizes)
        targets.append((indices, (1 - shrinkage) * marginals + shrinkage * pooled))
    for indices, target in PROPORTIONAL_FITTING_ITERATIONS * targets:
        marginals = moments[:, indices][..., indices]
        inverses = np.linalg.pinv(marginals, rtol=MIN_RELATIVE_VARIANCE, hermitian=True)
        regression_weights = inverses @ moments[:, indices]
        regression_weights[..., indices] = np.eye(len(indices))
        moments = moments + regression_weights.mT @ (target - marginals) @ regression_weights
    return sizes / sizes.sum(), *extract_cluster_moments(moments)[1:]


def _estimate_marginal_shrinkage(products: np.ndarray) -> float:
    """Return the James-Stein factor: the fraction of the clusters' differences that is noise.

    `products` holds the cross products of one view, by draw and cluster. The noise comprises the
    sampling variance of the data and the posterior variance of the labels.
    """
    counts, total = products[..., :1, :1], products.sum(axis=(0, 1))
    pooled = total / total[0, 0]
    whitener = compute_whitener(add_diagonal(pooled, MIN_NOISE_VARIANCE))
    deviations = whitener @ (products / counts - pooled) @ whitener.T
    deviations *= np.sqrt(counts / 2)
    n_parameters = (products.shape[1] - 1) * (len(total) * (len(total) + 1) / 2 - 1)
    expected = n_parameters + deviations.var(axis=0).sum()
    observed = np.sum(deviations.mean(axis=0) ** 2)
    return float(expected / observed) if observed > expected else 1.0
