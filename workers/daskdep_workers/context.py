"""The execution context: the client, resources, monitor and scratch directory of a call."""

import math
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack

if TYPE_CHECKING:
    from distributed import Client

    from daskdep_workers.monitor import Stage

MIN_PARALLEL_FLOPS = 2e7
"""About 2 ms of NumPy work, the fixed cost of running a graph on threads."""
MIN_CLUSTER_FLOPS = 1.5e8
"""About 15 ms, the fixed cost of running a graph on a cluster."""
TARGET_TASK_FLOPS = 2e9
"""About 0.2 s: far above the overhead of a task, and short enough for prompt cancellation."""
TASKS_PER_THREAD = 2
"""The minimum for load balancing when small work items are batched."""


class Resources(NamedTuple):
    """`threads` and `memory` are those of the process with the least memory per thread."""

    processes: int
    threads: int
    memory: int

    @property
    def total_threads(self) -> int:
        return self.processes * self.threads

    @property
    def total_memory(self) -> int:
        return self.processes * self.memory


@dataclass(frozen=True)
class ExecutionContext:
    """Where and how the current call runs. Nothing in it may affect a result."""

    client: Client | None = None
    """Overrides Dask's current client in this thread only, which `Client.as_current` cannot."""
    assumed_resources: Resources | None = None
    """The resources to plan for when there is no client."""
    stage: Stage | None = None
    """The innermost open stage, which holds the monitor."""
    scratch_directory: str | None = None
    """The URL of a directory for temporary files that every worker can access."""
    is_inside_task: bool = False
    limits_blas: bool = False


class _ContextFields(TypedDict, total=False):
    client: Client | None
    assumed_resources: Resources | None
    stage: Stage | None
    scratch_directory: str | None
    is_inside_task: bool
    limits_blas: bool


_DEFAULT_CONTEXT = ExecutionContext()
_context = ContextVar("execution_context", default=_DEFAULT_CONTEXT)


def get_context() -> ExecutionContext:
    return _context.get()


@contextmanager
def use_context(**changes: Unpack[_ContextFields]) -> Iterator[None]:
    """Override fields of the execution context in this thread."""
    token = _context.set(replace(_context.get(), **changes))
    try:
        yield
    finally:
        _context.reset(token)


def get_client() -> Client | None:
    """Return the client to compute on. A pattern that is called inside a task runs inline."""
    context = get_context()
    if context.is_inside_task or "distributed" not in sys.modules:
        return None
    from distributed import Client

    try:
        return context.client or Client.current()
    except ValueError:
        return None


def get_local_resources() -> Resources:
    """Return the cores and memory available to this process, within cgroup and ulimit limits."""
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    if sys.platform != "linux":
        return Resources(1, CPU_COUNT, MEMORY_LIMIT)
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return Resources(1, CPU_COUNT, min([MEMORY_LIMIT, *(limit for limit in limits if limit > 0)]))


def get_resources() -> Resources:
    """Return the resources of the current cluster, or of this machine."""
    client, local = get_client(), get_local_resources()
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values()) if client else []
    if not workers:
        return get_context().assumed_resources or local
    limits = [(worker["nthreads"], worker["memory_limit"] or local.memory) for worker in workers]
    return Resources(len(workers), *min(limits, key=lambda limit: limit[1] / limit[0]))


def has_only_local_workers() -> bool:
    client = get_client()
    return client is None or set(client.run(socket.gethostname).values()) <= {socket.gethostname()}


def choose_batch_size(item_count: int, flops_per_item: float | None) -> int:
    """Return the number of work items per task. A single task runs inline."""
    if flops_per_item is None or item_count <= 1:
        return 1
    min_flops = MIN_PARALLEL_FLOPS if get_client() is None else MIN_CLUSTER_FLOPS
    if get_context().is_inside_task or item_count * flops_per_item < min_flops:
        return item_count
    balanced_size = math.ceil(item_count / (TASKS_PER_THREAD * get_resources().total_threads))
    return max(min(int(TARGET_TASK_FLOPS / flops_per_item), balanced_size), 1)
