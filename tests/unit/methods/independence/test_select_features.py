import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import make_friedman1
from sklearn.feature_selection import RFE, f_classif
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import daskdep
from tests.helpers import assert_same_values, write_zarr
from tests.kernel_reference import compute_gram
from tests.unit.methods.independence.problems import (
    MADELON_FEATURES,
    make_interaction,
    make_madelon_like,
    select_indices,
)
from tests.unit.methods.independence.reference import compute_unbiased_hsic, standardize_columns


def get_feature_order(result):
    return np.argsort(result["x/rank"].values)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "distance", "polynomial"])
def test_interaction_is_selected_and_path_is_unbiased_hsic(kernel):
    x, y = make_interaction(feature_count=40 if kernel == "gaussian" else 15)
    result = daskdep.select_features(x, y, kernel=kernel)
    assert set(np.flatnonzero(result["x/selected"])) == {2, 3}
    ordered = standardize_columns(x)[:, get_feature_order(result)]
    for size in 2, 7, x.shape[1]:
        bandwidth = 1 if kernel == "distance" else float(result["bandwidth"].sel(size=size))
        x_gram = compute_gram(kernel, ordered[:, :size], bandwidth=bandwidth)
        expected = compute_unbiased_hsic(x_gram, compute_gram("delta", y[:, None]))
        assert result["hsic"].sel(size=size) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_madelon_features_are_recovered(shared_data):
    madelon = np.load(shared_data / "madelon/madelon.npz")
    assert select_indices(madelon["X"], madelon["y"]) == MADELON_FEATURES


def test_conditional_tests_recover_features_eliminated_early():
    x, y = make_madelon_like(1200, 200, class_sep=2, random_state=0)
    assert select_indices(x, y, n_features=20) == set(range(20))


@pytest.mark.parametrize("direction", ["backward", "forward"])
@pytest.mark.parametrize("approximation", ["exact", "nystrom"])
def test_regression_and_multiclass_targets(direction, approximation):
    x, y = make_friedman1(800, 25, random_state=0)
    options = {"direction": direction, "approximation": approximation}
    assert select_indices(x, y, n_features=5, **options) == set(range(5))
    classes = np.array(list("abcd"))[2 * (x[:, 7] > 0.5) + (np.abs(x[:, 9] - 0.5) > 0.25)]
    assert select_indices(x, classes, **options) == {7, 9}


def test_selecting_all_features_ranks_constant_last():
    x, y = make_interaction(feature_count=5)
    frame = pd.DataFrame(x * [1000, 1, 1e-6, 1, 1] + 1e3, columns=list("abcde")).assign(e=3.0)
    result = daskdep.select_features(frame, y, n_features=5)
    assert result["x/selected"].all()
    assert sorted(result["x/rank"].loc[["c", "d", "e"]]) == [0, 1, 4]
    assert select_indices(x[:, :1], y, n_features=1) == {0}


def test_linear_criteria_match_standard_statistics():
    rng = np.random.default_rng(0)
    y = rng.random(90) < 0.3
    x = rng.standard_normal((90, 8)) * rng.uniform(0.5, 3, 8) + np.outer(y, rng.random(8))
    positive, negative = x[y], x[~y]
    difference = positive.mean(axis=0) - negative.mean(axis=0)
    statistics = {
        "pearson": stats.pearsonr(x, y[:, None] * 1.0).statistic,
        "mean_difference": difference,
        "t": stats.ttest_ind(positive, negative, equal_var=False).statistic,
        "snr": difference / (positive.std(axis=0, ddof=1) + negative.std(axis=0, ddof=1)),
    }
    for criterion, expected in statistics.items():
        result = daskdep.select_features(x, y, criterion=criterion, scale=False, n_features=3)
        np.testing.assert_allclose(result["x/score"], expected**2, rtol=1e-4, err_msg=criterion)

    classes = rng.integers(4, size=90)
    order = get_feature_order(daskdep.select_features(x, classes, criterion="pearson"))
    np.testing.assert_array_equal(order, np.argsort(-f_classif(x, classes)[0]))

    linear_hsic = float(daskdep.hsic(x, y, kernel=["linear", "delta"])["statistic"])
    path = daskdep.select_features(x, y, kernel="linear")["hsic"]
    assert path[-1] == pytest.approx(linear_hsic, rel=1e-5)


