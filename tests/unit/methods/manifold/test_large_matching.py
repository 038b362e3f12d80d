"""The solver for large sets, on sets that are small enough to test quickly."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from daskdep.stats.neighbors import find_approximate_neighbors
from tests.unit.methods.manifold.reference import (
    compute_kernel_features,
    make_rotated_copy,
    run_large_set_solver,
)


def test_linear_features_of_scalars_are_sorted():
    x, y = np.random.default_rng(0).standard_normal((2, 600, 1))
    match = run_large_set_solver(x - x.mean(), y - y.mean(), n_restarts=3)[0]
    differences = np.diff(y[match, 0][np.argsort(x[:, 0])])
    assert (differences > 0).all() or (differences < 0).all()


@pytest.mark.parametrize("x_row_count", [300, 240])
def test_rotated_copy_is_matched(x_row_count):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(300, 12)) * np.linspace(1, 3, 12)
    y, order = make_rotated_copy(x, 0.1, rng), rng.permutation(300)
    features = (compute_kernel_features(rows, x_row_count) for rows in (x[:x_row_count], y[order]))
    match, confidence = run_large_set_solver(*features)
    is_correct = order[match] == np.arange(x_row_count)
    assert is_correct.mean() >= 0.98
    assert confidence[is_correct].mean() > 0.9


def test_anchors_are_kept_and_break_symmetry():
    features, indices = compute_kernel_features(np.linspace(0, 1, 300)[:, None], 300), range(300)
    for expected in indices, indices[::-1]:
        anchors = [(0, expected[0]), (299, expected[-1])]
        match = run_large_set_solver(features, features, anchors, n_restarts=1)[0]
        np.testing.assert_array_equal(match, expected)
    assert run_large_set_solver(features, features, [(5, 100)], n_restarts=1)[0][5] == 100


def test_approximate_neighbor_search_has_high_recall():
    rng = np.random.default_rng(0)
    # Large enough that each query is compared with only some of the k-means cells.
    points, queries = np.split(rng.standard_normal((29_000, 12)) / np.arange(1, 13), [24_000])
    actual = find_approximate_neighbors(points, queries, 3, rng)[:1000]
    assert (actual == KDTree(points).query(queries[:1000], 3)[1]).mean() > 0.97
