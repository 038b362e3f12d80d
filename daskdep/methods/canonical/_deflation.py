"""Estimates the factors that a later step of the step-down test removes from both views.

If j factors carry all of the dependence, the views are independent once they are removed. The
fitted scores are not those factors: a ridge biases them toward strong view-specific variation, and
the part of a factor that they miss would be detected as a further component. The factors are
therefore estimated as the j combinations of the leading scores that minimize the remaining test
statistic; the true factors would leave at least as much. Searching beyond the leading scores would
fit noise and lose most of the power.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskdep.methods.canonical._eigenproblem import compute_leading_eigenpairs
from daskdep.stats.lbfgs import LbfgsState, has_converged, initialize_lbfgs, take_lbfgs_step
from daskdep.stats.linear import MIN_DIVISOR
from daskdep_workers.execution import identity

EXTRA_SCORE_COUNT = 3
MAX_ITER = 50
TOLERANCE = 2e-3
"""In standard deviations of the statistic, or relative to it if it is above 1."""
SOFTMAX_SHARPNESS = 4
"""The inverse temperature of the smooth maximum over the ridges."""
INITIAL_OUTSIDE_NORM = 0.1
"""The initial norm of a factor's part outside both views, because 0 is a saddle point."""
RELATIVE_ROUNDING_ERROR = 1e-12
MIN_RELATIVE_EIGENVALUE = 1e-8
"""Of the candidates' Gram matrix, whose rounding error the basis would otherwise amplify."""


