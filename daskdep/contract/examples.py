"""Small synthetic inputs with a known structure, for the examples that methods declare."""

import numpy as np


def make_correlated_views(
    rng: np.random.Generator,
    n: int = 200,
    feature_counts: tuple[int, ...] = (5, 4),
    correlations: tuple[float, ...] = (0.9, 0.6),
) -> list[np.ndarray]:
    """Return Gaussian views of `n` samples, any two of which have these canonical `correlations`.

    `feature_counts` holds the number of features of each view.
    """
    shared_variance, n_shared = np.array(correlations), len(correlations)
    shared = np.sqrt(shared_variance) * rng.standard_normal((n, n_shared))
    views = []
    for feature_count in feature_counts:
        latent = rng.standard_normal((n, feature_count))
        latent[:, :n_shared] = shared + np.sqrt(1 - shared_variance) * latent[:, :n_shared]
        views.append(latent @ rng.standard_normal((feature_count, feature_count)))
    return views
