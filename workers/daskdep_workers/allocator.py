"""The glibc allocator settings of a worker.

Dask starts workers with a trim threshold of 64 kB, which disables glibc's dynamic thresholds, so
every temporary array is mapped and page-faulted anew; `benchmarks/allocator.py` measures the cost.
"""

import ctypes
import platform
from functools import cache

import psutil

DASK_TRIM_THRESHOLD = "65536"
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": 64 * 2**20,
    "MALLOC_MMAP_THRESHOLD_": 32 * 2**20,
    "MALLOC_ARENA_MAX": 1,
}
"""The thresholds are the maxima of glibc's dynamic ones. Each arena retains up to the trim
threshold, and zarr's threads would each open one."""

_MALLOPT_PARAMETERS = {
    "MALLOC_TRIM_THRESHOLD_": -1,
    "MALLOC_MMAP_THRESHOLD_": -3,
    "MALLOC_ARENA_MAX": -8,
}


@cache
def override_dask_allocator() -> None:
    """Apply `ALLOCATOR_ENVIRONMENT` in a worker that was started with Dask's default instead.

    The environment at the process's start decides, because Dask also sets it in the client later.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    if psutil.Process().environ().get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM_THRESHOLD:
        for name, value in ALLOCATOR_ENVIRONMENT.items():
            ctypes.CDLL(None).mallopt(_MALLOPT_PARAMETERS[name], value)
