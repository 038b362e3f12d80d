"""A whole job on workers with Dask's default allocator settings, and with those of daskdep."""

import os
from unittest.mock import patch

from benchmarks.all_methods import measure_time, run_job, store_three_sizes, warm_up_worker
from benchmarks.harness import make_overhead_row, start_workers
from daskdep_workers.allocator import ALLOCATOR_ENVIRONMENT

DASK_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": "65537"}
"""One byte above Dask's default, so that daskdep does not override it."""


def measure_job(directory, name, inputs, environment):
    small, _, tenfold = inputs
    with patch.dict(os.environ, environment), start_workers(memory="2GB") as client:
        client.run(warm_up_worker, name, small)
        return min(measure_time(run_job, client, name, tenfold, directory) for _ in range(2))


def case_job(directory, *names):
    tuned_environment = {name: str(value) for name, value in ALLOCATOR_ENVIRONMENT.items()}
    for name in names or ["cca", "hsic"]:
        inputs = store_three_sizes(directory, name)
        default, tuned = (
            measure_job(directory, name, inputs, e) for e in (DASK_ENVIRONMENT, tuned_environment)
        )
        yield make_overhead_row(f"{name}, Dask's settings", default, "daskdep's settings", tuned)
