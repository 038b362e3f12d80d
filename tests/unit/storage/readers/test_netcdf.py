"""NetCDF as models and archives write it: missing values, dates and several files."""

import pickle
from contextlib import ExitStack, closing

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from daskdep import InputError
from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep.views.labels import get_sample_times
from daskdep.views.opening import open_view
from daskdep_storage.arrays import StoredArray

pytestmark = pytest.mark.filterwarnings("ignore:.*(multiple fill values|not used since)")

VALUES = np.random.default_rng(0).normal(size=(24, 3, 2))
MONTHS = pd.date_range("1990-01-01", periods=24, freq="MS")
LATITUDES = np.array([-1.8947, 0.0123, 1.9193])


def open_array(view):
    return open_view("x", view, InputOptions())


def read_values(opened):
    array = opened.array
    if not isinstance(array, StoredArray):
        return np.asarray(array)
    values, _ = pickle.loads(pickle.dumps(array)).read(tuple(slice(0, n) for n in array.shape))
    assert values.dtype == array.dtype
    return values


def list_months(opened):
    dates = get_sample_times(opened, opened.dims[0])
    return [(date.year, date.month) for date in dates]


def make_field(rows=slice(None), **coords):
    coords = {"time": MONTHS, "lat": LATITUDES, "lon": [0, 10]} | coords
    return xr.DataArray(VALUES, coords, name="tas", attrs={"units": "K"})[rows]


PACKING = {"scale_factor": np.float32(0.01), "add_offset": np.float32(280)}
MASKED_VARIABLES = {
    "unwritten_float": ("f4", {}),
    "unwritten_packed": ("i2", PACKING),
    "unwritten_integer": ("i4", {}),
    "unwritten_with_missing_value": ("f8", {"missing_value": -100.0}),
    "valid_range": ("f4", {"valid_range": np.array([-100, 100], "f4")}),
    "valid_min": ("f8", {"valid_min": 0.0}),
    "packed_valid_max": ("i2", PACKING | {"valid_max": np.int16(100)}),
    "unpacked_valid_range": ("i2", PACKING | {"valid_range": np.array([185.16, 331.16], "f4")}),
    "unsigned": (
        "i1",
        {"_Unsigned": "true", "valid_range": np.array([0, -106], "i1"), "_FillValue": -1},
    ),
    "two_missing_values": ("i2", {"missing_value": np.array([-100, 100], "i2")}),
}


@pytest.mark.parametrize(("dtype", "attrs"), MASKED_VARIABLES.values(), ids=MASKED_VARIABLES)
def test_whatever_netcdf4_masks_is_missing(tmp_path, dtype, attrs):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        file.createDimension("row", 10)
        file.createDimension("cell", 3)
        variable = file.createVariable(
            "v", dtype, ("row", "cell"), fill_value=attrs.get("_FillValue")
        )
        variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
        variable.set_auto_maskandscale(False)
        variable[:8] = np.resize([-101, -100, -1, 0, 7, 100, 101], (8, 3))
    with ExitStack() as stack:
        file = stack.enter_context(netCDF4.Dataset(path))
        expected = file["v"][:].astype(float).filled(np.nan)
        assert np.isnan(expected[8:]).all()
        views = [path, file, file["v"]]
        for options in ({}, {"chunks": {"row": 4}}, {"mask_and_scale": False}):
            views.append(stack.enter_context(xr.open_dataset(path, **options))["v"])
        for view in [*views, xr.load_dataset(path)]:
            np.testing.assert_allclose(read_values(open_array(view)), expected, rtol=1e-6)


def test_variable_of_an_mfdataset_keeps_its_mask(tmp_path):
    field = make_field().drop_vars(["time", "lon"]).assign_attrs(valid_max=1.0)
    field.to_netcdf(tmp_path / "x.nc", format="NETCDF4_CLASSIC", unlimited_dims=["time"])
    with closing(netCDF4.MFDataset([str(tmp_path / "x.nc")])) as files:
        np.testing.assert_array_equal(
            read_values(open_array(files["tas"])), field.where(field <= 1)
        )


def test_valid_range_does_not_apply_after_arithmetic(tmp_path):
    field = (make_field() + 280).assign_attrs(valid_range=[270.0, 290.0])
    field.to_netcdf(tmp_path / "x.nc")
    anomalies = xr.load_dataarray(tmp_path / "x.nc") - 280
    np.testing.assert_allclose(read_values(open_array(anomalies)), VALUES)


def test_missing_value_of_higher_precision_is_missing(tmp_path):
    field = make_field().astype("f4").where(VALUES < 1, 1e20).assign_attrs(missing_value=1e20)
    field.to_netcdf(tmp_path / "x.nc", encoding={"tas": {"_FillValue": None}})
    assert (np.isnan(read_values(open_array(tmp_path / "x.nc"))) == (VALUES >= 1)).all()


