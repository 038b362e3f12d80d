"""Literal reference formulas and synthetic problems for the manifold methods."""

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import make_swiss_roll

import daskdep
from daskdep.methods.manifold._confidence import estimate_confidence
from daskdep.methods.manifold._large_matching import match_large_sets
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem


def center_gram(gram):
    centering = np.eye(len(gram)) - 1 / len(gram)
    return centering @ gram @ centering


def compute_gaussian_gram(x):
    """Use the median distance as the bandwidth."""
    distances = pdist(x)
    return np.exp(-(squareform(distances) ** 2) / (2 * np.median(distances[distances > 0]) ** 2))


def make_rotated_copy(x, noise, rng):
    """Rotate randomly, and add `noise` times the features' standard deviation."""
    rotation = np.linalg.qr(rng.standard_normal((x.shape[1],) * 2))[0]
    return x @ rotation + noise * np.sqrt(x.var(axis=0).mean()) * rng.standard_normal(x.shape)


def sort_shuffled_rows(x, y):
    """Shuffle y, and return which rows i of x are matched with y[i], and the result."""
    order = np.random.default_rng(0).permutation(len(y))
    result = daskdep.kernel_sort(x, y[order], scale=False)
    match = result["match"].to_numpy()
    assert len(set(match[match >= 0])) == min(len(x), len(y))
    return (order[match] == np.arange(len(x))) & (match >= 0), result


def compute_kernel_features(x, n_pairs):
    """Return Gaussian kernel principal components, normalized as `kernel_sort` does by default."""
    eigenvalues, vectors = np.linalg.eigh(center_gram(compute_gaussian_gram(x)))
    indices = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues[-1])[::-1]
    spectrum = eigenvalues[indices] / eigenvalues[indices].sum()
    if x.shape[1] > 3:
        spectrum = np.log1p(spectrum * n_pairs)
    return vectors[:, indices] * np.sqrt(spectrum / spectrum.sum() * len(x))


def run_large_set_solver(x_features, y_features, anchors=(), n_restarts=8):
    """Return the match and its confidence from the solver for large sets, on small ones."""
    problem = MatchingProblem(x_features, y_features, np.array(anchors, np.int64).reshape(-1, 2))
    result = match_large_sets(problem, n_restarts, 100, 3e-4, seed=0, subproblem_size=100)
    assert len(set(result.match)) == len(x_features)
    return result.match, estimate_confidence(problem, result, seed=0)


def make_swiss_roll_and_sheet(n_samples):
    """Return a Swiss roll and its isometric coordinates in the plane."""
    x, angle = make_swiss_roll(n_samples, random_state=0)
    arc_length = (angle * np.sqrt(1 + angle**2) + np.arcsinh(angle)) / 2
    return x, np.column_stack([arc_length, x[:, 1]])


def compute_distance_agreement(first, second):
    """Return the Pearson correlation between the pairwise distances of two embeddings."""
    return np.corrcoef(pdist(first), pdist(second))[0, 1]


def _compute_squared_lengths(gram, edges):
    first, second = edges.T
    return gram[first, first] + gram[second, second] - 2 * gram[first, second]


def solve_unfolding_with_cvxpy(x, edges, kernel, **options):
    """Return the Gram matrix that solves the semidefinite program of colored MVU."""
    import cvxpy

    gram = cvxpy.Variable((len(x), len(x)), PSD=True)
    squared_lengths = ((x[edges[:, 0]] - x[edges[:, 1]]) ** 2).sum(axis=1)
    constraints = [_compute_squared_lengths(gram, edges) == squared_lengths, cvxpy.sum(gram) == 0]
    objective = cvxpy.Maximize(cvxpy.trace(center_gram(kernel) @ gram))
    cvxpy.Problem(objective, constraints).solve(**options)
    return gram.value


def compute_violation(x, edges, gram):
    expected = ((x[edges[:, 0]] - x[edges[:, 1]]) ** 2).sum(axis=1)
    errors = _compute_squared_lengths(gram, edges) - expected
    return np.linalg.norm(errors) / np.linalg.norm(expected)


def compute_nearest_neighbor_error(points, classes):
    """Return the leave-one-out error rate of the 1-nearest-neighbor classifier."""
    distances = squareform(pdist(points)) + np.diag(np.full(len(points), np.inf))
    return np.mean(classes[distances.argmin(axis=1)] != classes)
