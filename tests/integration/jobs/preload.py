"""Loaded by test workers, to delay reads and to pause a driver at a checkpoint."""

import time
from pathlib import Path

from daskdep.jobs.monitor import AttemptMonitor
from daskdep_storage.readers.zarr_arrays import ZarrArray
from daskdep_workers.context import get_context

_read_region, _save_checkpoint = ZarrArray.read, AttemptMonitor.save_checkpoint


def _read_with_delay(self, region):
    time.sleep(0.04 * ("slow" in self.name))
    return _read_region(self, region)


def _save_and_pause(self, key, checkpoint):
    """A file `pause` next to the output holds the number of the checkpoint to pause at."""
    _save_checkpoint(self, key, checkpoint)
    directory = Path(get_context().scratch_directory.partition("/.job/")[0]).parent
    if (directory / "pause").exists():
        self.save_count = getattr(self, "save_count", 0) + 1
        (directory / "save_count").write_text(str(self.save_count))
        if str(self.save_count) == (directory / "pause").read_text():
            (directory / "paused").touch()
            while True:
                self.raise_if_stop_requested()
                time.sleep(0.05)


def dask_setup(worker):
    # Without this, a working copy of the small chunks would take over from the delayed reads.
    ZarrArray.is_slow_to_read = property(lambda self: False, lambda self, value: None)
    ZarrArray.read, AttemptMonitor.save_checkpoint = _read_with_delay, _save_and_pause