@dataclass(frozen=True)
class ResidualDependence:
    """The standardized trace of Hx Hy after some factors are projected out of the rows.

    H = FFᵀ for a view's whitened and shrunk rows F. The leading axes of each array are the ridge
    and the view, or the pair of views.
    """

    matrices: np.ndarray
    """Each H, in the basis of the candidate factors."""
    matrix_products: np.ndarray
    """The symmetric part of the product of each two H, in that basis."""
    traces: np.ndarray
    product_traces: np.ndarray
    """Like `traces`, over all rows and not only within the basis."""
    row_dof: int
    """The number of dimensions in which the rows vary."""

    @classmethod
    def from_basis(
        cls,
        projections: Sequence[np.ndarray],
        cross_covariance: np.ndarray,
        shrinkages: Sequence[np.ndarray],
        row_dof: int,
    ) -> ResidualDependence:
        """Restrict the factors to an orthonormal basis, given its products with the whitened views.

        A column of zeros in `projections` is a direction outside both views.
        """
        x_spectrum, y_spectrum = (shrinkage**2 for shrinkage in shrinkages)
        x_basis, y_basis = projections
        x, y = x_spectrum[..., None] * x_basis, y_spectrum[..., None] * y_basis
        mixed = x.mT @ cross_covariance @ y
        mixed = (mixed + mixed.mT) / 2
        mixed_trace = (x_spectrum @ cross_covariance**2 * y_spectrum).sum(axis=1)
        x_trace, y_trace = (x_spectrum**2).sum(axis=1), (y_spectrum**2).sum(axis=1)
        return cls(
            np.stack([x_basis.T @ x, y_basis.T @ y], axis=1),
            np.moveaxis(np.array([[x.mT @ x, mixed], [mixed, y.mT @ y]]), 2, 0),
            np.column_stack([x_spectrum.sum(axis=1), y_spectrum.sum(axis=1)]),
            np.array([[x_trace, mixed_trace], [mixed_trace, y_trace]]).T,
            row_dof,
        )

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the smooth maximum over the ridges, and its gradient in the flattened factors.

        Let A and B be the projected matrices minus their mean eigenvalues. Under rotations of the
        m remaining dimensions, tr AB has mean 0 and a variance close to 2 tr A² tr B² / m².
        """
        factors, triangle = np.linalg.qr(point.reshape(self.matrices.shape[-1], -1))
        m = self.row_dof - len(triangle)
        images, product_images = self.matrices @ factors, self.matrix_products @ factors
        removed = factors.T @ images
        means = (self.traces - removed.trace(axis1=2, axis2=3)) / m
        traces = self.product_traces - 2 * (product_images * factors).sum(axis=(3, 4))
        traces += np.einsum("riab,rjab->rij", removed, removed)
        traces -= m * means[:, None] * means[..., None]
        min_squares = RELATIVE_ROUNDING_ERROR * self.product_traces.diagonal(0, 1, 2)
        squares = np.maximum(traces.diagonal(0, 1, 2), min_squares)
        inverse_std = m / np.sqrt(2 * squares.prod(axis=1))
        z_scores = inverse_std * traces[:, 0, 1]
        exponentials = np.exp(SOFTMAX_SHARPNESS * (z_scores - z_scores.max()))
        softmax = exponentials / exponentials.sum()
        trace_derivatives = (
            inverse_std[:, None, None] * (1 - np.eye(2))
            - np.eye(2) * z_scores[:, None, None] / squares[:, None]
        )
        shifted = removed + means[..., None, None] * np.eye(len(triangle))
        half_gradients = images[:, :, None] @ shifted[:, None] - product_images
        gradient = np.tensordot(2 * trace_derivatives * softmax[:, None, None], half_gradients, 3)
        gradient = (gradient - factors @ (factors.T @ gradient)) @ np.linalg.inv(triangle).T
        value = z_scores.max() + np.log(exponentials.sum()) / SOFTMAX_SHARPNESS
        return float(value), gradient.ravel()


@dataclass(frozen=True)
class FactorEstimator:
    """Estimates up to `max_count` factors of two whitened views, from their cross-covariance."""

    cross_covariance: np.ndarray
    shrinkages: Sequence[np.ndarray]
    """Of each view, for a few ridges."""
    row_dof: int
    max_count: int

    @cached_property
    def _score_weights(self) -> np.ndarray:
        """The weights of the summed scores, as (ridges, coordinates of both views, components)."""
        count = min(self.max_count + EXTRA_SCORE_COUNT, *self.cross_covariance.shape)
        cross_covariances = {(0, 1): self.cross_covariance}
        _, vectors = compute_leading_eigenpairs(cross_covariances, self.shrinkages, count)
        return np.hstack(self.shrinkages)[..., None] * np.hstack(vectors)

    def estimate_factors(self, count: int) -> list[np.ndarray]:
        """Return each whitened view's coefficients in `count` factors, which sum both views."""
        candidates = np.hstack(list(self._score_weights[..., : count + EXTRA_SCORE_COUNT]))
        candidates = candidates / np.linalg.norm(candidates, axis=0).clip(MIN_DIVISOR)
        values, vectors = np.linalg.eigh(candidates.T @ self._multiply_covariance(candidates))
        is_kept = values > MIN_RELATIVE_EIGENVALUE * values[-1]
        basis = candidates @ (vectors[:, is_kept] / np.sqrt(values[is_kept]))
        projections = self._multiply_covariance(basis)
        outside = np.eye(np.clip(self.row_dof - len(basis), 0, count), count)
        starts = [
            np.vstack([np.linalg.qr(projections.T @ weights)[0], INITIAL_OUTSIDE_NORM * outside])
            for weights in self._score_weights[..., :count]
        ]
        objective = ResidualDependence.from_basis(
            self._split_views(np.pad(projections, [(0, 0), (0, len(outside))])),
            self.cross_covariance,
            self.shrinkages,
            self.row_dof,
        )
        state = _minimize_objective(objective, starts)
        coefficients = basis @ state.point.reshape(-1, count)[: basis.shape[1]]
        return self._split_views(coefficients)

    def _split_views(self, weights: np.ndarray) -> list[np.ndarray]:
        return np.vsplit(weights, [len(self.cross_covariance)])

    def _multiply_covariance(self, weights: np.ndarray) -> np.ndarray:
        x, y = self._split_views(weights)
        return weights + np.vstack([self.cross_covariance @ y, self.cross_covariance.T @ x])


def _minimize_objective(objective: ResidualDependence, starts: Sequence[np.ndarray]) -> LbfgsState:
    states = (initialize_lbfgs(objective, start.ravel()) for start in starts)
    state = min(states, key=lambda state: state.value)
    for _ in range(MAX_ITER):
        if has_converged(TOLERANCE * max(state.value, 1), state):
            break
        state = take_lbfgs_step(objective, identity, state)
    return state
