"""Runs one attempt of a job. The same driver runs as a cluster task and in the foreground."""

import socket
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from daskdep.contract.provenance import get_versions
from daskdep.errors import InputError, JobError
from daskdep.jobs.heartbeat import (
    AttemptSuperseded,
    HeartbeatThread,
    JobCancelled,
    check_fence,
    poll_stop_request,
)
from daskdep.jobs.monitor import AttemptMonitor
from daskdep.jobs.redaction import redact_secrets
from daskdep.jobs.spec import JobSpec
from daskdep.jobs.status import JobStatus, read_status, require_latest_attempt
from daskdep.jobs.writing import write_result
from daskdep_storage import publishing
from daskdep_storage.checkpoints import Checkpoints
from daskdep_storage.fingerprints import compute_digest, compute_fingerprint
from daskdep_storage.manifests import MANIFEST_FILE, Manifest
from daskdep_storage.paths import StoragePath
from daskdep_storage.records import Attempt, JobRecords, Outcome
from daskdep_workers.context import use_context
from daskdep_workers.monitor import open_stage, use_monitor
from daskdep_workers.settings import PARTITION_SETTINGS, get_setting

UPSTREAM_POLL_INTERVAL_SECONDS = 0.2

type MemoryReserver = Callable[[Attempt, AttemptMonitor], AbstractContextManager[object]]


def run_attempt(
    out: str,
    submission_id: str,
    on_status: Callable[[JobStatus], None],
    reserve_memory: MemoryReserver | None = None,
) -> None:
    """Run a submission and record its outcome, unless it has ended or was replaced."""
    records = JobRecords(StoragePath(out))
    attempt = _create_driver_attempt(records, submission_id)
    if attempt is None:
        return
    monitor = AttemptMonitor()
    heartbeat = HeartbeatThread(records, attempt, monitor, on_status)
    try:
        with heartbeat:
            monitor.log_message(f"Attempt {attempt.number} starts on {socket.gethostname()}.")
            _recover_output(records, attempt)
            _wait_for_upstream(attempt, monitor)
            reservation = reserve_memory(attempt, monitor) if reserve_memory else nullcontext()
            with reservation, use_monitor(monitor):
                _produce_result(records, attempt, monitor)
        outcome = Outcome(state="done")
    except JobCancelled, KeyboardInterrupt:
        outcome = Outcome(state="cancelled")
    except Exception as error:
        if isinstance(error, AttemptSuperseded) or records.is_superseded(attempt):
            return
        if _is_cluster_error(error):
            # Without an outcome the job is lost, and can be resumed.
            raise JobError(f"The job {out} has lost its cluster; resume it on another.") from error
        monitor.log_message(traceback.format_exc())
        message = redact_secrets(_format_error(error))
        outcome = Outcome(state="failed", error=message, is_bad_input=isinstance(error, InputError))
    with suppress(OSError, InputError):
        records.remove_work_directories(attempt.number)
        publishing.remove_staged_results(records, attempt.number)
        if outcome.state == "done":
            records.remove_checkpoints()
            records.remove_inputs()
    heartbeat.write_outcome(outcome)


def _create_driver_attempt(records: JobRecords, submission_id: str) -> Attempt | None:
    while True:
        latest = require_latest_attempt(records)
        if latest.submission_id != submission_id or records.read_outcome(latest.number):
            return None
        if records.create_attempt(attempt := latest.make_driver_attempt()):
            return attempt


def _recover_output(records: JobRecords, attempt: Attempt) -> None:
    """Fence earlier attempts, and finish publishing a result that one of them committed."""
    records.remove_work_directories(attempt.number - 1)
    _publish_result(records, attempt)
    publishing.remove_staged_results(records, attempt.number - 1)
    poll_stop_request(records, attempt)


def _publish_result(records: JobRecords, attempt: Attempt) -> None:
    fence = partial(check_fence, records, attempt)
    publishing.publish_committed_result(records, attempt.number, fence)


def _wait_for_upstream(attempt: Attempt, monitor: AttemptMonitor) -> None:
    for out in attempt.upstream_outputs:
        monitor.waiting_for = out
        while (status := read_status(JobRecords(StoragePath(out)))).is_active:
            monitor.raise_if_stop_requested()
            time.sleep(UPSTREAM_POLL_INTERVAL_SECONDS)
        if status.state != "done":
            raise JobError(f"Its input comes from the job {out}, which is {status.state}.")


def _produce_result(records: JobRecords, attempt: Attempt, monitor: AttemptMonitor) -> None:
    monitor.waiting_for = None
    spec = JobSpec.from_record(attempt.spec)
    fingerprint = compute_fingerprint(spec.locations)
    if attempt.fingerprint not in (None, fingerprint):
        raise InputError(
            f"The inputs {', '.join(spec.locations)} have changed since submission, or are not "
            f"accessible from {socket.gethostname()}."
        )
    records.write_fingerprint(attempt, fingerprint)
    job_digest = compute_digest(
        [attempt.spec, fingerprint, get_versions(), *map(get_setting, PARTITION_SETTINGS)]
    )
    if _was_interrupted_after_commit(records, attempt, job_digest):
        monitor.log_message("An earlier attempt has already computed the result.")
        return
    records.remove_checkpoints(kept_digest=job_digest)
    records.remove_inputs(spec.copy_ids)
    monitor.checkpoints = Checkpoints(records.get_checkpoint_directory(job_digest))
    with use_context(scratch_directory=records.get_work_directory(attempt.number).url):
        call = spec.bind_call(records)
        result = call.run(call.open(keeps_labels_stored=True))
        try:
            write_result(result, publishing.get_staging_directory(records, attempt.number))
        except OSError as error:
            raise JobError(f"Writing the result to {records.out.url} failed: {error}") from error
    with open_stage("publish", 1):
        if compute_fingerprint(spec.locations) != fingerprint:
            raise InputError("The inputs changed while the job was reading them.")
        poll_stop_request(records, attempt)
        publishing.commit_staged_result(records, attempt.number, job_digest)
        _publish_result(records, attempt)


def _was_interrupted_after_commit(records: JobRecords, attempt: Attempt, job_digest: str) -> bool:
    """Tell whether the output holds this job's result, which no attempt has reported as done."""
    manifest = records.read_record(Manifest, MANIFEST_FILE)
    if (
        manifest is None
        or manifest.job_digest != job_digest
        or not publishing.has_result(records.out)
    ):
        return False
    outcomes = map(records.read_outcome, range(manifest.attempt, attempt.number))
    return not any(outcome and outcome.state == "done" for outcome in outcomes)


def _is_cluster_error(error: Exception) -> bool:
    from concurrent.futures import CancelledError

    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    return isinstance(error, CancelledError | ClosedClientError | CommClosedError)


def _format_error(error: Exception) -> str:
    from distributed import KilledWorker

    if isinstance(error, InputError | JobError):
        return str(error)
    if isinstance(error, KilledWorker):
        return (
            f"Workers died repeatedly on the task {error.task}, probably out of memory. Give them "
            "more memory, or store the inputs in smaller chunks."
        )
    if isinstance(error, MemoryError):
        return f"Out of memory: {error}"
    if isinstance(error, OSError):
        return f"Reading or writing failed: {error}"
    return f"Internal error; the job's log has the traceback. {type(error).__name__}: {error}"
