"""Progress reporting, cancellation and checkpoints for the patterns.

A pattern opens a `Stage`, which reports to the `Monitor` that the caller of the method installed.
A resumed job runs its method from the start. Each stage finds its checkpoint by a key made of its
name and the number of earlier stages with that name.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from daskdep_workers.context import get_context, use_context


class Monitor:
    """Receives progress and stores checkpoints. This base class discards both."""

    checkpoint_interval_seconds = math.inf

    def report_progress(self, stage: Stage) -> None:
        """Record the progress of the outermost stage. Raise to stop the method."""

    def save_checkpoint(self, key: str, checkpoint: object) -> None:
        """Store a checkpoint, replacing an earlier one with the same key."""

    def load_checkpoint(self, key: str) -> Any:
        """Return the checkpoint with this key, or None."""


NULL_MONITOR = Monitor()


class Stage:
    """One call of a pattern, with `done` of its `total` steps completed."""

    def __init__(self, monitor: Monitor, name: str, total: int, parent: Stage | None) -> None:
        self.monitor, self.name, self.total = monitor, name, total
        self.done = 0
        self.trace: list[float] = []
        self._child_counts: Counter[str] = Counter()
        self._save_time = time.monotonic()
        self._has_checkpoint = False
        self._key: str = ""
        self._parent_steps: list[int] = []
        self._outermost: Stage | None = None
        if parent is not None:
            self._key = f"{parent._key}{name}-{parent._child_counts[name]}."
            # Stages inside an iteration reuse their keys, so a checkpoint records its iteration.
            self._parent_steps = [*parent._parent_steps, parent.done]
            self._outermost = parent._outermost or self
            parent._child_counts[name] += 1

    def advance_to(self, done: int) -> None:
        """Report progress. A cancelled job stops here."""
        if done != self.done:
            self._child_counts.clear()
        self.done = done
        self.monitor.report_progress(self._outermost or self)

    def load_checkpoint(self) -> Any:
        """Return the state that an earlier attempt saved at this stage, or None."""
        saved = self.monitor.load_checkpoint(self._key)
        return saved[1] if saved is not None and saved[0] == self._signature else None

    def save_checkpoint(self, state: object, *, is_final: bool = False) -> None:
        """Save `state` if the checkpoint interval has passed since the last save."""
        is_due = time.monotonic() - self._save_time >= self.monitor.checkpoint_interval_seconds
        if is_due or (is_final and self._has_checkpoint):
            self.monitor.save_checkpoint(self._key, (self._signature, state))
            self._save_time, self._has_checkpoint = time.monotonic(), True

    @property
    def _signature(self) -> list[int]:
        return [*self._parent_steps, self.total]


def use_monitor(monitor: Monitor) -> AbstractContextManager[None]:
    """Report the stages that are opened in this context to `monitor`."""
    return use_context(stage=Stage(monitor, "", 0, None))


@contextmanager
def open_stage(name: str, total: int) -> Iterator[Stage]:
    """Open a stage of `total` steps inside the current one."""
    parent = get_context().stage
    stage = Stage(parent.monitor if parent else NULL_MONITOR, name, total, parent)
    with use_context(stage=stage):
        stage.advance_to(0)
        yield stage
