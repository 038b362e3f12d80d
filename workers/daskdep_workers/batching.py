"""Splits a pass into task batches, each one Dask graph, which bounds the scheduler's load.

A batch and a task both hold a power of two items and start at a multiple of their length, so
merging by task and then by batch builds the same binary tree on every cluster.
"""

from collections.abc import Iterator, Sequence

from daskdep_workers.context import get_resources
from daskdep_workers.execution import Deferred, TaskRef
from daskdep_workers.settings import get_setting

BATCH_ITEMS_PER_THREAD = 32
MIN_TASKS_PER_THREAD = 4
THREADS_PER_TASK_ITEM = 4
"""A task takes one more item per this many threads, which keeps the task rate constant."""
MAX_ITEMS_PER_TASK = 8
MIN_BATCH_ITEMS = 64


def iter_task_batches[T](items: Sequence[T], start: int) -> Iterator[list[list[T]]]:
    """Yield, for each batch from index `start`, the items of each of its tasks."""
    thread_count = get_resources().total_threads if len(items) - start > MIN_BATCH_ITEMS else 1
    min_size = get_setting("task-batch-size") or max(
        MIN_BATCH_ITEMS, BATCH_ITEMS_PER_THREAD * thread_count
    )
    max_size = 1 << (min_size - 1).bit_length()
    while start < len(items):
        size = min(max_size, start & -start) if start else max_size
        batch = [items[index] for index in range(start, min(start + size, len(items)))]
        step = 1 if _needs_worker_data(batch[0]) else _choose_task_size(len(batch), thread_count)
        yield [batch[first : first + step] for first in range(0, len(batch), step)]
        start += size


def _choose_task_size(item_count: int, thread_count: int) -> int:
    balanced_size = item_count // (MIN_TASKS_PER_THREAD * thread_count)
    size = max(min(balanced_size, thread_count // THREADS_PER_TASK_ITEM, MAX_ITEMS_PER_TASK), 1)
    return 1 << size.bit_length() - 1


def _needs_worker_data(item: object) -> bool:
    """An item that depends on a worker's data gets its own task, which Dask schedules there."""
    if isinstance(item, Deferred):
        return any(map(_needs_worker_data, item.arguments))
    return isinstance(item, TaskRef)
