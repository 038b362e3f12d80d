"""Maps a function over items in tasks, and merges the values as a binary tree."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import batched
from operator import call
from typing import Any

from daskdep_workers.batching import iter_task_batches
from daskdep_workers.context import choose_batch_size
from daskdep_workers.execution import Deferred, TaskGraph, identity, make_list
from daskdep_workers.monitor import Stage, open_stage


def tree_reduce[Summary](
    summarize: Callable[[Any], Summary],
    merge: Callable[[Summary, Summary], Summary],
    items: Sequence[Any],
    *,
    name: str,
) -> Summary:
    """Merge the summaries of all items, adjacent ones first and in order.

    The tree depends only on the number of items, so the result is the same on any cluster and
    after any interruption. `merge` must not modify its arguments.
    """
    with open_stage(name, len(items)) as stage:
        # Completed subtrees with their item counts, like the digits of a binary counter.
        subtrees: list[tuple[int, Summary]] = stage.load_checkpoint() or []
        stage.advance_to(sum(size for size, _ in subtrees))
        for batch in iter_task_batches(items, stage.done):
            size, summary = sum(map(len, batch)), _reduce_batch(summarize, merge, batch, stage)
            while subtrees and subtrees[-1][0] == size:
                size, summary = 2 * size, merge(subtrees.pop()[1], summary)
            subtrees.append((size, summary))
            stage.save_checkpoint(subtrees, is_final=stage.done == len(items))
    summaries = [summary for _, summary in reversed(subtrees)]
    return reduce(lambda later, earlier: merge(earlier, later), summaries)


def _reduce_batch[Summary](
    summarize: Callable[[Any], Summary],
    merge: Callable[[Summary, Summary], Summary],
    batch: list[list[object]],
    stage: Stage,
) -> Summary:
    graph = TaskGraph()
    shared = graph.broadcast(stage.name, summarize, len(batch))
    calls = (
        _build_tree(partial(Deferred, merge), [Deferred(call, shared, item) for item in task_items])
        for task_items in batch
    )
    leaves = [graph.add_task(stage.name, identity, each) for each in calls]
    root = _build_tree(partial(graph.add_task, f"{stage.name}_merge", merge), leaves)
    return graph.compute([root], leaves, stage, sum(map(len, batch)))[0]


def _build_tree[Node](join: Callable[[Node, Node], Node], level: list[Node]) -> Node:
    while len(level) > 1:
        unpaired = level[-1:] if len(level) % 2 else []
        level = [*map(join, level[::2], level[1::2]), *unpaired]
    return level[0]


def map_tasks[Value](
    function: Callable[[Any], Value],
    items: Sequence[Any],
    *,
    name: str,
    flops_per_item: float | None = None,
    checkpoint: bool = True,
) -> list[Value]:
    """Return the value of `function` for each item, in order.

    Given `flops_per_item`, the execution context batches cheap items into tasks, or runs them all
    inline. Pass `checkpoint=False` if the values are large, or if `function` has a side effect
    that a resumed job needs again.
    """
    with open_stage(name, len(items)) as stage:
        values: list[Value] = stage.load_checkpoint() or []
        stage.advance_to(len(values))
        remaining = (items[index] for index in range(len(values), len(items)))
        size = choose_batch_size(len(items) - len(values), flops_per_item)
        groups = [Deferred(make_list, *group) for group in batched(remaining, size, strict=False)]
        for batch in iter_task_batches(groups, 0):
            graph = TaskGraph()
            shared_function = graph.broadcast(name, function, len(batch))
            tasks = [
                graph.add_task(name, _concatenate, *_defer_groups(shared_function, task_groups))
                for task_groups in batch
            ]
            item_count = sum(len(group.arguments) for task in batch for group in task)
            values += _concatenate(*graph.compute(tasks, tasks, stage, item_count))
            if checkpoint:
                stage.save_checkpoint(values, is_final=len(values) == len(items))
    return values


def _defer_groups(function: object, groups: list[Deferred]) -> list[Deferred]:
    return [Deferred(_apply_to_each, function, group) for group in groups]


def _apply_to_each[Item, Value](
    function: Callable[[Item], Value], items: list[Item]
) -> list[Value]:
    return list(map(function, items))


def _concatenate[Value](*lists: list[Value]) -> list[Value]:
    return [value for values in lists for value in values]


def add_summaries(first: Any, second: Any) -> Any:
    """Add numbers and arrays, also inside tuples, named tuples, lists and dicts."""
    if isinstance(first, dict):
        return {key: add_summaries(value, second[key]) for key, value in first.items()}
    if isinstance(first, tuple | list):
        return getattr(first, "_make", type(first))(map(add_summaries, first, second))
    return first + second
