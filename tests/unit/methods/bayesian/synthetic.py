"""Generators of data with a known structure, and helpers to fit and score it."""

import numpy as np
from scipy.stats import multivariate_normal, ortho_group

import daskdep

CORRELATIONS = 0.9, 0.6, 0.3
SHORT_CHAIN = {"n_chains": 1, "n_warmup": 60, "n_draws": 150, "max_iter": 1}
"""Parameters of `bayesian_cca` for one chain that is never extended."""


def make_mixing_matrix(rng, size, condition_number):
    """Return a random matrix with geometrically spaced singular values."""
    if size == 1:
        return np.ones((1, 1))
    left, right = ortho_group.rvs(size, 2, random_state=rng)
    return left * np.geomspace(1, 1 / condition_number, size) @ right


def make_canonical_covariance(feature_counts, correlations):
    covariance, x_indices = np.eye(sum(feature_counts)), np.arange(len(correlations))
    y_indices = feature_counts[0] + x_indices
    covariance[x_indices, y_indices] = covariance[y_indices, x_indices] = correlations
    return covariance


class CanonicalModel:
    """Gaussian views with the given canonical correlations, ill-conditioned by default."""

    def __init__(
        self, rng, feature_counts=(10, 10), correlations=CORRELATIONS, condition_number=1000
    ):
        self.rng = rng
        self.mixing_matrices = [
            make_mixing_matrix(rng, count, condition_number) for count in feature_counts
        ]
        self.cholesky = np.linalg.cholesky(
            make_canonical_covariance(feature_counts, correlations)
        ).T
        self.weights = [
            np.linalg.inv(matrix)[:, : len(correlations)] for matrix in self.mixing_matrices
        ]

    def draw_views(self, n_samples, rng=None):
        scores = (rng or self.rng).standard_normal((n_samples, len(self.cholesky))) @ self.cholesky
        x_mixing, y_mixing = self.mixing_matrices
        return scores[:, : len(x_mixing)] @ x_mixing, scores[:, len(x_mixing) :] @ y_mixing


class FactorModel:
    """Views with shared factors, view-specific factors and isotropic noise."""

    def __init__(self, rng, feature_counts=(10, 10), n_shared=2, n_specific=2, noise_std=1.0):
        self.rng, self.noise_std = rng, noise_std
        self.shared = [rng.standard_normal((n_shared, count)) for count in feature_counts]
        self.specific = [rng.standard_normal((n_specific, count)) for count in feature_counts]

    def draw_views(self, n_samples):
        latent = self.rng.standard_normal((n_samples, len(self.shared[0])))
        return [
            latent @ shared
            + self.rng.standard_normal((n_samples, len(specific))) @ specific
            + self.noise_std * self.rng.standard_normal((n_samples, shared.shape[1]))
            for shared, specific in zip(self.shared, self.specific, strict=True)
        ]


class DependencyMixture:
    """Equally likely clusters in which each view is N(0, I), and only the dependency differs."""

    def __init__(self, rng, feature_count=4, correlations=(0.9, 0.8), n_clusters=3):
        self.rng, self.covariances = rng, []
        covariance = make_canonical_covariance((feature_count, feature_count), correlations)
        x, y = slice(feature_count), slice(feature_count, None)
        for _ in range(n_clusters):
            rotation = np.zeros_like(covariance)
            rotation[x, x], rotation[y, y] = ortho_group.rvs(feature_count, 2, random_state=rng)
            self.covariances.append(rotation @ covariance @ rotation.T)

    def draw_labeled_views(self, n_samples):
        """Return x, y, the true labels, and the labels of the Bayes-optimal classifier."""
        labels = self.rng.integers(len(self.covariances), size=n_samples)
        rows = self.rng.standard_normal((n_samples, len(self.covariances[0])))
        for cluster, covariance in enumerate(self.covariances):
            rows[labels == cluster] = rows[labels == cluster] @ np.linalg.cholesky(covariance).T
        log_densities = [multivariate_normal(cov=cov).logpdf(rows) for cov in self.covariances]
        return *np.hsplit(rows, 2), labels, np.argmax(log_densities, axis=0)


def mask_views(x, y, count):
    """Return copies in which `count` samples lack x and the next `count` samples lack y."""
    x, y = x.copy(), y.copy()
    x[:count] = y[count : 2 * count] = np.nan
    return x, y


def score_held_out(result, x, y):
    """Return the correlation of the first pair of scores and the mean log density."""
    transformed = daskdep.transform(result, x=x, y=y)
    correlation = np.corrcoef(transformed["x/scores"][:, 0], transformed["y/scores"][:, 0])[0, 1]
    return correlation, float(transformed["log_density"].mean())
