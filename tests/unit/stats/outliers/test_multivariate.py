import numpy as np

from daskdep.stats.outliers.multivariate import fit_inlier_ellipsoid


def whiten_points(points):
    centered = points - points.mean(axis=0)
    return centered @ np.linalg.inv(np.linalg.cholesky(np.cov(centered.T))).T


def test_gaussian_data_has_no_influential_outliers():
    points = whiten_points(np.random.default_rng(0).standard_normal((2000, 3)))
    assert not fit_inlier_ellipsoid(points).has_influential_outliers


def test_ellipsoid_excludes_outliers_and_whitens_inliers():
    points = np.random.default_rng(0).standard_normal((2000, 3))
    points[:20, 0] += 100
    points = whiten_points(points)
    ellipsoid = fit_inlier_ellipsoid(points)
    is_inlier = ellipsoid.contains_points(points)
    assert ellipsoid.has_influential_outliers
    assert not ellipsoid.is_singular
    assert not is_inlier[:20].any()
    assert is_inlier[20:].mean() > 0.99
    np.testing.assert_allclose(np.cov((points[20:] @ ellipsoid.whitening).T), np.eye(3), atol=0.05)


def test_ellipsoid_is_singular_if_only_outliers_vary_in_a_direction():
    points = np.random.default_rng(0).standard_normal((2000, 3))
    points[20:, 0] = 0
    assert fit_inlier_ellipsoid(whiten_points(points)).is_singular
