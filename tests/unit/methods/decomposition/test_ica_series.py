"""Passes over a series that is larger than its subsample."""

import dask.array as da
import numpy as np
import pytest

from daskdep.methods.decomposition._ica.hsic_rotation import (
    make_instantaneous_feature_map,
    minimize_hsic,
)
from daskdep.methods.decomposition._ica.refinement import maximize_likelihood
from daskdep.methods.decomposition._ica.series import WindowedSeries, make_windowed_series
from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep_workers.kernels.gram import Kernel
from tests.unit.methods.decomposition.mixtures import (
    compute_amari_error,
    make_three_source_mixture,
)


def make_series(x, lags, subsample_size):
    inputs = open_views({ViewSpec("x"): x}, InputOptions(scale=False))
    data = inputs.scan(subsample=subsample_size)
    return make_windowed_series(data, np.array(lags), subsample_size)


@pytest.mark.parametrize("lags", [[0], [0, 1, 50]])
def test_windows_span_blocks_shorter_than_largest_lag(lags, small_blocks):
    x = np.random.default_rng(0).standard_normal((300, 2))
    x -= x.mean(axis=0)
    series = make_series(da.from_array(x, chunks=(37, 2)), lags, 100)
    blocks = series.blocks.compute(name="load")
    assert len(blocks) > 5
    actual = np.concatenate([block.compute_sources(np.eye(2, 3)) for block in blocks], axis=1)
    np.testing.assert_allclose(actual, [x[lags[-1] - lag : 300 - lag] for lag in lags], atol=1e-12)


@pytest.mark.parametrize("refine", [True, False])
def test_rows_outside_subsample_reduce_error(refine):
    x, mixing = make_three_source_mixture(50_000)
    x -= x.mean(axis=0)
    series = make_series(x, [0], 500)
    start = np.column_stack([np.linalg.inv(mixing), np.zeros(3)])
    maps = [make_instantaneous_feature_map(Kernel("gaussian", 0.5))]

    def compute_error(series):
        if refine:
            estimate = maximize_likelihood(series, start, "gaussian", 200, 0.1)
        else:
            estimate = minimize_hsic(maps, series, start, 200, 0.1)
        return compute_amari_error(estimate.unmixing[:, :-1], mixing)

    assert compute_error(series) < compute_error(WindowedSeries.from_windows(series.subsample)) / 3
