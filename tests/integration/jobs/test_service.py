"""Jobs on a cluster that stays up."""

import json
import os
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import daskdep
from daskdep import InputError, JobError
from daskdep.jobs.dashboard import get_jobs_page_url
from tests.helpers import run_cli
from tests.integration.jobs.processes import (
    DASKDEP,
    ClusterProcesses,
    StoredViews,
    wait_for_stage,
    wait_until,
)


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_job_outlives_its_submitter(service, slow_study):
    directory = Path(slow_study.out).parent
    command = [
        "submit",
        "cca",
        "x.zarr",
        "y.zarr",
        "--out",
        "out.zarr",
        "--scheduler",
        service.address,
    ]
    subprocess.run([*DASKDEP, *command], cwd=directory, check=True)
    job = daskdep.Job(slow_study.out)
    assert wait_for_stage(job, progress=0.5).seconds_left > 0
    with pytest.raises(InputError, match="has not finished"):
        daskdep.cca(f"{job.out}/x/scores", slow_study.views[1])
    with pytest.raises(InputError, match="running job with another spec"):
        slow_study.submit(service.address, ridge=1, overwrite=True)
    with pytest.raises(FileNotFoundError):
        xr.open_datatree(job.out, engine="zarr")
    assert "done" in run_cli("wait", job.out)
    assert json.loads(run_cli("jobs", directory.parent, "--json"))[0]["state"] == "done"
    slow_study.check()


def test_ten_jobs_finish_on_one_thread(service, study, tmp_path):
    jobs = [study.submit(service.client, out=tmp_path / f"{n}.zarr", ridge=n) for n in range(10)]
    for ridge, job in enumerate(jobs):
        assert job.result(60)["x/ridge"] == ridge
    spans = service.client.run_on_scheduler(
        lambda dask_scheduler: list(dask_scheduler.extensions["spans"].spans_search_by_name)
    )
    assert ("7",) in map(tuple, spans)


def test_cancel_releases_tasks_and_job_resumes(service, slow_study):
    job = slow_study.submit(service.client)
    wait_for_stage(job)
    start = time.monotonic()
    assert "cancelled" in run_cli("cancel", job.out)
    wait_until(lambda: service.count_tasks() == 0)
    assert time.monotonic() - start < 5
    assert "cancelled" in run_cli("wait", job.out, code=1)
    run_cli("resume", job.out, "--scheduler", service.address)
    assert job.wait(60).state == "done"
    assert "checkpoint moments" in job.log()
    slow_study.check()


def test_queued_job_can_be_cancelled(service, study):
    busy = service.client.submit(time.sleep, 2, pure=False)
    wait_until(lambda: any(service.client.processing().values()))
    job = study.submit(service.client)
    assert job.status().state == "queued"
    job.cancel()
    assert job.status().state == "cancelled"
    busy.result()
    del busy
    wait_until(lambda: service.count_tasks() == 0)
    assert job.status().state == "cancelled"
    assert not Path(job.out, "zarr.json").exists()


def test_simultaneous_submitters_share_one_job(service, study):
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(study.submit, [service.address] * 4))
    assert {job.wait(60).state for job in jobs} == {"done"}
    assert jobs[0].log().count("starts on") == 1
    study.check()


def test_same_spec_attaches_and_other_spec_is_rejected(service, study):
    study.submit(service.client).result(60)
    before = read_all_files(study.out)
    assert study.submit(service.client, ridge="auto").status().state == "done"
    with pytest.raises(InputError, match=r"another spec \(ridge\)"):
        study.submit(service.client, ridge=1)
    zarr.open_array(study.inputs[0])[0, 0] = study.views[0][0, 0] = 9
    with pytest.raises(InputError, match="inputs have changed"):
        study.submit(service.client)
    assert read_all_files(study.out) == before
    study.submit(service.client, overwrite=True).result(60)
    study.check()


@pytest.mark.parametrize(
    ("corrupt_file", "cause"), [(Path.unlink, "absent"), (lambda p: p.write_text("?"), "corrupt")]
)
def test_bad_chunk_fails_job_and_keeps_old_result(service, study, corrupt_file, cause):
    study.submit(service.client).result(60)
    chunk = Path(study.inputs[1], "c/3/0")
    expected = chunk.read_bytes()
    corrupt_file(chunk)
    job = study.submit(service.client, ridge=1, overwrite=True)
    with pytest.raises(JobError, match=f"y.zarr/c/3/0 is {cause}"):
        job.result(60)
    assert cause in json.loads(run_cli("status", job.out, "--json"))["error"]
    study.check()
    chunk.write_bytes(expected)
    with pytest.raises(InputError, match="inputs have changed"):
        job.resume(service.client)


