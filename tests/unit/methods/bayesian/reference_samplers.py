"""Slow, literal Gibbs samplers that draw z for every sample, written from the model definitions."""

import numpy as np
from scipy.stats import invwishart


def draw_latent(views, means, loadings, noises, rng):
    """Draw z for each sample given its observed views. A missing view is a row of NaN."""
    latent = np.empty((len(views[0]), loadings[0].shape[1]))
    is_observed = np.array([~np.isnan(view[:, 0]) for view in views])
    for pattern in (True, True), (True, False), (False, True):
        rows = slice(None) if is_observed.all() else (pattern == is_observed.T).all(axis=1)
        precision, information = np.eye(latent.shape[1]), 0
        for index in np.flatnonzero(pattern):
            weighted = np.linalg.solve(noises[index], loadings[index])
            precision = precision + loadings[index].T @ weighted
            information = information + (views[index][rows] - means[index]) @ weighted
        covariance = np.linalg.inv(precision)
        deviation = rng.standard_normal(information.shape) @ np.linalg.cholesky(covariance).T
        latent[rows] = information @ covariance + deviation
        if is_observed.all():
            break
    return latent


def select_observed(view, latent):
    """Return the observed rows of `view` and their regressors [1, z]."""
    is_observed = ~np.isnan(view[:, 0])
    rows = slice(None) if is_observed.all() else is_observed
    return view[rows], np.column_stack([np.ones(len(latent)), latent])[rows]


def compute_canonical_correlations(loadings, noises):
    x, y = (
        np.linalg.solve(np.linalg.cholesky(matrix @ matrix.T + noise), matrix)
        for matrix, noise in zip(loadings, noises, strict=True)
    )
    return np.linalg.svd(x @ y.T, compute_uv=False)


def sample_full_noise(views, n_factors, prior, n_sweeps, rng, initial_state=None):
    """Return each sweep's canonical correlations under Klami's (5.2), with w_i ~ N(0, β_i Ψ)."""
    loadings, noises = initial_state or (
        [0.3 * rng.standard_normal((view.shape[1], n_factors)) for view in views],
        [np.eye(view.shape[1]) for view in views],
    )
    means, draws = [np.zeros(view.shape[1]) for view in views], []
    for _ in range(n_sweeps):
        squared_norms = sum(
            (matrix * np.linalg.solve(noise, matrix)).sum(axis=0)
            for matrix, noise in zip(loadings, noises, strict=True)
        )
        shape = prior.ard_shape + sum(map(len, loadings)) / 2
        beta = (prior.ard_scale + squared_norms / 2) / rng.gamma(shape, size=n_factors)
        prior_precision = np.diag(1 / np.r_[prior.mean_variance, beta])
        latent = draw_latent(views, means, loadings, noises, rng)
        for index, view in enumerate(views):
            rows, regressors = select_observed(view, latent)
            covariance = np.linalg.inv(regressors.T @ regressors + prior_precision)
            cross = rows.T @ regressors
            scale = (
                np.diag(prior.noise_scales[index]) + rows.T @ rows - cross @ covariance @ cross.T
            )
            noises[index] = np.atleast_2d(
                invwishart.rvs(prior.noise_dof + len(rows), scale, random_state=rng)
            )
            normals = np.linalg.cholesky(noises[index]) @ rng.standard_normal(cross.shape)
            coefficients = cross @ covariance + normals @ np.linalg.cholesky(covariance).T
            means[index], loadings[index] = coefficients[:, 0], coefficients[:, 1:]
        draws.append(compute_canonical_correlations(loadings, noises)[:n_factors])
    return np.array(draws)


def sample_low_rank_noise(views, n_factors, prior, n_sweeps, rng):
    """Return each sweep's canonical correlations under Klami, Virtanen and Kaski (2013)."""
    loadings = [0.3 * rng.standard_normal((view.shape[1], n_factors)) for view in views]
    means, taus, draws = [np.zeros(view.shape[1]) for view in views], [1.0, 1.0], []
    for _ in range(n_sweeps):
        noises = [np.eye(len(matrix)) / tau for matrix, tau in zip(loadings, taus, strict=True)]
        draws.append(compute_canonical_correlations(loadings, noises)[:n_factors])
        latent = draw_latent(views, means, loadings, noises, rng)
        for index, view in enumerate(views):
            rows, regressors = select_observed(view, latent)
            rates = prior.ard_rates[index] + (loadings[index] ** 2).sum(axis=0) / 2
            alpha = rng.gamma(prior.ard_shape + view.shape[1] / 2, size=n_factors) / rates
            prior_precision = np.diag(np.r_[1 / prior.mean_variances[index], alpha])
            covariance = np.linalg.inv(taus[index] * regressors.T @ regressors + prior_precision)
            mean = taus[index] * rows.T @ regressors @ covariance
            coefficients = mean + rng.standard_normal(mean.shape) @ np.linalg.cholesky(covariance).T
            rate = prior.noise_rates[index] + ((rows - regressors @ coefficients.T) ** 2).sum() / 2
            taus[index] = rng.gamma(prior.noise_shape + rows.size / 2) / rate
            means[index], loadings[index] = coefficients[:, 0], coefficients[:, 1:]
    return np.array(draws)
