"""The Gibbs sampler of Bayesian CCA with full noise covariances (Klami 2008, equation 5.2).

    β_i ~ IG(α₀, β₀),   Ψ ~ IW(S₀, ν₀),   w_i ~ N(0, β_i Ψ),   μ ~ N(0, σ₀² Ψ),
    z ~ N(0, I),   view ~ N(μ + W z, Ψ),

for both views, with β shared. Klami has I in place of Ψ in the priors of W and μ. Scaling by Ψ is
the same prior in whitened coordinates: its shrinkage does not depend on the conditioning of the
views, and moving view-specific variation from Ψ into W does not increase it.

V, U, C and the other symbols are defined in `latent_products`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.bayesian.latent_products import (
    BOTH_VIEWS,
    LatentProducts,
    PatternStatistics,
    SufficientStatistics,
    ViewParameters,
    compute_latent_sqrt,
    sum_latent_products,
)
from daskdep_workers.kernels.bayesian.mcmc_updates import draw_parameter_expansion
from daskdep_workers.kernels.bayesian.precision_products import (
    RegressionExpectation,
    draw_precision_products,
)
from daskdep_workers.kernels.wishart import (
    RegressionDraw,
    add_diagonal,
    compute_cholesky,
    compute_log_determinant,
    compute_whitener,
    draw_regression,
    draw_wishart_factor,
    invert_lower,
)

INITIAL_OVERDISPERSION = 3
"""The distance between the initial states of chains, in posterior standard deviations."""
MAX_NOISE_INFLATION = 0.15
"""The relative increase of the noise covariance when z is integrated out."""
JITTER = 1e-12
MAX_EXPLICIT_NOISE_RANK = 48


class FullNoisePrior(NamedTuple):
    """The hyperparameters α₀, β₀, σ₀², ν₀ and S₀."""

    ard_shape: float
    ard_scale: float
    mean_variance: float
    noise_dof: float
    noise_scales: tuple[np.ndarray, ...]
    """The diagonal of each view's S₀."""


class FullNoiseView(NamedTuple):
    """The state of one view: Ψ⁻¹C and CᵀΨ⁻¹C, which are sufficient for every move."""

    precision_product: np.ndarray
    gram: np.ndarray
    regression: RegressionDraw | RegressionExpectation | None = None
    """After a sweep: C and Ψ, or their expectation given Z if Ψ is not drawn."""

    @classmethod
    def from_regression(cls, regression: RegressionDraw) -> FullNoiseView:
        whitened = regression.whitener @ regression.coefficients
        return cls(regression.whitener.T @ whitened, whitened.T @ whitened, regression)

    @classmethod
    def from_parameters(
        cls, coefficients: np.ndarray, noise_covariance: np.ndarray
    ) -> FullNoiseView:
        cholesky = compute_cholesky(noise_covariance)
        return cls.from_regression(RegressionDraw(coefficients, cholesky, invert_lower(cholesky)))

    def downdate_noise(self, latent_sqrt: np.ndarray) -> FullNoiseView:
        """Subtract CLLᵀCᵀ from Ψ by the Woodbury identity, where L is `latent_sqrt`.

        Raise `LinAlgError` if the difference is not positive definite.
        """
        capacitance = add_diagonal(-latent_sqrt.T @ self.gram @ latent_sqrt, 1)
        factor = latent_sqrt @ compute_whitener(capacitance).T
        update = self.gram @ factor
        return FullNoiseView(
            self.precision_product + self.precision_product @ factor @ update.T,
            self.gram + update @ update.T,
        )


type FullNoiseState = list[FullNoiseView]


