"""Draws Ψ⁻¹C and CᵀΨ⁻¹C from a regression's posterior without drawing the noise covariance Ψ.

C holds the coefficients. For p responses and k regressors this costs O(p²k), whereas a draw of Ψ
costs O(p³).
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.wishart import (
    compute_cholesky,
    compute_whitener,
    draw_wishart_factor,
    invert_lower,
)


class RegressionExpectation(NamedTuple):
    """The posterior mean M of C, and the terms of E[CCᵀ + Ψ] = MMᵀ + weight (D - NNᵀ).

    D is the scatter matrix of the responses, and N is `explained_sqrt`.
    """

    coefficients: np.ndarray
    explained_sqrt: np.ndarray
    weight: float


def draw_precision_products(
    regressor_gram: np.ndarray,
    cross_products: np.ndarray,
    response_whitener: np.ndarray,
    dof: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, RegressionExpectation]:
    """Draw Ψ⁻¹C and CᵀΨ⁻¹C with the distribution that `draw_regression` gives them, for p ≥ 2k.

    The first three arguments are the blocks of its `products`, with D given by its whitener. In
    whitened coordinates the posterior scale matrix differs from I only in the span of the cross
    products. The Bartlett factor is drawn in that span. In the orthogonal complement only its
    product with C is drawn, whose distribution is rotation invariant.
    """
    (p, k), regressor_whitener = cross_products.shape, compute_whitener(regressor_gram)
    explained_sqrt = cross_products @ regressor_whitener.T
    span, coordinates = np.linalg.qr(response_whitener @ explained_sqrt)
    residual_whitener = compute_whitener(np.eye(k) - coordinates @ coordinates.T)
    bartlett = draw_wishart_factor(dof, k, rng)
    whitened_in_span = bartlett.T @ residual_whitener @ coordinates + rng.standard_normal((k, k))

    normals = rng.standard_normal((p, 2 * k))
    off_diagonal, complement = np.hsplit(normals - span @ (span.T @ normals), 2)
    complement_cholesky = compute_cholesky(complement.T @ complement)
    complement_map = (
        invert_lower(complement_cholesky).T
        @ draw_wishart_factor(dof - k, k, rng).T
        @ complement_cholesky.T
    )
    leading_columns = span @ (residual_whitener.T @ bartlett) + off_diagonal
    whitened_product = leading_columns @ whitened_in_span + complement @ complement_map
    gram_sqrt = np.vstack([whitened_in_span, complement_cholesky.T]) @ regressor_whitener

    weight = (1 + float(np.vdot(regressor_whitener, regressor_whitener))) / (dof - p - 1)
    return (
        response_whitener.T @ (whitened_product @ regressor_whitener),
        gram_sqrt.T @ gram_sqrt,
        RegressionExpectation(explained_sqrt @ regressor_whitener, explained_sqrt, weight),
    )
