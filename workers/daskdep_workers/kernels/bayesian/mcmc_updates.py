"""MCMC moves that improve the mixing of a factor model, in which Z and W are strongly dependent.

Every move leaves the posterior invariant and uses only matrices of the order of z. With U = [1, Z]
and C = [μ, W], `latent_gram` is UᵀU, `grams` holds CᵀΨ⁻¹C of each view, and `precisions` holds the
prior precision of each column of C. ARD is automatic relevance determination.
"""

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily

ARD_METROPOLIS_STEPS = 4


def draw_parameter_expansion(
    latent_gram: np.ndarray,
    grams: np.ndarray,
    precisions: np.ndarray,
    ard_shape: float,
    ard_rates: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw T for the move C → CT, U → UT⁻ᵀ, which leaves UCᵀ unchanged.

    T shears every pair of columns, then scales each column together with its prior. For the
    scaling, `ard_shape` is the sum of the shapes of a column's gamma priors, and `ard_rates` is the
    sum of their rates times the precisions. Return T and the multiplier of each precision.
    """
    latent_gram, size = latent_gram.copy(), len(latent_gram)
    shear = _shear_columns(latent_gram, grams.copy(), precisions, rng.standard_normal((size, size)))
    shape = latent_gram[0, 0] / 2 + ard_shape
    multipliers = rng.standard_gamma(shape, size) / (latent_gram.diagonal() / 2 + ard_rates)
    multipliers[0] = 1
    return shear / np.sqrt(multipliers), multipliers


@compile_lazily
def _shear_columns(
    latent_gram: np.ndarray, grams: np.ndarray, precisions: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Apply u_j += ε u_i and c_i -= ε c_j to each pair, with ε from its normal conditional.

    Update `latent_gram` and `grams` in place, and return T.
    """
    size = len(latent_gram)
    transform = np.zeros((size, size))
    for i in range(size):
        transform[i, i] = 1
    for i in range(size):
        for j in range(1, size):
            if i == j:
                continue
            curvature, slope = latent_gram[i, i], -latent_gram[i, j]
            for view in range(len(grams)):
                curvature += precisions[view, i] * grams[view, j, j]
                slope += precisions[view, i] * grams[view, i, j]
            step = slope / curvature + normals[i, j] / np.sqrt(curvature)
            for index in range(size):
                transform[i, index] -= step * transform[j, index]
                latent_gram[j, index] += step * latent_gram[i, index]
            for index in range(size):
                latent_gram[index, j] += step * latent_gram[index, i]
            for view in range(len(grams)):
                for index in range(size):
                    grams[view, i, index] -= step * grams[view, j, index]
                for index in range(size):
                    grams[view, index, i] -= step * grams[view, index, j]
    return transform.T


def draw_rotation(
    grams: np.ndarray, shapes: np.ndarray, rates: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw an orthogonal T for the move C → CT, U → UT, with the ARD precisions integrated out.

    Given the precisions, the norms of two columns are nearly fixed. With them integrated out, a
    view's column c has the prior (rate + |c|² / 2)^-shape, where the shape includes half the view's
    feature count.
    """
    pair_count = len(grams[0]) * (len(grams[0]) - 1) // 2
    sines = rng.uniform(-1, 1, pair_count) ** 3
    log_uniforms = -rng.standard_exponential(pair_count)
    return _rotate_columns(grams.copy(), shapes, rates, sines, log_uniforms)


@compile_lazily
def _rotate_columns(
    grams: np.ndarray,
    shapes: np.ndarray,
    rates: np.ndarray,
    sines: np.ndarray,
    log_uniforms: np.ndarray,
) -> np.ndarray:
    """Take a Metropolis step on each pair (a, b) of columns of W, and return T.

    The proposal is the Givens rotation (a, b) → (ca + sb, cb - sa), with sine s and cosine c.
    """
    size, pair = len(grams[0]), -1
    transform = np.zeros((size, size))
    for i in range(size):
        transform[i, i] = 1
    for i in range(1, size):
        for j in range(i + 1, size):
            pair += 1
            s, c, log_ratio = sines[pair], np.sqrt(1 - sines[pair] ** 2), 0.0
            for view in range(len(grams)):
                a, b = grams[view, i, i] + 2 * rates[view], grams[view, j, j] + 2 * rates[view]
                change = s * s * (b - a) + 2 * c * s * grams[view, i, j]
                log_ratio -= shapes[view] * np.log((a + change) * (b - change) / (a * b))
            if not log_ratio > log_uniforms[pair]:
                continue
            for index in range(size):
                a, b = transform[i, index], transform[j, index]
                transform[i, index], transform[j, index] = c * a + s * b, c * b - s * a
            for view in range(len(grams)):
                for index in range(size):
                    a, b = grams[view, i, index], grams[view, j, index]
                    grams[view, i, index], grams[view, j, index] = c * a + s * b, c * b - s * a
                for index in range(size):
                    a, b = grams[view, index, i], grams[view, index, j]
                    grams[view, index, i], grams[view, index, j] = c * a + s * b, c * b - s * a
    return transform.T


def draw_collapsed_precisions(
    precisions: np.ndarray,
    covariance: np.ndarray,
    mean_gram: np.ndarray,
    feature_count: int,
    ard_prior: tuple[float, float],
    rng: np.random.Generator,
) -> np.ndarray:
    """Update one view's ARD precisions with its W integrated out.

    Given W, the precision of an inactive column changes by only 1/√feature_count per sweep.
    Under the current `precisions`, each row of C has the posterior `covariance`, and the posterior
    mean of C has the Gram matrix `mean_gram`. `ard_prior` is the gamma prior's shape and rate.
    """
    size = (len(precisions), ARD_METROPOLIS_STEPS)
    log_steps = rng.standard_normal(size) * float(feature_count) ** -rng.uniform(-0.1, 0.5, size)
    log_uniforms = -rng.standard_exponential(size)
    updated, covariance, mean_gram = precisions.copy(), covariance.copy(), mean_gram.copy()
    _update_precisions(
        updated, covariance, mean_gram, feature_count, *ard_prior, log_steps, log_uniforms
    )
    return updated


@compile_lazily
def _update_precisions(
    precisions: np.ndarray,
    covariance: np.ndarray,
    mean_gram: np.ndarray,
    feature_count: int,
    shape: float,
    rate: float,
    log_steps: np.ndarray,
    log_uniforms: np.ndarray,
) -> None:
    """Run random-walk Metropolis on each log precision, in place.

    Changing one precision is a rank-one update of the posterior of C.
    """
    size = len(precisions)
    covariance_row, gram_row = np.empty(size), np.empty(size)
    for column in range(1, size):
        initial, variance = precisions[column], covariance[column, column]
        squared_norm = mean_gram[column, column]
        current, log_density = initial, -rate * initial
        for step in range(log_steps.shape[1]):
            proposed = current * np.exp(log_steps[column, step])
            determinant_ratio = 1 + (proposed - initial) * variance
            proposed_log_density = (shape + feature_count / 2) * np.log(
                proposed / initial
            ) - rate * proposed
            proposed_log_density -= (
                feature_count * np.log(determinant_ratio)
                + (proposed - initial) * squared_norm / determinant_ratio
            ) / 2
            if log_uniforms[column, step] < proposed_log_density - log_density:
                current, log_density = proposed, proposed_log_density
        precisions[column] = current
        weight = (current - initial) / (1 + (current - initial) * variance)
        for i in range(size):
            covariance_row[i] = covariance[column, i]
            gram_row[i] = mean_gram[column, i] - weight * squared_norm * covariance_row[i] / 2
        for i in range(size):
            for j in range(size):
                covariance[i, j] -= weight * covariance_row[i] * covariance_row[j]
                mean_gram[i, j] -= weight * (
                    covariance_row[i] * gram_row[j] + gram_row[i] * covariance_row[j]
                )