def test_only_a_file_backed_variable_is_read_by_region(tmp_path):
    make_field().to_netcdf(tmp_path / "x.nc")
    with xr.open_dataarray(tmp_path / "x.nc") as field:
        for view in (field, field.T, field[::2], field):
            assert isinstance(open_array(view).array, StoredArray)
        for view in (field.load(), field.T, field[::2]):
            assert np.shares_memory(open_array(view).array, field.values)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_records_without_a_date_are_excluded(tmp_path, calendar):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("time", 24)
        time = file.createVariable("time", "f8", "time")
        time.setncatts({"units": "days since 1990-01-01", "calendar": calendar})
        time[:20] = (MONTHS - MONTHS[0]).days[:20]
        file.createVariable("v", "f4", "time")[:20] = np.arange(20)
    inputs = {ViewSpec("x"): tmp_path / "x.nc", ViewSpec("y"): make_field()}
    assert open_views(inputs, InputOptions()).n_samples == 20


TIME_ENCODINGS = {
    "iri": (np.arange(360, 384) + 0.5, "months since 1960-01-01", "360"),
    "months_from_middle": (np.arange(24), "months since 1990-1-15 00:00:00", "standard"),
    "years": (np.float32(np.arange(24) / 12 + 90), "years since 1900-01-01", "noleap"),
    "cdo": (10000 * MONTHS.year + 100 * MONTHS.month + 16.5, "day as %Y%m%d.%f", "standard"),
    "ncep": (
        (MONTHS - MONTHS[0]).days * 24.0 + 17435256,
        "hours since 1-1-1 00:00:0.0",
        "GREGORIAN",
    ),
    "year_zero": ((MONTHS - MONTHS[0]).days + 726833.0, "days since 0000-01-01", "standard"),
    "julian_day": (MONTHS.to_julian_date(), "julian_day", "standard"),
}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("numbers", "units", "calendar"), TIME_ENCODINGS.values(), ids=TIME_ENCODINGS
)
def test_time_units_are_decoded(tmp_path, numbers, units, calendar):
    times = xr.Variable("time", np.asarray(numbers), {"units": units, "calendar": calendar})
    field = make_field(time=times).rename(time="T")
    field.to_netcdf(tmp_path / "x.nc")
    field.to_zarr(tmp_path / "x.zarr")
    for view in (field, tmp_path / "x.nc", tmp_path / "x.zarr"):
        assert list_months(open_array(view)) == list(zip(MONTHS.year, MONTHS.month, strict=True))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_mean_stamped_at_the_end_of_its_bounds_belongs_to_that_period(tmp_path):
    edges = xr.date_range("1990", periods=25, freq="MS", calendar="noleap").to_numpy()
    dataset = make_field(time=("time", edges[1:], {"bounds": "time_bnds"})).to_dataset()
    dataset["time_bnds"] = ("time", "nbnd"), np.c_[edges[:-1], edges[1:]]
    dataset["time"].encoding["units"] = "days since 1850-01-01"
    dataset.to_netcdf(tmp_path / "x.nc")
    dataset.to_zarr(tmp_path / "x.zarr")
    for view in (
        dataset,
        tmp_path / "x.nc",
        tmp_path / "x.zarr",
        xr.load_dataset(tmp_path / "x.nc")["tas"],
    ):
        assert list_months(open_array(view)) == list(zip(MONTHS.year, MONTHS.month, strict=True))
    same_stamps = pd.Series(np.arange(24), xr.CFTimeIndex(edges[1:]))
    inputs = open_views({ViewSpec("x"): dataset, ViewSpec("y"): same_stamps}, InputOptions(lag=1))
    assert inputs.views["y"].row_indices == range(1, 24)


def write_wrf(directory):
    """No suffix, dates as characters, and a grid that every record repeats."""
    for name, rows in (("b", slice(0, 13)), ("a", slice(12, 24))):
        grid = np.broadcast_to(LATITUDES[:, None], VALUES[rows].shape)
        dims = ("Time", "south_north", "west_east")
        times = MONTHS[rows].strftime("%Y-%m-%d_%H:%M:%S").to_numpy("S19")
        dataset = xr.Dataset(
            {"tas": (dims, VALUES[rows]), "Times": ("Time", times)}, {"XLAT": (dims, grid)}
        )
        dataset.to_netcdf(directory / f"wrfout_d01_{name}", format="NETCDF3_64BIT")
    return "wrfout_d01_*"


def write_cmip(directory):
    """Each file has its own time units and rounding of the grid. One has another variable."""
    for name, rows, decimals in (("10", slice(10, 24), 2), ("9", slice(0, 10), 4)):
        field = make_field(rows, lat=LATITUDES.round(decimals).astype(f"f{decimals // 2 * 4}"))
        field.to_netcdf(directory / f"tas_{name}.nc", encoding={"time": {"calendar": "noleap"}})
    make_field().rename("pr").to_netcdf(directory / "pr.nc")
    return "*.nc"


