"""Draws the cross products of per-sample latent variables without reading the samples.

Let V = [1, X, Y] be the data with an intercept column, and let U = [1, Z] be the latent variables.
Given the parameters, U = VA + ELᵀ with E standard normal, where A is `regression_weights` and L
is `covariance_sqrt`. Factorize V = OR with O orthonormal. Then G = OᵀE is standard normal, and the
rest of E is independent of G and enters only as a Wishart matrix. So with the projection
Q = OᵀU = RA + GLᵀ, exactly in distribution,

    VᵀU = RᵀQ    and    UᵀU = QᵀQ + L Wishart(n - rows of R, I) Lᵀ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from daskdep_workers.kernels.wishart import (
    add_diagonal,
    compute_qr_factor,
    compute_whitener,
    draw_wishart_factor,
)

BOTH_VIEWS = 0, 1
"""The indices of x and y."""
OVERRELAXATION = -0.95
"""The correlation between successive overrelaxed draws."""


def overrelax_deviation(deviation: np.ndarray, independent_draw: np.ndarray) -> np.ndarray:
    """Return a Gaussian's next deviation from its mean, anticorrelated with `deviation`.

    The update preserves the distribution of `independent_draw`, and suppresses the random walk of a
    Gibbs sampler on strongly correlated variables (Adler 1981).
    """
    return OVERRELAXATION * deviation + (1 - OVERRELAXATION**2) ** 0.5 * independent_draw


class LatentProducts(NamedTuple):
    """The cross products VᵀU and UᵀU."""

    cross: np.ndarray
    latent: np.ndarray


def sum_latent_products(terms: Sequence[LatentProducts]) -> LatentProducts:
    return reduce(
        lambda total, term: LatentProducts(total.cross + term.cross, total.latent + term.latent),
        terms,
    )


class LatentDraw(NamedTuple):
    """One draw of U."""

    view_products: list[LatentProducts]
    """For each view, the cross products over the samples in which it is observed."""
    latent_gram: np.ndarray
    """UᵀU over all samples."""
    projections: list[np.ndarray]
    """Q of each observation pattern."""


class PatternStatistics(NamedTuple):
    """The samples in which the same `views` are observed. A missing view has zeros in V."""

    n_samples: int
    views: tuple[int, ...]
    products: np.ndarray
    """VᵀV, recomputed from R so that rounding leaves no negative eigenvalue."""
    qr_factor: np.ndarray
    """R, with at most `n_samples` rows."""

    @classmethod
    def from_products(
        cls, products: np.ndarray, views: tuple[int, ...] = BOTH_VIEWS
    ) -> PatternStatistics:
        """Factorize VᵀV of any rank. R is triangular, so eigenvector signs do not affect it."""
        n_samples = round(products[0, 0])
        eigenvalues, eigenvectors = np.linalg.eigh(products)
        scaled_vectors = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
        qr_factor = compute_qr_factor(scaled_vectors.T[-n_samples:])
        return cls(n_samples, views, qr_factor.T @ qr_factor, qr_factor)

    def draw_products(
        self, regression_weights: np.ndarray, covariance_sqrt: np.ndarray, rng: np.random.Generator
    ) -> LatentProducts:
        """Draw the cross products of U."""
        projection = self.draw_projection(regression_weights, covariance_sqrt, rng)
        return self.draw_products_from_projection(projection, covariance_sqrt, rng)

    def draw_projection(
        self,
        regression_weights: np.ndarray,
        covariance_sqrt: np.ndarray,
        rng: np.random.Generator,
        current: np.ndarray | None = None,
    ) -> np.ndarray:
        """Draw Q, with overrelaxation if its `current` value is given."""
        mean = self.qr_factor @ regression_weights
        deviation = rng.standard_normal((len(mean), covariance_sqrt.shape[1])) @ covariance_sqrt.T
        if current is not None:
            deviation = overrelax_deviation(current - mean, deviation)
        return mean + deviation

    def draw_products_from_projection(
        self, projection: np.ndarray, covariance_sqrt: np.ndarray, rng: np.random.Generator
    ) -> LatentProducts:
        """Draw the cross products of U given Q."""
        dof = self.n_samples - len(projection)
        residual = covariance_sqrt @ draw_wishart_factor(dof, covariance_sqrt.shape[1], rng)
        latent_gram = projection.T @ projection + residual @ residual.T
        return LatentProducts(self.qr_factor.T @ projection, latent_gram)


class ViewLikelihood(Protocol):
    """The terms of a view's likelihood of z, for coefficients C = [μ, W] and noise covariance Ψ."""

    @property
    def precision_product(self) -> np.ndarray:
        """Ψ⁻¹C."""

    @property
    def gram(self) -> np.ndarray:
        """CᵀΨ⁻¹C."""


