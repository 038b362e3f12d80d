"""The public interface for submitting and following a job."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xarray as xr

from daskdep.jobs.output_lock import JobRequest
from daskdep.jobs.spec import JobSpec, plan_job
from daskdep.jobs.status import JobStatus, read_status, require_latest_attempt
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath, resolve_location
from daskdep_storage.readers.zarr_nodes import METADATA_FILES
from daskdep_storage.records import JobRecords
from daskdep_storage.results import open_result

if TYPE_CHECKING:
    from distributed import Client
    from distributed.deploy import Cluster

type SchedulerLike = str | Cluster | Client
type Location = str | os.PathLike[str]

MIN_POLL_INTERVAL_SECONDS = 0.02
MAX_POLL_INTERVAL_SECONDS = 1.0
POLL_INTERVAL_FRACTION = 0.02
"""Of the time waited so far, which bounds the relative delay that polling adds."""


class Job:
    """A handle to a job's output store. Any process that can read the store can follow the job."""

    def __init__(self, out: Location) -> None:
        self.out = resolve_location(out)
        self._records = JobRecords(StoragePath(self.out))

    def __repr__(self) -> str:
        return f"daskdep.Job({self.out!r})"

    def status(self) -> JobStatus:
        """Return the status, whose `state` is queued, running, done, failed, cancelled or lost."""
        return read_status(self._records)

    def wait(
        self, timeout: float | None = None, observe: Callable[[JobStatus], None] | None = None
    ) -> JobStatus:
        """Wait until the job is neither queued nor running, and return its status.

        `observe` receives each intermediate status. Raises `TimeoutError` after `timeout` seconds.
        """
        start = time.monotonic()
        while (status := self.status()).is_active:
            if observe is not None:
                observe(status)
            elapsed = time.monotonic() - start
            if timeout is not None and elapsed >= timeout:
                raise TimeoutError(f"The job {self.out} is still {status.state} after {timeout} s.")
            interval = max(elapsed * POLL_INTERVAL_FRACTION, MIN_POLL_INTERVAL_SECONDS)
            time.sleep(min(interval, MAX_POLL_INTERVAL_SECONDS))
        return status

    def result(self, timeout: float | None = None) -> xr.DataTree:
        """Wait for the result and open it lazily. Raises `JobError` unless the job is done."""
        self.wait(timeout).require_done()
        return open_result(self.out)

    def cancel(self) -> None:
        """Ask an active job to stop. It keeps its checkpoints."""
        attempt = require_latest_attempt(self._records)
        if self._records.read_outcome(attempt.number) is None:
            self._records.request_cancellation(attempt)

    def resume(self, scheduler: SchedulerLike | None = None) -> Job:
        """Queue a failed, cancelled or lost job again, to continue from its checkpoints."""
        from daskdep.jobs.submission import enqueue_jobs

        enqueue_jobs([self.make_resume_request()], scheduler)
        return self

    def log(self) -> str:
        """Return the log of every attempt, with the traceback of a failure."""
        return self._records.read_logs()

    def make_resume_request(self) -> JobRequest:
        """Return the request that continues this job, and is rejected if the inputs changed."""
        attempt = require_latest_attempt(self._records)
        unfinished = [out for out in attempt.upstream_outputs if Job(out).status().state != "done"]
        spec = JobSpec.from_record(attempt.spec)
        return JobRequest(spec, self.out, attempt.name, upstream_outputs=unfinished, is_resume=True)

    def has_input_error(self) -> bool:
        outcome = self._records.read_outcome(require_latest_attempt(self._records).number)
        return outcome is not None and outcome.is_bad_input


def make_request(spec: JobSpec, out: Location, name: str | None, *, overwrite: bool) -> JobRequest:
    path = StoragePath(resolve_location(out))
    return JobRequest(spec, path.url, name or path.name.removesuffix(".zarr"), overwrite)


def submit(
    method: str | Callable[..., xr.DataTree],
    *inputs: Any,
    out: Location,
    scheduler: SchedulerLike | None = None,
    overwrite: bool = False,
    name: str | None = None,
    **parameters: Any,
) -> Job:
    """Check a job and queue it on a Dask cluster, where it runs independently of this process.

    Parameters
    ----------
    method
        A method or its name; or "transform" or "predict", with a stored result as the only
        positional input and the new data as keyword arguments.
    *inputs
        The method's views. The cluster first copies one that is not a location to the job's
        directory, where it stays until the job is done.
    out
        The Zarr store to write. If it already holds this job, that job is returned.
    scheduler
        An address, a cluster or a client. By default the current client.
    overwrite
        Replace a daskdep result at `out`, once the new one is complete.
    name
        The job's name in the dashboard and in listings. By default the output's name.
    **parameters
        The method's parameters.
    """
    from daskdep.jobs.submission import enqueue_jobs

    spec, copies = plan_job(str(getattr(method, "name", method)), *inputs, **parameters)
    request = make_request(spec, out, name, overwrite=overwrite)
    enqueue_jobs([replace(request, input_copies=copies)], scheduler)
    return Job(out)


def find_jobs(directory: Location) -> list[Job]:
    """Return the jobs in and below `directory`. Other Zarr stores are not searched."""
    path = StoragePath(resolve_location(directory))
    names = path.list_names()
    is_job = JOB_DIRECTORY in names and bool(JobRecords(path).list_numbers("attempts"))
    jobs = [Job(path.url)] if is_job else []
    if is_job or set(names).isdisjoint(METADATA_FILES):
        for child in (path / name for name in names if not name.startswith(".")):
            if child.is_directory(follow_symlinks=False):
                jobs += find_jobs(child.url)
    return jobs
