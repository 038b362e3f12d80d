"""The driver as a Dask task, which lets a job outlive its submitter."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from distributed import Client, Security, Worker, get_worker, secede, span

from daskdep.jobs.driver import run_attempt
from daskdep.jobs.heartbeat import HEARTBEAT_INTERVAL_SECONDS
from daskdep.jobs.monitor import AttemptMonitor
from daskdep.jobs.status import JobStatus
from daskdep_storage.records import Attempt
from daskdep_workers.context import get_local_resources, use_context

EVENT_TOPIC = "daskdep"
DRIVER_MEMORY_FRACTION = 0.4
"""Of a worker's memory, for all of its drivers together."""
MAX_DRIVERS_PER_WORKER = 4

_reservation_changed = threading.Condition()
_reserved_bytes: dict[AttemptMonitor, float] = {}


def run_driver_task(out: str, submission_id: str, name: str) -> None:
    """Run a job's driver outside the worker's thread pool, which the job's own tasks need."""
    worker = get_worker()
    secede()
    security = _make_client_security(worker.security)
    client = Client(worker.scheduler.address, security=security, set_as_default=False)
    try:
        with use_context(client=client), span(name):
            on_status = partial(log_status_event, worker)
            run_attempt(out, submission_id, on_status, partial(_reserve_memory, worker))
    finally:
        client.close()


def log_status_event(source: Worker | Client, status: JobStatus) -> None:
    """Send a status to the dashboard's Jobs page."""
    source.log_event(EVENT_TOPIC, asdict(status))


def _make_client_security(worker_security: Security) -> Security:
    """A worker has no client certificate, so its own certificate serves as one."""
    security: Any = copy.copy(worker_security)
    security.tls_client_cert = security.tls_worker_cert
    security.tls_client_key = security.tls_worker_key
    return security


@contextmanager
def _reserve_memory(worker: Worker, attempt: Attempt, monitor: AttemptMonitor) -> Iterator[None]:
    """Dask does not count a seceded task, so a grid of jobs would fill a worker with drivers."""
    memory_limit = worker.memory_manager.memory_limit or get_local_resources().memory
    budget = DRIVER_MEMORY_FRACTION * memory_limit
    required_bytes = max(attempt.driver_bytes, int(budget / MAX_DRIVERS_PER_WORKER))
    monitor.waiting_for = "other jobs on its worker"
    with _reservation_changed:
        while _reserved_bytes and sum(_reserved_bytes.values()) + required_bytes > budget:
            monitor.raise_if_stop_requested()
            _reservation_changed.wait(HEARTBEAT_INTERVAL_SECONDS)
        _reserved_bytes[monitor] = required_bytes
    try:
        yield
    finally:
        with _reservation_changed:
            del _reserved_bytes[monitor]
            _reservation_changed.notify_all()
