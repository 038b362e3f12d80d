"""Runs deferred calls inline, on local threads or on the current Dask client."""

import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import dask
import numpy as np
from dask import task_spec
from dask.optimization import cull
from dask.typing import Key
from numpy.typing import DTypeLike

from daskdep_workers.allocator import override_dask_allocator
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.context import get_client, get_context, get_resources, use_context
from daskdep_workers.monitor import NULL_MONITOR, Stage, open_stage

if TYPE_CHECKING:
    import dask.array as da
    from distributed import Client, Future

POLL_INTERVAL_SECONDS = 0.2
MIN_BROADCAST_BYTES = 2**22

type ProgressCallback = Callable[[int], None]


class Deferred:
    """A call that runs in a task. Its `Deferred` and `TaskRef` arguments are computed first."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments


class TaskRef(NamedTuple):
    """A value that Dask computes: a key with its task graph, or a future as a one-key graph."""

    key: Key
    graph: Mapping[Key, object]


def identity[T](value: T) -> T:
    return value


def make_list[T](*values: T) -> list[T]:
    return list(values)


def get_chunk_refs(array: da.Array) -> dict[tuple[int, ...], TaskRef]:
    """Return the chunks of a Dask array by their index in the chunk grid."""
    graph = dict(array.__dask_graph__())
    return {key[1:]: TaskRef(key, graph) for key in dask.core.flatten(array.__dask_keys__())}


def fuse_chunk_groups(groups: Sequence[Sequence[TaskRef]]) -> list[Deferred]:
    """Return, for each group, a deferred list of its values.

    A group that shares no task with another one is computed in a single task.
    """
    graphs = [
        {key: task for chunk in group for key, task in cull(chunk.graph, [chunk.key])[0].items()}
        for group in groups
    ]
    use_counts = Counter(key for graph in graphs for key in graph)
    return [
        Deferred(partial(dask.core.get, graph, [chunk.key for chunk in group]))
        if all(_is_fusable(node, use_counts[key]) for key, node in graph.items())
        else Deferred(make_list, *group)
        for group, graph in zip(groups, graphs, strict=True)
    ]


def _is_fusable(node: object, use_count: int) -> bool:
    """Constants and tasks with one consumer can be fused; a future cannot."""
    if isinstance(node, task_spec.DataNode):
        return not isinstance(node.value, task_spec.TaskRef)
    is_task = isinstance(node, task_spec.Task | task_spec.Alias)
    return isinstance(node, np.ndarray) or (is_task and use_count == 1)


class TaskGraph:
    """A Dask graph under construction."""

    def __init__(self) -> None:
        self.tasks: dict[Key, Any] = {}
        self.token = uuid.uuid4().hex
        self._indices = count()

    def add_task(
        self, name: str, function: Callable[..., object], *arguments: object
    ) -> task_spec.TaskRef:
        """Add a task, which the dashboard shows under `name`."""
        return self.set_task((f"{name}-{self.token}", next(self._indices)), function, *arguments)

    def set_task(
        self, key: Key, function: Callable[..., object], *arguments: object
    ) -> task_spec.TaskRef:
        self.tasks[key] = self._make_task(key, function, arguments)
        return task_spec.TaskRef(key)

    def broadcast(self, name: str, value: object, task_count: int) -> object:
        """Return the argument to pass for a value that `task_count` tasks take.

        A large value becomes a task, so each worker receives it once. With few tasks it stays
        inline, because Dask would otherwise run them all on the worker that holds it.
        """
        if task_count <= 2 or not get_client() or task_count <= 2 * get_resources().total_threads:
            return value
        buffers: list[Any] = []
        header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        nbytes = len(header) + sum(buffer.raw().nbytes for buffer in buffers)
        if nbytes <= MIN_BROADCAST_BYTES:
            return value
        return self.add_task(f"{name}_arguments", identity, value)

    def _make_task(
        self, key: Key | None, function: Callable[..., object], arguments: Sequence[object]
    ) -> task_spec.Task:
        return task_spec.Task(key, run_as_task, function, *map(self._make_node, arguments))

    def _make_node(self, argument: object) -> object:
        if isinstance(argument, Deferred):
            return self._make_task(None, argument.function, argument.arguments)
        if isinstance(argument, TaskRef):
            if argument.key not in self.tasks:
                self.tasks.update(cull(argument.graph, [argument.key])[0])
            return task_spec.TaskRef(argument.key)
        return argument

    def compute(
        self,
        outputs: Sequence[task_spec.TaskRef],
        tracked: Sequence[task_spec.TaskRef],
        stage: Stage,
        step_count: int,
    ) -> list[Any]:
        """Compute `outputs`. `stage` advances by `step_count` as the `tracked` tasks finish."""
        keys, initial_step = [output.key for output in outputs], stage.done

        def report_progress(finished_count: int) -> None:
            stage.advance_to(initial_step + step_count * finished_count // max(len(tracked), 1))

        if len(self.tasks) == 1:
            values = [self.tasks[key]() for key in keys]
        else:
            with select_blas_threads(0):
                if client := get_client():
                    polled = tracked if stage.monitor is not NULL_MONITOR else ()
                    values = self._compute_on_cluster(client, keys, polled, report_progress)
                else:
                    tracked_keys = {task.key for task in tracked}
                    values = self._compute_on_threads(keys, tracked_keys, report_progress)
        report_progress(len(tracked))
        return values

    def _compute_on_threads(
        self, keys: list[Key], tracked_keys: set[Key], report_progress: ProgressCallback
    ) -> list[object]:
        finished_keys = set()

        def record_task(key: Key, *_: object) -> None:
            finished_keys.update(tracked_keys & {key})
            report_progress(len(finished_keys))

        callbacks = [(None, None, None, record_task, None)]
        return list(_get_local_scheduler()(self.tasks, keys, callbacks=callbacks))

    def _compute_on_cluster(
        self,
        client: Client,
        keys: list[Key],
        tracked: Sequence[task_spec.TaskRef],
        report_progress: ProgressCallback,
    ) -> list[object]:
        futures = _submit_graph(client, self.tasks, keys)
        try:
            while pending := [future for future in futures if not future.done()]:
                with suppress(TimeoutError):
                    pending[-1].exception(timeout=POLL_INTERVAL_SECONDS)
                if failed := [future for future in futures if future.status == "error"]:
                    failed[0].result()
                if tracked and not pending[-1].done():
                    report_progress(client.run_on_scheduler(_count_finished, tracked[0].key))
            return client.gather(futures)
        finally:
            for future in futures:
                future.release()


def _count_finished(key: tuple[str, int], dask_scheduler: Any) -> int:
    """Count the finished tasks in the group of `key`. Futures would pin their values in memory."""
    group = dask_scheduler.task_groups.get(key[0])
    if group is None:
        return 0
    return group.states["memory"] + group.states["released"] + group.states["forgotten"]


def _submit_graph(client: Client, tasks: dict[Key, Any], keys: list[Key]) -> list[Future]:
    """Arrays are embedded in the graph, because scattered data is lost when its worker dies."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.get(tasks, keys, sync=False)


