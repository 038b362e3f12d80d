import numpy as np
import pytest
from scipy import sparse
from scipy.special import rel_entr, softmax
from sklearn.metrics import adjusted_rand_score

import daskdep
from daskdep.methods.clustering._count_matrix import read_count_matrix
from daskdep.methods.clustering._iterative_bottleneck import IterativeBottleneck
from daskdep.views import AlignedViews
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.clustering.datasets import make_checkerboard
from tests.unit.methods.clustering.reference import compute_information


@pytest.mark.parametrize("options", [{}, {"criterion": "bayes_factor"}, {"row_weights": "equal"}])
@pytest.mark.parametrize("n_feature_clusters", [None, 5])
def test_hard_clusters_recover_checkerboard(options, n_feature_clusters):
    x, row_labels, column_labels = make_checkerboard(np.random.default_rng(0))
    result = daskdep.information_bottleneck(
        x, n_clusters=4, n_feature_clusters=n_feature_clusters, **options
    )
    assert adjusted_rand_score(row_labels, result["labels"]) > 0.95
    weighted = x / x.sum(axis=1, keepdims=True) if "row_weights" in options else x
    table = np.eye(4)[result["labels"]].T @ weighted
    if n_feature_clusters:
        assert adjusted_rand_score(column_labels, result["x/feature_labels"]) == 1
        table = table @ np.eye(5)[result["x/feature_labels"]]
        np.testing.assert_allclose(result["contingency"], table)
    assert result["information"] == pytest.approx(compute_information(table))
    np.testing.assert_array_equal(daskdep.transform(result, x=x)["labels"], result["labels"])


def test_bayes_factor_discounts_information_in_small_counts():
    rng = np.random.default_rng(0)
    noise, signal = rng.poisson(0.1, (40, 100)), make_checkerboard(rng)[0]
    options = {"n_clusters": 4, "criterion": "bayes_factor"}
    fits = [daskdep.information_bottleneck(x, **options) for x in (noise, signal)]
    ratios = [fit["log_bayes_factor"] / fit["x/table"].sum() / fit["information"] for fit in fits]
    assert ratios[0] < 0.25
    assert ratios[1] > 0.75


@pytest.mark.parametrize("n_feature_clusters", [None, 5])
def test_soft_clusters_solve_self_consistent_equations(n_feature_clusters):
    x, beta = make_checkerboard(np.random.default_rng(0))[0], 6
    result = daskdep.information_bottleneck(
        x, n_clusters=4, n_feature_clusters=n_feature_clusters, beta=beta, tol=1e-13, max_iter=2000
    )
    assert np.diff(result["objective"]).min() > -1e-12
    rows = result["probability"].values
    columns = result["x/feature_probability"].values if n_feature_clusters else np.eye(40)
    axes = [(x @ columns, rows), (x.T @ rows, columns)][: 2 if n_feature_clusters else 1]
    compression = 0
    for counts, probabilities in axes:
        table = probabilities.T @ counts
        profiles, centroids = (v / v.sum(axis=1, keepdims=True) for v in (counts, table))
        divergences = rel_entr(profiles[:, None], centroids).sum(axis=2)
        expected = softmax(np.log(table.sum(axis=1)) - beta * divergences, axis=1)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)
        compression += compute_information(probabilities * counts.sum(axis=1)[:, None])
    assert result["compression"] == pytest.approx(compression, abs=1e-5)
    assert result["information"] > 0.1


def test_beta_interpolates_between_no_information_and_hard_clusters():
    x = make_checkerboard(np.random.default_rng(0))[0]
    merged, sharp, hard = (
        daskdep.information_bottleneck(x, beta=beta, n_clusters=4, n_feature_clusters=5)
        for beta in (1, 1e4, None)
    )
    assert merged["information"] < 1e-9
    assert merged["converged"]
    assert sharp["information"] == pytest.approx(float(hard["information"]), rel=1e-3)


@pytest.mark.parametrize(
    ("beta", "has_feature_clusters"), [(None, False), (30, False), (None, True)]
)
def test_iteration_over_blocks_covers_rows_outside_subsample(
    beta, has_feature_clusters, tmp_path, small_blocks
):
    x, row_labels, column_labels = make_checkerboard(np.random.default_rng(0), 300)
    x[:50] = 0
    inputs = daskdep.information_bottleneck.bind(write_zarr(tmp_path / "x", x, (50, 40))).open()
    matrix = read_count_matrix(inputs, normalizes_rows=False, max_nonzeros=1000)
    assert 700 < matrix.subsample.nnz < 1300
    model = IterativeBottleneck(beta, prior=0.0)
    table = np.eye(4)[row_labels[50:90]].T @ x[50:90]
    start = model.make_state(table, np.eye(5)[column_labels] if has_feature_clusters else None)
    state = model.fit(matrix.blocks, start, max_iter=50, tol=1e-5, seed=0).state
    labels = np.asarray(model.predict_clusters(state, matrix.data, False)["labels"])
    assert adjusted_rand_score(row_labels[50:], labels[50:]) > 0.95
    assert state.table.sum() == pytest.approx(x.sum())


@pytest.mark.slow
def test_matrix_above_nonzero_limit_is_clustered_in_passes():
    row_labels = np.arange(4200) % 2
    x = 1 + 3 * (row_labels[:, None] == np.arange(1010) % 2).astype(np.uint8)
    result = daskdep.information_bottleneck(x, n_clusters=2, n_restarts=1)
    assert "objective" in result
    assert adjusted_rand_score(row_labels, result["labels"]) == 1
    assert result["x/table"].sum() == pytest.approx(x.sum())


def test_sparse_input_matches_dense_without_scan(monkeypatch):
    x, options = make_checkerboard(np.random.default_rng(0))[0], {"n_feature_clusters": 5}
    x[3], x[:, 7] = 0, 0
    expected = daskdep.information_bottleneck(x, n_clusters=4, **options)
    assert "1 all-zero rows" in expected.attrs["notes"][0]
    monkeypatch.delattr(AlignedViews, "scan")
    for view, axis in (sparse.coo_matrix(x), 0), (sparse.csr_array(x.T), 1):
        result = daskdep.information_bottleneck(view, n_clusters=4, sample_dim=axis, **options)
        assert_same_values(result, expected)


@pytest.mark.slow
def test_information_on_newsgroups_is_at_least_that_of_sib(shared_data):
    from sib import SIB

    counts = np.load(shared_data / "news20" / "w1000.npz")["X_train"][::4]
    x = sparse.csr_matrix(counts, dtype=float)
    x = x[x.getnnz(axis=1) > 0]
    reference = SIB(20, uniform_prior=False, n_jobs=1, random_state=0).fit(x)
    result = daskdep.information_bottleneck(x, n_clusters=20)
    assert result["information"] >= compute_information(x.T @ np.eye(20)[reference.labels_])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.eye(4) - np.eye(4, k=1), {}, "has -1 in row 0, column 1"),
        (np.zeros((4, 4)), {}, "no counts"),
        (np.eye(4), {"n_clusters": 5}, "n_clusters must be at most 4"),
        (np.eye(4), {"n_feature_clusters": 5}, "n_feature_clusters must be at most 4"),
        (np.eye(4), {"beta": 2, "criterion": "bayes_factor"}, "cannot be combined with beta"),
    ],
)
def test_invalid_input_raises(convert, x, options, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.information_bottleneck(convert(x), **options)