def test_input_modified_during_job_fails_it(service, slow_study):
    job = slow_study.submit(service.client, scores=False)
    wait_for_stage(job)
    zarr.open_array(slow_study.inputs[0])[0] = 0
    assert "changed while" in job.wait(60).error


def test_failing_write_fails_the_job(service, slow_study):
    job = slow_study.submit(service.client)
    wait_for_stage(job, progress=0)
    Path(job.out, ".job/drafts").write_text("not a directory")
    assert "Writing the result" in job.wait(60).error
    assert not Path(job.out, "zarr.json").exists()


def test_invalid_job_is_rejected_before_queueing(service, study, tmp_path):
    with pytest.raises(InputError, match="n_components"):
        study.submit(service.client, n_components=0)
    with pytest.raises(InputError, match=r"no Zarr array.*worker"):
        daskdep.submit(
            "cca", study.inputs[0], tmp_path / "no", out=study.out, scheduler=service.client
        )
    big = tmp_path / "big.zarr"
    zarr.create_array(big, shape=(10**6, 100), chunks=(10**6, 100), dtype="f8")
    with pytest.raises(
        InputError, match=r"needs about .* GiB .* has 0.93 GiB. Store .* smaller chunks"
    ):
        daskdep.submit("cca", big, big, out=study.out, scheduler=service.client)
    assert not Path(study.out).exists()


def test_worker_version_mismatch_is_rejected(study, tmp_path):
    metadata = tmp_path / "other/daskdep-0.0.1.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: daskdep\nVersion: 0.0.1\n")
    with ClusterProcesses(tmp_path, worker_count=0) as processes:
        processes.add_worker(
            prefix=["env", f"PYTHONPATH={tmp_path}/other:{os.environ.get('PYTHONPATH', '')}"]
        )
        with pytest.raises(InputError, match=r"tcp://\S+ has daskdep 0\.0\.1"):
            study.submit(processes.address)


def test_job_file_with_grid_and_dependencies(service, tmp_path):
    study = StoredViews(tmp_path / "slow", n=400)
    file = tmp_path / "jobs.toml"
    file.write_text("""
        [[job]]
        method = "cca"
        inputs = ["slow/x.zarr", "slow/y.zarr"]
        out = "results/ridge-{ridge}.zarr"
        parameters = { n_components = 2 }
        grid = { ridge = [0, 0.5] }

        [[job]]
        method = "cca"
        inputs = { x = "results/ridge-0.zarr/x/scores", y = "results/ridge-0.zarr/y/scores" }
        out = "results/again.zarr"

        [[job]]
        method = "predict"
        result = "results/ridge-0.5.zarr"
        inputs = { x = "slow/x.zarr" }
        out = "results/predicted.zarr"
    """)
    assert len(run_cli("submit", file, "--scheduler", service.address).split()) == 4
    first, second, again, predicted = (
        job.result(60) for job in daskdep.submit_file(file, scheduler=service.client)
    )
    study.check(tmp_path / "results/ridge-0.5.zarr", n_components=2, ridge=0.5)
    np.testing.assert_allclose(again["correlation"], first["correlation"])
    np.testing.assert_allclose(
        predicted["y/predicted"], daskdep.predict(second, x=study.views[0])["y/predicted"]
    )
    before = read_all_files(tmp_path / "results")
    daskdep.submit_file(file, scheduler=service.client)
    assert read_all_files(tmp_path / "results") == before


def test_invalid_job_in_file_queues_none(service, study, tmp_path):
    job = '[[job]]\nmethod = "cca"\ninputs = ["x.zarr", "{}.zarr"]\nout = "{}.zarr"\n'
    (tmp_path / "jobs.toml").write_text(job.format("y", "a") + job.format("z", "b"))
    assert "z.zarr" in run_cli(
        "submit", tmp_path / "jobs.toml", "--scheduler", service.address, code=2
    )
    assert not (tmp_path / "a.zarr").exists()


def test_jobs_page_escapes_names(service, study):
    study.submit(service.client, name="<script>alert(1)</script>").result(60)

    def fetch_page():
        with urllib.request.urlopen(get_jobs_page_url(service.client.dashboard_link)) as response:
            return response.read().decode()

    wait_until(
        lambda: 'class="state done"' in fetch_page().partition("&lt;script&gt;alert(1)")[2][:200]
    )
    assert "<script>" not in fetch_page()
