"""Literal implementations of the formulas of Klami (2008), and data with planted structure."""

import numpy as np
from scipy.special import softmax

from daskdep.methods.metric._supervision import SUPERVISED_INPUTS, load_supervised_data
from daskdep.views import InputOptions, open_views
from daskdep_workers.kernels.metric.class_mixture import ClassMixture

FIXED_DENSITY = {"n_kernels": 6, "bandwidth": 0.6}
"""Parameters that skip model selection."""
LARGE_ROW_COUNT = 10_400
"""More than the 10,000 labeled rows of the in-memory subsample."""


def make_random_mixture(rng, kernel_count=5, feature_count=4):
    """Return a mixture of three classes with bandwidth 0.9."""
    proportions = rng.dirichlet(np.full(3, 0.5), kernel_count)
    centers = rng.normal(size=(kernel_count, feature_count))
    return ClassMixture.from_centers(centers, 0.9, np.ones(kernel_count), proportions)


def make_supervised_data(x, y):
    views = dict(zip(SUPERVISED_INPUTS[:2], (x, y), strict=True))
    return load_supervised_data(open_views(views, InputOptions(scale=False)), None)


def get_mixture(result):
    """Return the stored mixture, which applies to centered data in the input's units."""
    paths = ("x/slopes", "offsets", "y/kernel_shares")
    return ClassMixture(*(result[path].values for path in paths))


def compute_accuracy(result, y):
    return (result["y/probability"].values.argmax(axis=1) == y).mean()


def compute_class_probabilities(mixture, x):
    return softmax(mixture.coefficients @ x + mixture.offsets) @ mixture.class_proportions


def compute_fisher_matrix(mixture, x):
    memberships = softmax(mixture.coefficients @ x + mixture.offsets)
    matrix = 0
    for proportions in mixture.class_proportions.T:
        probability = memberships @ proportions
        gradient = (memberships * proportions / probability - memberships) @ mixture.coefficients
        matrix = matrix + probability * np.outer(gradient, gradient)
    return matrix


def compute_t_point_distance(mixture, start, end, n_steps):
    step = (end - start) / n_steps
    matrices = [compute_fisher_matrix(mixture, start + index * step) for index in range(n_steps)]
    return np.sqrt(np.maximum([step @ matrix @ step for matrix in matrices], 0)).sum()


def compute_directed_distances(mixture, starts, ends, n_steps):
    return np.array(
        [
            [compute_t_point_distance(mixture, start, end, n_steps) for end in ends]
            for start in starts
        ]
    )


def compute_symmetric_distances(mixture, starts, ends, n_steps):
    forward = compute_directed_distances(mixture, starts, ends, n_steps)
    return (forward + compute_directed_distances(mixture, ends, starts, n_steps).T) / 2


def compute_shortest_paths(lengths):
    for node in range(len(lengths)):
        lengths = np.minimum(lengths, lengths[:, [node]] + lengths[[node]])
    return lengths


def compute_lattice_distances(shape, topology):
    rows, columns = np.indices(shape).reshape(2, -1)
    if topology == "hexagonal":
        rows, columns = rows * np.sqrt(3) / 2, columns + 0.5 * (rows % 2)
    return np.hypot(rows - rows[:, None], columns - columns[:, None])


def compute_numerical_gradient(loss, point, step=1e-6):
    """Return central differences of `loss(point)[0]`."""
    differences = [
        loss(point + shift)[0] - loss(point - shift)[0] for shift in step * np.eye(len(point))
    ]
    return np.array(differences) / (2 * step)


def make_xor_data(rng, row_count, feature_count=6):
    """The class is the sign of the product of the first two features. The others are noise."""
    x = rng.standard_normal((row_count, feature_count))
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


def make_two_disks(rng, row_count):
    """The data of figure 6.1: two disks, regions 1 and 2, in a square background, region 0."""
    x = rng.uniform(-3, 3, (row_count, 2))
    is_inside = [((x - center) ** 2).sum(axis=1) < 1 for center in ([-1, -1], [1, 1])]
    return x, is_inside[0] + 2 * is_inside[1]
