from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import gammaln, logsumexp, softmax
from sklearn.metrics import adjusted_rand_score, mutual_info_score

import daskdep
from daskdep.methods.metric._clustering_objective import ClusteringObjective
from daskdep_workers.collection import BlockCollection
from tests.unit.methods.metric.reference import (
    compute_numerical_gradient,
    make_supervised_data,
    make_xor_data,
)


@pytest.mark.parametrize(("balance", "variance"), [(0, None), (0.4, None), (0, 3.0)])
def test_loss_over_blocks_matches_regularized_equation_6_3(balance, variance):
    rng = np.random.default_rng(0)
    supervised = make_supervised_data(2 * rng.normal(size=(50, 4)), rng.integers(3, size=50))
    rows, scales = supervised.subsample, supervised.scales

    def compute_expected_loss(point):
        squared = cdist(rows.x, point.reshape(5, 4) * scales.std, "sqeuclidean")
        counts = softmax(-squared / (2 * 1.5**2), axis=1).T @ np.eye(3)[rows.codes]
        value = gammaln(0.7 + counts).sum()
        value -= (1 + balance) * gammaln(2.1 + counts.sum(axis=1)).sum()
        if variance:
            value += logsumexp(-squared / (2 * variance), axis=1).sum()
        return -value / (50 * scales.entropy), None

    blocks = BlockCollection([rows.take(slice(20)), rows.take(slice(20, None))])
    loss = partial(ClusteringObjective(scales, 5, 0.7, balance, 1.5, variance).compute_loss, blocks)
    first, second = np.random.default_rng(1).normal(size=(2, 20))
    expected_difference = compute_expected_loss(first)[0] - compute_expected_loss(second)[0]
    assert loss(first)[0] - loss(second)[0] == pytest.approx(expected_difference)
    expected_gradient = compute_numerical_gradient(compute_expected_loss, first)
    np.testing.assert_allclose(loss(first)[1], expected_gradient, atol=1e-7)


def test_clusters_follow_classes_instead_of_density_modes():
    rng = np.random.default_rng(0)
    x, y = make_xor_data(rng, 1000)
    x[:, 2:4] += 6 * rng.integers(2, size=(1000, 2))
    result = daskdep.discriminative_clustering(x, y, n_clusters=4)
    labels, std = result["labels"].values, x.std(axis=0)
    assert adjusted_rand_score(2 * (x[:, 0] > 0) + (x[:, 1] > 0), labels) > 0.9
    assert result["mutual_information"] == pytest.approx(mutual_info_score(y, labels))
    assert (np.diff(np.bincount(labels)) <= 0).all()
    assert (cdist(x / std, result["x/prototypes"] / std).argmin(axis=1) == labels).all()
    np.testing.assert_allclose(result["x/cluster_means"][1], x[labels == 1].mean(axis=0))
    assert result["y/contingency"][2, 1] == y[labels == 2].sum()


def test_balance_equalizes_sizes_and_mixture_term_follows_density():
    x = np.random.default_rng(0).normal(size=(400, 2))
    x[:200, 1] += 12
    y = x[:, 0] > 1
    fit = partial(daskdep.discriminative_clustering, x, y, bandwidth=0.5, scale=False)
    assert adjusted_rand_score(y, fit(balance=0, mixture_variance=None)["labels"]) > 0.9
    assert fit(balance=10, mixture_variance=None)["labels"].mean() > 0.4
    assert adjusted_rand_score(x[:, 1] > 6, fit(mixture_variance=0.5)["labels"]) == 1


def test_rare_class_gets_small_cluster():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    y = x[:, 0] > 2.3
    assert adjusted_rand_score(y, daskdep.discriminative_clustering(x, y)["labels"]) > 0.8


def test_too_many_clusters_raise_and_empty_clusters_produce_note():
    x, y = np.repeat([0.0, 1.0], 10), np.repeat([0, 1], 10)
    with pytest.raises(daskdep.InputError, match="n_clusters must be from 2 to 20"):
        daskdep.discriminative_clustering(x, y, n_clusters=21)
    result = daskdep.discriminative_clustering(x, y, n_clusters=3)
    assert "1 of the 3 clusters" in result.attrs["notes"][-1]


def test_classes_are_recovered_under_strong_common_factors():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1200)
    x = 5 * np.eye(10)[y] + rng.standard_normal((1200, 10))
    x += 30 * rng.standard_normal((1200, 2)) @ rng.standard_normal((2, 10))
    result = daskdep.discriminative_clustering(x[:400], y[:400])
    assert adjusted_rand_score(y[400:], daskdep.transform(result, x=x[400:])["labels"]) > 0.9
