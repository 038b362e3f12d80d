"""Jobs take every view that a direct call takes, in Python, on the command line and in files."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy.sparse import csr_array

import daskdep
from daskdep import InputError, View
from tests.helpers import run_cli

N_SAMPLES = 96


@pytest.fixture
def fields():
    rng = np.random.default_rng(0)
    coords = {
        "time": xr.date_range("1990", periods=N_SAMPLES, freq="MS", calendar="noleap"),
        "lat": [30.0, 10, -10, -30],
    }
    x, noise = rng.normal(size=(2, N_SAMPLES, 4))
    return [xr.DataArray(each, coords, name="t", attrs={"units": "K"}) for each in (x, x + noise)]


def make_calls(fields):
    rng = np.random.default_rng(1)
    x, y = fields
    labels = [f"s{index}" for index in range(N_SAMPLES)]
    counts = csr_array(rng.poisson(2.0, (N_SAMPLES, 6)).astype(float))
    obs = pd.DataFrame({"kind": pd.Categorical(["a", "b", "c"] * 32)}, labels)
    cells = anndata.AnnData(counts, obs, pd.DataFrame({"keep": [True, False] * 3}, list("abcdef")))
    table = pd.DataFrame(y.values, labels)[::-1]
    covariates = obs.assign(age=rng.normal(size=N_SAMPLES))
    levels = pd.MultiIndex.from_product([list("ab"), range(48)], names=["donor", "visit"])
    return {
        "numpy": ((x.values.T, zarr.array(y.values)), {"sample_dim": [1, 0]}),
        "lazy": ((View(x.chunk(time=10), {"lat": slice(20, -40)}, "anomalies"), y), {}),
        "anndata": (
            (View(cells, {"keep": True, "kind": ["a", "b"]}, ["normalize_total", "log1p"]), table),
            {"covariates": covariates},
        ),
        "classes": ((counts, obs["kind"].to_numpy()), {"groups": np.arange(N_SAMPLES) // 4}),
        "id_column": ((cells, table.reset_index(names="SEQN")), {}),
        "members": (
            [
                xr.concat([field, -field[::-1].assign_coords(time=x.time)], "member")
                for field in fields
            ],
            {"sample_dim": [["member", "time"]]},
        ),
        "levels": ((pd.DataFrame(x.values, levels), pd.DataFrame(y.values, levels)[::-1]), {}),
    }


@pytest.mark.parametrize(
    "name", ["numpy", "lazy", "anndata", "classes", "id_column", "members", "levels"]
)
def test_job_equals_direct_call(name, fields, service, tmp_path):
    views, keywords = make_calls(fields)[name]
    out = tmp_path / "out.zarr"
    job = daskdep.submit("cca", *views, out=out, scheduler=service.client, **keywords)
    actual, expected = job.result(60), daskdep.cca(*views, **keywords)
    for path in ("correlation", "x/scores", "y/weights"):
        xr.testing.assert_allclose(actual[path].compute(), expected[path].compute())
    assert actual.attrs["inputs"]["x"] == expected.attrs["inputs"]["x"]
    assert actual["x"].attrs == expected["x"].attrs
    assert not (out / ".job/inputs").exists()


def test_resubmitting_same_values_returns_job_and_other_values_raise(fields, service, tmp_path):
    options = {"out": tmp_path / "out.zarr", "scheduler": service.client}
    daskdep.submit("cca", sst=fields[0], rain=fields[1], **options).result(60)
    attempts = sorted(options["out"].glob(".job/attempts/*"))
    job = daskdep.submit("cca", sst=fields[0].copy(), rain=fields[1], **options)
    job.resume(service.client)
    assert sorted(options["out"].glob(".job/attempts/*")) == attempts
    with pytest.raises(InputError, match="another spec"):
        daskdep.submit("cca", sst=fields[0] + 1, rain=fields[1], **options)
    options["out"] = tmp_path / "new.zarr"
    predicted = daskdep.submit("predict", job.out, sst=fields[0][:5], **options).result(60)
    expected = daskdep.predict(job.out, sst=fields[0][:5])
    np.testing.assert_allclose(predicted["rain/predicted"], expected["rain/predicted"])


def test_rejected_job_leaves_no_copy(fields, service, tmp_path):
    with pytest.raises(InputError, match="row counts differ"):
        daskdep.submit(
            "cca", np.eye(5), np.eye(6), out=tmp_path / "out.zarr", scheduler=service.client
        )
    assert not list(tmp_path.iterdir())


def test_cancelled_job_resumes_from_copy_in_another_process(service, slow_study):
    views = [view[:400] for view in slow_study.views]
    job = daskdep.submit("cca", *views, out=slow_study.out, scheduler=service.client)
    job.cancel()
    assert job.wait(60).state == "cancelled"
    run_cli("resume", job.out, "--scheduler", service.address)
    np.testing.assert_allclose(job.result(60)["correlation"], daskdep.cca(*views)["correlation"])


def test_flags_select_and_preprocess_named_views(fields, tmp_path):
    for name, field in zip("ab", fields, strict=True):
        field.to_netcdf(tmp_path / f"{name}.nc")
    (tmp_path / "latitudes.txt").write_text("10\n-30\n")
    flags = ["--sel", "time.month=12,1,2", "--sel", "time=1990-06:1997", "--steps", "anomalies"]
    flags += ["--sel", "sst:lat=30:-10", "--sel", f"y:lat=@{tmp_path}/latitudes.txt"]
    flags += ["--steps", "sst:detrend", "--ridge", "sst=0.1,rain=1", "--out", tmp_path / "out.zarr"]
    run_cli("run", "cca", f"sst={tmp_path}/a.nc", f"rain={tmp_path}/b.nc", *flags)
    sel = {"time.month": [12, 1, 2], "time": slice("1990-06", "1997")}
    expected = daskdep.cca(
        View(fields[0], sel | {"lat": slice(30, -10)}, ["anomalies", "detrend"]),
        View(fields[1], sel | {"lat": [10, -30]}, ["anomalies"]),
        ridge=[0.1, 1],
    )
    actual = daskdep.Job(tmp_path / "out.zarr").result()
    np.testing.assert_allclose(actual["rain/scores"], expected["y/scores"])
    run_cli(
        "transform",
        tmp_path / "out.zarr",
        f"{tmp_path}/a.nc",
        "--sel",
        "time=1995",
        "--out",
        tmp_path / "new.zarr",
    )
    scores = daskdep.Job(tmp_path / "new.zarr").result()["sst/scores"]
    np.testing.assert_allclose(scores, expected["x/scores"].sel(sample="1995"))
    assert "the views are sst, rain" in run_cli(
        "run",
        "cca",
        f"sst={tmp_path}/a.nc",
        f"rain={tmp_path}/b.nc",
        *flags,
        "--sel",
        "slp:lat=1",
        code=2,
    )


def test_grid_varies_inputs_selections_and_steps(fields, service, tmp_path):
    for name, field in zip("ab", fields, strict=True):
        field.to_netcdf(tmp_path / f"{name}.nc")
    file = Path(tmp_path, "jobs.toml")
    file.write_text("""
        [[job]]
        method = "cca"
        out = "{model}-{region}-{steps}-{ridge}.zarr"
        inputs.sst = {source = "{model}.nc", sel = {lat = "{region}"}, steps = "{steps}"}
        inputs.rain = "b.nc"
        [job.grid]
        model = ["a", "b"]
        region = {north = {start = 40, stop = 0}, edges = [30, -30]}
        steps = [["anomalies", "detrend"]]
        ridge = [0.5]
    """)
    jobs = daskdep.submit_file(file, scheduler=service.client)
    assert [Path(job.out).stem for job in jobs][1::2] == [
        f"{model}-edges-anomalies_detrend-0.5" for model in "ab"
    ]
    view = View(fields[1], {"lat": slice(40, 0)}, ["anomalies", "detrend"])
    expected = daskdep.cca(view, fields[1], ridge=0.5)["correlation"]
    np.testing.assert_allclose([job.result(60) for job in jobs][2]["correlation"], expected)
    file.write_text(file.read_text() + "rigde = [1]")
    with pytest.raises(InputError, match="no parameter 'rigde'"):
        daskdep.submit_file(file, scheduler=service.client)
