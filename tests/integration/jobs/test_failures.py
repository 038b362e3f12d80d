"""Jobs on clusters whose processes die, are suspended or cannot access the data."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr

import daskdep
from tests.helpers import assert_same_values
from tests.integration.jobs.processes import (
    ClusterProcesses,
    StoredViews,
    wait_for_stage,
    wait_until,
)


def test_job_survives_worker_failure_and_resumes_after_scheduler_failure(slow_study, tmp_path):
    with ClusterProcesses(tmp_path, worker_count=3) as processes:
        job = slow_study.submit(processes.address)
        wait_for_stage(job, progress=0.1)
        processes.find_worker(has_driver=False).kill()
        wait_for_stage(job, progress=0.4)
        processes.find_worker(has_driver=True).kill()
        assert job.wait(90).state == "done"
        assert job.log().count("starts on") == 2
        assert "checkpoint moments" in job.log()
        slow_study.check()

        job = slow_study.submit(processes.address, ridge=1, overwrite=True)
        wait_for_stage(job)
        processes.scheduler.kill()
        with dask.config.set({"daskdep.lost-after": 3}):
            assert job.wait(90).state == "lost"
    slow_study.check()
    with ClusterProcesses(tmp_path) as processes, dask.config.set({"daskdep.lost-after": 3}):
        job.resume(processes.address)
        wait_until(lambda: job.status().state == "done")
    slow_study.check(ridge=1)


def test_superseded_attempt_does_not_publish(slow_study, tmp_path):
    with (
        ClusterProcesses(tmp_path, worker_count=1) as old,
        ClusterProcesses(tmp_path, worker_count=1) as new,
    ):
        job = slow_study.submit(old.address)
        wait_for_stage(job, "write", 0.3)
        suspended = old.find_worker(has_driver=True)
        suspended.send_signal(signal.SIGSTOP)
        with dask.config.set({"daskdep.lost-after": 1}):
            assert job.wait(30).state == "lost"
            slow_study.submit(new.address, ridge=2, scores=False, overwrite=True)
        job.result(60)
        suspended.send_signal(signal.SIGCONT)
        wait_until(lambda: old.count_tasks() == 0)
    assert job.status().state == "done"
    slow_study.check(ridge=2, scores=False)


def test_inaccessible_input_is_reported(slow_study, tmp_path):
    mask_command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
    ]
    mask_command.append(slow_study.inputs[0])
    if subprocess.run(["env", *mask_command, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    with ClusterProcesses(tmp_path, worker_count=1) as processes:
        processes.add_worker(prefix=mask_command)
        processes.client.wait_for_workers(2)
        with pytest.raises(daskdep.InputError, match=r"(The input|no Zarr array).*x.zarr.*worker"):
            slow_study.submit(processes.address)
        worker_without_input = list(processes.workers.values())[-1]
        worker_without_input.kill()
        wait_until(lambda: len(processes.client.nthreads()) == 1)
        study = StoredViews(tmp_path / "slow-and-long", n=12_000)
        job = study.submit(processes.address, absent_chunks="fill")
        processes.add_worker(prefix=[*mask_command[:-1], study.inputs[0]])
        assert "cannot access" in job.wait(90).error


@pytest.mark.slow
def test_random_kills_never_leave_a_wrong_store(tmp_path):
    """Each round replaces the result, and kills a worker, the driver's worker or the scheduler."""
    rng, study = np.random.default_rng(0), StoredViews(tmp_path / "slow", n=400)
    processes, expected = ClusterProcesses(tmp_path), []
    try:
        for ridge in range(30):
            expected = [*expected[-1:], daskdep.cca(*study.views, ridge=ridge)]
            job = study.submit(processes.address, ridge=ridge, overwrite=True)
            time.sleep(rng.uniform(0, 1.6))
            role = rng.choice(["worker", "driver", "scheduler"])
            target = processes.find_worker(has_driver=role == "driver")
            (processes.scheduler if role == "scheduler" or not target else target).kill()
            with dask.config.set({"daskdep.lost-after": 2}):
                while job.status().is_active:
                    assert_complete_or_absent(job.out, expected)
                if role == "scheduler" or not target:
                    processes.__exit__()
                    assert_complete_or_absent(job.out, expected)
                    processes = ClusterProcesses(tmp_path)
                else:
                    processes.add_worker()
                    processes.client.wait_for_workers(2)
                job.resume(processes.address)
            job.result(90)
            study.check(ridge=ridge)
    finally:
        processes.__exit__()


def assert_complete_or_absent(out, results):
    """A read that overlaps a replacement is ignored."""
    root = Path(out, "zarr.json")
    with suppress(FileNotFoundError):
        before = root.read_bytes()
        stored = xr.open_datatree(out, engine="zarr").load()
        if root.read_bytes() == before:
            parameters = stored.attrs["parameters"]
            (expected,) = (r for r in results if r.attrs["parameters"] == parameters)
            assert_same_values(stored, expected, 1e-10)
    time.sleep(0.1)
