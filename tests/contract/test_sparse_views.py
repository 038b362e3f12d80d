import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import daskdep
from daskdep.registry import load_all_methods
from tests.helpers import assert_same_values


def make_sparse(n_rows, n_columns, density=0.3):
    return sparse.random_array((n_rows, n_columns), density=density, rng=n_columns, format="csr")


@pytest.mark.parametrize("method", load_all_methods().values(), ids=load_all_methods())
def test_every_method_accepts_sparse_views(method):
    views, parameters, _ = method.example(np.random.default_rng(0))
    sparse_views = {
        name: sparse.csr_array(view) if view.ndim == 2 and view.dtype.kind in "fiu" else view
        for name, view in views.items()
    }
    results = [
        method(**method.group_by_input(inputs), **parameters) for inputs in (sparse_views, views)
    ]
    assert_same_values(*results, 1e-6)


@pytest.mark.parametrize("matrix_type", [sparse.csc_matrix, sparse.coo_array, sparse.dok_array])
@pytest.mark.parametrize("n_features", [6, 400])
def test_every_format_and_sample_axis_gives_in_memory_outputs(
    matrix_type, n_features, small_blocks
):
    x, y, options = (
        make_sparse(100, n_features),
        make_sparse(100, 3),
        {"ridge": 0.5, "n_permutations": 0},
    )
    result = daskdep.cca(matrix_type(x.T), matrix_type(y), sample_dim=[1, 0], **options)
    assert_same_values(result, daskdep.cca(x.toarray(), y.toarray(), **options))
    assert isinstance(result["x/scores"].data, np.ndarray)


def test_missing_value_error_names_sample_and_feature():
    x = make_sparse(50, 4).tolil()
    x[7, 2] = np.nan
    with pytest.raises(daskdep.InputError, match="sample 7, feature 2"):
        daskdep.cca(x, make_sparse(50, 3))


def test_transform_densifies_one_block_at_a_time(small_blocks):
    x, y = make_sparse(8000, 2000, 0.01), np.arange(8000.0)
    fit = daskdep.cca(x[:1000], y[:1000], ridge=1, n_permutations=0)
    tracemalloc.start()
    scores = daskdep.transform(fit, x=x)["x/scores"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(scores[:1000], fit["x/scores"], atol=1e-8)
    assert peak < 8 * 8000 * 2000 / 2
