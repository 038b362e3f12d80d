"""Caches a block for repeated passes in an anonymous, memory-mapped file.

The page cache makes a pass nearly as fast as from memory. Those pages do not count towards the
process's memory: the operating system evicts them under pressure, and deletes the file at exit.
"""

import pickle
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

MAX_OPEN_FILES = 256
"""A quarter of the common limit of open files per process."""
ALIGNMENT_BYTES = 64

_mapped_values: weakref.WeakSet[object] = weakref.WeakSet()


class MemoryMappedValue[T]:
    """A value whose arrays are stored in a file. They stay in memory if the disk is full."""

    def __init__(self, value: T) -> None:
        self._buffers: list[pickle.PickleBuffer] = []
        self._header = pickle.dumps(value, protocol=5, buffer_callback=self._buffers.append)
        self._nbytes = len(self._header) + sum(buffer.raw().nbytes for buffer in self._buffers)
        self._byte_ranges: list[slice] = []
        if self._buffers and len(_mapped_values) < MAX_OPEN_FILES:
            try:
                self._byte_ranges = self._write_buffers(self._buffers)
            except OSError:
                return
            self._buffers = []
            _mapped_values.add(self)

    def _write_buffers(self, buffers: Sequence[pickle.PickleBuffer]) -> list[slice]:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
        weakref.finalize(self, self._file.close)
        byte_ranges = []
        for buffer in buffers:
            start = self._file.tell()
            byte_ranges.append(slice(start, start + self._file.write(buffer.raw())))
            self._file.write(bytes(ALIGNMENT_BYTES - self._file.tell() % ALIGNMENT_BYTES))
        self._file.flush()
        return byte_ranges

    def load(self) -> T:
        """Return the value. Its arrays use memory only for the pages that are read."""
        if not self._byte_ranges:
            return pickle.loads(self._header, buffers=self._buffers)
        content = np.memmap(self._file, mode="c").data
        return pickle.loads(self._header, buffers=[content[span] for span in self._byte_ranges])

    def __sizeof__(self) -> int:
        """Without the true size, Dask would move many of these between workers at once."""
        return self._nbytes

    def __reduce__(self) -> tuple[type, tuple[T]]:
        return MemoryMappedValue, (self.load(),)
