"""A small input with known clusters, for the methods' declared examples."""

import numpy as np


def make_shared_clusters(rng: np.random.Generator, n_samples: int = 150) -> dict[str, np.ndarray]:
    """Return two views of three clusters, with sample i in cluster i % 3."""
    centers = 8 * np.eye(3)[np.arange(n_samples) % 3]
    x, y = centers + rng.standard_normal((2, n_samples, 3))
    return {"x": x, "y": y[:, :2]}
