"""Synthetic data with known clusters."""

import numpy as np

LARGE_ROW_COUNT = 10_500
"""More rows than the subsample of 10,000, so that a fit continues with passes over all blocks."""


def make_correlated_gaussian(rng, n_samples=500, correlation=0.9):
    """Return the data of Klami (2008), figure 5.3."""
    x, noise = rng.standard_normal((2, n_samples))
    return x, correlation * x + np.sqrt(1 - correlation**2) * noise


def make_multimodal_clusters(rng, n_samples=600):
    """Follow Klami (2008), figure 5.5: cluster 0 is bimodal, and a noise feature is trimodal."""
    truth = rng.integers(3, size=n_samples)

    def make_view(modes):
        signal = np.where(truth == 0, rng.choice(modes[:2], n_samples), np.take(modes, truth + 1))
        noise = 10 * rng.integers(3, size=n_samples)
        return np.column_stack([signal, noise]) + rng.standard_normal((n_samples, 2))

    return make_view([0, 18, 6, 12]), make_view([0, 12, 18, 6]), truth


def make_weak_shared_clusters(rng, n_samples=1500, is_mixed=False):
    """Return three weak shared clusters, with four strong view-specific clusters in each view."""
    truth = rng.integers(3, size=n_samples)

    def make_view():
        specific = 6 * rng.standard_normal((4, 6))[rng.integers(4, size=n_samples)]
        shared = 2.8 * np.array([[1, 0], [-0.5, 0.87], [-0.5, -0.87]])[truth]
        values = np.hstack([shared, specific]) + rng.standard_normal((n_samples, 8))
        return values @ rng.standard_normal((8, 8)) if is_mixed else values

    return make_view(), make_view(), truth


def make_paired_blobs(rng, n_samples, n_clusters=4, n_features=5, center_std=3.0):
    """Return two views of Gaussian clusters whose centers do not depend on `rng`."""
    shape = 2, n_clusters, n_features
    centers = center_std * np.random.default_rng(n_clusters).standard_normal(shape)
    truth = rng.integers(n_clusters, size=n_samples)
    x, y = centers[:, truth] + rng.standard_normal((2, n_samples, n_features))
    return x, y, truth


def draw_constraints(rng, truth, n_pairs, error_rate=0.0):
    """Return random `must_link` and `cannot_link` keyword arguments."""
    pairs = rng.integers(len(truth), size=(n_pairs, 2))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    is_must_link = np.equal(*truth[pairs].T) ^ (rng.random(len(pairs)) < error_rate)
    return {"must_link": pairs[is_must_link], "cannot_link": pairs[~is_must_link]}


def make_checkerboard(rng, n_rows=200, n_columns=40, rate=1.0):
    """Return Poisson counts with 4 row clusters and 5 column clusters, and both labels."""
    row_labels, column_labels = rng.integers(4, size=n_rows), np.arange(n_columns) % 5
    rates = rate * (0.2 + 2 * np.eye(4, 5))
    return rng.poisson(rates[row_labels][:, column_labels]), row_labels, column_labels
