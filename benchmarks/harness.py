"""Timing, memory measurement and input stores, shared by all benchmarks.

A benchmark module has functions named `case_*`. Each takes a scratch directory and yields the rows
of a table as named tuples, such as `Row`.
"""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster

COOLDOWN_SECONDS = 0.3
"""The pause before a measurement, because BLAS threads busy-wait after their last call."""
WORKER_POLL_SECONDS = 0.01
COMMAND_POLL_SECONDS = 0.05
"""Longer than for workers, because each poll lists the child processes."""
COMMAND = [sys.executable, "-m", "daskdep"]


class Row(NamedTuple):
    """A measurement of daskdep, one of a baseline, and their ratio, such as "4.1× as fast"."""

    case: str
    ours: str
    baseline: str = ""
    ratio: str = ""


def measure_best_times(*functions, repeats=3):
    """Return each function's minimum time and last value.

    The functions are interleaved, so that drift in the machine's speed affects them equally.
    """
    times, values = [np.inf] * len(functions), [None] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            time.sleep(COOLDOWN_SECONDS)
            start = time.perf_counter()
            values[index] = function()
            times[index] = min(times[index], time.perf_counter() - start)
    return times, values


def measure_command(*arguments):
    """Run a `daskdep` command, and format its time and the peak total RSS of its processes."""
    command = [*COMMAND, *map(str, arguments)]
    start, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [parent, *parent.children(recursive=True)]
                total_bytes = sum(process.memory_info().rss for process in processes)
                peak_bytes = max(peak_bytes, total_bytes)
            time.sleep(COMMAND_POLL_SECONDS)
    if parent.returncode:
        raise subprocess.CalledProcessError(parent.returncode, command)
    return f"{format_seconds(time.perf_counter() - start)}, peak {peak_bytes / 1e6:.0f} MB"


def format_seconds(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


def make_speedup_row(case, seconds, library, library_seconds):
    """Compare daskdep's time with that of another library."""
    return Row(
        case,
        format_seconds(seconds),
        f"{library}: {format_seconds(library_seconds)}",
        f"{library_seconds / seconds:.1f}× as fast",
    )


def make_overhead_row(case, seconds, baseline, baseline_seconds):
    """Compare daskdep's time with a lower bound, such as the time to read the inputs."""
    return Row(
        case,
        format_seconds(seconds),
        f"{baseline}: {format_seconds(baseline_seconds)}",
        f"{seconds / baseline_seconds:.2f}× the time",
    )


def write_store(directory, make_block, n, chunk_rows):
    """Store `n` rows of the views that `make_block(rng, row_count)` returns by name.

    Return their locations by name.
    """
    arrays = {}
    for start in range(0, n, chunk_rows):
        row_count = min(chunk_rows, n - start)
        for name, values in make_block(np.random.default_rng(start), row_count).items():
            if name not in arrays:
                arrays[name] = zarr.create_array(
                    str(directory),
                    name=name,
                    shape=(n, *values.shape[1:]),
                    chunks=(chunk_rows, *values.shape[1:]),
                    dtype=values.dtype,
                    config={"write_empty_chunks": True},
                )
            arrays[name][start : start + row_count] = values
    return {name: f"{directory}/{name}" for name in arrays}


@contextmanager
def start_workers(n=2, memory="1GB"):
    """Yield a client of `n` new single-threaded workers on loopback."""
    with (
        LocalCluster(
            n_workers=n,
            threads_per_worker=1,
            memory_limit=memory,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


class PeakMonitor:
    """A context manager that measures the load on a local cluster.

    `megabytes` is the peak RSS of any worker, and `spilled` the bytes that workers wrote to disk.
    `tasks` is the total number of tasks, and `peak_tasks` the peak number on the scheduler.
    """

    def __init__(self, client):
        self.client, self.megabytes, self.spilled = client, 0.0, 0
        self.tasks = self.peak_tasks = 0
        self._scheduler = client.cluster.scheduler
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._poll_peaks)

    def __enter__(self):
        self._worker_pids = self.client.run(lambda: psutil.Process().pid).values()
        self._initial_task_count = self._scheduler.n_tasks
        self._thread.start()
        return self

    def _poll_peaks(self):
        workers = [psutil.Process(pid) for pid in self._worker_pids]
        while not self._stop_requested.wait(WORKER_POLL_SECONDS):
            max_rss = max(worker.memory_info().rss for worker in workers)
            self.megabytes = max(self.megabytes, max_rss / 1e6)
            self.peak_tasks = max(self.peak_tasks, len(self._scheduler.tasks))

    def __exit__(self, *exc_info):
        self._stop_requested.set()
        self._thread.join()
        self.tasks = self._scheduler.n_tasks - self._initial_task_count
        spilled_bytes = self.client.run(
            lambda dask_worker: dask_worker.data.cumulative_metrics["disk-write", "bytes"]
        )
        self.spilled = sum(spilled_bytes.values())


def make_paired_block(rng, row_count, width=100):
    """Return two views of `width` features each that share three factors."""
    x, y = rng.standard_normal((2, row_count, width))
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    return {"x": x, "y": y}
