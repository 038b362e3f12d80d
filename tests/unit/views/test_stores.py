"""Stored inputs: Zarr layouts and encodings, absent and corrupt chunks, NetCDF and CSV."""

import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import dask.array as da
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions
from daskdep.views.opening import open_view
from daskdep.views.sources import ArraySource
from tests.helpers import assert_same_values, make_labeled_array, write_labeled_array, write_zarr

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def read_counts(monkeypatch):
    """The number of reads of each chunk of the inputs."""
    counts, read_region = Counter(), ArraySource.read_region

    def count_and_read(source, region):
        chunk_ranges = (
            range(span.start // size, (span.stop - 1) // size + 1)
            for span, size in zip(region, source.chunk_shape, strict=True)
        )
        counts.update(product([source.array.shape], *chunk_ranges))
        return read_region(source, region)

    monkeypatch.setattr(ArraySource, "read_region", count_and_read)
    return counts


@pytest.mark.parametrize(
    ("x_chunks", "y_chunks"), [((20, 5), (20, 4)), ((10, 2), (15, 4)), ((120, 1), (120, 4))]
)
def test_each_chunk_is_read_once(x, y, tmp_path, read_counts, x_chunks, y_chunks):
    stored = (
        write_zarr(tmp_path / "x.zarr", x, x_chunks),
        write_zarr(tmp_path / "y.zarr", y, y_chunks),
    )
    assert_same_values(daskdep.cca(*stored, scores=False), daskdep.cca(x, y, scores=False))
    assert set(read_counts.values()) == {1}


def test_shuffled_labels_do_not_cause_repeated_reads(x, y, tmp_path, read_counts):
    order = np.random.default_rng(0).permutation(120)[:-7]
    ordered, shuffled = make_labeled_array(x, np.arange(120)), make_labeled_array(y[order], order)
    result = daskdep.cca(
        write_labeled_array(tmp_path / "a.zarr", "x", ordered, (20, 5)),
        write_labeled_array(tmp_path / "b.zarr", "y", shuffled, (10, 2)),
    )
    assert set(read_counts.values()) == {1}
    assert result["y/scores"].chunks is not None
    assert_same_values(result, daskdep.cca(x[np.sort(order)], y[np.sort(order)]))


def test_small_gzip_chunks_are_read_once_for_all_passes(x, y, tmp_path, read_counts):
    location = write_zarr(tmp_path / "x.zarr", x, (10, 5), compressors=zarr.codecs.GzipCodec())
    assert_same_values(daskdep.cca(location, y), daskdep.cca(x, y))
    assert set(read_counts.values()) == {1}


def test_spatially_chunked_grid_with_time_as_middle_axis(y, tmp_path):
    values = np.random.default_rng(1).normal(size=(3, 120, 4))
    grid = xr.DataArray(values, dims=("lat", "time", "lon"))
    location = write_labeled_array(tmp_path / "s.zarr", "x", grid, (2, 120, 1))
    assert_same_values(daskdep.cca(location, y, lag=1), daskdep.cca(grid, y, lag=1))


def test_sharded_zarr_object_and_persisted_dask_array(x, y, tmp_path, client):
    sharded = zarr.open_array(write_zarr(tmp_path / "x.zarr", x, (10, 5), shards=(60, 5)))
    lazy = da.from_array(y, chunks=(50, 2))
    centered = (lazy - lazy.mean(axis=0)).persist()
    assert_same_values(daskdep.cca(sharded, centered), daskdep.cca(x, y), skip=["y/mean"])


@pytest.mark.parametrize("fill_value", [0.0, np.nan])
@pytest.mark.parametrize("chunks", [(30, 5), (30, 2)])
def test_absent_chunk_raises_unless_filled(x, y, tmp_path, fill_value, chunks):
    location = write_zarr(tmp_path / "x.zarr", x, chunks, fill_value=fill_value)
    Path(location, "c/2/0").unlink()
    with pytest.raises(InputError, match=r"x.zarr/c/2/0 is absent"):
        daskdep.cca(location, y, missing="drop")
    x[60:90, : chunks[1]] = fill_value
    result = daskdep.cca(location, y, missing="drop", absent_chunks="fill")
    assert_same_values(result, daskdep.cca(x, y, missing="drop"))


def test_chunk_absent_from_shard_raises(x, y, tmp_path):
    array = zarr.create_array(
        tmp_path / "x.zarr", shape=(120, 5), chunks=(10, 5), shards=(60, 5), dtype="f8"
    )
    array[:100] = x[:100]
    with pytest.raises(InputError, match=r"c/1/0 \(chunk \(10, 0\)"):
        daskdep.cca(tmp_path / "x.zarr", y)


def test_stored_zeros_and_absent_chunks_of_empty_features_are_valid(x, y, tmp_path):
    x[:30] = 0
    location = write_zarr(tmp_path / "x.zarr", x, (10, 5), shards=(30, 5))
    assert_same_values(daskdep.cca(location, y), daskdep.cca(x, y))
    x[:, :2] = np.nan
    masked = zarr.create_array(tmp_path / "m.zarr", data=x, chunks=(40, 2), fill_value=np.nan)
    assert masked.nchunks_initialized < masked.nchunks
    assert_same_values(daskdep.cca(masked, y), daskdep.cca(x, y))


@pytest.mark.parametrize("chunks", [None, {}])
def test_absent_chunk_is_detected_in_user_opened_array(x, y, tmp_path, chunks):
    x[:, :2] = np.nan
    store = tmp_path / "s.zarr"
    location = write_labeled_array(store, "x", make_labeled_array(x, range(120)), (30, 2))
    opened = xr.open_zarr(store, chunks=chunks, consolidated=False)["x"]
    assert_same_values(daskdep.cca(opened, y), daskdep.cca(x, y))
    Path(location, "c/3/1").unlink()
    for view in (opened, opened.T, da.from_zarr(location) * 2):
        with pytest.raises(InputError, match="x/c/3/1 is absent"):
            daskdep.cca(view, y)
    assert daskdep.cca(opened[:90], y[:90]).attrs["n_samples"] == 90


@pytest.mark.parametrize(
    "content",
    [b"", b"not zstd", numcodecs.Zstd().encode(np.ones((10, 5)))],
    ids=["empty", "invalid", "truncated"],
)
def test_corrupt_chunk_raises(x, y, tmp_path, content):
    location = write_zarr(tmp_path / "x.zarr", x, (20, 5))
    Path(location, "c/3/0").write_bytes(content)
    with pytest.raises(InputError, match="c/3/0 is corrupt"):
        daskdep.cca(location, y)


def test_deleted_store_is_not_read_as_fill_value(x, tmp_path):
    location = write_zarr(tmp_path / "x.zarr", x, (40, 5))
    source = ArraySource(open_view("x", location, InputOptions(absent_chunks="fill")).array, 0)
    shutil.rmtree(location)
    with pytest.raises(InputError, match=r"x\.zarr.*[Ee]very worker"):
        source.read_rows(range(40))


def test_format_2_zeros_are_not_read_as_missing(x, y, tmp_path):
    counts, attributes = np.rint(x).astype("i2"), {"_ARRAY_DIMENSIONS": ["sample", "gene"]}
    location = write_zarr(
        tmp_path / "x.zarr", counts, zarr_format=2, fill_value=0, attributes=attributes
    )
    assert_same_values(daskdep.cca(location, y), daskdep.cca(counts, y))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_cf_packing_is_decoded_and_not_propagated(x, y, tmp_path, zarr_format, dtype):
    x[:, 1] = np.nan
    field = make_labeled_array(x + 1000, pd.date_range("2000-01-01", periods=120))
    field.encoding = {"dtype": dtype, "scale_factor": 0.01, "add_offset": 1e3, "_FillValue": -9999}
    location = write_labeled_array(tmp_path / "s.zarr", "x", field, zarr_format=zarr_format)
    result = daskdep.cca(location, y)
    decoded = xr.open_zarr(tmp_path / "s.zarr", consolidated=False)["x"].load()
    assert_same_values(result, daskdep.cca(decoded, y))
    assert result.attrs["time_series"]
    assert not result["x/mean"].encoding


@pytest.mark.parametrize("chunks", [(20, 5), (7, 2), (500, 1)])
@pytest.mark.parametrize("dtype", ["f8", "f4", "u1", ">i2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": zarr.codecs.BloscCodec(shuffle="bitshuffle")},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
        {"zarr_format": 2},
        {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "order": "F"},
    ],
)
def test_region_read_returns_written_values(x, tmp_path, chunks, dtype, options):
    values = abs(9 * x).astype(dtype)
    location = write_zarr(tmp_path / "x.zarr", values, chunks, **options)
    source = ArraySource(open_view("x", location, InputOptions()).array, 0)
    for region in [(slice(40, 80), slice(0, 5)), (slice(3, 120), slice(1, 4))]:
        np.testing.assert_array_equal(source.read_region(region).values, values[region])


def test_netcdf_and_csv_locations(x, y, tmp_path):
    ids = [f"p{index}" for index in range(120)]
    make_labeled_array(x, ids).to_dataset(name="sst").to_netcdf(tmp_path / "f.nc")
    pd.DataFrame(y, ids, list("abcd")).assign(site="north")[::-1].to_csv(tmp_path / "t.csv")
    result = daskdep.cca(f"{tmp_path}/f.nc/sst", f"{tmp_path}/t.csv/a,b,c,d")
    assert_same_values(result, daskdep.cca(x, y))


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s.zarr/gnes", "has no array 'gnes'.*genes, lipids"),
        ("s.zarr", "not a single array.*genes, lipids"),
        ("nothing.zarr/x", "There is no Zarr array"),
        ("t.csv/weight", "no column 'weight'"),
        ("u.csv", "There is no file"),
    ],
)
def test_invalid_location_raises(x, y, tmp_path, location, message):
    for name in ("genes", "lipids"):
        write_labeled_array(tmp_path / "s.zarr", name, make_labeled_array(x, range(120)))
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=message):
        daskdep.cca(f"{tmp_path}/{location}", y)
