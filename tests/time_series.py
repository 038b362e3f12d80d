"""Autocorrelated and dated test data."""

import numpy as np
import xarray as xr
from scipy.signal import lfilter


def make_autoregressive(rng, shape, coefficient=0.9):
    """Return stationary AR(1) series along the first axis."""
    noise = rng.standard_normal(shape)
    noise[0] /= np.sqrt(1 - coefficient**2)
    return lfilter([1], [1, -coefficient], noise, axis=0)


def add_dates(values):
    """Return `values` with an hourly time axis as the first dimension."""
    dims = ("time", "feature")[: values.ndim]
    times = np.datetime64("2000-01-01", "ns") + np.arange(len(values)) * np.timedelta64(1, "h")
    return xr.DataArray(values, dims=dims, coords={"time": times})
