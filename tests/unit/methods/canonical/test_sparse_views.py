"""Sparse CCA and kernel CCA of sparse views give the results of the dense views."""

import numpy as np
import pytest
from scipy import sparse

import daskdep
from daskdep_workers.kernels.canonical.sparse_views import concatenate_rows
from daskdep_workers.kernels.sparse_rows import SparseRows
from tests.contract.test_sparse_blocks import N_SAMPLES, make_counts
from tests.helpers import assert_same_values

pytestmark = pytest.mark.usefixtures("small_blocks")


def assert_sparse_equals_dense(method, x, y, tolerance, *, is_y_sparse=True, **options):
    views = {"x": sparse.csr_array(x), "y": sparse.csr_array(y) if is_y_sparse else y}
    blocks = method.bind(**views).open().keep_sparse().scan().blocks.compute(name="load")
    assert isinstance(blocks[0]["x"], SparseRows)
    actual = method(**views, **options)
    assert_same_values(actual, method(x, y, **options), tolerance)
    scores = daskdep.transform(actual, x=views["x"])["x/scores"]
    np.testing.assert_allclose(scores, actual["x/scores"], atol=tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"is_y_sparse": False, "groups": np.arange(N_SAMPLES) // 8}]
)
def test_sparse_cca_equals_dense(options):
    assert_sparse_equals_dense(daskdep.sparse_cca, *make_counts((30, 20)), 1e-7, **options)


def test_blocks_with_different_columns_and_centers_are_concatenated(rng):
    scale, matrix = rng.random(3) + 1, sparse.random_array((6, 5), density=0.5, rng=rng).tocsr()
    blocks = [
        SparseRows(matrix, np.array(columns), np.array(center), scale)
        for columns, center in [([0, 1, 2], [0.5, 0, 1]), ([4, 1, 3], [0.5, 2, 1])]
    ]
    expected = np.vstack([block.toarray() for block in blocks])
    np.testing.assert_allclose(concatenate_rows(blocks).toarray(), expected)


@pytest.mark.slow
def test_implicit_cross_covariance_equals_dense():
    options = {"n_components": 1, "n_features": 20, "n_subsamples": 2, "scale": False}
    assert_sparse_equals_dense(daskdep.sparse_cca, *make_counts((2100, 2000)), 1e-7, **options)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "linear", "polynomial", "distance"])
def test_kernel_cca_equals_dense(kernel):
    options = {"kernel": kernel, "n_landmarks": 24, "ridge": 0.01, "n_permutations": 0}
    assert_sparse_equals_dense(daskdep.kernel_cca, *make_counts((60, 12)), 1e-5, **options)
