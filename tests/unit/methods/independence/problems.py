"""Feature selection problems whose relevant features are known."""

import numpy as np
from sklearn.datasets import make_classification

import daskdep

MADELON_FEATURES = {
    *(28, 48, 64, 105, 128, 153, 241, 281, 318, 336),
    *(338, 378, 433, 442, 451, 453, 455, 472, 475, 493),
}


def select_indices(x, y, **options):
    return set(np.flatnonzero(daskdep.select_features(x, y, **options)["x/selected"]).tolist())


def make_interaction(n_samples=250, feature_count=40, seed=0):
    """The class is the sign of the product of features 2 and 3."""
    x = np.random.default_rng(seed).standard_normal((n_samples, feature_count))
    return x, np.sign(x[:, 2] * x[:, 3]).astype(int)


def make_madelon_like(n_samples, feature_count, **options):
    """The first 20 features are relevant."""
    return make_classification(
        n_samples,
        feature_count,
        n_informative=5,
        n_redundant=15,
        n_clusters_per_class=16,
        shuffle=False,
        **options,
    )


def make_weston_linear(rng, n_samples=100):
    """WL-6. The first six features are relevant, and the best pair is 2 and 5."""
    y, x = rng.choice([-1, 1], n_samples), rng.standard_normal((n_samples, 202))
    uses_first = rng.random(n_samples) < 0.7
    for rows, columns in (uses_first, slice(0, 3)), (~uses_first, slice(3, 6)):
        x[rows, columns] = y[rows, None] * (x[rows, columns] + [1, 2, 3])
    return x, y


def make_weston_nonlinear(rng, n_samples=100):
    """WL-2. The first two features are relevant."""
    y, sign = rng.choice([-1, 1], n_samples), rng.choice([-1, 1], n_samples)
    x = rng.standard_normal((n_samples, 52))
    x[:, 0] += 3 * sign
    x[:, 1] += sign * np.where(y > 0, 3, -0.75)
    return x, y
