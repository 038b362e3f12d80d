import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import daskdep
from tests.helpers import write_zarr
from tests.unit.methods.clustering.datasets import (
    LARGE_ROW_COUNT,
    make_correlated_gaussian,
    make_multimodal_clusters,
    make_paired_blobs,
    make_weak_shared_clusters,
)

parametrize_covariance = pytest.mark.parametrize("covariance", ["shared", "per_cluster"])


def compute_literal_log_joint(result, **views):
    """Return log p(row, cluster), clusters by rows, from the stored parameters."""
    log_joint = np.log(result["proportion"].values)[:, None]
    for name, values in views.items():
        group = result[name]
        basis, means = group["basis"].values, group["location"].values
        covariances = np.broadcast_to(group["covariance"], (len(means), *basis.shape))
        whitened = (values - group["mean"].values) @ basis
        components = map(multivariate_normal, means, covariances)
        log_densities = np.array([component.logpdf(whitened) for component in components])
        if "link" in group:
            log_link = np.log(group["link"].values)[..., None]
            log_densities = logsumexp(log_link + log_densities, axis=1)
        log_joint = log_joint + log_densities + np.linalg.slogdet(basis)[1]
    return log_joint


def compute_weighted_means(probability, x):
    return probability.T @ x / probability.sum(axis=0)[:, None]


@parametrize_covariance
@pytest.mark.parametrize("n_subclusters", [None, [4, 5]])
def test_likelihood_and_probabilities_match_formulas(covariance, n_subclusters):
    x, y, _ = make_paired_blobs(np.random.default_rng(1), 300, 3, n_features=2, center_std=2.0)
    x = x * [1e3, 1] + 50
    options = {"covariance": covariance, "n_subclusters": n_subclusters, "tol": 1e-9}
    result = daskdep.dependency_clustering(
        x, y, n_clusters=3, algorithm="em", max_iter=3000, **options
    )
    log_joint = compute_literal_log_joint(result, x=x, y=y)
    assert result["objective"][-1] == pytest.approx(logsumexp(log_joint, axis=0).sum(), abs=1e-4)
    probability = softmax(log_joint, axis=0).T
    np.testing.assert_allclose(result["probability"], probability, atol=1e-9)
    for views in {"x": x}, {"y": y}:
        expected = softmax(compute_literal_log_joint(result, **views), axis=0).T
        actual = daskdep.transform(result, **views)["probability"]
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    if n_subclusters is None:
        means = compute_weighted_means(probability, x)
        np.testing.assert_allclose(result["x/centre"], means, rtol=1e-3)


def test_co_em_fits_each_view_to_responsibilities_of_other_view():
    x, y, truth = make_paired_blobs(np.random.default_rng(3), 400, 3, n_features=6, center_std=2.5)
    result = daskdep.dependency_clustering(x, y, n_clusters=3, algorithm="co-em", tol=1e-10)
    means = compute_weighted_means(daskdep.transform(result, y=y)["probability"].values, x)
    np.testing.assert_allclose(result["x/centre"], means, atol=1e-5)
    assert adjusted_rand_score(truth, result["labels"]) > 0.9


def test_co_em_adds_note_when_overlapping_clusters_merge():
    rng = np.random.default_rng(0)
    x, y = rng.normal(2.5 * rng.integers(2, size=300), size=(2, 300))
    result = daskdep.dependency_clustering(x, y, n_clusters=2, algorithm="co-em")
    assert "Co-EM" in result.attrs["notes"][-1]


def test_correlated_gaussian_is_split_along_dependence():
    x, y = make_correlated_gaussian(np.random.default_rng(0))
    joint = np.column_stack([x, y])
    bics = [GaussianMixture(k, random_state=0).fit(joint).bic(joint) for k in range(1, 5)]
    result = daskdep.dependency_clustering(x, y)
    assert np.argmin(bics) == 0
    assert result["n_clusters"] >= 3
    assert np.corrcoef(result["x/centre"], result["y/centre"])[0, 1] > 0.99
    assert result["bound"].sel(count=int(result["n_clusters"])) > result["bound"].sel(count=1)