@dataclass(frozen=True)
class FullNoiseSampler:
    """The sampler. β and Z are redrawn in every sweep, so they are not part of its state."""

    statistics: SufficientStatistics
    prior: FullNoisePrior
    n_factors: int
    max_explicit_noise_rank: float = MAX_EXPLICIT_NOISE_RANK
    """Ψ itself is drawn for views up to this rank."""
    _scatters: list[np.ndarray] = field(init=False)
    """Each view's scatter matrix plus S₀."""
    _whiteners: dict[int, np.ndarray] = field(init=False)
    """The whiteners of `_scatters`, for the views whose Ψ is not drawn."""

    def __post_init__(self) -> None:
        scatters = list(map(add_diagonal, self.statistics.view_scatters, self.prior.noise_scales))
        max_rank = max(self.max_explicit_noise_rank, 2 * (self.n_factors + 1))
        whiteners = {
            view: compute_whitener(scatter)
            for view, scatter in enumerate(scatters)
            if len(scatter) > max_rank
        }
        object.__setattr__(self, "_scatters", scatters)
        object.__setattr__(self, "_whiteners", whiteners)

    @property
    def sweep_seconds(self) -> float:
        """The approximate duration of a sweep, from the dimensions alone."""
        return 5e-4 + 1.2e-9 * (self.n_factors + 1) * (sum(self.statistics.ranks) + 50) ** 2

    def draw_initial_state(self, rng: np.random.Generator) -> FullNoiseState:
        """Return the maximum-likelihood solution for an overdispersed draw of the covariance."""
        paired, view_columns = self.statistics.patterns[0], self.statistics.columns
        moments = paired.products / paired.n_samples
        for columns, scale in zip(view_columns, self.prior.noise_scales, strict=True):
            moments[columns, columns] += np.diag(scale / paired.n_samples)
        dof = paired.n_samples / INITIAL_OVERDISPERSION**2 + 2 * len(moments)
        joint_cholesky = compute_cholesky(moments) @ draw_wishart_factor(dof, len(moments), rng)
        mean, joint_cholesky = (
            joint_cholesky[:, 0] / joint_cholesky[0, 0],
            joint_cholesky / np.sqrt(dof),
        )

        blocks = [joint_cholesky[columns, 1:] for columns in view_columns]
        cholesky_factors = [compute_cholesky(block @ block.T) for block in blocks]
        x, y = (
            invert_lower(cholesky) @ block
            for cholesky, block in zip(cholesky_factors, blocks, strict=True)
        )
        left, correlation, right = np.linalg.svd(x @ y.T)
        leading = slice(self.n_factors)
        signs = np.sign(left[0, leading])
        state = []
        for columns, cholesky, vectors in zip(
            view_columns, cholesky_factors, (left, right.T), strict=True
        ):
            loadings = cholesky @ vectors[:, leading] * signs * np.sqrt(correlation[leading])
            coefficients = np.column_stack([mean[columns], loadings])
            noise_covariance = cholesky @ cholesky.T - loadings @ loadings.T
            state.append(FullNoiseView.from_parameters(coefficients, noise_covariance))
        return state

    def run_sweep(self, state: FullNoiseState, rng: np.random.Generator) -> FullNoiseState:
        """Take a collapsed step for each view, then a Gibbs step.

        A Gibbs step moves small loadings by only 1/√n. The collapsed steps do not slow down with n.
        """
        state = list(state)
        for view in BOTH_VIEWS:
            precisions = self._draw_precisions(state, rng)
            state[view] = self._take_collapsed_step(view, state, precisions, rng)
        return self._take_gibbs_step(state, self._draw_precisions(state, rng), rng)

    def extract_parameters(self, state: FullNoiseState) -> list[ViewParameters]:
        """Return each view's parameters from the state after a sweep."""
        views = []
        for (product, gram, regression), scatter in zip(state, self._scatters, strict=True):
            assert regression is not None
            if isinstance(regression, RegressionDraw):
                noise = regression.noise_factor @ regression.noise_factor.T
            else:
                noise = -regression.explained_sqrt @ regression.explained_sqrt.T
                noise += scatter
                noise *= regression.weight
            views.append(
                ViewParameters(regression.coefficients, noise, product, gram, product[:0], 0)
            )
        return views

    def _draw_precisions(self, state: FullNoiseState, rng: np.random.Generator) -> np.ndarray:
        """Return the prior precision of each column of C: 1/σ₀², then a draw of each 1/β."""
        squared_norms = state[0].gram.diagonal() + state[1].gram.diagonal()
        shape = self.prior.ard_shape + sum(self.statistics.ranks) / 2
        rates = self.prior.ard_scale + squared_norms / 2
        precisions = rng.standard_gamma(shape, len(rates)) / rates
        precisions[0] = 1 / self.prior.mean_variance
        return precisions

    def _take_gibbs_step(
        self, state: FullNoiseState, precisions: np.ndarray, rng: np.random.Generator
    ) -> FullNoiseState:
        """Draw Z, then a change of basis of z, then each view's regression on Z."""
        view_products, latent_gram, _ = self.statistics.draw_latent(state, rng)
        gram, rates = state[0].gram + state[1].gram, self.prior.ard_scale * precisions
        transform, multipliers = draw_parameter_expansion(
            latent_gram, gram[None], precisions[None], self.prior.ard_shape, rates, rng
        )
        inverse = np.linalg.inv(transform)
        transformed = [
            LatentProducts(cross @ inverse.T, inverse @ latent @ inverse.T)
            for cross, latent in view_products
        ]
        return [
            self._draw_regression(view, transformed[view], precisions * multipliers, rng)
            for view in BOTH_VIEWS
        ]

    def _take_collapsed_step(
        self, view: int, state: FullNoiseState, precisions: np.ndarray, rng: np.random.Generator
    ) -> FullNoiseView:
        """Update the parameters of `view` by Metropolis-Hastings, with Z integrated out.

        Given the other view, this one is a regression on E[z | other] with the noise covariance
        Ω = Ψ + W Cov[z | other] Wᵀ. Its conjugate posterior is the proposal. That places the prior
        on Ω instead of Ψ, which the acceptance ratio corrects. To keep Ω close to Ψ, the step also
        conditions on an auxiliary variable: a noisy observation of the high-SNR components of z.
        """
        signal_to_noise = self.statistics.ranks[view] / precisions
        auxiliary_precision = np.diag(
            np.maximum(signal_to_noise / MAX_NOISE_INFLATION - 1 - signal_to_noise, 0)
        )
        auxiliary_precision[0, 0] = 0
        latent_sqrt = compute_latent_sqrt(state[1 - view].gram + auxiliary_precision)
        products = [
            self._draw_conditional_mean_products(
                pattern, 1 - view, state, auxiliary_precision, latent_sqrt, rng
            )
            for pattern in self.statistics.patterns
            if view in pattern.views
        ]
        collapsed = self._draw_regression(view, sum_latent_products(products), precisions, rng)
        log_uniform, current = -rng.standard_exponential(), state[view]
        try:
            proposed = collapsed.downdate_noise(latent_sqrt)
        except np.linalg.LinAlgError:
            return current
        proposed_ratio, current_ratio = (
            self._compute_log_prior_ratio(view, candidate, latent_sqrt, precisions)
            for candidate in (proposed, current)
        )
        return proposed if log_uniform < proposed_ratio - current_ratio else current

    def _draw_conditional_mean_products(
        self,
        pattern: PatternStatistics,
        other_view: int,
        state: FullNoiseState,
        auxiliary_precision: np.ndarray,
        latent_sqrt: np.ndarray,
        rng: np.random.Generator,
    ) -> LatentProducts:
        """Draw the auxiliary variable given the data; return the products of E[U | it, other view].

        An observation of z with precision H has the information vector Hz + N(0, H). If the other
        view is missing in `pattern`, it is treated as one more such observation.
        """
        posterior_weights, posterior_sqrt = self.statistics.compute_latent_posterior(
            pattern.views, state
        )
        if other_view in pattern.views:
            observed_views, precision = [other_view], auxiliary_precision[1:, 1:]
        else:
            observed_views, precision = [], (auxiliary_precision + state[other_view].gram)[1:, 1:]
        information_weights = self.statistics.compute_information_weights(observed_views, state)
        information_weights = information_weights[:, 1:] + posterior_weights[:, 1:] @ precision
        signal_sqrt = precision @ posterior_sqrt[1:]
        information_covariance = signal_sqrt @ signal_sqrt.T + precision
        jitter = JITTER * (information_covariance.diagonal() + JITTER)
        information_cholesky = compute_cholesky(add_diagonal(information_covariance, jitter))
        latent_covariance = latent_sqrt[1:] @ latent_sqrt.T
        regression_weights = information_weights @ latent_covariance
        regression_weights[0, 0] = 1
        return pattern.draw_products(
            regression_weights, latent_covariance.T @ information_cholesky, rng
        )

    def _draw_regression(
        self, view: int, products: LatentProducts, precisions: np.ndarray, rng: np.random.Generator
    ) -> FullNoiseView:
        """Draw C and Ψ of `view` from the conjugate posterior of its regression on U."""
        gram = add_diagonal(products.latent, precisions)
        cross = products.cross[self.statistics.columns[view]]
        dof = round(products.latent[0, 0]) + self.prior.noise_dof
        if view in self._whiteners:
            return FullNoiseView(
                *draw_precision_products(gram, cross, self._whiteners[view], dof, rng)
            )
        size = len(gram)
        joint = np.empty((size + len(cross),) * 2)  # Only the lower triangle is read.
        joint[:size, :size], joint[size:, :size] = gram, cross
        joint[size:, size:] = self._scatters[view]
        return FullNoiseView.from_regression(draw_regression(joint, size, dof, rng))

    def _compute_log_prior_ratio(
        self, view: int, candidate: FullNoiseView, latent_sqrt: np.ndarray, precisions: np.ndarray
    ) -> float:
        """Return log p(C, Ψ) - log p(C, Ω), using Ψ⁻¹ - Ω⁻¹ = FFᵀ with F = Ψ⁻¹C `factor`."""
        product, gram, _ = candidate
        whitener = compute_whitener(add_diagonal(latent_sqrt.T @ gram @ latent_sqrt, 1))
        factor, scale = latent_sqrt @ whitener.T, self.prior.noise_scales[view]
        exponent = self.prior.noise_dof + sum(product.shape) + 1
        quadratic_terms = scale @ (product @ factor) ** 2 + precisions @ (gram @ factor) ** 2
        return float(-exponent * compute_log_determinant(whitener) - quadratic_terms.sum() / 2)
