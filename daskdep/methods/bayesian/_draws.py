"""Reduces draws of the parameters to identifiable quantities: canonical pairs and moments."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.bayesian.latent_products import (
    BOTH_VIEWS,
    ViewParameters,
    sum_expected_products,
)

CORRELATION_RESOLUTION = 2.0**-50
"""R-hat ranks distances from the median, and those of the two middle draws are equal. With draws
that are multiples of this value, rounding errors cannot break that tie."""


class ChainDraws(NamedTuple):
    """The draws of one chain, in the principal axes of the views."""

    correlation: np.ndarray
    """Shape (draws, components)."""
    weights: list[np.ndarray]
    """For each view, shape (draws with weights, coordinates, components)."""
    complement_weights: list[np.ndarray]
    """By view and draw, a square root of the Gram matrix of the weights outside the data's span."""
    product_sums: np.ndarray
    """The expected cross products of [1, x, y], summed over draws."""
    complement_variance_sums: np.ndarray
    """Each view's variance outside the span of its samples, summed over draws."""

    def drop_odd_draws(self) -> ChainDraws:
        """Thin by a factor of 2. The sums still include every draw."""
        return self._replace(
            correlation=self.correlation[::2],
            weights=[weights[::2] for weights in self.weights],
            complement_weights=[weights[::2] for weights in self.complement_weights],
        )


def concatenate_draws(segments: Sequence[ChainDraws]) -> ChainDraws:
    """Merge consecutive segments of one chain."""
    if len(segments) == 1:
        return segments[0]
    with_weights = [segment for segment in segments if len(segment.weights[0])] or segments
    return ChainDraws(
        np.concatenate([segment.correlation for segment in segments]),
        [np.concatenate([draws.weights[view] for draws in with_weights]) for view in BOTH_VIEWS],
        [
            np.concatenate([draws.complement_weights[view] for draws in with_weights])
            for view in BOTH_VIEWS
        ],
        reduce(np.add, (segment.product_sums for segment in segments)),
        reduce(np.add, (segment.complement_variance_sums for segment in segments)),
    )


class DrawRecorder:
    """Accumulates draws, so that their canonical pairs can be computed in one vectorized call."""

    def __init__(self, n_components: int) -> None:
        self._n_components = n_components
        self._grams: list[list[np.ndarray]] = []
        self._coefficients: list[np.ndarray] = []
        self._noise_sums: list[np.ndarray] = []
        self._complement_variance_sums = np.zeros(2)
        # The draws that keep their weights, with Ψ⁻¹W of each view inside and outside the span.
        self._weight_indices: list[int] = []
        self._precision_products: list[list[np.ndarray]] = []
        self._complement_products: list[list[np.ndarray]] = []

    def __len__(self) -> int:
        return len(self._grams)

    def record_draw(self, views: Sequence[ViewParameters], *, keep_weights: bool) -> None:
        if not self._grams:
            self._noise_sums = [np.zeros_like(view.noise_covariance) for view in views]
        if keep_weights:
            self._weight_indices.append(len(self))
            self._precision_products.append([view.precision_product[:, 1:] for view in views])
            self._complement_products.append(
                [view.complement_precision_product[:, 1:] for view in views]
            )
        self._grams.append([view.gram[1:, 1:] for view in views])
        self._coefficients.append(np.vstack([view.coefficients for view in views]))
        for noise_sum, view in zip(self._noise_sums, views, strict=True):
            noise_sum += view.noise_covariance
        self._complement_variance_sums += [view.complement_variance for view in views]

    def compute_draws(self) -> ChainDraws:
        """Compute the canonical correlations and weights of the recorded draws.

        With WᵀΨ⁻¹W = EΛEᵀ, the weights Ψ⁻¹WE / √(Λ + Λ²) give whitened scores that are sufficient
        for z. Their covariance with z is F = E√(Λ / (1 + Λ)), so the canonical correlations are the
        singular values of FxᵀFy.
        """
        leading, kept = slice(self._n_components), self._weight_indices
        eigenvalues, eigenvectors = np.linalg.eigh(np.array(self._grams))
        eigenvalues = np.maximum(eigenvalues, 0)[..., None, :]
        covariance_with_z = eigenvectors * np.sqrt(eigenvalues / (1 + eigenvalues))
        left, correlation, right = np.linalg.svd(
            covariance_with_z[:, 0].mT @ covariance_with_z[:, 1]
        )
        correlation = np.clip(correlation[:, leading], CORRELATION_RESOLUTION, 1)

        # A view's weights are the regression of the other view's score on it, which avoids 1/√Λ.
        singular_vectors = np.stack([left, right.mT], axis=1)[kept][..., leading]
        score_covariance = covariance_with_z[kept] @ singular_vectors
        latent_covariance = (eigenvectors / (1 + eigenvalues))[kept] @ eigenvectors[kept].mT
        maps = latent_covariance @ score_covariance[:, ::-1] / correlation[kept, None, None]
        return ChainDraws(
            np.round(correlation / CORRELATION_RESOLUTION) * CORRELATION_RESOLUTION,
            _compute_weights(self._precision_products, maps),
            _compute_weights(self._complement_products, maps),
            sum_expected_products(np.array(self._coefficients), self._noise_sums),
            self._complement_variance_sums,
        )


def _compute_weights(products: list[list[np.ndarray]], maps: np.ndarray) -> list[np.ndarray]:
    """Multiply `products[draw][view]` by `maps[draw, view]`, and stack the draws of each view."""
    return [
        np.array([views[view] @ maps[draw, view] for draw, views in enumerate(products)])
        for view in BOTH_VIEWS
    ]