def _get_local_scheduler() -> Callable[..., Sequence[object]]:
    import dask.threaded

    if get_context().is_inside_task:
        return dask.local.get_sync
    return (dask.config.get("scheduler", None) and dask.base.get_scheduler()) or dask.threaded.get


def run_as_task[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` so that any pattern in it runs inline, without progress or checkpoints."""
    override_dask_allocator()
    with use_context(is_inside_task=True, stage=Stage(NULL_MONITOR, "", 0, None)):
        return function(*arguments)


def persist_blocks(blocks: Sequence[object], name: str) -> list[Any]:
    """Compute `blocks` once, and keep them in this process or on the cluster's workers.

    The workers hold task results, which Dask recomputes if a worker dies.
    """
    graph = TaskGraph()
    tasks = [graph.add_task(name, identity, block) for block in blocks]
    client = get_client()
    if client is None or len(blocks) == 1:
        # The name differs from those of the patterns, whose checkpoint keys must not depend on
        # whether a collection is persisted.
        with open_stage(f"{name} blocks", len(blocks)) as stage:
            return graph.compute(tasks, tasks, stage, len(blocks))
    futures = _submit_graph(client, graph.tasks, [task.key for task in tasks])
    return [TaskRef(future.key, {future.key: future}) for future in futures]


def share_blocks(blocks: Sequence[object], name: str) -> list[TaskRef]:
    """Make each block a task of its own, which a graph computes once for all of its consumers."""
    graph = TaskGraph()
    return [TaskRef(graph.add_task(name, identity, block).key, graph.tasks) for block in blocks]


def build_dask_array(
    blocks: Mapping[tuple[int, ...], object],
    chunks: Sequence[Sequence[int]],
    dtype: DTypeLike,
    name: str,
) -> da.Array:
    """Return a Dask array whose chunks are `blocks`, by their index in the chunk grid."""
    import dask.array as da

    graph = TaskGraph()
    array_name = f"{name}-{graph.token}"
    for index, block in blocks.items():
        graph.set_task((array_name, *index), identity, block)
    return da.Array(graph.tasks, array_name, tuple(map(tuple, chunks)), dtype=dtype)
