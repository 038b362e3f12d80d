"""An overwrite deletes only the previous result's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import daskdep
from daskdep.jobs.job import find_jobs
from daskdep_storage import publishing
from daskdep_storage.paths import StoragePath
from daskdep_storage.records import JobRecords
from tests.helpers import assert_same_values
from tests.integration.storage.faults import FaultInjector, FaultPoint, ProcessKilled
from tests.integration.storage.stores import read_files, run_job, write_shuffled_views


@pytest.fixture
def local_root(tmp_path):
    return StoragePath(str(tmp_path))


def test_result_inside_failed_output_survives(local_root):
    inputs, views = write_shuffled_views(local_root)
    results = local_root / "results"
    with pytest.raises(daskdep.JobError, match="ridge"):
        run_job(results, "cca", *inputs, ridge=[1, 2, 3])
    inner = run_job(results / "one.zarr", "cca", *inputs, ridge=1)
    expected = read_files(results / "one.zarr")
    run_job(results, "cca", *inputs)
    run_job(results, "hsic", *inputs, overwrite=True)
    assert read_files(results / "one.zarr") == expected
    assert_same_values(inner.result(), daskdep.cca(*views, ridge=1))
    assert [job.out for job in find_jobs(local_root.url)] == [results.url, inner.out]


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("has_manifest", [True, False])
def test_user_files_and_arrays_survive(local_root, has_manifest):
    inputs, views = write_shuffled_views(local_root)
    out = local_root / "out.zarr"
    job = run_job(out, "cca", *inputs)
    daskdep.export(job.out, f"{out.url}/x/scores.csv", "x/scores")
    out.write("x/scores/readme.txt", b"mine")
    xr.Dataset({"mine": ("row", [1.0, 2.0])}).to_zarr(out.url, group="x", mode="a")
    if not has_manifest:
        shutil.rmtree(Path(out.url, ".job"))
    run_job(out, "cca", *inputs, scores=False, overwrite=True)
    assert (out / "x/scores").list_names() == ["readme.txt"]
    assert out.has_file("x/scores.csv")
    assert xr.open_zarr(out.url, group="x", consolidated=False)["mine"].values.tolist() == [1, 2]
    assert not (out / "y/scores").is_directory()
    assert_same_values(job.result(), daskdep.cca(*views, scores=False))


@pytest.mark.parametrize(
    "root", ["local", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_conflicting_user_file_fails_job_and_keeps_old_result(root):
    inputs, views = write_shuffled_views(root)
    out = root / "out.zarr"
    run_job(out, "cca", *inputs, scores=False)
    out.write("x/scores", b"mine")
    with pytest.raises(daskdep.JobError, match="x/scores, which daskdep did not write"):
        run_job(out, "cca", *inputs, overwrite=True)
    assert out.read("x/scores") == b"mine"
    stored = xr.open_datatree(out.open_zarr_store(), engine="zarr")
    assert_same_values(stored, daskdep.cca(*views, scores=False))


def test_manifest_cannot_name_files_outside_output(local_root):
    inputs, _ = write_shuffled_views(local_root)
    out = local_root / "out.zarr"
    run_job(out, "hsic", *inputs)
    manifest = json.loads(out.read(".job/manifest.json"))
    manifest["files"].append("../x.zarr/zarr.json")
    out.write(".job/manifest.json", json.dumps(manifest).encode())
    with pytest.raises(daskdep.JobError, match=r"manifest\.json is corrupt"):
        run_job(out, "cca", *inputs, overwrite=True)
    assert local_root.has_file("x.zarr/zarr.json")


@pytest.fixture
def killed_output(local_root):
    """An overwrite that was killed just before it copied the root metadata."""
    inputs, views = write_shuffled_views(local_root)
    out = local_root / "out.zarr"
    run_job(out, "hsic", *inputs)
    point = FaultPoint("copy_file", f"{out.url}/.job/drafts/4/result/zarr.json", 0)
    with FaultInjector(point, "kill").install(), pytest.raises(ProcessKilled):
        run_job(out, "cca", *inputs, overwrite=True)
    return out, inputs, views


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_committed_staged_result_serves_as_result_and_input(killed_output):
    out, _, views = killed_output
    with pytest.raises(FileNotFoundError):
        xr.open_datatree(out.url, engine="zarr")
    expected = daskdep.cca(*views)
    np.testing.assert_allclose(
        daskdep.transform(out.url, x=views[0])["x/scores"], expected["x/scores"]
    )
    again = daskdep.cca(f"{out.url}/x/scores", views[1][::-1])
    np.testing.assert_allclose(again["correlation"], expected["correlation"])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_suspended_publisher_changes_nothing_after_its_successor(killed_output, configure):
    out, inputs, _ = killed_output
    files_after_successor = {}

    def pass_fence_then_suspend():
        if not files_after_successor:
            configure({"lost-after": 0})
            run_job(out, "cca", *inputs, ridge=1, overwrite=True)
            files_after_successor.update(read_files(out))

    with pytest.raises(FileNotFoundError):
        publishing.publish_committed_result(JobRecords(out), 4, pass_fence_then_suspend)
    assert read_files(out) == files_after_successor
