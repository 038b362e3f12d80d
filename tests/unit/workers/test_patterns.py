import operator
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from daskdep_workers.batching import iter_task_batches
from daskdep_workers.context import Resources, choose_batch_size, use_context
from daskdep_workers.execution import (
    Deferred,
    TaskRef,
    build_dask_array,
    fuse_chunk_groups,
    get_chunk_refs,
)
from daskdep_workers.monitor import use_monitor
from daskdep_workers.patterns import (
    add_summaries,
    map_tasks,
    reduce_pairs,
    run_iterations,
    run_parallel_iterations,
    run_replicates,
    tree_reduce,
)
from tests.helpers import Interrupted, InterruptingMonitor


def parenthesize(first, second):
    return f"({first} {second})"


def take_random_step(state):
    position, rng = state
    return position + rng.standard_normal(), rng


@pytest.mark.parametrize(
    ("item_count", "expected"),
    [(1, "0"), (2, "(0 1)"), (7, "(((0 1) (2 3)) ((4 5) 6))")],
)
@pytest.mark.parametrize("batch_size", [0, 1, 2, 4])
def test_merge_tree_is_independent_of_batch_size(item_count, expected, batch_size, configure):
    configure({"task-batch-size": batch_size})
    assert tree_reduce(str, parenthesize, range(item_count), name="tree") == expected


@pytest.mark.parametrize("item_count", [1_029, 5_003])
def test_large_cluster_gets_bounded_batches_and_same_result(item_count):
    items = range(item_count)
    expected = tree_reduce(str, parenthesize, items, name="tree")
    with use_context(assumed_resources=Resources(32, 1, 2**30)):
        assert max(map(len, iter_task_batches(items, 0))) <= 8 * 32
        assert tree_reduce(str, parenthesize, items, name="tree") == expected
        assert map_tasks(str, items, name="each") == list(map(str, items))


def test_batch_size_follows_cost():
    with use_context(assumed_resources=Resources(2, 1, 2**30)):
        assert choose_batch_size(100, None) == 1
        assert choose_batch_size(100, 10) == 100
        assert choose_batch_size(100, 1e6) == 25
        assert choose_batch_size(100, 1e9) == 2
        assert choose_batch_size(100, 1e12) == 1


def test_map_resumes_with_another_batch_size(tmp_path, configure):
    configure({"task-batch-size": 2})
    run = partial(map_tasks, str, range(100), name="each", flops_per_item=1e6)
    with (
        pytest.raises(Interrupted),
        use_monitor(InterruptingMonitor(tmp_path, after=1)),
        use_context(assumed_resources=Resources(8, 1, 2**30)),
    ):
        run()
    with use_monitor(InterruptingMonitor(tmp_path)):
        assert run() == list(map(str, range(100)))


def test_pattern_inside_task_saves_no_checkpoints(tmp_path):
    def add_two(start):
        return run_iterations(lambda x: x + 1, start, name="inner", max_iter=2).state

    with use_monitor(InterruptingMonitor(tmp_path)):
        assert map_tasks(add_two, [0, 5], name="each") == [2, 7]
        assert tree_reduce(add_two, add_summaries, [Deferred(add_two, 0)], name="sum") == 4
    assert not list(tmp_path.glob("*inner*"))


def test_chunks_are_fused_unless_they_share_tasks():
    blocks = {(index,): Deferred(np.full, 2, index) for index in range(3)}
    source = build_dask_array(blocks, [[2] * 3], int, "ones")
    for array, is_shared in (source, False), (source - source.mean(), True):
        calls = fuse_chunk_groups([[chunk] for chunk in get_chunk_refs(array).values()])
        assert any(isinstance(argument, TaskRef) for argument in calls[0].arguments) == is_shared
        np.testing.assert_array_equal(np.ravel(map_tasks(list, calls, name="f")), array.compute())


def test_resumed_reduce_does_not_repeat_batches(tmp_path, configure):
    configure({"task-batch-size": 4})
    visited = []

    def summarize(item):
        visited.append(item)
        return str(item)

    with pytest.raises(Interrupted), use_monitor(InterruptingMonitor(tmp_path, after=3)):
        tree_reduce(summarize, parenthesize, range(30), name="tree")
    with use_monitor(InterruptingMonitor(tmp_path)):
        resumed = tree_reduce(summarize, parenthesize, range(30), name="tree")
    assert resumed == tree_reduce(str, parenthesize, range(30), name="tree")
    assert sorted(visited) == list(range(30))