@pytest.mark.parametrize("n_samples", [12, 100])
def test_regularized_criterion_matches_recursive_feature_elimination(n_samples):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n_samples, 15)) @ rng.standard_normal((15, 15))
    y = x[:, 0] - x[:, 1] + rng.standard_normal(n_samples)
    result = daskdep.select_features(x, y, criterion="regularised", ridge=0.2, step=0.01)
    elimination = RFE(Ridge(0.2 * (n_samples - 1)), n_features_to_select=1)
    expected = elimination.fit(standardize_columns(x), y).ranking_ - 1
    np.testing.assert_array_equal(result["x/rank"], expected)


@pytest.mark.parametrize("approximation", ["exact", "nystrom"])
def test_frequencies_and_ranks_are_invariant_to_chunks(approximation, tmp_path, configure):
    x, y = make_interaction(400, 6)
    options = {"n_features": 2, "n_subsamples": 2, "approximation": approximation}
    expected = daskdep.select_features(x, y, **options)
    np.testing.assert_array_equal(expected["x/frequency"], [0, 0, 1, 1, 0, 0])
    configure({"max-block-rows": 40})
    stored = write_zarr(tmp_path / "x", x, (200, 6))
    assert_same_values(daskdep.select_features(stored, y, **options), expected, 1e-3)


def test_weak_interaction_is_detected_only_with_all_rows():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60_000, 40), np.float32)
    y = 0.05 * x[:, 11] * x[:, 30] + 0.3 * x[:, 5] + rng.standard_normal(len(x)) > 0
    assert select_indices(x, y) == {5, 11, 30}
    assert select_indices(x[:2000], y[:2000]) == {5}


def test_wide_input_is_shortlisted_by_screening():
    x, y = np.random.default_rng(0).standard_normal((60, 8500)), np.arange(60) % 2
    x[:, [7, 8400]] += 3 * y[:, None]
    result = daskdep.select_features(x, y, n_features=2, step=0.5)
    assert set(get_feature_order(result)[:2]) == {7, 8400}
    assert result["size"].max() == 8192
    np.testing.assert_array_equal(np.sort(result["x/rank"]), np.arange(8500))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_features": 41}, "has 40 features"),
        ({"criterion": "t", "target": "numbers"}, "requires class labels"),
        ({"criterion": "regularised", "direction": "forward"}, "backward"),
        ({"kernel": "delta"}, "only for the target"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.select_features(*make_interaction(), **options)


def test_feature_with_extreme_outlier_is_selected():
    x = np.random.default_rng(0).standard_normal((300, 20))
    y = x[:, 4] + x[:, 9] > 0
    x[17, 4] = -9999
    assert select_indices(x, y) == {4, 9}


def test_markers_are_significant_in_small_samples_and_small_classes():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((36, 1500)), np.arange(36) < 10
    x[:, :5] += 3.5 * y[:, None]
    assert select_indices(x, y) == set(range(5))
    x, y = rng.standard_normal((900, 30)), np.minimum(np.arange(900) // 47, 19)
    x[:, 4] += 4 * (y == 19)
    assert select_indices(x, y) == {4}


def test_selection_from_memory_mapped_blocks(configure):
    configure({"max-block-rows": 2000, "in-memory-cache-bytes": 0})
    x, y = make_interaction(4200, 4)
    result = daskdep.select_features(x, y, approximation="nystrom", n_features=2, n_subsamples=1)
    np.testing.assert_array_equal(result["x/position"], [2, 3])
    np.testing.assert_array_equal(result["x/frequency"], [0, 0, 1, 1])


def test_transform_returns_selected_columns_in_original_units():
    x, y = make_interaction(feature_count=5)
    frame = pd.DataFrame(x * 7 + 1e3, columns=list("abcde")).assign(a=3.0)
    for n_features, names in (2, ["c", "d"]), (5, list("abcde")):
        result = daskdep.select_features(frame, y, n_features=n_features)
        columns = daskdep.transform(result, x=frame.iloc[:9, ::-1])["x/columns"]
        assert columns["selection"].values.tolist() == names
        np.testing.assert_array_equal(columns, frame[names][:9])
    with pytest.raises(daskdep.InputError, match="Pass n_features"):
        daskdep.transform(daskdep.select_features(x[:, :2], y), x=x[:, :2])


def test_estimator_works_in_pipeline():
    pipeline = make_pipeline(daskdep.Estimator("select_features"), SVC())
    assert pipeline.fit(*make_interaction()).score(*make_interaction(seed=1)) > 0.9
