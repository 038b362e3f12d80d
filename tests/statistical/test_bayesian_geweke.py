"""Geweke's joint-distribution test of each sampler.

Alternating a draw of the data given the parameters with a sweep must leave the prior invariant.
The priors and likelihoods here are written from the model definitions, without the samplers' code.
"""

import numpy as np
import pytest
from scipy.stats import invwishart, ortho_group

from daskdep.methods.bayesian._dirichlet_process import DirichletProcessSampler, MixtureState
from daskdep_workers.kernels.bayesian.full_noise import (
    FullNoisePrior,
    FullNoiseSampler,
    FullNoiseView,
)
from daskdep_workers.kernels.bayesian.latent_products import PatternStatistics, SufficientStatistics
from daskdep_workers.kernels.bayesian.low_rank_noise import (
    LowRankNoisePrior,
    LowRankNoiseSampler,
    LowRankNoiseState,
    LowRankNoiseView,
)

LONG_CHAIN_LENGTH = 24_000
CHAIN_LENGTHS = [1500, pytest.param(LONG_CHAIN_LENGTH, marks=pytest.mark.slow)]
BATCH_COUNT = 30


def assert_prior_is_invariant(model, length):
    rng = np.random.default_rng(length)
    prior_draws = np.array([model.summarize_state(model.draw_prior(rng)) for _ in range(length)])
    state, chain = model.draw_prior(rng), []
    for _ in range(length):
        state = model.advance_state(state, rng)
        chain.append(model.summarize_state(state))
    for quantiles in np.quantile(prior_draws, [0.2, 0.5, 0.8], axis=0):
        expected = (prior_draws <= quantiles).mean(axis=0)
        is_below = np.array(chain) <= quantiles
        batch_means = is_below.reshape(BATCH_COUNT, -1, len(quantiles)).mean(axis=1)
        chain_variance = batch_means.var(axis=0, ddof=1) / BATCH_COUNT
        standard_errors = np.sqrt(chain_variance + expected * (1 - expected) / length)
        assert (np.abs(batch_means.mean(axis=0) - expected) <= 4 * standard_errors).all()


def make_statistics(x, y, n_unpaired):
    """Treat y as missing in the first `n_unpaired` samples, and x in the next `n_unpaired`."""
    points, y_start = np.column_stack([np.ones(len(x)), x, y]), 1 + x.shape[1]
    x_only, y_only, paired = np.split(points, [n_unpaired, 2 * n_unpaired])
    x_only[:, y_start:] = y_only[:, 1:y_start] = 0
    groups = [
        PatternStatistics.from_products(rows.T @ rows, views)
        for views, rows in {(0, 1): paired, (0,): x_only, (1,): y_only}.items()
        if len(rows)
    ]
    return SufficientStatistics(tuple(groups), (x.shape[1], y.shape[1]))


def draw_views(coefficients, noise_factors, n_samples, rng):
    latent = rng.standard_normal((n_samples, coefficients[0].shape[1] - 1))
    regressors = np.column_stack([np.ones(n_samples), latent])
    return [
        regressors @ regression_weights.T
        + rng.standard_normal((n_samples, len(regression_weights))) @ cholesky.T
        for regression_weights, cholesky in zip(coefficients, noise_factors, strict=True)
    ]


def summarize_factors(x, y, x_noise, y_noise):
    """Return test statistics of each view's coefficients [μ, W] and noise variance."""
    cross_covariance = x[:, 1:] @ y[:, 1:].T
    return [
        *(x[0, 0], y[1, 0] ** 2, x[:, 1] @ x[:, 1], y[:, 2] @ y[:, 2], abs(x[:, 1] @ x[:, 2])),
        *((x[0, 1:] ** 2).sum() / x_noise, (y[0, 1:] ** 2).sum() / y_noise),
        *(cross_covariance[0, 0], (cross_covariance**2).sum() / x_noise / y_noise),
        *(x_noise, y_noise),
    ]


class FullNoiseModel:
    prior = FullNoisePrior(2.0, 0.4, 0.5, 6.0, (np.array([1.5, 2.5, 3.5]), np.ones(2)))

    def __init__(self, n_samples, n_unpaired):
        self.n_samples, self.n_unpaired = n_samples, n_unpaired

    def draw_prior(self, rng):
        prior, state = self.prior, []
        variances = np.r_[prior.mean_variance, prior.ard_scale / rng.gamma(prior.ard_shape, size=2)]
        for scale in prior.noise_scales:
            noise = invwishart.rvs(prior.noise_dof, np.diag(scale), random_state=rng)
            normals = rng.standard_normal((len(scale), 3)) * np.sqrt(variances)
            state.append(FullNoiseView.from_parameters(np.linalg.cholesky(noise) @ normals, noise))
        return state

    def advance_state(self, state, rng):
        coefficients, noise_factors, _ = zip(*(view.regression for view in state), strict=True)
        x, y = draw_views(coefficients, noise_factors, self.n_samples, rng)
        sampler = FullNoiseSampler(make_statistics(x, y, self.n_unpaired), self.prior, 2)
        return sampler.run_sweep(state, rng)

    def summarize_state(self, state):
        x, y = (view.regression for view in state)
        x_noise, y_noise = x.noise_factor @ x.noise_factor.T, y.noise_factor @ y.noise_factor.T
        summary = summarize_factors(x.coefficients, y.coefficients, x_noise[0, 0], y_noise[0, 0])
        return [*summary, x_noise[0, 1], np.linalg.det(y_noise)]


