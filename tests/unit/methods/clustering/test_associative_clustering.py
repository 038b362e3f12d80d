import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.special import gammaln, softmax
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

import daskdep
from daskdep.methods.clustering._voronoi import BayesFactorLoss, ViewInitialization
from daskdep.stats.contingency_tests import compute_log_bayes_factor
from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from tests.helpers import write_zarr
from tests.unit.methods.clustering.datasets import (
    LARGE_ROW_COUNT,
    make_paired_blobs,
    make_weak_shared_clusters,
)


def compute_literal_log_bayes_factor(table, prior):
    """Evaluate equation 3.6 of Klami (2008)."""
    margins = table.sum(axis=0), table.sum(axis=1)
    return gammaln(table + prior).sum() - sum(gammaln(margin + prior).sum() for margin in margins)


def test_loss_matches_formula_and_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    x, y, _ = make_paired_blobs(rng, 80, n_features=3, center_std=1.0)
    starts = [ViewInitialization(rng.normal(size=(k, 3)), k / 3, 0.7, None, 1.0) for k in (3, 4)]
    loss = BayesFactorLoss(starts, prior=0.5, ridge=2.0)
    blocks = BlockCollection.from_block(RowBlock(np.arange(80), {"x": x, "y": y}))

    def compute_literal_loss(point):
        memberships = []
        for view, start, part in zip((x, y), starts, np.split(point, [9]), strict=True):
            distances = cdist(view, start.prototypes + 0.7 * part.reshape(-1, 3), "sqeuclidean")
            memberships.append(softmax(-distances / (2 * start.bandwidth**2), axis=1))
        table = memberships[0].T @ memberships[1]
        return (point @ point - compute_literal_log_bayes_factor(table, 0.5)) / 80

    first, second = rng.normal(size=(2, 21))
    first_value, gradient = loss.compute_loss_and_gradient(blocks, 80, first)
    second_value, _ = loss.compute_loss_and_gradient(blocks, 80, second)
    expected_difference = compute_literal_loss(first) - compute_literal_loss(second)
    assert first_value - second_value == pytest.approx(expected_difference)
    expected_gradient = approx_fprime(first, compute_literal_loss, 1e-7)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)


def test_outputs_describe_voronoi_partitions():
    x, y, _ = make_paired_blobs(np.random.default_rng(0), 300)
    result = daskdep.associative_clustering(x, y, n_clusters=[4, 3], n_bootstrap=0)
    for name, view in {"x": x, "y": y}.items():
        scale = result[f"{name}/scale"].values
        labels = cdist(view / scale, result[f"{name}/prototypes"] / scale).argmin(axis=1)
        np.testing.assert_array_equal(result[f"{name}/labels"], labels)
        np.testing.assert_allclose(result[f"{name}/centre"][0], view[labels == 0].mean(axis=0))
    labels = result["x/labels"].values, result["y/labels"].values
    np.testing.assert_array_equal(result["contingency"], contingency_matrix(*labels))
    expected = daskdep.dependence(*labels, measure="bayes_factor", n_bins=20)["statistic"]
    assert float(result["log_bayes_factor"]) == pytest.approx(expected.item())


@pytest.mark.parametrize("is_mixed", [False, True])
def test_weak_shared_clusters_are_recovered_with_significant_cells(is_mixed):
    x, y, truth = make_weak_shared_clusters(np.random.default_rng(1), is_mixed=is_mixed)
    result = daskdep.associative_clustering(x, y, n_bootstrap=4)
    assert min(adjusted_rand_score(truth, result[f"{name}/labels"]) for name in "xy") > 0.9
    is_matching_cell = result["contingency"].values > 300
    np.testing.assert_array_equal(result["surprise"], np.where(is_matching_cell, 1, -1))
    assert (result["stability"] == 1).all()
    assert result["overlap"].values[is_matching_cell].min() > 0.9


@pytest.mark.slow
def test_heldout_bayes_factor_on_mfeat_exceeds_kmeans(shared_data):
    digits = np.load(shared_data / "mfeat" / "mfeat.npz")
    x, y = ((v - v.mean(axis=0)) / v.std(axis=0) for v in (digits["fou"], digits["kar"]))
    result = daskdep.associative_clustering(x[::2], y[::2], n_clusters=10, n_bootstrap=0)
    heldout = daskdep.transform(result, x=x[1::2], y=y[1::2])
    kmeans = [KMeans(10, n_init=3, random_state=0).fit(v[::2]).predict(v[1::2]) for v in (x, y)]
    actual, baseline = (
        compute_log_bayes_factor(contingency_matrix(*labels), 1)[0]
        for labels in ((heldout["x/labels"], heldout["y/labels"]), kmeans)
    )
    assert actual > 1.5 * baseline > 0


def test_subsample_fit_is_extended_to_all_blocks(tmp_path, configure):
    configure({"max-block-rows": 4000})
    x, y, truth = make_paired_blobs(np.random.default_rng(0), LARGE_ROW_COUNT)
    store = write_zarr(tmp_path / "x", x, (4000, 5))
    options = {"n_clusters": 4, "n_restarts": 1, "n_bootstrap": 1, "max_iter": 5}
    result = daskdep.associative_clustering(store, y, **options)
    assert result["contingency"].sum() == LARGE_ROW_COUNT
    assert adjusted_rand_score(truth, result["x/labels"]) > 0.95


@pytest.mark.parametrize("n_samples", [3, 12])
def test_more_clusters_than_distinct_rows(n_samples):
    x = (np.arange(n_samples) % 2).astype(float)
    result = daskdep.associative_clustering(x, x, n_clusters=3, n_bootstrap=5)
    assert adjusted_rand_score(x, result["x/labels"]) == 1
    assert "x: 1 of the 3 clusters are empty." in result.attrs["notes"]
