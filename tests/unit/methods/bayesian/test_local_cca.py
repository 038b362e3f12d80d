import dask.array as da
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import daskdep
from tests.designs import make_study
from tests.helpers import assert_same_values
from tests.unit.methods.bayesian.synthetic import CanonicalModel, DependencyMixture

SHORT_RUN = {"n_restarts": 1, "n_warmup": 30, "n_draws": 30}


@pytest.fixture(scope="module")
def mixture_fit():
    model = DependencyMixture(np.random.default_rng(0))
    x, y, labels, optimal_labels = model.draw_labeled_views(2000)
    return model, daskdep.local_cca(x, y, n_restarts=2, n_draws=40), labels, optimal_labels


def assert_nearly_optimal(actual_labels, true_labels, optimal_labels):
    optimal_score = adjusted_rand_score(true_labels, optimal_labels)
    assert adjusted_rand_score(true_labels, actual_labels) > optimal_score - 0.05


def test_recovers_clusters_that_differ_only_in_dependency(mixture_fit):
    _, result, labels, optimal_labels = mixture_fit
    assert result["n_clusters"] == 3
    assert result["n_clusters_probability"].sel(count=3) > 0.9
    assert_nearly_optimal(result["labels"], labels, optimal_labels)
    assert (np.diff(result["proportion"]) <= 0).all()


def test_recovers_correlations_and_weights_of_each_cluster(mixture_fit):
    model, result, labels, _ = mixture_fit
    np.testing.assert_array_equal(result["n_shared"], 2)
    np.testing.assert_allclose(result["correlation"][:, :2], [[0.9, 0.8]] * 3, atol=0.05)
    for cluster in range(3):
        true_cluster = np.bincount(labels[result["labels"].values == cluster]).argmax()
        x_weights, y_weights = (result[f"{view}/weights"].values[cluster, :, 0] for view in "xy")
        covariance = x_weights @ model.covariances[true_cluster][:4, 4:] @ y_weights
        assert covariance / np.linalg.norm(x_weights) / np.linalg.norm(y_weights) > 0.87


def test_transform_labels_samples_from_one_or_both_views(mixture_fit):
    model, result, *_ = mixture_fit
    x, y, labels, optimal_labels = model.draw_labeled_views(3000)
    assert_nearly_optimal(daskdep.transform(result, x=x, y=y)["labels"], labels, optimal_labels)
    probabilities = daskdep.transform(result, y=y)["probability"].values
    assert np.abs(probabilities - result["proportion"].values).mean() < 0.05


def test_recovers_clusters_that_differ_in_low_dimensional_subspace():
    model = DependencyMixture(np.random.default_rng(0), 10, (0.9,))
    x, y, labels, optimal_labels = model.draw_labeled_views(2000)
    result = daskdep.local_cca(x, y, **SHORT_RUN)
    np.testing.assert_array_equal(result["n_shared"], [1, 1, 1])
    assert result.attrs["chosen"]["counted_dimensions"] == 6
    assert_nearly_optimal(result["labels"], labels, optimal_labels)


def test_gaussian_data_has_one_cluster():
    x, y = CanonicalModel(np.random.default_rng(1), (3, 3)).draw_views(1000)
    result = daskdep.local_cca(x, y, **SHORT_RUN)
    assert result["n_clusters"] == 1
    np.testing.assert_allclose(result["correlation"][0], [0.9, 0.6, 0.3], atol=0.08)


def test_too_few_samples_to_test_split_gives_one_cluster_and_note():
    result = daskdep.local_cca(*np.random.default_rng(1).standard_normal((2, 88, 20)), **SHORT_RUN)
    assert result["n_clusters"] == 1
    assert "at least 126 samples are required" in result.attrs["notes"][0]


def test_recovers_separated_clusters_with_outliers_and_duplicate_feature():
    rng = np.random.default_rng(2)
    labels = np.repeat([0, 1, 2], [300, 200, 100])
    x, y = rng.standard_normal((2, 600, 2))
    y[:, 0] += x[:, 0] * np.array([2, 0, -1])[labels]
    x += 50 * np.eye(3, 2)[labels]
    y[::250] += 300 * rng.standard_normal((3, 2))
    result = daskdep.local_cca(x[:, [0, 1, 0]], y, **SHORT_RUN)
    assert adjusted_rand_score(labels, result["labels"]) > 0.97
    np.testing.assert_array_equal(result["n_shared"], [1, 0, 1])


def test_data_larger_than_subsample_is_invariant_to_chunking(configure):
    configure({"max-block-rows": 2000})
    model = DependencyMixture(np.random.default_rng(3), 2, (0.97, 0.9), 2)
    x, y, *_ = model.draw_labeled_views(5200)
    parameters = SHORT_RUN | {"n_warmup": 16, "n_draws": 10}
    chunked = daskdep.local_cca(
        da.from_array(x, chunks=1500), da.from_array(y, chunks=1500), **parameters
    )
    assert chunked["n_clusters"] == 2
    assert_same_values(chunked, daskdep.local_cca(x, y, **parameters), 1e-6)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((40, 10), "At least 44 samples are required"), ((20, 200), "up to 256 features")],
)
def test_too_few_samples_or_too_many_features_raises(shape, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.local_cca(*np.random.default_rng(4).standard_normal((2, *shape)))


def test_clusters_with_constant_features_have_positive_definite_covariances():
    x, y, _ = make_study("sparse_counts", np.random.default_rng(0))
    result = daskdep.local_cca(x, y, n_restarts=1, n_warmup=10, n_draws=10)
    eigenvalues = np.linalg.eigvalsh(result["covariance"])
    assert 0 < eigenvalues.min() < eigenvalues.max() < 100
    assert np.isfinite(result["probability"]).all()