class LowRankNoiseModel:
    """x has more features than samples, so each sweep works in the span of its samples."""

    feature_counts, n_samples, n_unpaired = (9, 2), 6, 1
    prior = LowRankNoisePrior(2.0, (0.5, 1.0), 3.0, (3.0, 1.0), (0.3, 0.6))

    def draw_prior(self, rng):
        prior, state = self.prior, []
        for view, feature_count in enumerate(self.feature_counts):
            alpha = rng.gamma(prior.ard_shape, size=2) / prior.ard_rates[view]
            alpha = np.r_[1 / prior.mean_variances[view], alpha]
            tau = rng.gamma(prior.noise_shape) / prior.noise_rates[view]
            state.append((rng.standard_normal((feature_count, 3)) / np.sqrt(alpha), tau, alpha))
        return state

    def advance_state(self, state, rng):
        (x_coefficients, *x_precisions), (y_coefficients, *y_precisions) = state
        noise_factors = [
            np.eye(len(regression_weights)) / np.sqrt(tau) for regression_weights, tau, _ in state
        ]
        x, y = draw_views([x_coefficients, y_coefficients], noise_factors, self.n_samples, rng)
        observed_x = np.delete(x, range(self.n_unpaired, 2 * self.n_unpaired), axis=0)
        span, complement = np.split(np.linalg.svd(observed_x)[2], [len(observed_x)])
        views = [
            LowRankNoiseView(
                span @ x_coefficients,
                complement @ x_coefficients,
                x_coefficients.T @ x_coefficients,
                *x_precisions,
            ),
            LowRankNoiseView(
                y_coefficients, y_coefficients[:0], y_coefficients.T @ y_coefficients, *y_precisions
            ),
        ]
        statistics = make_statistics(x @ span.T, y, self.n_unpaired)
        sampler = LowRankNoiseSampler(statistics, self.prior, self.feature_counts, None)
        state = sampler.run_sweep(LowRankNoiseState(views), rng)
        x_view, y_view = sampler.run_sweep(state, rng).views  # Only this sweep overrelaxes Z.
        rotation = ortho_group.rvs(len(complement), random_state=rng)[:, : len(x_view.complement)]
        x_coefficients = span.T @ x_view.coefficients + complement.T @ rotation @ x_view.complement
        return [
            (x_coefficients, x_view.noise_precision, x_view.precisions),
            (y_view.coefficients, y_view.noise_precision, y_view.precisions),
        ]

    def summarize_state(self, state):
        (x, x_tau, x_alpha), (y, y_tau, y_alpha) = state
        standardized_norm = x_alpha[1] * x[:, 1] @ x[:, 1]
        summary = summarize_factors(x, y, 1 / x_tau, 1 / y_tau)
        return [*summary, x_alpha[1], y_alpha[2], standardized_norm]


class DirichletProcessModel:
    """The state is the cluster sizes and s. The clusters' parameters are drawn with the data."""

    n_samples, subsample_size, concentration, scale_prior = 8, 6, 0.8, (4.0, 2.0)

    def draw_prior(self, rng):
        labels = []
        for _ in range(self.n_samples):  # The Chinese restaurant process.
            weights = np.r_[np.bincount(labels) if labels else [], self.concentration]
            labels.append(rng.choice(len(weights), p=weights / weights.sum()))
        return np.bincount(labels), rng.gamma(self.scale_prior[0]) / self.scale_prior[1]

    def advance_state(self, state, rng):
        (sizes, scale), clusters = state, []
        for size in sizes:
            cholesky = np.linalg.cholesky(invwishart.rvs(5, scale * np.eye(2), random_state=rng))
            whitened = rng.standard_normal(2) / np.sqrt(0.7) + rng.standard_normal((size, 2))
            clusters.append(np.column_stack([np.ones(size), whitened @ cholesky.T]))
        points, indices = rng.permutation(np.vstack(clusters)), np.arange(self.n_samples)
        sampler = DirichletProcessSampler(
            points[: self.subsample_size],
            indices[: self.subsample_size],
            view_projections=(np.eye(3)[:, [1]], np.eye(3)[:, [2]]),
            concentration=self.concentration,
            max_clusters=99,
            mean_precision=0.7,
            extra_dof=3,
            scale_prior=self.scale_prior,
        )
        state = sampler.run_sweep(
            MixtureState(np.array([cluster.T @ cluster for cluster in clusters]), scale),
            rng,
            run_pass=lambda assignment: assignment.summarize_rows(points, indices),
        )
        return np.round(state.products[:, 0, 0]).astype(int), state.scale

    def summarize_state(self, state):
        sizes, scale = state
        return [len(sizes), sizes.max(), (sizes == 1).sum(), sizes @ sizes, scale]


@pytest.mark.parametrize("length", CHAIN_LENGTHS)
@pytest.mark.parametrize(
    ("n_samples", "n_unpaired"),
    [
        pytest.param(3, 0, marks=pytest.mark.slow),
        pytest.param(7, 0, marks=pytest.mark.slow),
        (16, 3),
    ],
)
def test_full_noise_sampler_preserves_prior(n_samples, n_unpaired, length):
    assert_prior_is_invariant(FullNoiseModel(n_samples, n_unpaired), length)


@pytest.mark.parametrize("length", CHAIN_LENGTHS)
def test_low_rank_noise_sampler_preserves_prior(length):
    assert_prior_is_invariant(LowRankNoiseModel(), length)


@pytest.mark.slow
def test_dirichlet_process_sampler_preserves_prior():
    assert_prior_is_invariant(DirichletProcessModel(), LONG_CHAIN_LENGTH)
