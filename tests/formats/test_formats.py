"""Results stored in each format version still open, and transform to the same values."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import daskdep
from daskdep_storage.format import FORMAT_VERSION
from tests.formats.make import ARCHIVED_METHODS, add_labels
from tests.helpers import run_cli

ARCHIVES = [
    f"{version}-{name}" for version in range(1, FORMAT_VERSION + 1) for name in ARCHIVED_METHODS
]


@pytest.fixture(params=ARCHIVES)
def directory(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    return tmp_path


def assert_matches_npz(tree, file):
    with np.load(file) as expected:
        assert expected.files
        for path, values in expected.items():
            np.testing.assert_allclose(tree[path], values, rtol=1e-6, atol=1e-9, err_msg=path)


def test_archived_result_supports_open_show_export_and_plot(directory):
    store = directory / "result.zarr"
    assert_matches_npz(xr.open_datatree(store), directory / "result.npz")
    assert "samples" in run_cli("show", store)
    run_cli("export", store, "--out", directory / "result.nc")
    assert_matches_npz(xr.open_datatree(directory / "result.nc"), directory / "result.npz")
    assert daskdep.plot(store).axes


def test_archived_result_transforms_to_archived_values(directory):
    reversed_features = add_labels(np.load(directory / "new_x.npy"))[:, ::-1]
    transformed = daskdep.transform(directory / "result.zarr", x=reversed_features)
    assert_matches_npz(transformed, directory / "transformed.npz")
