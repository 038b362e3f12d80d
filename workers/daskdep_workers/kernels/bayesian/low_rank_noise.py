"""The Gibbs sampler of Bayesian CCA with low-rank noise (Klami, Virtanen and Kaski 2013).

    α_mi ~ Gamma(a₀, b_m),   τ_m ~ Gamma(c₀, d_m),   w_mi ~ N(0, I/α_mi),   μ_m ~ N(0, σ_m² I),
    z ~ N(0, I),   view m ~ N(μ_m + W_m z, I/τ_m).

Each view has its own α. A factor that is inactive in one view is part of the other view's noise.

The model is invariant to rotations of the features, so a view is represented in the span of its
samples. In the orthogonal complement the data are zero, and the rows of C = [μ, W] enter only by
their Gram matrix, which is Wishart. V, U and Q are defined in `latent_products`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.bayesian.latent_products import (
    BOTH_VIEWS,
    LatentProducts,
    SufficientStatistics,
    ViewParameters,
    overrelax_deviation,
)
from daskdep_workers.kernels.bayesian.mcmc_updates import (
    draw_collapsed_precisions,
    draw_parameter_expansion,
    draw_rotation,
)
from daskdep_workers.kernels.wishart import (
    add_diagonal,
    compute_cholesky,
    compute_whitener,
    draw_wishart_factor,
    invert_lower,
)

INITIAL_NOISE_STD = 0.3
"""The noise added to the unit-variance initial factors, so that chains start at distinct states."""


class LowRankNoisePrior(NamedTuple):
    """The hyperparameters a₀, b, c₀, d and σ². A tuple has one value per view."""

    ard_shape: float
    ard_rates: tuple[float, ...]
    noise_shape: float
    noise_rates: tuple[float, ...]
    mean_variances: tuple[float, ...]


class LowRankNoiseView(NamedTuple):
    """The state of one view."""

    coefficients: np.ndarray
    """The rows of C in the span of the samples."""
    complement: np.ndarray
    """Any matrix with the same Gram matrix as the other rows of C."""
    coefficient_gram: np.ndarray
    """CᵀC, over all rows."""
    noise_precision: float
    """τ."""
    precisions: np.ndarray
    """The prior precision of each column of C."""

    @property
    def precision_product(self) -> np.ndarray:
        return self.noise_precision * self.coefficients

    @property
    def gram(self) -> np.ndarray:
        return self.noise_precision * self.coefficient_gram


class LowRankNoiseState(NamedTuple):
    views: list[LowRankNoiseView]
    projections: Sequence[np.ndarray] = ()
    """Q of each observation pattern, which represents Z; empty before the first sweep."""


@dataclass(frozen=True)
class LowRankNoiseSampler:
    statistics: SufficientStatistics
    prior: LowRankNoisePrior
    feature_counts: tuple[int, ...]
    initial_weights: np.ndarray
    """The regression weights on V that give approximate factors of unit variance."""

    @property
    def sweep_seconds(self) -> float:
        """The approximate duration of a sweep, from the dimensions alone."""
        n_factors, rank = self.initial_weights.shape[1], sum(self.statistics.ranks)
        row_count = sum(len(pattern.qr_factor) for pattern in self.statistics.patterns)
        return 6e-4 + 6e-9 * n_factors**3 + 8e-11 * n_factors * rank * (row_count + rank)

    def draw_initial_state(self, rng: np.random.Generator) -> LowRankNoiseState:
        """Regress each view on a noisy version of the initial factors."""
        n_factors, paired = self.initial_weights.shape[1], self.statistics.patterns[0]
        regression_weights = np.column_stack(
            [np.eye(len(self.initial_weights), 1), self.initial_weights]
        )
        noise_sqrt = INITIAL_NOISE_STD * np.eye(n_factors + 1, n_factors, -1)
        products = paired.draw_products(regression_weights, noise_sqrt, rng)
        views = []
        for view, columns in enumerate(self.statistics.columns):
            sum_of_squares = paired.products[columns, columns].trace()
            tau = paired.n_samples * self.feature_counts[view] / sum_of_squares
            precisions = np.r_[1 / self.prior.mean_variances[view], np.full(n_factors, tau)]
            ridge_gram = add_diagonal(products.latent, precisions / tau)
            coefficients = np.linalg.solve(ridge_gram, products.cross[columns].T).T
            gram = coefficients.T @ coefficients
            views.append(LowRankNoiseView(coefficients, coefficients[:0], gram, tau, precisions))
        return LowRankNoiseState(views)

    def run_sweep(self, state: LowRankNoiseState, rng: np.random.Generator) -> LowRankNoiseState:
        """Draw Z, then each view's α, C and τ, then a change of basis of z."""
        view_products, latent_gram, projections = self.statistics.draw_latent(
            state.views, rng, state.projections
        )
        views = [
            self._draw_view(view, view_products[view], state.views[view], rng)
            for view in BOTH_VIEWS
        ]
        return self._change_basis(LowRankNoiseState(views, projections), latent_gram, rng)

    def extract_parameters(self, state: LowRankNoiseState) -> list[ViewParameters]:
        parameters = []
        for view, feature_count in zip(state.views, self.feature_counts, strict=True):
            rank, tau = len(view.coefficients), view.noise_precision
            explained = np.vdot(view.complement, view.complement) / max(feature_count - rank, 1)
            parameters.append(
                ViewParameters(
                    view.coefficients,
                    np.eye(rank) / tau,
                    view.precision_product,
                    view.gram,
                    complement_precision_product=tau * view.complement,
                    complement_variance=1 / tau + explained,
                )
            )
        return parameters

    def _draw_view(
        self,
        view: int,
        products: LatentProducts,
        current: LowRankNoiseView,
        rng: np.random.Generator,
    ) -> LowRankNoiseView:
        """Draw α with C integrated out, then C with overrelaxation, then τ.

        The standardized deviation of C from its conditional mean is independent of α, so it remains
        valid after α is updated.
        """
        prior, feature_count, tau = self.prior, self.feature_counts[view], current.noise_precision
        cross, latent_gram = products.cross[self.statistics.columns[view]], products.latent
        precision_cholesky = compute_cholesky(add_diagonal(tau * latent_gram, current.precisions))
        whitener = invert_lower(precision_cholesky)
        covariance = whitener.T @ whitener
        mean = tau * cross @ covariance
        deviation = overrelax_deviation(
            (current.coefficients - mean) @ precision_cholesky, rng.standard_normal(mean.shape)
        )
        ard_prior = prior.ard_shape, prior.ard_rates[view]
        precisions = draw_collapsed_precisions(
            current.precisions, covariance, mean.T @ mean, feature_count, ard_prior, rng
        )

        whitener = compute_whitener(add_diagonal(tau * latent_gram, precisions))
        coefficients = (tau * cross @ whitener.T + deviation) @ whitener
        complement = (
            draw_wishart_factor(feature_count - len(cross), len(latent_gram), rng).T @ whitener
        )
        gram = coefficients.T @ coefficients + complement.T @ complement

        squared_error = (
            self.statistics.view_scatters[view].trace()
            - 2 * np.vdot(coefficients, cross)
            + np.vdot(gram, latent_gram)
        )
        shape = prior.noise_shape + round(latent_gram[0, 0]) * feature_count / 2
        tau = rng.standard_gamma(shape) / (prior.noise_rates[view] + max(squared_error, 0) / 2)
        return LowRankNoiseView(coefficients, complement, gram, tau, precisions)

    def _change_basis(
        self, state: LowRankNoiseState, latent_gram: np.ndarray, rng: np.random.Generator
    ) -> LowRankNoiseState:
        """Apply parameter expansion and a rotation to z, then redraw α."""
        ard_shape, ard_rates = self.prior.ard_shape, np.array(self.prior.ard_rates)
        precisions = np.array([view.precisions for view in state.views])
        grams = np.array([view.coefficient_gram for view in state.views])
        transform, _ = draw_parameter_expansion(
            latent_gram, grams, precisions, 2 * ard_shape, ard_rates @ precisions, rng
        )
        shapes = ard_shape + np.array(self.feature_counts) / 2
        rotation = draw_rotation(transform.T @ grams @ transform, shapes, ard_rates, rng)
        transform = transform @ rotation
        grams, inverse = transform.T @ grams @ transform, np.linalg.inv(transform).T
        rates = ard_rates[:, None] + grams.diagonal(0, 1, 2)[:, 1:] / 2
        precisions[:, 1:] = rng.standard_gamma(shapes[:, None], rates.shape) / rates
        views = [
            LowRankNoiseView(
                view.coefficients @ transform,
                view.complement @ transform,
                gram,
                view.noise_precision,
                view_precisions,
            )
            for view, gram, view_precisions in zip(state.views, grams, precisions, strict=True)
        ]
        return LowRankNoiseState(views, [projection @ inverse for projection in state.projections])
