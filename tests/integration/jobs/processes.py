"""A scheduler and workers as separate processes on loopback, which a test may kill."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.helpers import assert_same_values, write_zarr

DASKDEP = [sys.executable, "-m", "daskdep"]
SETTINGS = {
    "DASK_DASKDEP__CHECKPOINT_SECONDS": "0",
    "DASK_DASKDEP__MAX_BLOCK_ROWS": "40",
    "DASK_DASKDEP__TASK_BATCH_SIZE": "8",
}
"""Small inputs get many blocks and checkpoints."""
PRELOAD = str(Path(__file__).with_name("preload.py"))


def wait_until(condition, timeout=60):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class ClusterProcesses:
    """`prefix` precedes a worker's command, and every process gets `environment`."""

    def __init__(self, directory, worker_count=2, environment=None, memory_limit="1GB"):
        self.memory_limit = memory_limit
        self.env = os.environ | SETTINGS | (environment or {})
        self.directory, self.workers = Path(directory), {}
        self.scheduler_file = self.directory / f"scheduler-{time.monotonic_ns()}.json"
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"
        )
        for _ in range(worker_count):
            self.add_worker()
        wait_until(
            lambda: self.scheduler_file.exists() and self.scheduler_file.read_text().endswith("}")
        )
        self.address = json.loads(self.scheduler_file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)
        wait_until(lambda: len(self.client.nthreads()) == worker_count)

    def _start_process(self, role, *arguments, prefix=()):
        common = ["--host", "127.0.0.1", "--scheduler-file", self.scheduler_file, "--no-dashboard"]
        with (self.directory / "processes.log").open("a") as log:
            command = [*prefix, sys.executable, "-m", "dask", role, *common, *arguments]
            return subprocess.Popen(
                command, env=self.env, stdout=log, stderr=log, cwd=self.directory
            )

    def add_worker(self, prefix=()):
        options = [
            "--nthreads",
            "1",
            "--no-nanny",
            "--memory-limit",
            self.memory_limit,
            "--preload",
            PRELOAD,
        ]
        worker = self._start_process("worker", *options, prefix=prefix)
        self.workers[worker.pid] = worker

    def find_worker(self, *, has_driver):
        """Return the process of a worker that runs a driver, or of one that does not."""
        pids, tasks = self.client.run(os.getpid), self.client.processing()
        for address, keys in tasks.items():
            if any("daskdep_driver" in str(key) for key in keys) == has_driver:
                return self.workers[pids[address]]
        return None

    def count_tasks(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.close()
        for process in [*self.workers.values(), self.scheduler]:
            process.kill()
            process.wait()


class StoredViews:
    """Two stored views. If the directory's name has "slow", a job on them takes some seconds."""

    def __init__(self, directory, n=1600):
        self.views = make_correlated_views(np.random.default_rng(0), n)
        pairs = zip("xy", self.views, strict=True)
        self.inputs = [
            write_zarr(f"{directory}/{name}.zarr", v, (40, v.shape[1])) for name, v in pairs
        ]
        self.out = f"{directory}/out.zarr"

    def submit(self, scheduler, **options):
        return daskdep.submit(
            "cca", *self.inputs, scheduler=scheduler, **{"out": self.out} | options
        )

    def check(self, out=None, **parameters):
        """Assert that the store holds the result of a direct call."""
        stored = xr.open_datatree(out or self.out, engine="zarr")
        assert_same_values(stored, daskdep.cca(*self.views, **parameters), 1e-10)


def wait_for_stage(job, stage="moments", progress=0.3):
    """Wait until the job has reached `progress` in `stage`."""

    def has_reached_stage():
        status = job.status()
        assert status.is_active, status
        return status.stage == stage and status.progress >= progress and status

    return wait_until(has_reached_stage)
