"""Checks jobs and starts them, on a cluster or in the foreground."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from distributed import Client, fire_and_forget, span

from daskdep.jobs import preflight
from daskdep.jobs.cluster import start_local_cluster
from daskdep.jobs.connection import connect_to_cluster
from daskdep.jobs.dashboard import JobsPage, get_jobs_page_url
from daskdep.jobs.driver import run_attempt
from daskdep.jobs.driver_task import log_status_event, run_driver_task
from daskdep.jobs.job import SchedulerLike
from daskdep.jobs.output_lock import JobRequest, is_subpath
from daskdep.jobs.status import JobStatus, read_status
from daskdep_storage.fingerprints import compute_fingerprint
from daskdep_storage.staged_inputs import StagedInput

DRIVER_PRIORITY = 100
"""A new driver is scheduled before the tasks of running jobs."""
MIN_CLUSTER_BYTES = 2**30
"""From this size, stored inputs repay the startup time of worker processes."""


class _CheckedRequest(NamedTuple):
    request: JobRequest
    fingerprint: str | None
    driver_bytes: float


def enqueue_jobs(requests: Sequence[JobRequest], scheduler: SchedulerLike | None) -> str:
    """Check all jobs, then queue those that are new. Return the URL of the Jobs page."""
    for request in requests:
        request.check_output()
    with connect_to_cluster(scheduler) as client:
        preflight.check_cluster(client)
        new_jobs: list[_CheckedRequest] = []
        pending_outputs: list[str] = []
        for request in requests:
            if checked := _check_request(client, request, pending_outputs):
                new_jobs.append(checked)
            if checked or read_status(request.records).is_active:
                pending_outputs.append(request.out)
        client.register_plugin(JobsPage())
        for checked in new_jobs:
            _submit_driver(client, checked)
        return get_jobs_page_url(client.dashboard_link)


def _check_request(
    client: Client, request: JobRequest, pending_outputs: list[str]
) -> _CheckedRequest | None:
    """Return None if the output already has this job.

    If a pending job produces an input, the driver checks the inputs instead.
    """
    upstream_outputs = [
        out
        for out in dict.fromkeys(request.upstream_outputs + pending_outputs)
        if any(is_subpath(location, out) for location in request.spec.locations)
    ]
    request, spec = replace(request, upstream_outputs=upstream_outputs), request.spec
    fingerprint, driver_bytes = None, 0.0
    if not upstream_outputs and spec.copy_ids:
        fingerprint = preflight.compute_fingerprint_on_cluster(client, spec)
    elif not upstream_outputs:
        inspection = preflight.inspect_on_cluster(client, spec, request.records)
        fingerprint, driver_bytes = inspection.fingerprint, inspection.memory.driver
    if not request.needs_attempt(fingerprint, request.records.read_latest_attempt()):
        return None
    preflight.check_access(client, _list_existing_inputs(request), request.records)
    with _copy_inputs(request):
        if not upstream_outputs and spec.copy_ids:
            driver_bytes = preflight.inspect_on_cluster(client, spec, request.records).memory.driver
    return _CheckedRequest(request, fingerprint, driver_bytes)


@contextmanager
def _copy_inputs(request: JobRequest) -> Iterator[None]:
    """Write the job's copies of its inputs, and remove the new ones if it is then rejected."""
    records = request.records
    existing_ids = (records.directory / "inputs").list_names() if request.input_copies else []
    try:
        for copy in request.input_copies:
            copy.write(StagedInput(records.get_input_directory(copy.identifier)))
        yield
    except BaseException:
        if request.input_copies:
            records.remove_inputs(existing_ids)
            records.remove_if_empty()
        raise


def _list_existing_inputs(request: JobRequest) -> list[str]:
    locations = request.spec.locations
    return [
        path
        for path in locations
        if not any(is_subpath(path, out) for out in request.upstream_outputs)
    ]


def _submit_driver(client: Client, checked: _CheckedRequest) -> None:
    request = checked.request
    attempt = request.lock_output(checked.fingerprint, checked.driver_bytes)
    if attempt is not None:
        driver = partial(run_driver_task, request.out, attempt.submission_id, request.name)
        log_status_event(
            client, JobStatus("queued", request.name, request.spec.method, request.out, progress=0)
        )
        key = f"daskdep_driver-{attempt.submission_id}"
        fire_and_forget(client.submit(driver, key=key, priority=DRIVER_PRIORITY))


def run_in_foreground(
    request: JobRequest,
    scheduler: SchedulerLike | None,
    *,
    use_cluster: bool | None = None,
    on_status: Callable[[JobStatus], None] = lambda status: None,
    on_cluster: Callable[[Client], None] = lambda client: None,
) -> None:
    """Run a job's driver in this process, unless the output already has this job.

    Tasks run on `scheduler` if it is given. Otherwise they run on a temporary local cluster or on
    threads, as `use_cluster` says, or by default according to the size of the inputs.
    """
    request.check_output()
    spec, records = request.spec, request.records
    # The copies of a finished job's inputs are removed, so they are opened only if it must run.
    inspection = None if spec.copy_ids else preflight.inspect_inputs(spec, records)
    fingerprint = inspection.fingerprint if inspection else compute_fingerprint(spec.locations)
    if not request.needs_attempt(fingerprint, records.read_latest_attempt()):
        return
    inspection = inspection or preflight.inspect_inputs(spec, records)
    if use_cluster is None:
        use_cluster = inspection.stored_bytes >= MIN_CLUSTER_BYTES
    with _open_client(request, scheduler, use_cluster=use_cluster) as client:
        inspection.memory.require_fit()
        attempt = request.lock_output(inspection.fingerprint, 0)
        if attempt is None:
            return
        if client is None:
            run_attempt(request.out, attempt.submission_id, on_status)
            return
        on_cluster(client)
        with span(request.name):
            run_attempt(
                request.out, attempt.submission_id, partial(_report_status, client, on_status)
            )


def _report_status(
    client: Client, on_status: Callable[[JobStatus], None], status: JobStatus
) -> None:
    on_status(status)
    if client.status == "running":
        log_status_event(client, status)


@contextmanager
def _open_client(
    request: JobRequest, scheduler: SchedulerLike | None, *, use_cluster: bool
) -> Iterator[Client | None]:
    if scheduler:
        with connect_to_cluster(scheduler) as client:
            preflight.check_cluster(client)
            preflight.check_access(client, request.spec.locations, request.records)
            client.register_plugin(JobsPage())
            yield client
    elif use_cluster:
        with start_local_cluster() as cluster, connect_to_cluster(cluster) as client:
            yield client
    else:
        yield None
