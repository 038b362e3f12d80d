"""Labeled `feature_weights` are matched to the features by label."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep import InputError

LATITUDES, LONGITUDES = np.array([-1.8947, 0.0123, 1.9193]), np.array([0, 10, 20])
GRID = xr.DataArray(
    np.random.default_rng(0).normal(size=(120, 3, 3)),
    {"lat": LATITUDES, "lon": LONGITUDES},
    ("sample", "lat", "lon"),
)
WEIGHTS = GRID[0].copy(data=np.arange(1.0, 10).reshape(3, 3) ** 2)


def fit_weighted(x, y, weights):
    return daskdep.cca(x, y, ridge=100, feature_weights=weights, n_permutations=0)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (WEIGHTS.T[::-1], WEIGHTS),
        (WEIGHTS[0].drop_vars("lon"), WEIGHTS[[0, 0, 0]]),
        (WEIGHTS.assign_coords(lat=LATITUDES.round(3).astype("f4"))[::-1], WEIGHTS),
        (WEIGHTS.reindex(lon=[30, 20, 10, 0]).rename(lon="longitude"), WEIGHTS),
        (WEIGHTS.T.to_pandas()[::-1], WEIGHTS),
        (pd.Series(WEIGHTS[0].values, LONGITUDES.astype(str))[::-1], WEIGHTS[[0, 0, 0]]),
    ],
    ids=["transposed", "named_dim", "rounded", "superset", "table", "series"],
)
def test_weights_follow_their_labels(y, weights, expected):
    result = fit_weighted(GRID, y, {"x": weights})
    reference = fit_weighted(GRID, y, {"x": expected.values})
    np.testing.assert_allclose(result["correlation"], reference["correlation"])
    stored = json.loads(json.dumps(result.attrs["parameters"]["feature_weights"]))
    np.testing.assert_allclose(fit_weighted(GRID, y, stored)["x/weights"], reference["x/weights"])


@pytest.mark.parametrize("attrs", [{"units": "degree_north"}, {"standard_name": "latitude"}])
def test_latitude_is_found_by_its_attributes(y, attrs):
    renamed = GRID.rename(lat="j").assign_coords(j=("j", 40 * LATITUDES, attrs))
    results = (
        fit_weighted(x, y, "coslat") for x in (renamed, GRID.assign_coords(lat=40 * LATITUDES))
    )
    np.testing.assert_allclose(*(result["correlation"] for result in results))


def test_one_series_weights_the_columns_of_all_views(x, y):
    x, y = pd.DataFrame(x, columns=list("abcde")), pd.DataFrame(y, columns=list("ihgf"))
    weights = pd.Series(np.arange(1.0, 10) ** 2, list("abcdefghi"))
    expected = fit_weighted(x, y, [weights[x.columns].values, weights[y.columns].values])
    np.testing.assert_allclose(fit_weighted(x, y, weights)["correlation"], expected["correlation"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS[:, :2], r"no value for the features \(lat=-1.8947, lon=20\)"),
        (WEIGHTS[:, [0, 1, 1]], "duplicate labels: 10"),
        (xr.DataArray([1, 2, 3], dims="depth"), "has the dimension 'depth'"),
    ],
)
def test_unmatched_weights_raise(y, weights, message):
    with pytest.raises(InputError, match=message):
        fit_weighted(GRID, y, {"x": weights})
