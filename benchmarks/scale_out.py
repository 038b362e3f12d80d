"""Scheduler load and network transfer on 16 workers.

Both depend on the numbers of blocks and features, not on the number of rows. With 20-row blocks, a
small store therefore has the task graph of a large one.
"""

import time
from typing import NamedTuple

import dask

import daskdep
from benchmarks.harness import PeakMonitor, make_paired_block, start_workers, write_store
from daskdep.views.partitioning import BLOCK_BYTES

WORKER_COUNT = 16
BLOCK_ROWS = 20


class SchedulerLoadRow(NamedTuple):
    blocks: str
    equivalent_size: str
    passes: str
    tasks_per_block: str
    peak_tasks: str
    scheduler_time_per_block: str
    transfer_per_block: str


def _read_counters(client):
    """Return the scheduler's CPU seconds and the bytes that the workers have sent."""
    sent_bytes = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    return client.run_on_scheduler(time.thread_time), sum(sent_bytes.values())


def _measure_job(client, locations, out, block_count, scores):
    initial_seconds, initial_bytes = _read_counters(client)
    with PeakMonitor(client) as peak:
        job = daskdep.submit("cca", *locations, out=out, scheduler=client, scores=scores)
        job.wait().require_done()
    final_seconds, final_bytes = _read_counters(client)
    return SchedulerLoadRow(
        f"{block_count:,}",
        f"{block_count * BLOCK_BYTES / 1e9:,.0f} GB",
        str(1 + scores),
        f"{peak.tasks / block_count:.2f}",
        f"{peak.peak_tasks:,}",
        f"{1000 * (final_seconds - initial_seconds) / block_count:.2f} ms",
        f"{(final_bytes - initial_bytes) / block_count / 1e6:.2f} MB",
    )


def case_cca(directory, *block_counts):
    """Jobs of `cca` on 100 + 100 features, without and with the scores."""
    # The workers inherit the setting when they start.
    with (
        dask.config.set({"daskdep.max-block-rows": BLOCK_ROWS}),
        start_workers(WORKER_COUNT) as client,
    ):
        for block_count in map(int, block_counts or (320, 3_200)):
            store = directory / f"{block_count}.zarr"
            locations = write_store(store, make_paired_block, block_count * BLOCK_ROWS, BLOCK_ROWS)
            for scores in (False, True):
                out = directory / f"out-{block_count}-{scores}.zarr"
                yield _measure_job(client, locations.values(), out, block_count, scores)