def test_checkpoint_of_another_item_count_is_ignored(tmp_path, configure):
    configure({"task-batch-size": 4})
    with pytest.raises(Interrupted), use_monitor(InterruptingMonitor(tmp_path, after=1)):
        tree_reduce(int, add_summaries, [1] * 16, name="sum")
    with use_monitor(InterruptingMonitor(tmp_path)):
        assert tree_reduce(int, add_summaries, [2] * 8, name="sum") == 16


def test_reduce_pairs_visits_each_pair_once():
    pairs = reduce_pairs(lambda a, b: [(a, b)], operator.add, range(5), name="pairs")
    assert sorted(pairs) == [(a, b) for a in range(5) for b in range(a, 5)]
    assert reduce_pairs(operator.mul, add_summaries, [1, 2], [3, 4, 5], name="products") == 36


def test_iteration_stops_by_tolerance_condition_or_count():
    run = partial(run_iterations, lambda x: (x + 2 / x) / 2, 1.0, name="root")
    result = run(max_iter=50, objective=float, tol=1e-12)
    assert result.converged
    assert result.trace[-1] == pytest.approx(2**0.5)
    assert run(max_iter=50, until=lambda x: x < 1.42).n_iter == 2
    assert not run(max_iter=2, objective=float, tol=1e-12).converged


@pytest.mark.parametrize("after", [1, 4, 5])
def test_iteration_with_nested_reduce_resumes_exactly(tmp_path, after):
    def take_step(state):
        position, rng = take_random_step(state)
        return tree_reduce(lambda x: x * position, add_summaries, [0.5, 0.25], name="inner"), rng

    def run():
        state = 0.0, np.random.default_rng(1)
        return run_iterations(take_step, state, name="walk", max_iter=6).state[0]

    with pytest.raises(Interrupted), use_monitor(InterruptingMonitor(tmp_path, after)):
        run()
    with use_monitor(monitor := InterruptingMonitor(tmp_path)):
        position = run()
    assert position == run()
    assert monitor.saves < 12


def test_replicates_agree_on_threads_and_cluster(request):
    def run(flops):
        states = [(0.0, np.random.default_rng(seed)) for seed in range(3)]
        chains = run_parallel_iterations(take_random_step, states, name="walks", max_iter=20)
        draws = run_replicates(
            np.random.Generator.random, 10, name="draws", seed=3, flops_per_replicate=flops
        )
        return [chain.state[0] for chain in chains] + draws

    expected = run(None)
    request.getfixturevalue("client")
    assert run(5e8) == expected
    assert len(set(expected)) == 13


def test_task_error_reaches_caller(client):
    with pytest.raises(ZeroDivisionError):
        tree_reduce(partial(operator.truediv, 1), add_summaries, [2, 1, 0, 3], name="inverse")


def test_worker_receives_large_arguments_once(client):
    def get_address(values, rng):
        return os.getpid(), values.ctypes.data

    addresses = run_replicates(partial(get_address, np.ones(2**20)), 24, name="large", seed=0)
    assert len(set(addresses)) == len({pid for pid, _ in addresses})
    summarize = partial(lambda values, item: {get_address(values, None)}, np.ones(2**20))
    addresses = tree_reduce(summarize, operator.or_, range(24), name="large")
    assert len(addresses) == len({pid for pid, _ in addresses})


def test_blas_limit_nests_and_covers_scipy():
    script = (
        "import threadpoolctl\n"
        "from daskdep_workers.blas import select_blas_threads\n"
        "count = lambda: max(info['num_threads'] for info in threadpoolctl.threadpool_info())\n"
        "with select_blas_threads(10):\n"
        "    import scipy.linalg\n"
        "    limited = count()\n"
        "    with select_blas_threads(10_000):\n"
        "        lifted = count()\n"
        "    assert limited == count() == 1\n"
        "assert lifted == count()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
