"""Functions that store inputs, run the CLI and compare results, shared by all tests."""

import math

import numpy as np
import xarray as xr
import zarr
from click.testing import CliRunner

from daskdep.cli import main
from daskdep.results.query import list_arrays
from daskdep_storage.checkpoints import Checkpoints
from daskdep_storage.paths import StoragePath
from daskdep_workers.monitor import Monitor


def write_zarr(path, values, chunks=None, **options):
    """Store an unlabeled array and return its location."""
    values = np.asarray(values)
    config = {"write_empty_chunks": True}
    zarr.create_array(
        str(path), data=values, chunks=chunks or values.shape, config=config, **options
    )
    return str(path)


def write_labeled_array(store, name, array, chunks=None, **options):
    """Store an `xarray.DataArray` as `store/name` and return that location."""
    encoding = {name: {"chunks": chunks}} if chunks else None
    array.to_dataset(name=name).to_zarr(
        store, mode="a", encoding=encoding, consolidated=False, **options
    )
    return f"{store}/{name}"


def assert_same_values(actual_result, expected_result, tolerance=1e-7, skip=()):
    """Compare all outputs, relative to the largest magnitude in each. Labels are not compared."""
    actual_arrays, expected_arrays = list_arrays(actual_result), list_arrays(expected_result)
    assert actual_arrays.keys() == expected_arrays.keys()
    for path in actual_arrays.keys() - set(skip):
        actual, expected = np.asarray(actual_arrays[path]), np.asarray(expected_arrays[path])
        if expected.dtype.kind == "f":
            magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
            np.testing.assert_allclose(
                actual, expected, rtol=tolerance, atol=tolerance * magnitude, err_msg=path
            )
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=path)


def make_labeled_array(values, samples, features=None):
    """Return a `DataArray` with the dimensions `sample` and, if it has two, `feature`."""
    coords = {"sample": samples} | ({} if features is None else {"feature": features})
    return xr.DataArray(values, dims=("sample", "feature")[: np.ndim(values)], coords=coords)


def run_cli(*arguments, code=0):
    """Run the CLI in this process and assert its exit code. Return stdout, or stderr on failure."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


class Interrupted(Exception):
    pass


class InterruptingMonitor(Monitor):
    """Saves every checkpoint to `directory`, and raises `Interrupted` on save number `after`."""

    checkpoint_interval_seconds = 0

    def __init__(self, directory, after=math.inf):
        self.checkpoints, self.after = Checkpoints(StoragePath(str(directory))), after
        self.saves = 0

    def load_checkpoint(self, key):
        return self.checkpoints.load(key)

    def save_checkpoint(self, key, checkpoint):
        self.checkpoints.save(key, checkpoint)
        self.saves += 1
        if self.saves >= self.after:
            raise Interrupted
