"""Kernel functions, the median heuristic and Nyström landmarks, against their definitions."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from daskdep_workers.kernels.gram import GramMatrix, Kernel, compute_median_distance
from daskdep_workers.kernels.nystrom import select_landmarks
from tests.kernel_reference import center_gram, compute_gram

parametrize_kernels = pytest.mark.parametrize(
    "name", ["gaussian", "laplace", "linear", "polynomial", "distance", "delta"]
)


def make_points_with_duplicates(n_samples, n_features):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((n_samples, n_features))
    return points[rng.integers(n_samples // 2, size=n_samples)]


@parametrize_kernels
@pytest.mark.parametrize("n_features", [1, 4, 300])
def test_kernel_matches_formula(name, n_features):
    points = make_points_with_duplicates(300, n_features)
    kernel, subset = Kernel(name, 1.3 * n_features**0.5, 3), points[:70]
    expected = compute_gram(name, points, subset, kernel.bandwidth, 3)
    np.testing.assert_allclose(kernel(points, subset), expected, atol=1e-10)
    np.testing.assert_allclose(kernel.compute_diagonal(subset), expected.diagonal(), atol=1e-10)
    product = GramMatrix(kernel, points, subset).multiply(subset)
    np.testing.assert_allclose(product, expected @ subset, atol=1e-9)


@pytest.mark.parametrize("name", ["gaussian", "laplace"])
def test_outliers_do_not_cause_cancellation(name):
    points = make_points_with_duplicates(100, 3)
    points[:5] += 1e9
    points -= points.mean(axis=0)
    np.testing.assert_allclose(Kernel(name)(points, points), compute_gram(name, points), atol=1e-6)


@pytest.mark.parametrize(
    ("n_samples", "n_features", "rtol"), [(200, 2, 1e-12), (90, 99, 1e-12), (3000, 2, 0.01)]
)
def test_median_distance_ignores_zeros(n_samples, n_features, rtol):
    points = make_points_with_duplicates(n_samples, n_features)
    points[: 3 * n_samples // 4] = points[0]
    distances = pdist(points)
    expected = np.median(distances[distances > 0])
    assert compute_median_distance(points) == pytest.approx(expected, rel=rtol)


@parametrize_kernels
@pytest.mark.parametrize("tol", [0.05, 0])
def test_nystrom_error_is_accurate_and_within_tolerance(name, tol):
    points, rng = make_points_with_duplicates(400, 3), np.random.default_rng(1)
    nystrom = select_landmarks(Kernel(name, 2.0), points, rng, tol=tol, max_landmarks=400)
    gram, features = compute_gram(name, points, bandwidth=2.0), nystrom.compute_features(points)
    error = np.trace(gram - features @ features.T) / np.trace(center_gram(gram))
    assert nystrom.error <= tol
    assert nystrom.error == pytest.approx(error, rel=0.15, abs=1e-7)
    assert nystrom.rank <= np.linalg.matrix_rank(gram)
