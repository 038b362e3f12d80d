"""Labeled inputs and foreground jobs on any `StoragePath`."""

import numpy as np
import xarray as xr

import daskdep
from daskdep.contract.examples import make_correlated_views
from daskdep.jobs.job import make_request
from daskdep.jobs.spec import JobSpec
from daskdep.jobs.submission import run_in_foreground


def write_shuffled_views(root):
    """Store two views whose rows pair only by their labels. Return their locations and values."""
    labels = [f"s{index}" for index in range(60)]
    values = make_correlated_views(np.random.default_rng(0), 60, (3, 2))
    x, y = (xr.DataArray(v, {"sample": labels}, ("sample", "feature")) for v in values)
    for name, view in {"x": x, "y": y[::-1]}.items():
        store = (root / f"{name}.zarr").open_zarr_store(read_only=False)
        view.to_dataset(name="values").to_zarr(store, consolidated=False)
    return [f"{root.url}/{name}.zarr/values" for name in "xy"], [x, y]


def run_job(out, method, *inputs, overwrite=False, **parameters):
    spec = JobSpec.from_call(method, *inputs, **parameters)
    run_in_foreground(make_request(spec, out.url, None, overwrite=overwrite), None)
    job = daskdep.Job(out.url)
    job.status().require_done()
    return job


def read_files(root):
    names = list(root.list_files())
    return dict(zip(names, root.map_concurrently(root.read, names), strict=True))
