"""Collects the progress and the log of an attempt, and stores its checkpoints."""

import time
from datetime import UTC, datetime
from typing import Any

from daskdep.jobs.redaction import redact_secrets
from daskdep_storage.checkpoints import Checkpoints
from daskdep_storage.records import Heartbeat
from daskdep_workers.monitor import Monitor, Stage
from daskdep_workers.settings import get_setting

MAX_TRACE_POINTS = 200


class AttemptMonitor(Monitor):
    """The driver's thread updates it, and the heartbeat thread reads it."""

    def __init__(self) -> None:
        self.checkpoint_interval_seconds = float(get_setting("checkpoint-seconds"))
        self.checkpoints: Checkpoints | None = None
        self.waiting_for: str | None = "a start"
        self.stop_request: Exception | None = None
        self.log_lines: list[str] = []
        self._stage: Stage | None = None
        self._stage_start = (0.0, 0)
        """The time at which the stage was first reported, and its step then."""
        self._trace: list[float] = []

    def report_progress(self, stage: Stage) -> None:
        if stage is not self._stage:
            if self._stage is None or stage.name != self._stage.name:
                self.log_message(f"Stage {stage.name}: {stage.total:,} steps.")
            self._stage, self._stage_start = stage, (time.monotonic(), stage.done)
        self._trace = stage.trace or self._trace
        self.raise_if_stop_requested()

    def save_checkpoint(self, key: str, checkpoint: object) -> None:
        if self.checkpoints is not None:
            self.checkpoints.save(key, checkpoint)

    def load_checkpoint(self, key: str) -> Any:
        checkpoint = self.checkpoints and self.checkpoints.load(key)
        if checkpoint is not None:
            self.log_message(f"Found the checkpoint {key.rstrip('.')}.")
            self._stage = None  # Restored steps must not count in the estimate of the time left.
        return checkpoint

    def log_message(self, message: str) -> None:
        self.log_lines.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {redact_secrets(message)}\n")

    def raise_if_stop_requested(self) -> None:
        if self.stop_request is not None:
            raise self.stop_request

    def make_heartbeat(self) -> Heartbeat:
        stage, (start_time, start_step) = self._stage, self._stage_start
        if self.waiting_for:
            return Heartbeat(stage=f"waiting for {self.waiting_for}")
        if stage is None:
            return Heartbeat(state="running", stage="open")
        done, seconds_left = stage.done, None
        if start_step < done < stage.total:
            seconds_per_step = (time.monotonic() - start_time) / (done - start_step)
            seconds_left = seconds_per_step * (stage.total - done)
        return Heartbeat(
            state="running",
            stage=stage.name,
            done=done,
            total=stage.total,
            seconds_left=seconds_left,
            trace=self._trace[:: 1 + len(self._trace) // MAX_TRACE_POINTS],
        )