def write_era5(directory):
    """A later download renames the time, reverses the latitudes, and is packed."""
    make_field(slice(0, 12)).to_netcdf(directory / "era5_1990.nc")
    later = make_field(slice(12, 24)).rename(time="valid_time")[:, ::-1]
    packing = {"dtype": "i4", "scale_factor": 1e-8, "_FillValue": -(2**31) + 1}
    later.to_netcdf(directory / "era5_1991.nc", encoding={"tas": packing})
    return "era5_*.nc"


def write_maps(directory):
    """One directory per year, and one file per map with a scalar time."""
    for row, month in enumerate(MONTHS):
        (directory / str(month.year)).mkdir(exist_ok=True)
        make_field(row).to_netcdf(directory / f"{month:%Y/%b}.nc")
    return "**/*.nc"


def write_calendar_months(directory):
    """The files interleave, and each numbers its own records."""
    for first in range(3):
        field = make_field(slice(first, None, 3)).assign_coords(record=("time", np.arange(8)))
        field.swap_dims(time="record").to_netcdf(directory / f"part{first}.nc")
    return "part?.nc"


def write_tiles(directory):
    for row in (0, 12):
        for column in (0, 1):
            make_field(slice(row, row + 12))[:, :, [column]].to_netcdf(
                directory / f"{row}_{column}.nc"
            )
    return "*.nc"


@pytest.mark.parametrize(
    "write", [write_wrf, write_cmip, write_era5, write_maps, write_calendar_months, write_tiles]
)
def test_several_files_are_one_series(tmp_path, write):
    opened = open_array(f"{tmp_path}/{write(tmp_path)}/tas")
    assert list_months(opened) == list(zip(MONTHS.year, MONTHS.month, strict=True))
    np.testing.assert_allclose(read_values(opened), VALUES, atol=1e-7)
    block, _ = opened.array.read((slice(9, 14), slice(1, 3), slice(1, 2)))
    np.testing.assert_allclose(block, VALUES[9:14, 1:, 1:], atol=1e-7)
    latitudes = opened.coords["XLAT"][:, 0] if write is write_wrf else opened.coords["lat"]
    np.testing.assert_allclose(latitudes, LATITUDES, atol=0.01)


def test_region_opens_only_its_files(tmp_path):
    array = open_array(f"{tmp_path}/{write_era5(tmp_path)}").array
    (tmp_path / "era5_1991.nc").unlink()
    np.testing.assert_array_equal(
        array.read((slice(2, 12), slice(0, 3), slice(0, 2)))[0], VALUES[2:12]
    )


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (make_field(slice(11, 24)) + 1, "both have time=1990-12-01"),
        (make_field(slice(12, 24), lat=LATITUDES + 0.5), "differ in 'lat' and in 'time'"),
        (make_field(slice(12, 24)).assign_attrs(units="degC"), "units are 'K' and 'degC'"),
        (make_field(slice(12, 24)).convert_calendar("noleap"), "standard calendar in one"),
    ],
    ids=["overlap", "grid", "units", "calendar"],
)
def test_files_of_different_data_sets_raise(tmp_path, second, message):
    make_field(slice(0, 12)).to_netcdf(tmp_path / "a.nc")
    second.to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match=f"a.nc and .*b.nc .*{message}"):
        open_array(f"{tmp_path}/*.nc")


def test_variable_in_a_group_has_the_coordinates_of_the_root_and_its_attributes(tmp_path):
    field = make_field(lat=("lat", LATITUDES, {"standard_name": "latitude"}))
    groups = {"/": field.coords.to_dataset(), "/surface": field.to_dataset()}
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "x.nc")
    for selection in ("surface", "surface/tas"):
        opened = open_array(f"{tmp_path}/x.nc/{selection}")
        np.testing.assert_array_equal(read_values(opened), VALUES)
        assert (opened.attrs, opened.coords["lat"].attrs) == ({"units": "K"}, field["lat"].attrs)
    with pytest.raises(InputError, match="surface"):
        open_array(tmp_path / "x.nc")


def test_scalar_coordinate_that_tells_files_apart_is_a_dimension(tmp_path):
    for member in (1, 2):
        for start in (0, 12):
            field = make_field(slice(start, start + 12)) * member
            field.assign_coords(member=member, version=start).to_netcdf(
                tmp_path / f"{member}_{start}.nc"
            )
    opened = open_array(f"{tmp_path}/*.nc")
    assert opened.dims == ("member", "time", "lat", "lon")
    np.testing.assert_array_equal(opened.coords["member"], [1, 2])
    np.testing.assert_array_equal(read_values(opened), [VALUES, 2 * VALUES])


@pytest.mark.filterwarnings("ignore:.*bounds variable")
def test_time_bounds_with_their_own_units(tmp_path):
    ends = MONTHS + pd.offsets.MonthBegin()
    dataset = make_field(time=("time", ends, {"bounds": "bounds"})).to_dataset()
    dataset.assign(bounds=(("time", "end"), np.c_[MONTHS, ends])).to_netcdf(tmp_path / "x.nc")
    assert list_months(open_array(tmp_path / "x.nc")) == list(
        zip(MONTHS.year, MONTHS.month, strict=True)
    )
