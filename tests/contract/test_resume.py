"""A run that is interrupted, and resumed on another cluster, equals the uninterrupted run."""

import itertools
import re
from contextlib import contextmanager, suppress

import dask
import dask.array as da
import numpy as np
import pytest

from daskdep.registry import load_all_methods
from daskdep_storage.checkpoints import Checkpoints
from daskdep_storage.paths import StoragePath
from daskdep_workers.context import Resources, use_context
from daskdep_workers.monitor import Monitor, Stage, use_monitor
from tests.helpers import Interrupted, assert_same_values
from tests.problems import PROBLEMS, make_values

METHODS = load_all_methods()
CLUSTERS = [
    (Resources(1, 1, 4 * 2**30), {"daskdep.cache-fraction": 0, "daskdep.task-batch-size": 1}),
    (Resources(16, 2, 64 * 2**30), {"daskdep.task-batch-size": 2}),
    (Resources(3, 1, 8 * 2**30), {"daskdep.in-memory-cache-bytes": 0}),
]
"""The first caches no blocks, the second caches them in memory, and the third on disk."""


class InterruptOnNewKind(Monitor):
    """Interrupts at the first checkpoint of a kind that no earlier attempt has saved."""

    checkpoint_interval_seconds = 0

    def __init__(self, directory, saved_kinds):
        self.checkpoints, self.saved_kinds = Checkpoints(StoragePath(str(directory))), saved_kinds
        self.load_checkpoint = self.checkpoints.load

    def save_checkpoint(self, key, checkpoint):
        self.checkpoints.save(key, checkpoint)
        if (kind := re.sub(r"-\d+\.", ".", key)) not in self.saved_kinds:
            self.saved_kinds.add(kind)
            raise Interrupted


@contextmanager
def record_restored_stages():
    names, load_checkpoint = [], Stage.load_checkpoint

    def load_and_record(stage):
        if (state := load_checkpoint(stage)) is not None:
            names.append(stage.name)
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "load_checkpoint", load_and_record)
        yield names


def check_resumed_result(run, directory, first_cluster=0):
    """Each attempt runs on the next cluster, and must restore the stage that was interrupted."""
    expected, saved_kinds, interrupted_kinds = run(), set(), set()
    for resources, settings in itertools.islice(itertools.cycle(CLUSTERS), first_cluster, None):
        known_kinds, result = set(saved_kinds), None
        with (
            dask.config.set(settings),
            use_context(assumed_resources=resources),
            use_monitor(InterruptOnNewKind(directory, saved_kinds)),
            record_restored_stages() as restored_names,
            suppress(Interrupted),
        ):
            result = run()
        assert {kind.split(".")[-2] for kind in interrupted_kinds} <= set(restored_names)
        interrupted_kinds = saved_kinds - known_kinds
        if result is not None:
            break
    assert saved_kinds
    assert_same_values(result, expected, 1e-12)
    assert result.attrs == expected.attrs


@pytest.mark.parametrize("name", METHODS)
def test_example_resumes_at_each_kind_of_checkpoint(name, tmp_path, small_blocks):
    method = METHODS[name]
    views, parameters, _ = method.example(np.random.default_rng(0))
    check_resumed_result(lambda: method(**method.group_by_input(views), **parameters), tmp_path)


def test_subdivided_blocks_do_not_depend_on_memory(tmp_path):
    views = [make_values(name, 140_000)[:, :2] for name in "xy"]
    parameters = {"n_clusters": 3, "n_restarts": 1, "max_iter": 3}
    for first_cluster in range(2):
        check_resumed_result(
            lambda: METHODS["dependency_clustering"](*views, **parameters),
            tmp_path / str(first_cluster),
            first_cluster,
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_large_input_resumes_at_each_kind_of_checkpoint(name, tmp_path):
    problem = PROBLEMS[name]
    arrays = (make_values(view, min(problem.rows, 150_000)) for view in problem.views)
    views = [da.from_array(array, (75_000, *array.shape[1:])) for array in arrays]
    check_resumed_result(lambda: METHODS[name](*views).compute(), tmp_path)
