"""Unlabeled rows, a numeric y, and outliers in x."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import daskdep
from tests.unit.methods.metric.reference import (
    FIXED_DENSITY,
    LARGE_ROW_COUNT,
    compute_accuracy,
    make_supervised_data,
    make_xor_data,
)


def test_unlabeled_rows_are_excluded_from_fit_but_get_distances():
    x, y = make_xor_data(np.random.default_rng(0), 200, 3)
    x[150:] = x[:50] - x[:50].mean(axis=0) + x[:150].mean(axis=0)  # This preserves the mean.
    labels = pd.Series(np.array(["a", "b"])[y], dtype=object).where(np.arange(200) < 150)
    result = daskdep.learning_metric(x, labels, scale=False, **FIXED_DENSITY)
    expected = daskdep.learning_metric(x[:150], y[:150], scale=False, **FIXED_DENSITY)
    np.testing.assert_allclose(result["distance"][:150, :150], expected["distance"], atol=1e-3)
    assert np.isfinite(result["distance"]).all()
    assert result["y/probability"]["class"].values.tolist() == ["a", "b"]


def test_numeric_y_is_binned_at_quantiles():
    x = np.random.default_rng(0).normal(size=(200, 3))
    y, parameters = 1e6 + np.exp(x[:, 1]), FIXED_DENSITY | {"path": "local"}
    result = daskdep.learning_metric(x, y, n_bins=4, **parameters)
    assert np.bincount(np.searchsorted(result["y/bin_edges"], y)).tolist() == [50] * 4
    assert result["x/relevance"][1] > 0.9
    mostly_zero = np.maximum(x[:, 1] - 1.5, 0)
    edges = daskdep.learning_metric(x, mostly_zero, **parameters)["y/bin_edges"]
    assert np.bincount(np.searchsorted(edges, mostly_zero)).all()


def test_subsample_contains_all_of_few_labeled_rows(configure):
    configure({"max-block-rows": 4000})
    x, y = make_xor_data(np.random.default_rng(0), 20_000, 2)
    y = np.where(np.arange(20_000) % 500 == 0, y, np.nan)
    assert len(make_supervised_data(x, y).subsample) == 40


@pytest.mark.parametrize(("magnitude", "scale"), [(1e4, True), (1e4, False), (1e30, True)])
def test_outliers_do_not_degrade_metric(magnitude, scale):
    rng = np.random.default_rng(0)
    x, y = make_xor_data(rng, 300, 3)
    x[:4] = magnitude * rng.standard_normal((4, 3))
    result = daskdep.learning_metric(x, y, scale=scale, **FIXED_DENSITY)
    new_x, new_y = make_xor_data(rng, 500, 3)
    assert compute_accuracy(daskdep.transform(result, x=new_x), new_y) > 0.9
    assert result["distance"].max() < 2 * result["distance"][4:, 4:].max()
    assert "x/fence_lower" in result.attrs["notes"][1]
    transformed = daskdep.transform(result, x=x[:6])["distance"]
    np.testing.assert_allclose(transformed, result["distance"][:6], atol=1e-6)


def test_outliers_outside_subsample_are_clipped_despite_missing_values():
    x, y = make_xor_data(np.random.default_rng(1), LARGE_ROW_COUNT, 2)
    subsample_indices = make_supervised_data(x, y).data.subsample.indices
    corrupted = x.copy()
    corrupted[np.setdiff1d(np.arange(len(x)), subsample_indices)[-9:]] = 1e6
    corrupted[10:30, 0] = np.nan
    result = daskdep.learning_metric(
        da.from_array(corrupted), y, missing="mean", n_neighbors=1, **FIXED_DENSITY
    )
    assert compute_accuracy(result, y) > 0.93
    np.testing.assert_allclose(result["x/scale"], 1, atol=0.3)


def test_sparse_features_and_rare_distant_classes_are_not_clipped():
    rng = np.random.default_rng(2)
    y = np.repeat([0, 1, 2], [490, 5, 5])
    x = np.column_stack([rng.normal(30 * y), rng.poisson(0.02, 500), rng.random(500) < 0.005])
    subsample = make_supervised_data(x, y).subsample
    np.testing.assert_allclose(subsample.x, x - x.mean(axis=0), atol=1e-5)


def test_projection_is_not_clipped_and_transform_rejects_infinity():
    x, y = make_xor_data(np.random.default_rng(3), 100, 3)
    x[0] = 1e4
    result = daskdep.informative_components(x, y, **FIXED_DENSITY)
    expected = (x - result["x/mean"].values) @ result["x/weights"].values
    np.testing.assert_allclose(result["embedding"], expected)
    with pytest.raises(daskdep.InputError, match="infinity"):
        daskdep.transform(daskdep.som(x, y, shape=(2, 2), **FIXED_DENSITY), x=x * [1, np.inf, 1])
