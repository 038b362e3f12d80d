"""Every method with its defaults: through each interface, at three sizes, and in each layout.

`all_methods.jobs:cca,ica` runs one case for the listed methods only.
"""

import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dask
import psutil
import zarr
from dask.system import CPU_COUNT

import daskdep
from benchmarks.harness import PeakMonitor, format_seconds, measure_command, start_workers
from benchmarks.layouts import LAYOUTS, WIDE_LAYOUT, store_inputs
from daskdep.contract.memory import MemoryRequirement
from daskdep.registry import load_method
from daskdep.results.query import list_arrays
from daskdep_workers.monitor import Monitor, use_monitor
from tests.problems import PROBLEMS, make_values

SMALL_ROW_COUNT = 200
MAX_WIDE_ROW_COUNT = 10_000
MIN_READ_ROWS = 30_000
WORKER_MEMORY = "2GB"


def measure_time(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def call_method(name, inputs):
    """Call a method and compute its lazy outputs chunk by chunk, as a job would."""
    arrays = list_arrays(load_method(name)(*inputs)).values()
    dask.compute([array.data.map_blocks(_take_first).sum() for array in arrays if array.chunks])


def _take_first(chunk):
    return chunk[(slice(1),) * chunk.ndim]


def run_job(client, name, inputs, directory):
    out = directory / "out.zarr"
    daskdep.submit(name, *inputs, out=out, scheduler=client).wait().require_done()
    shutil.rmtree(out)


def warm_up_worker(name, inputs):
    """Import and compile the method's code, so that no measurement includes that time."""
    logging.getLogger("daskdep").setLevel(logging.ERROR)
    call_method(name, inputs)


def store_three_sizes(directory, name):
    """Return the locations of the small input, the large one, and one of ten times its rows."""
    row_counts = SMALL_ROW_COUNT, PROBLEMS[name].rows, 10 * PROBLEMS[name].rows
    return [store_inputs(directory, name, row_count) for row_count in row_counts]


def count_stored_bytes(locations):
    return sum(file.stat().st_size for location in locations for file in Path(location).rglob("*"))


def read_with_zarr(locations):
    """Decode the inputs on every core and discard them: a lower bound for the time of a pass."""
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        for array in map(zarr.open_array, locations):
            step = max(array.chunks[0], MIN_READ_ROWS)
            batches = [slice(start, start + step) for start in range(0, array.shape[0], step)]
            list(pool.map(lambda rows, array=array: len(array[rows]), batches))


def format_memory_estimate(name, inputs):
    call = load_method(name).bind(*inputs)
    views = call.open()
    requirement = MemoryRequirement.from_estimate(name, views, call.estimate_memory(views))
    return f"{requirement.compute_peak() / 1e6:.0f} MB"


class SmallInputRow(NamedTuple):
    method: str
    from_numpy: str
    from_zarr: str


def case_small(directory, *names):
    """200 rows, after a warm-up call."""
    for name in names or PROBLEMS:
        arrays = [make_values(view, SMALL_ROW_COUNT) for view in PROBLEMS[name].views]
        locations = store_inputs(directory, name, SMALL_ROW_COUNT)
        call_method(name, arrays)
        times = [measure_time(call_method, name, inputs) for inputs in (arrays, locations)]
        yield SmallInputRow(name, *map(format_seconds, times))


class DirectCallRow(NamedTuple):
    method: str
    rows: str
    python: str
    at_ten_times: str
    growth: str
    passes: str
    longest_step: str


class StepTimeMonitor(Monitor):
    """Measures the longest interval between progress reports, which bounds cancellation latency."""

    def __init__(self):
        self.max_interval, self._report_time = 0.0, time.perf_counter()

    def report_progress(self, stage):
        now = time.perf_counter()
        self.max_interval, self._report_time = max(self.max_interval, now - self._report_time), now


def case_python(directory, *names):
    process = psutil.Process()
    for name in names or PROBLEMS:
        small, large, tenfold = store_three_sizes(directory, name)
        call_method(name, small)
        large_time = min(measure_time(call_method, name, large) for _ in range(2))
        initial_bytes = process.io_counters().read_chars
        with use_monitor(monitor := StepTimeMonitor()):
            tenfold_time = measure_time(call_method, name, tenfold)
        read_bytes = process.io_counters().read_chars - initial_bytes
        yield DirectCallRow(
            name,
            f"{PROBLEMS[name].rows:,}",
            format_seconds(large_time),
            format_seconds(tenfold_time),
            f"{tenfold_time / large_time:.1f}×",
            f"{read_bytes / count_stored_bytes(tenfold):.1f}",
            format_seconds(monitor.max_interval),
        )


class CommandRow(NamedTuple):
    method: str
    small: str
    large: str
    at_ten_times: str


def case_commands(directory, *names):
    """`daskdep run` in a new process, with the peak total memory of its processes."""
    out = directory / "out.zarr"
    for name in names or PROBLEMS:
        measurements = []
        for inputs in store_three_sizes(directory, name):
            measurements.append(measure_command("run", name, *inputs, "--out", out))
            shutil.rmtree(out)
        yield CommandRow(name, *measurements)


class JobRow(NamedTuple):
    method: str
    small: str
    large: str
    at_ten_times: str
    growth: str
    ratio_to_read_time: str
    peak: str
    peak_growth: str
    estimate: str
    spilled: str
    tasks: str
    peak_tasks: str


def case_jobs(directory, *names):
    """The time from submission to completion on two workers, one of which is also the driver."""
    for name in names or PROBLEMS:
        small, large, tenfold = store_three_sizes(directory, name)
        times, peak_megabytes = [], []
        with start_workers(memory=WORKER_MEMORY) as client:
            client.run(warm_up_worker, name, small)
            for inputs in (small, large, tenfold):
                with PeakMonitor(client) as peak:
                    times.append(measure_time(run_job, client, name, inputs, directory))
                peak_megabytes.append(peak.megabytes)
            estimate = format_memory_estimate(name, tenfold)
        yield JobRow(
            name,
            *map(format_seconds, times),
            f"{times[2] / times[1]:.1f}×",
            f"{times[2] / measure_time(read_with_zarr, tenfold):.1f}×",
            f"{peak_megabytes[2]:.0f} MB",
            f"{peak_megabytes[2] / peak_megabytes[1]:.2f}×",
            estimate,
            f"{peak.spilled / 1e6:.0f} MB",
            f"{peak.tasks:,}",
            f"{peak.peak_tasks:,}",
        )


class WideInputRow(NamedTuple):
    method: str
    rows: str
    time: str
    peak: str = ""
    estimate: str = ""


def case_wide(directory, *names):
    """Peak and estimated memory with 40 times the features, such as 1,120 + 720."""
    for name in names or PROBLEMS:
        row_count = min(PROBLEMS[name].rows, MAX_WIDE_ROW_COUNT)
        inputs = store_inputs(directory, name, row_count, WIDE_LAYOUT)
        with start_workers(memory=WORKER_MEMORY) as client:
            try:
                estimate = format_memory_estimate(name, inputs)
                with PeakMonitor(client) as peak:
                    seconds = measure_time(run_job, client, name, inputs, directory)
                cells = [format_seconds(seconds), f"{peak.megabytes:.0f} MB", estimate]
            except (daskdep.InputError, daskdep.JobError) as error:
                cells = [f"rejected: {error}"]
        yield WideInputRow(name, f"{row_count:,}", *cells)


LayoutRow = NamedTuple("LayoutRow", [(field, str) for field in ("method", *LAYOUTS, "worst")])


def case_layouts(directory, *names):
    """`worst` is the maximum of a layout's time minus its read time, over the minimum time."""
    for name in names or PROBLEMS:
        inputs_by_layout = [
            store_inputs(directory, name, PROBLEMS[name].rows, layout)
            for layout in LAYOUTS.values()
        ]
        call_method(name, store_inputs(directory, name, SMALL_ROW_COUNT))
        times = [measure_time(call_method, name, inputs) for inputs in inputs_by_layout]
        for _ in range(2 if min(times) < 1 else 0):  # Report the best of three for short calls.
            repeat = [measure_time(call_method, name, inputs) for inputs in inputs_by_layout]
            times = list(map(min, times, repeat))
        max_net_time = max(
            seconds - measure_time(read_with_zarr, inputs)
            for seconds, inputs in zip(times, inputs_by_layout, strict=True)
        )
        yield LayoutRow(name, *map(format_seconds, times), f"{max_net_time / min(times):.1f}×")


class WorkerScalingRow(NamedTuple):
    method: str
    one_worker: str
    two_workers: str
    speedup: str


def case_workers(directory, *names):
    """Jobs with five times the rows of the large input."""
    for name in names or PROBLEMS:
        small = store_inputs(directory, name, SMALL_ROW_COUNT)
        large = store_inputs(directory, name, 5 * PROBLEMS[name].rows)
        times = []
        for worker_count in (1, 2):
            with start_workers(worker_count, WORKER_MEMORY) as client:
                client.run(warm_up_worker, name, small)
                times.append(measure_time(run_job, client, name, large, directory))
        yield WorkerScalingRow(name, *map(format_seconds, times), f"{times[0] / times[1]:.2f}×")
