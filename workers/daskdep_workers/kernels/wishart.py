"""Wishart sampling and conjugate multivariate regression, for the inner loops of samplers.

The matrices are small, so LAPACK is called directly: NumPy's checks would take most of the time.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack


def compute_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangular L with LLᵀ = `matrix`."""
    factor, error_code = lapack.dpotrf(matrix, lower=True)
    if error_code:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    return factor


def compute_qr_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the R of the QR decomposition, with a nonnegative diagonal."""
    factor = np.asarray(np.linalg.qr(matrix, mode="r"))
    return factor * np.where(factor.diagonal() < 0, -1, 1)[:, None]


def invert_lower(factor: np.ndarray) -> np.ndarray:
    """Invert a lower triangular matrix."""
    return lapack.dtrtri(factor, lower=True)[0]


def compute_whitener(covariance: np.ndarray) -> np.ndarray:
    """Return L⁻¹, where LLᵀ = `covariance`. The precision matrix is L⁻ᵀL⁻¹."""
    return invert_lower(compute_cholesky(covariance))


def compute_log_determinant(factor: np.ndarray) -> float:
    """Return the log determinant of a triangular matrix."""
    return float(np.log(factor.diagonal()).sum())


def add_diagonal(matrix: np.ndarray, diagonal: np.ndarray | float) -> np.ndarray:
    """Return a copy of `matrix` with `diagonal` added to its diagonal."""
    total = matrix.copy()
    total.ravel()[:: len(total) + 1] += diagonal
    return total


@cache
def _get_lower_mask(size: int) -> np.ndarray:
    return np.tri(size)


def draw_wishart_factor(dof: float, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw F with FFᵀ ~ Wishart(dof, I): the Bartlett factor, or a normal matrix if singular."""
    if dof <= size - 1:
        return rng.standard_normal((size, int(dof)))
    factor = rng.standard_normal((size, size)) * _get_lower_mask(size)
    factor.ravel()[:: size + 1] = np.sqrt(2 * rng.standard_gamma((dof - np.arange(size)) / 2))
    return factor


class RegressionDraw(NamedTuple):
    """The parameters of a multivariate linear regression."""

    coefficients: np.ndarray
    """Responses × regressors."""
    noise_factor: np.ndarray
    """The Cholesky factor of the noise covariance."""
    whitener: np.ndarray
    """The inverse of that factor."""


def draw_regression(
    products: np.ndarray, n_regressors: int, dof: float, rng: np.random.Generator
) -> RegressionDraw:
    """Draw from the matrix-normal inverse-Wishart posterior of a regression.

    `products` holds the sums of products of the regressors and then the responses, plus the prior
    precisions of the coefficients and the prior scale matrix of the noise. `dof` includes the
    prior degrees of freedom.
    """
    factor, n_responses = compute_cholesky(products), len(products) - n_regressors
    regressors, responses = slice(n_regressors), slice(n_regressors, None)
    # Reversed and transposed, the Bartlett factor is a lower triangular A with AᵀA Wishart.
    bartlett_factor = draw_wishart_factor(dof, n_responses, rng)[::-1, ::-1].T
    noise_factor = factor[responses, responses] @ invert_lower(bartlett_factor)
    noise = noise_factor @ rng.standard_normal((n_responses, n_regressors))
    regressor_whitener = invert_lower(factor[regressors, regressors])
    coefficients = (factor[responses, regressors] + noise) @ regressor_whitener
    return RegressionDraw(coefficients, noise_factor, invert_lower(noise_factor))
