import numpy as np
import pytest

import daskdep
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    project_onto_l1_bound,
    standardize_columns,
)


def make_sparse_views(rng, n_samples=400, feature_count=120):
    """Return views whose features 0-4 share a factor with alternating signs, and 10-19 a weaker."""
    shared, (x, y) = (
        rng.standard_normal((n_samples, 2)),
        rng.standard_normal((2, n_samples, feature_count)),
    )
    for view in x, y:
        view[:, :5] += 3 * shared[:, :1] * [1, -1, 1, -1, 1]
        view[:, 10:20] += 0.7 * shared[:, 1:]
    return x, y


def test_l1_solution_is_fixed_point_of_alternation(rng):
    x, y = make_sparse_views(rng)
    result = daskdep.sparse_cca(x, y, n_components=1, l1_bound=[2, 2.5], tol=1e-10)
    u, v = (
        result[f"{name}/weights"].values[:, 0] * result[f"{name}/scale"].values for name in "xy"
    )
    covariance = standardize_columns(x).T @ standardize_columns(y)
    np.testing.assert_allclose(
        u / np.linalg.norm(u), project_onto_l1_bound(covariance @ v, 2), atol=1e-7
    )
    np.testing.assert_allclose(
        v / np.linalg.norm(v), project_onto_l1_bound(u @ covariance, 2.5), atol=1e-7
    )
    np.testing.assert_allclose(
        result["correlation"], compute_abs_correlation(result["x/scores"], result["y/scores"])
    )


def test_tuning_recovers_support_of_each_component(rng):
    result = daskdep.sparse_cca(*make_sparse_views(rng), n_subsamples=10)
    supports = [set(np.flatnonzero(column)) for column in result["x/selected"].values.T]
    assert sorted(supports, key=min) == [set(range(5)), set(range(10, 20))]
    frequency = result["y/selection_frequency"].values.max(axis=1)
    assert frequency[np.r_[:5, 10:20]].min() >= 0.9
    assert frequency[20:].max() <= 0.3


@pytest.mark.parametrize("count", [1, 7, 120])
def test_n_features_is_exact_with_duplicate_features(rng, count):
    x, y = make_sparse_views(rng)
    x[:, 30:35] = x[:, :5]
    result = daskdep.sparse_cca(x, y, n_features={"x": count, "y": 3})
    assert result["x/selected"].sum("feature").values.tolist() == [count] * 2
    assert result["y/selected"].sum("feature").values.tolist() == [3] * 2


def test_nonnegative_weights(rng):
    result = daskdep.sparse_cca(*make_sparse_views(rng), nonnegative=True)
    assert result["x/weights"].min() == result["y/weights"].min() == 0
    assert result["heldout_correlation"].min() > 0.75


def test_implicit_cross_covariance_recovers_support(rng):
    """With 2,001 features per view, the cross-covariance is too large to be formed."""
    x, y = make_sparse_views(rng, 150, 2001)
    x[:, 10:20], y[:, 10:20] = rng.standard_normal((2, 150, 10))
    x[:, 20:40], y[:, 20:40] = x[:, 20:40] + x[:, :1], y[:, 20:40] + y[:, :1]
    result = daskdep.sparse_cca(x, y, n_features=25, n_components=1)
    assert np.flatnonzero(result["x/selected"]).tolist() == [*range(5), *range(20, 40)]
    assert result["heldout_correlation"] > 0.85


def test_heldout_correlations_follow_components_of_similar_strength():
    rng = np.random.default_rng(0)
    shared, (x, y) = rng.standard_normal((2200, 2)), rng.standard_normal((2, 2200, 100))
    for view in x, y:
        view[:, :4] += 3 * shared[:, :1]
        view[:, 10:28] += 0.5 * shared[:, 1:]
    result = daskdep.sparse_cca(x[:200], y[:200], n_features=18)
    new = daskdep.transform(result, x=x[200:], y=y[200:])
    test_correlation = compute_abs_correlation(new["x/scores"], new["y/scores"])
    np.testing.assert_allclose(result["heldout_correlation"], test_correlation, atol=0.04)


def test_many_rows_are_tuned_with_single_fit(rng):
    result = daskdep.sparse_cca(*make_sparse_views(rng, 3000, 40))
    assert sorted(result.attrs["chosen"]["n_features"]["y"]) == [5, 10]
    np.testing.assert_allclose(result["heldout_correlation"], result["correlation"], atol=0.03)
    np.testing.assert_array_equal(result["x/selection_frequency"], result["x/selected"])


def test_noise_has_no_heldout_correlation(rng):
    result = daskdep.sparse_cca(*rng.standard_normal((2, 150, 300)), n_components=1)
    assert abs(result["heldout_correlation"]) < 0.25


@pytest.mark.parametrize("n_features", [None, 2, 30])
def test_noise_has_low_selection_frequency(rng, n_features):
    result = daskdep.sparse_cca(*rng.standard_normal((2, 200, 30)), n_features=n_features)
    assert result["x/selection_frequency"].max() <= 0.6


def test_p_values_count_sparse_factors(rng):
    p_values = daskdep.sparse_cca(*make_sparse_views(rng), n_components=3)["p_value"].values
    assert p_values[1] < 0.01 < p_values[2]


def test_n_features_with_l1_bound_raises_input_error(rng):
    with pytest.raises(daskdep.InputError, match="either n_features or l1_bound"):
        daskdep.sparse_cca(*make_sparse_views(rng), n_features=3, l1_bound=2)
