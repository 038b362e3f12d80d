"""Injects a fault into one call of the storage backends."""

import errno
import re
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pytest

from daskdep_storage import backends, retries

WRITE_OPERATIONS = ["write_file", "copy_file", "delete_file", "remove_tree"]
OPERATIONS = ["get_info", "read_file", "list_children", "find_files", *WRITE_OPERATIONS]
FAULT_MESSAGE = "injected fault"


class ProcessKilled(Exception):
    """After a kill every storage call raises this, so no cleanup has any effect."""


class FaultPoint(NamedTuple):
    """The call of `operation` on `url` with index `occurrence`. Random names are replaced by *."""

    operation: str
    url: str
    occurrence: int


class FaultInjector:
    """Fails the call at `point`, and records all calls.

    The modes are "error" (once), "outage" (every retry too), "lost_reply" (after the call took
    effect) and "kill" (this and every later call).
    """

    def __init__(self, point=None, mode=None):
        self.point, self.mode = point, mode
        self.calls, self.has_fired = [], False
        self._counts, self._lock = Counter(), threading.Lock()

    def intercept(self, operation, function, url, *arguments):
        key = operation, re.sub(r"[0-9a-f]{32}", "*", url)
        with self._lock:
            point = FaultPoint(*key, self._counts[key])
            self._counts[key] += 1
            self.calls.append(point)
            self.has_fired |= point == self.point
        if self.has_fired and self.mode == "kill":
            raise ProcessKilled
        is_outage = self.has_fired and self.mode == "outage" and key == self.point[:2]
        if point != self.point and not is_outage:
            return function(url, *arguments)
        if self.mode == "lost_reply":
            function(url, *arguments)
        raise OSError(errno.EIO, FAULT_MESSAGE)

    @contextmanager
    def install(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(retries, "sleep", lambda seconds: None)
            for backend in backends.LOCAL, backends.REMOTE:
                for name in filter(partial(hasattr, backend), OPERATIONS):
                    patch.setattr(
                        backend, name, partial(self.intercept, name, getattr(backend, name))
                    )
            yield self
