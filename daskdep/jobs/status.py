"""Derives a job's status from its records."""

import time
from dataclasses import dataclass, field, replace
from typing import Literal

from daskdep.errors import InputError, JobError
from daskdep_storage.records import Attempt, Heartbeat, JobRecords, Outcome
from daskdep_workers.settings import get_setting

type JobState = Literal["queued", "running", "done", "failed", "cancelled", "lost"]

QUEUE_TIMEOUT_FACTOR = 4
"""The timeout for a driver's first heartbeat, as a multiple of `daskdep.lost-after`."""


@dataclass(frozen=True)
class JobStatus:
    """The state of a job. `progress` and `seconds_left` refer to the current stage."""

    state: JobState
    name: str
    method: str
    out: str
    stage: str | None = None
    progress: float | None = None
    seconds_left: float | None = None
    seconds: float = 0
    """The duration of the last attempt."""
    error: str | None = None
    trace: list[float] = field(default_factory=list, repr=False)
    """The objective over the latest iterative stage, subsampled."""

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    def require_done(self) -> None:
        if self.state != "done":
            description = "has failed" if self.state == "failed" else f"is {self.state}"
            raise JobError(f"The job {self.out} {description}. {self.error or ''}".strip())


def get_heartbeat_timeout(*, has_driver: bool) -> float:
    return float(get_setting("lost-after")) * (1 if has_driver else QUEUE_TIMEOUT_FACTOR)


def require_latest_attempt(records: JobRecords) -> Attempt:
    attempt = records.read_latest_attempt()
    if attempt is None:
        raise InputError(f"There is no job at {records.out.url}.")
    return attempt


def make_status(
    records: JobRecords, attempt: Attempt, heartbeat: Heartbeat | None, outcome: Outcome | None
) -> JobStatus:
    """Return the status of an attempt that has an outcome or is alive."""
    heartbeat = heartbeat or Heartbeat()
    state: JobState = outcome.state if outcome else heartbeat.state
    return JobStatus(
        state,
        attempt.name,
        str(attempt.spec.get("method")),
        records.out.url,
        stage=None if state == "done" else heartbeat.stage or None,
        progress=1.0 if state == "done" else heartbeat.done / max(heartbeat.total, 1),
        seconds_left=None if outcome else heartbeat.seconds_left,
        seconds=max((outcome or heartbeat).time - attempt.created, 0),
        error=outcome.error if outcome else None,
        trace=heartbeat.trace,
    )


def read_status(records: JobRecords, attempt: Attempt | None = None) -> JobStatus:
    attempt = attempt or require_latest_attempt(records)
    heartbeat, outcome = (
        records.read_heartbeat(attempt.number),
        records.read_outcome(attempt.number),
    )
    status = make_status(records, attempt, heartbeat, outcome)
    if outcome:
        return status
    elapsed = time.time() - (heartbeat.time if heartbeat else attempt.created)
    has_timed_out = elapsed > get_heartbeat_timeout(has_driver=attempt.has_driver)
    if (has_timed_out or not attempt.has_driver) and records.is_cancellation_requested(attempt):
        return replace(status, state="cancelled", seconds_left=None)
    if has_timed_out:
        error = (
            f"No heartbeat for {elapsed:,.0f} s (daskdep.lost-after={get_setting('lost-after')}). "
            "Its cluster or process may have stopped."
        )
        return replace(status, state="lost", seconds_left=None, error=error)
    return status
