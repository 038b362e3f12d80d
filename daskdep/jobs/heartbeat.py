"""Writes an attempt's heartbeats and log, and polls for requests to stop it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from daskdep.jobs.monitor import AttemptMonitor
from daskdep.jobs.status import JobStatus, make_status
from daskdep_storage.records import Attempt, JobRecords, Outcome

HEARTBEAT_INTERVAL_SECONDS = 0.5


class JobCancelled(Exception):
    """The user cancelled the job."""


class AttemptSuperseded(Exception):
    """A later attempt exists, so this one must write nothing more."""


def check_fence(records: JobRecords, attempt: Attempt) -> None:
    if records.is_superseded(attempt):
        raise AttemptSuperseded


def poll_stop_request(records: JobRecords, attempt: Attempt) -> None:
    """Raise if the attempt is superseded or cancelled."""
    check_fence(records, attempt)
    if records.is_cancellation_requested(attempt):
        raise JobCancelled


class HeartbeatThread:
    """A context manager that reports the state of `monitor` to the records and to `on_status`."""

    def __init__(
        self,
        records: JobRecords,
        attempt: Attempt,
        monitor: AttemptMonitor,
        on_status: Callable[[JobStatus], None],
    ) -> None:
        self._records, self._attempt = records, attempt
        self._monitor, self._on_status = monitor, on_status
        self._written_line_count = 0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def write_outcome(self, outcome: Outcome) -> None:
        """Record the end of the attempt, after the thread has stopped."""
        self._monitor.log_message(f"The job is {outcome.state}. {outcome.error or ''}".strip())
        with suppress(OSError):
            self._write_heartbeat(outcome)
        self._records.write_outcome(self._attempt.number, outcome)

    def _run_loop(self) -> None:
        """A storage error is only logged: if the store stays unavailable, the job is lost."""
        while True:
            try:
                poll_stop_request(self._records, self._attempt)
            except (JobCancelled, AttemptSuperseded) as request:
                self._monitor.stop_request = request
            except OSError as error:
                self._monitor.log_message(f"Polling for a stop request failed: {error}")
            try:
                self._write_heartbeat(None)
            except OSError as error:
                self._monitor.log_message(f"A heartbeat failed: {error}")
            is_superseded = isinstance(self._monitor.stop_request, AttemptSuperseded)
            if is_superseded or self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                return

    def _write_heartbeat(self, outcome: Outcome | None) -> None:
        heartbeat, lines = self._monitor.make_heartbeat(), self._monitor.log_lines[:]
        self._on_status(make_status(self._records, self._attempt, heartbeat, outcome))
        self._records.write_heartbeat(self._attempt.number, heartbeat)
        if len(lines) > self._written_line_count:
            self._records.write_log(self._attempt.number, "".join(lines))
            self._written_line_count = len(lines)
