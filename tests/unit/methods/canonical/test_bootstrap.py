"""Bootstrap intervals and cross-loading maps of `cca`."""

import numpy as np
import pytest
import xarray as xr

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.unit.methods.canonical.synthetic import make_ar1_series, make_factor_views


@pytest.mark.parametrize("shape", [(300, 5), (6000, 3), (40, 150)])
def test_replicates_keep_sign_and_order(rng, shape):
    x, y, _ = make_factor_views(rng, shape[0], shape[1:] * 2, (3, 1.5))
    result = daskdep.cca(x, y, n_components=2, n_bootstrap=60, ridge=1)
    lower, upper = result["x/loadings_interval"].transpose("bound", ...).values
    loadings = result["x/loadings"].values
    assert np.mean((lower <= loadings) & (loadings <= upper)) > 0.95
    assert np.mean((lower * upper > 0)[np.abs(loadings) > 0.7]) > 0.9


def test_interval_covers_factor_and_reaches_zero_for_noise():
    x, y = make_correlated_views(np.random.default_rng(1), 200, (5, 4), (0.6,))
    interval = daskdep.cca(x, y, n_components=2, n_bootstrap=100)["correlation_interval"].values
    assert 0.4 < interval[0, 0] < 0.6 < interval[0, 1] < 0.75
    assert interval[1, 0] == 0


def test_tall_and_wide_bootstraps_agree(rng):
    x, y, _ = make_factor_views(rng, 40, (60, 10))
    options = {"n_components": 2, "n_bootstrap": 20, "ridge": 1, "maps": True, "time_series": True}
    tall, wide = (daskdep.cca(x, y, solver=solver, **options) for solver in ("tall", "wide"))
    for path in "correlation_interval", "x/weights_interval", "y/loadings_interval", "x/q_value":
        np.testing.assert_allclose(wide[path], tall[path], atol=1e-8)


@pytest.mark.parametrize("ar_coefficient", [0, 0.8])
def test_q_values_identify_dependent_cells(rng, ar_coefficient):
    shared = make_ar1_series(rng, 400, 1, ar_coefficient)
    x, y = (make_ar1_series(rng, 400, 200, ar_coefficient) for _ in "xy")
    x[:, :50] += shared
    y[:, :50] += shared
    field = xr.DataArray(x.reshape(400, 20, 10), dims=("sample", "row", "column"))
    result = daskdep.cca(
        field, y, n_components=2, n_pcs=5, maps=True, time_series=ar_coefficient > 0
    )
    is_significant = (result["x/q_value"] <= 0.05).values
    assert is_significant[:5, :, 0].all()
    assert is_significant[5:, :, 0].sum() <= 6
    assert not is_significant[..., 1].any()