@pytest.mark.parametrize("seed", range(3))
def test_two_level_model_recovers_multimodal_clusters(seed):
    x, y, truth = make_multimodal_clusters(np.random.default_rng(seed))
    result = daskdep.dependency_clustering(x, y, n_clusters=3, n_subclusters=12, seed=seed)
    assert adjusted_rand_score(truth, result["labels"]) > 0.95
    assert adjusted_rand_score(truth, daskdep.transform(result, y=y)["labels"]) > 0.95


@parametrize_covariance
@pytest.mark.parametrize("is_mixed", [False, True])
def test_weak_shared_clusters_are_recovered(is_mixed, covariance):
    x, y, truth = make_weak_shared_clusters(np.random.default_rng(1), is_mixed=is_mixed)
    result = daskdep.dependency_clustering(x, y, covariance=covariance)
    assert result["n_clusters"] == 3
    assert adjusted_rand_score(truth, result["labels"]) > 0.9
    kmeans_labels = KMeans(3, random_state=0).fit_predict(np.hstack([x, y]))
    assert adjusted_rand_score(truth, kmeans_labels) < 0.2


def test_dependence_between_uncorrelated_views_is_captured():
    rng = np.random.default_rng(0)
    angles = rng.integers(5, size=500) * 0.4 * np.pi
    x, y = rng.normal([np.cos(angles), np.sin(angles)], 0.05)
    assert daskdep.dependency_clustering(x, y)["dependency"].max() > 0.9


def test_three_views_with_wide_categorical_and_duplicate_features():
    rng = np.random.default_rng(0)
    x, wide, truth = make_paired_blobs(rng, 120, 3, n_features=300, center_std=0.6)
    narrow = 5 * x[:, :8] + 24 * np.eye(8)[truth]
    views = {"wide": wide, "twice": np.tile(narrow, 2), "kind": np.array(list("abc"))[truth]}
    result = daskdep.dependency_clustering(views)
    assert adjusted_rand_score(truth, result["labels"]) == 1
    assert result["twice/basis"].shape == (16, 8)
    assert "principal components" in result.attrs["notes"][0]


def test_subsample_fit_converges_to_em_solution_on_all_blocks(tmp_path, configure):
    configure({"max-block-rows": 4000})
    x, y, truth = make_paired_blobs(np.random.default_rng(0), LARGE_ROW_COUNT)
    store = write_zarr(tmp_path / "x", x, (4000, 5))
    options = {"n_clusters": 4, "n_restarts": 1, "algorithm": "em", "tol": 1e-10}
    result = daskdep.dependency_clustering(store, y, **options)
    assert adjusted_rand_score(truth, result["labels"]) > 0.99
    log_joint = compute_literal_log_joint(result, x=x, y=y)
    assert result["objective"][-1] == pytest.approx(logsumexp(log_joint, axis=0).sum())
    means = compute_weighted_means(softmax(log_joint, axis=0).T, x)
    np.testing.assert_allclose(result["x/centre"], means, atol=1e-5)


@parametrize_covariance
@pytest.mark.parametrize("algorithm", ["variational", "em", "co-em"])
def test_more_clusters_than_distinct_rows(algorithm, covariance):
    x = np.repeat([[0.0, 1], [4, 2], [9, 0]], 5, axis=0)
    result = daskdep.dependency_clustering(
        x, x, n_clusters=5, algorithm=algorithm, covariance=covariance
    )
    assert adjusted_rand_score(x[:, 0], result["labels"]) == 1
    assert "2 of the 5 clusters are empty" in result.attrs["notes"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_clusters": 21}, "at most 20"), ({"n_clusters": 4, "n_subclusters": 3}, "at least 4")],
)
def test_invalid_cluster_count_raises(options, message):
    x, y, _ = make_paired_blobs(np.random.default_rng(0), 20)
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.dependency_clustering(x, y, **options)
