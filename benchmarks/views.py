"""The cost of selections and steps, and their agreement with xarray and scanpy."""

from pathlib import Path

import numpy as np
import xarray as xr
import zarr

import daskdep
from benchmarks.harness import Row, format_seconds, make_overhead_row, measure_best_times
from daskdep import View

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


def write_fields(path, month_count, cell_count, chunk_rows=12):
    """Store two float32 fields with a seasonal cycle, a trend and three shared modes."""
    rng = np.random.default_rng(0)
    times = xr.date_range("1850", periods=month_count, freq="MS", calendar="noleap")
    xr.Dataset(coords={"time": times}).to_zarr(path, consolidated=False)
    months = np.arange(month_count)[:, None]
    signals = np.hstack(
        [np.cos(months * np.pi / 6), months / month_count, rng.normal(size=(month_count, 3))]
    )
    for name in "xy":
        shape, patterns = (month_count, cell_count), rng.normal(0, 0.3, (5, cell_count))
        array = zarr.create_array(
            str(path),
            name=name,
            shape=shape,
            chunks=(chunk_rows, cell_count),
            dtype="f4",
            dimension_names=["time", "cell"],
        )
        for start in range(0, month_count, 10 * chunk_rows):
            signal = (signals[start : start + 10 * chunk_rows] @ patterns).astype("f4")
            array[start : start + len(signal)] = signal + rng.standard_normal(signal.shape, "f4")
    return [f"{path}/{name}" for name in "xy"]


def case_steps(directory, month_count=6000, cell_count=84_000):
    """`cca` with 10 PCs on a store of 4 GB, with and without steps or a selection."""
    month_count, cell_count = int(month_count), int(cell_count)
    locations = write_fields(directory / "fields.zarr", month_count, cell_count)
    tenth = {"time": slice(None, str(1850 + month_count // 120 - 1))}

    def run_cca(**arguments):
        views = (View(location, **arguments) for location in locations)
        return lambda views=list(views): daskdep.cca(*views, n_pcs=10, scores=False)

    times, _ = measure_best_times(
        run_cca(), run_cca(steps=["anomalies", "detrend"]), run_cca(sel=tenth), repeats=1
    )
    case = f"cca, {month_count:,} × 2 × {cell_count:,}"
    yield make_overhead_row(f"{case}, anomalies and detrend", times[1], "no steps", times[0])
    yield make_overhead_row(f"{case}, a tenth of the months", times[2], "all months", times[0])


def compare_calls(case, library, ours, reference):
    """Both calls end in the same `cca`, so their difference is that of the preprocessing."""
    (seconds, library_seconds), results = measure_best_times(ours, reference, repeats=2)
    differences = [
        np.nanmax(abs(results[0][path].to_numpy() - results[1][path].to_numpy()))
        for path in ("correlation", "x/loadings", "y/loadings")
    ]
    baseline = f"{library}, then cca: {format_seconds(library_seconds)}"
    return Row(case, format_seconds(seconds), baseline, f"differ by {max(differences):.1e}")


def case_climate(directory):
    paths = [DATA_DIRECTORY / "climate_global" / f"{name}.nc" for name in ("sst", "slp")]
    sel, tropics = {"time.month": [12, 1, 2]}, {"lat": slice(30, -30)}

    def run_views():
        sst, slp = View(paths[0], sel | tropics, ["anomalies"]), View(paths[1], sel, ["anomalies"])
        return daskdep.cca(sst, slp, n_pcs=5)

    def run_xarray():
        fields = [xr.load_dataarray(paths[0]).sel(tropics), xr.load_dataarray(paths[1])]
        winters = [
            field.sel(time=field.time.dt.season == "DJF").groupby("time.month") for field in fields
        ]
        return daskdep.cca(*(months - months.mean() for months in winters), n_pcs=5)

    yield compare_calls(
        "Tropical DJF SST anomalies against pressure", "xarray", run_views, run_xarray
    )


def case_cells(directory):
    import anndata
    import scanpy

    path = DATA_DIRECTORY / "pbmc_citeseq" / "pbmc_5k.h5ad"

    def run_views():
        rna = View(path, {"highly_variable": True}, ["normalize_total", "log1p"])
        return daskdep.cca(rna, View(path / "obsm/protein", steps=["clr"]), n_pcs=[30, None])

    def run_scanpy():
        cells = anndata.read_h5ad(path)
        proteins = anndata.AnnData(np.asarray(cells.obsm["protein"], float), cells.obs[[]])
        scanpy.pp.normalize_shifted_clr(proteins, alpha=0.25)
        scanpy.pp.normalize_total(cells, target_sum=10_000)
        scanpy.pp.log1p(cells)
        return daskdep.cca(cells[:, cells.var["highly_variable"]], proteins, n_pcs=[30, None])

    yield compare_calls(
        "Normalized variable genes against CLR proteins", "scanpy", run_views, run_scanpy
    )
