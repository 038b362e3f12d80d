"""`dependence` and `select_features` on sparse views give the results of the dense views."""

import numpy as np
import pytest
from scipy import sparse, stats

import daskdep
from daskdep.methods.independence._pairwise.evaluation import PairwiseEvaluator, SizeLimits
from daskdep.methods.independence._pairwise.sparse_correlations import evaluate_sparse_pairs
from daskdep.methods.independence.dependence import _use_original_units, make_measure
from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep_workers.kernels.independence.selection_sums import compute_basis_sums
from daskdep_workers.kernels.independence.sparse_columns import rank_sparse_columns
from daskdep_workers.kernels.sparse_rows import SparseRows
from tests.contract.test_sparse_blocks import N_SAMPLES, SIDE_INPUTS, make_counts
from tests.helpers import assert_same_values

pytestmark = pytest.mark.usefixtures("small_blocks")


def make_views():
    """Counts, with a signed feature, a rare binary pair and a feature without zeros."""
    x, y = make_counts((30, 20))
    x[:, 1] *= np.random.default_rng(0).standard_normal(N_SAMPLES)
    x[:, 2], y[:, 2], x[:, 3] = (
        np.arange(N_SAMPLES) < 6,
        np.arange(N_SAMPLES) % 70 == 0,
        x[:, 3] + 5,
    )
    return x, y


@pytest.mark.parametrize("measure", ["pearson", "spearman"])
@pytest.mark.parametrize("sparse_views", ["x", "y", "xy"])
@pytest.mark.parametrize("options", [{}, {"covariates": SIDE_INPUTS["covariates"]}])
def test_sparse_views_equal_dense(measure, sparse_views, options):
    dense = dict(zip("xy", make_views(), strict=True))
    views = dense | {name: sparse.csr_array(dense[name]) for name in sparse_views}
    actual, expected = (daskdep.dependence(**v, measure=measure, **options) for v in (views, dense))
    assert_same_values(actual, expected, 1e-8)


def test_sparse_view_with_missing_value_equals_dense():
    x, y = make_views()
    x[5, 4] = np.nan
    assert_same_values(daskdep.dependence(sparse.csr_array(x), y), daskdep.dependence(x, y), 1e-8)


def test_ranks_are_loaded_in_column_groups():
    x, y = (view[:, 1:] for view in make_views())
    views = {ViewSpec("x"): sparse.csr_array(x), ViewSpec("y"): sparse.csr_array(y)}
    data = _use_original_units(open_views(views, InputOptions()).keep_sparse().scan())
    assert data.values_per_row.keys() == {"x", "y"}
    measure = make_measure("spearman", N_SAMPLES, 3, 1, is_streamed=False)
    evaluator = PairwiseEvaluator(data, measure, SizeLimits(loaded_values=600))
    actual = evaluate_sparse_pairs(evaluator, uses_ranks=True).statistic
    np.testing.assert_allclose(actual, stats.spearmanr(x, y).statistic[:29, 29:], atol=1e-12)


def test_stored_zeros_rank_with_the_other_zeros():
    matrix = sparse.csr_array(np.array([[-1.0], [7], [0], [2], [2], [0]]))
    matrix.data[1] = 0
    expected = (stats.rankdata(matrix.toarray(), axis=0) - 0.5) / 6 - 0.5
    np.testing.assert_allclose(rank_sparse_columns(matrix).toarray(), expected, atol=1e-15)


def test_basis_sums_of_sparse_rows_equal_dense():
    (x, y), rng = make_views(), np.random.default_rng(0)
    rows = SparseRows(sparse.csr_array(x), np.arange(1, 30), rng.random(29), 1 + rng.random(29))
    arguments = y[:, :2].astype(np.float32), *(0.5 + rng.random((2, 29), np.float32))
    expected = compute_basis_sums(rows.toarray().astype(np.float32), *arguments)
    np.testing.assert_allclose(compute_basis_sums(rows, *arguments), expected, 1e-4, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"approximation": "nystrom"},
        {"criterion": "t", "n_subsamples": 2},
        {"criterion": "pearson", "groups": np.arange(5000) // 50},
        {"criterion": "regularised"},
    ],
)
def test_selection_from_sparse_features_equals_dense(options, configure):
    """There are more rows than the subsample has."""
    configure({"max-block-rows": 2000})
    rng = np.random.default_rng(0)
    x = rng.poisson(0.15, (5000, 6)) * [1, 1, 0, 1, 1, 1.0]
    y = x[:, 1] - x[:, 4] + rng.standard_normal(5000) > 0
    actual, expected = (daskdep.select_features(v, y, **options) for v in (sparse.csr_array(x), x))
    assert actual["x/position"].values.tolist() == [1, 4]
    assert_same_values(actual, expected, 1e-3)
