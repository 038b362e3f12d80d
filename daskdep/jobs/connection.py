"""Connects to a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

import dask
from distributed import Client

from daskdep.errors import InputError
from daskdep.jobs.job import SchedulerLike
from daskdep_workers.context import get_client, use_context

CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_to_cluster(scheduler: SchedulerLike | None) -> Iterator[Client]:
    """Use a client of `scheduler` in this context; by default Dask's current one."""
    scheduler = scheduler or get_client() or dask.config.get("scheduler-address", None)
    if scheduler is None:
        raise InputError(
            "A job needs a scheduler. `daskdep cluster` starts one and prints its address."
        )
    if isinstance(scheduler, Client):
        with use_context(client=scheduler):
            yield scheduler
        return
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot reach the scheduler {scheduler}: {error}") from error
    try:
        with use_context(client=client):
            yield client
    finally:
        client.close()
