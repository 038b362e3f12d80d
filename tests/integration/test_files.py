"""Files as the inputs of a method, directly and through `ingest`."""

import gzip

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import daskdep
from daskdep import InputError
from tests.helpers import assert_same_values, run_cli
from tests.sample_table import CSV, SAMPLE_IDS, TABLE, Y_TABLE, X, Y, fit_cca, write_file

INVALID_FILES = {
    "'5 kg'": TABLE.assign(weight="5 kg").to_csv(),
    "'about 5' .* sample '239'": CSV.rpartition(",")[0] + ",about 5\n",
    "sample labels.*'001'": CSV.replace("\n002", "\n001"),
}


@pytest.mark.parametrize(("message", "content"), INVALID_FILES.items(), ids=INVALID_FILES)
def test_invalid_cell_error_quotes_the_cell(tmp_path, message, content):
    with pytest.raises(InputError, match=message):
        fit_cca(write_file(tmp_path, content))


def test_unlabeled_table_pairs_by_position(tmp_path):
    lines = TABLE.to_csv(index=False, header=False).splitlines(keepends=True)
    file = write_file(tmp_path, "".join([*lines[:9], ",,,\n", *lines[9:]]))
    assert_same_values(fit_cca(file), daskdep.cca(TABLE.values, Y_TABLE), 1e-10)


def test_zero_based_and_one_based_row_numbers_are_rejected(tmp_path):
    x = write_file(tmp_path, TABLE.set_axis(range(1, 241)).to_csv(), "x.csv")
    y = write_file(tmp_path, TABLE.set_axis(range(240)).to_csv(), "y.csv")
    with pytest.raises(InputError, match=r"y .* from 0 and x from 1"):
        fit_cca(x, y)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TABLE.T.to_csv(), {"transpose": ["x"]}),
        (
            TABLE.assign(mouse=SAMPLE_IDS).to_csv(index=False).encode("utf-16"),
            {"index": "mouse", "encoding": "utf-16"},
        ),
    ],
    ids=["transpose", "index_and_encoding"],
)
def test_input_options_reach_the_table_reader(tmp_path, content, options):
    assert_same_values(fit_cca(write_file(tmp_path, content), **options), fit_cca(TABLE), 1e-10)


def test_date_labels_imply_time_series(tmp_path):
    days = pd.date_range("2020-01-01", periods=240)
    file = write_file(tmp_path, TABLE.set_axis(days).to_csv(date_format="%d/%m/%Y"))
    assert fit_cca(file, pd.DataFrame(Y, days), n_permutations=0).attrs["time_series"]


def test_column_selected_by_another_view_is_excluded(tmp_path):
    classes = np.where(Y[:, 0] > 0, "high", "low")
    file = write_file(tmp_path, TABLE.assign(group=classes).to_csv())
    result = fit_cca(file, f"{file}/group")
    assert_same_values(result, fit_cca(TABLE, classes), 1e-10)
    np.testing.assert_allclose(daskdep.transform(result, x=file)["x/scores"], result["x/scores"])


def make_anndata(matrix):
    obs = pd.DataFrame({"group": np.where(Y[:, 0] > 0, "high", "low")}, SAMPLE_IDS)
    return anndata.AnnData(matrix, obs, pd.DataFrame(index=list("abcd")))


@pytest.fixture(params=["csv.gz", "xlsx", "parquet", "csr.h5ad", "csc.h5ad", "h5mu", "zarr", "nc"])
def location(request, tmp_path):
    """`TABLE` in each file format."""
    suffix = request.param
    file = tmp_path / f"table.{suffix}"
    match suffix:
        case "csv.gz":
            file.write_bytes(gzip.compress(CSV.encode()))
        case "xlsx":
            TABLE.to_excel(file, startrow=2, startcol=1)
        case "parquet":
            TABLE.to_parquet(file)
        case "csr.h5ad" | "csc.h5ad":
            make_anndata(scipy.sparse.coo_array(TABLE).asformat(suffix[:3])).write_h5ad(file)
        case "h5mu":
            mudata.MuData({"rna": make_anndata(TABLE.values)}).write_h5mu(file)
            return f"{file}/rna"
        case "zarr":
            make_anndata(TABLE.values).write_zarr(file)
            return f"{file}/X"
        case "nc":
            coords = {"sample": SAMPLE_IDS, "gene": list("abcd")}
            array = xr.DataArray(TABLE.values, coords, name="expression")
            for start in (0, 120):
                array[start : start + 120].to_netcdf(tmp_path / f"part{start}.nc")
            return f"{tmp_path}/part*.nc/expression"
    return str(file)