def compute_latent_sqrt(gram: np.ndarray) -> np.ndarray:
    """Return a square root of the covariance of U given views whose Gram matrices sum to `gram`."""
    latent_sqrt = np.zeros((len(gram), len(gram) - 1))
    latent_sqrt[1:] = compute_whitener(add_diagonal(gram[1:, 1:], 1)).T
    return latent_sqrt


@dataclass(frozen=True)
class SufficientStatistics:
    """The data as the samplers use it. The first pattern holds the samples with both views."""

    patterns: tuple[PatternStatistics, ...]
    ranks: tuple[int, int]
    """The number of columns of each view in V."""

    @cached_property
    def columns(self) -> tuple[slice, slice]:
        """The columns of each view in V."""
        x_rank, y_rank = self.ranks
        return slice(1, 1 + x_rank), slice(1 + x_rank, 1 + x_rank + y_rank)

    @cached_property
    def view_scatters(self) -> list[np.ndarray]:
        """XᵀX and YᵀY, each over all samples in which the view is observed."""
        products = np.sum([pattern.products for pattern in self.patterns], axis=0)
        return [products[columns, columns] for columns in self.columns]

    def draw_latent(
        self,
        likelihoods: Sequence[ViewLikelihood],
        rng: np.random.Generator,
        current_projections: Sequence[np.ndarray] = (),
    ) -> LatentDraw:
        """Draw U, with overrelaxation if the current Q of each pattern is given."""
        projections, products = [], []
        for pattern, current in zip_longest(self.patterns, current_projections):
            regression_weights, latent_sqrt = self.compute_latent_posterior(
                pattern.views, likelihoods
            )
            projections.append(
                pattern.draw_projection(regression_weights, latent_sqrt, rng, current)
            )
            products.append(
                pattern.draw_products_from_projection(projections[-1], latent_sqrt, rng)
            )
        pairs = list(zip(products, self.patterns, strict=True))
        view_products = [
            sum_latent_products([term for term, pattern in pairs if view in pattern.views])
            for view in BOTH_VIEWS
        ]
        return LatentDraw(view_products, sum_latent_products(products).latent, projections)

    def compute_latent_posterior(
        self, views: Sequence[int], likelihoods: Sequence[ViewLikelihood]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the regression weights A and the covariance square root L of U given `views`."""
        gram = likelihoods[views[0]].gram
        if len(views) == 2:
            gram = gram + likelihoods[views[1]].gram
        latent_sqrt = compute_latent_sqrt(gram)
        regression_weights = self.compute_information_weights(views, likelihoods) @ (
            latent_sqrt @ latent_sqrt.T
        )
        regression_weights[0, 0] = 1
        return regression_weights, latent_sqrt

    def compute_information_weights(
        self, views: Sequence[int], likelihoods: Sequence[ViewLikelihood]
    ) -> np.ndarray:
        """Return the weights on V of the information vector Σ (view - μ)ᵀΨ⁻¹C, over `views`."""
        regression_weights = np.zeros((1 + sum(self.ranks), len(likelihoods[0].gram)))
        for view in views:
            regression_weights[0] -= likelihoods[view].gram[0]
            regression_weights[self.columns[view]] = likelihoods[view].precision_product
        return regression_weights


class ViewParameters(NamedTuple):
    """One draw of the parameters of a view, whose covariance is Σ = WWᵀ + Ψ.

    A view with more features than samples is represented in the span of its samples. The last two
    fields describe the orthogonal complement of that span.
    """

    coefficients: np.ndarray
    """C = [μ, W]."""
    noise_covariance: np.ndarray
    """Ψ."""
    precision_product: np.ndarray
    """Ψ⁻¹C."""
    gram: np.ndarray
    """CᵀΨ⁻¹C."""
    complement_precision_product: np.ndarray
    """Any matrix with the same Gram matrix as the rows of Ψ⁻¹C in the complement."""
    complement_variance: float


def sum_expected_products(coefficients: np.ndarray, noise_sums: Sequence[np.ndarray]) -> np.ndarray:
    """Return the expected cross products of one sample [1, x, y], summed over draws.

    `coefficients` has shape (draws, coordinates of both views, columns of C), and `noise_sums`
    holds each view's sum of Ψ.
    """
    intercept = np.broadcast_to(np.eye(1, coefficients.shape[2]), coefficients[:, :1].shape)
    joint = np.hstack(list(np.concatenate([intercept, coefficients], axis=1)))
    products, y_start = joint @ joint.T, 1 + len(noise_sums[0])
    products[1:y_start, 1:y_start] += noise_sums[0]
    products[y_start:, y_start:] += noise_sums[1]
    return products
