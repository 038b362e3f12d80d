from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import daskdep
from tests.helpers import write_zarr
from tests.unit.methods.clustering.datasets import (
    LARGE_ROW_COUNT,
    draw_constraints,
    make_paired_blobs,
    make_weak_shared_clusters,
)


def satisfies_constraints(labels, must_link=(), cannot_link=()):
    labels = np.asarray(labels)
    satisfies_must_link = all(labels[a] == labels[b] for a, b in must_link)
    return satisfies_must_link and all(labels[a] != labels[b] for a, b in cannot_link)


def test_constraints_select_weak_clusters_over_strong_ones():
    rng = np.random.default_rng(0)
    x, _, truth = make_weak_shared_clusters(rng, is_mixed=True)
    pairs = draw_constraints(rng, truth, 150)
    result = daskdep.constrained_clustering(x, **pairs)
    assert satisfies_constraints(result["labels"], **pairs)
    assert adjusted_rand_score(truth, result["labels"]) > 0.9
    assert adjusted_rand_score(truth, daskdep.transform(result, x=x)["labels"]) > 0.9
    unconstrained = daskdep.constrained_clustering(x, n_clusters=3)
    assert adjusted_rand_score(truth, unconstrained["labels"]) < 0.2


@pytest.mark.parametrize("covariance", ["shared", "per_cluster"])
@pytest.mark.parametrize("weight", [None, 2.0])
def test_hard_constraints_hold_on_noise_and_elbo_is_monotonic(weight, covariance):
    rng = np.random.default_rng(1)
    x, pairs = rng.normal(size=(150, 2)), draw_constraints(rng, rng.integers(3, size=150), 250)
    result = daskdep.constrained_clustering(
        x, n_clusters=3, weight=weight, covariance=covariance, tol=0, max_iter=30, **pairs
    )
    assert weight or satisfies_constraints(result["labels"], **pairs)
    assert np.diff(result["objective"]).min() > -1e-8


def test_incorrect_soft_constraints_are_violated():
    rng = np.random.default_rng(0)
    x, _, truth = make_paired_blobs(rng, 300, center_std=4.0)
    pairs = draw_constraints(rng, truth, 200, error_rate=0.1)
    result = daskdep.constrained_clustering(x, n_clusters=4, weight=2.2, **pairs)
    assert adjusted_rand_score(truth, result["labels"]) > 0.98
    is_incorrect = np.not_equal(*truth[pairs["must_link"]].T)
    np.testing.assert_array_equal(result["must_link_broken"], is_incorrect)


def test_constraints_hold_outside_subsample(tmp_path, configure):
    configure({"max-block-rows": 4000})
    rng = np.random.default_rng(0)
    x, _, truth = make_paired_blobs(rng, LARGE_ROW_COUNT, center_std=1.5)
    pairs = draw_constraints(rng, truth, 2000)
    store = write_zarr(tmp_path / "x", x, (4000, 5))
    result = daskdep.constrained_clustering(store, n_clusters=4, n_restarts=2, **pairs)
    labels = result["labels"].values
    assert satisfies_constraints(labels, **pairs)
    np.testing.assert_allclose(result["proportion"], np.bincount(labels) / len(x), atol=5e-3)


@pytest.mark.parametrize(
    "index", [list("abcdefghij"), range(100, 110), pd.date_range("2001-01-01", periods=10)]
)
def test_pairs_refer_to_sample_labels(index):
    x = pd.DataFrame(np.repeat([0.0, 5], 5) + np.arange(10) / 10, index=index)
    result = daskdep.constrained_clustering(
        x, n_clusters=2, must_link=[(index[0], index[9])], cannot_link=[(index[1], index[2])]
    )
    assert satisfies_constraints(result["labels"], [(0, 9)], [(1, 2)])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (
            {"must_link": [(1, 2), (7, 8), (3, 2)], "cannot_link": [(4, 5), (1, 3)]},
            r"cannot_link \(1, 3\) conflicts with must_link \(1, 2\), \(2, 3\)\.",
        ),
        (
            {"cannot_link": [(0, 1), (5, 6), (1, 2), (2, 9), (2, 0)]},
            r"n_clusters=2 is infeasible for the cannot_link pairs \(0, 1\), \(1, 2\), \(2, 0\)\.",
        ),
        ({"cannot_link": [(4, 4)]}, "with itself: 4"),
        ({"must_link": [(4, 40)]}, "must_link refers to samples that are not in x.*40"),
        ({"must_link": [(4, 5, 6)]}, "must_link"),
    ],
)
def test_error_lists_invalid_pairs(pairs, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.constrained_clustering(np.arange(20.0), n_clusters=2, **pairs)


def test_error_lists_one_pair_per_pair_of_must_link_components():
    pairs = draw_constraints(np.random.default_rng(0), np.arange(40) % 4, 800)
    with pytest.raises(daskdep.InputError, match=r"pairs (\(\d+, \d+\), ){6}given the must_link"):
        daskdep.constrained_clustering(np.arange(40.0), n_clusters=3, **pairs)


def test_contradictory_soft_constraints_add_note():
    pairs = {"must_link": [(1, 2)], "cannot_link": [(2, 1)]}
    result = daskdep.constrained_clustering(np.arange(30.0), weight=1, **pairs)
    assert "contradictory" in result.attrs["notes"][0]


def test_automatic_cluster_count_is_feasible_for_cannot_links():
    cannot_link = list(combinations(range(0, 30, 5), 2))
    result = daskdep.constrained_clustering(np.arange(30.0), cannot_link=cannot_link)
    assert satisfies_constraints(result["labels"], cannot_link=cannot_link)


def test_skewed_clusters_get_per_cluster_covariance_unless_feature_is_discrete():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=400)
    x = np.exp(2 * np.eye(3)[truth] + rng.standard_normal((400, 3)) / 2)
    options = {"n_clusters": 3, **draw_constraints(rng, truth, 40)}
    result = daskdep.constrained_clustering(x, **options)
    assert result.attrs["chosen"]["covariance"] == "per_cluster"
    assert adjusted_rand_score(truth, result["labels"]) > 0.9
    result = daskdep.constrained_clustering(np.c_[x, rng.random(400) < 0.5], **options)
    assert result.attrs["chosen"]["covariance"] == "shared"


def test_row_indices_refer_to_input_order_with_unsorted_dates():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((40, 2))
    x = pd.DataFrame(values, rng.permutation(pd.date_range("2001", periods=40)))
    pairs = np.arange(20).reshape(10, 2)
    result = daskdep.constrained_clustering(x, cannot_link=pairs, n_clusters=2)
    assert satisfies_constraints(result["labels"], cannot_link=pairs)


@pytest.mark.parametrize("distribution", ["student_t", "lognormal"])
def test_heavy_tails_do_not_add_clusters(distribution):
    rng = np.random.default_rng(1)
    truth, shape = rng.integers(3, size=600), (600, 4)
    is_symmetric = distribution == "student_t"
    noise = rng.standard_t(5, shape) if is_symmetric else rng.lognormal(0, 0.7, shape)
    pairs = rng.choice(600, (60, 2), replace=False)
    is_same = np.equal(*truth[pairs].T)
    result = daskdep.constrained_clustering(
        5 * np.eye(4)[truth] + noise, must_link=pairs[is_same], cannot_link=pairs[~is_same]
    )
    assert result["n_clusters"] == 3
    assert adjusted_rand_score(truth, result["labels"]) > 0.9