def test_format_matches_dataframe_directly_and_after_ingest(
    location, tmp_path, small_blocks, configure
):
    configure({"ingest-chunk-bytes": 2500})
    expected = fit_cca(TABLE)
    assert_same_values(fit_cca(location), expected, 1e-10)
    run_cli("ingest", location, tmp_path / "study.zarr/genes")
    assert_same_values(fit_cca(tmp_path / "study.zarr/genes"), expected, 1e-10)
    stored = xr.open_datatree(tmp_path / "study.zarr")["genes/genes"]
    if location.endswith(".h5ad"):
        assert stored.attrs["encoding-type"] == "csr_matrix"
        np.testing.assert_allclose(stored["data"], TABLE.values[TABLE.values != 0])
    else:
        np.testing.assert_allclose(stored, TABLE)
        assert stored.encoding["chunks"][0] < 240


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_ingest_concatenates_batches_of_a_large_table(tmp_path, suffix):
    """Its 2.2 million cells exceed one batch of the reader and one chunk of the store."""
    values = np.random.default_rng(0).integers(10, size=(22_000, 100))
    table = pd.DataFrame(values).add_prefix("gene").add_prefix("cell", axis=0)
    table["group"] = np.where(values[:, 0] > 4, "high", "low")
    getattr(table, f"to_{suffix}")(tmp_path / f"table.{suffix}")
    daskdep.ingest(tmp_path / f"table.{suffix}", tmp_path / "study.zarr/genes")
    stored = xr.open_datatree(tmp_path / "study.zarr")["genes/genes"]
    np.testing.assert_array_equal(stored, values)
    assert list(stored["sample"].values) == list(table.index)
    assert stored.encoding["chunks"][0] < len(values)


def test_npy_file_with_anndata_class_column(tmp_path):
    make_anndata(TABLE.values).write_h5ad(tmp_path / "cells.h5ad")
    np.save(tmp_path / "x.npy", X)
    result = fit_cca(tmp_path / "x.npy", f"{tmp_path}/cells.h5ad/obs/group")
    np.testing.assert_allclose(result["correlation"], fit_cca(X, Y[:, 0] > 0)["correlation"])


def test_ingest_stores_class_columns_separately_and_keeps_dates(tmp_path):
    days = pd.date_range("2020-01-01", periods=240)
    columns = {"cell type": np.where(Y[:, 0] > 0, "high", None), "batch": np.arange(240) % 3}
    file = write_file(tmp_path, TABLE.set_axis(days).assign(**columns).to_csv())
    stored = daskdep.ingest(file, tmp_path / "study.zarr/table", classes=["batch"])
    result = fit_cca(stored, f"{stored}/batch", n_permutations=0)
    assert list(result["y/classes"].values) == ["0", "1", "2"]
    assert result["sample"].to_index().equals(days)
    with pytest.raises(InputError, match="y does not vary"):
        fit_cca(stored, f"{stored}/cell_type")


def test_ingest_keeps_non_standard_calendar(tmp_path):
    times = xr.date_range("2000-01-01", periods=240, freq="MS", calendar="360_day", use_cftime=True)
    field = xr.DataArray(X.T.reshape(2, 2, 240), {"time": times}, ["lat", "lon", "time"])
    daskdep.ingest(field, tmp_path / "study.zarr/field")
    stored = xr.open_datatree(tmp_path / "study.zarr")["field/field"]
    xr.testing.assert_equal(stored, field.transpose("time", ...))


def test_failed_ingest_leaves_the_file_system_unchanged(tmp_path):
    file = write_file(tmp_path, CSV)
    daskdep.ingest(file, tmp_path / "study.zarr/table")
    paths_before = sorted(tmp_path.rglob("*"))
    for target in ("study.zarr/table", "plain", "study.zarr/table/table/inner"):
        assert "exists" in run_cli("ingest", file, tmp_path / target, code=2)
    file.write_text(CSV.rpartition(",")[0] + ",invalid\n")
    assert "'invalid'" in run_cli("ingest", file, tmp_path / "study.zarr/other", code=2)
    assert sorted(tmp_path.rglob("*")) == paths_before
