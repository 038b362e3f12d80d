"""Each method as a job that is cancelled, resumed on another cluster, and killed there."""

import pytest

import daskdep
from daskdep.registry import load_all_methods
from tests.helpers import assert_same_values, write_zarr
from tests.integration.jobs.processes import ClusterProcesses, wait_until
from tests.problems import PROBLEMS, make_values

METHODS = load_all_methods()


@pytest.fixture(scope="module")
def small_cluster(tmp_path_factory):
    """One worker, which caches no blocks."""
    environment = {"DASK_DASKDEP__CACHE_FRACTION": "0"}
    with ClusterProcesses(tmp_path_factory.mktemp("small"), 1, environment) as processes:
        yield processes


@pytest.fixture(scope="module")
def large_cluster(tmp_path_factory):
    with ClusterProcesses(tmp_path_factory.mktemp("large"), 2, memory_limit="4GB") as processes:
        yield processes


def pause_at_checkpoint(directory, number):
    """See `preload.py`. With number 0 the driver only counts its checkpoints."""
    (directory / "paused").unlink(missing_ok=True)
    (directory / "pause").write_text(str(number))


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_interrupted_job_gives_uninterrupted_result(name, small_cluster, large_cluster, tmp_path):
    arrays = {view: make_values(view, 400) for view in PROBLEMS[name].views}
    inputs = [write_zarr(tmp_path / f"{k}.zarr", v, (40, *v.shape[1:])) for k, v in arrays.items()]
    has_iterative_solver = name in ("cca", "gcca", "fuse")
    options = {"scheduler": small_cluster.address}
    options |= {"solver": "randomised"} if has_iterative_solver else {}
    pause_at_checkpoint(tmp_path, 0)
    expected = daskdep.submit(name, *inputs, out=tmp_path / "expected.zarr", **options).result(300)
    checkpoint_number = max(int((tmp_path / "save_count").read_text()) // 3, 1)

    pause_at_checkpoint(tmp_path, checkpoint_number)
    job = daskdep.submit(name, *inputs, out=tmp_path / "out.zarr", **options)
    wait_until((tmp_path / "paused").exists, 300)
    job.cancel()
    assert job.wait(30).state == "cancelled"
    wait_until(lambda: small_cluster.count_tasks() == 0)

    pause_at_checkpoint(tmp_path, checkpoint_number)
    job.resume(large_cluster.address)
    wait_until((tmp_path / "paused").exists, 300)
    wait_until(lambda: "Found the checkpoint" in job.log())
    pause_at_checkpoint(tmp_path, 0)
    large_cluster.find_worker(has_driver=True).kill()
    large_cluster.add_worker()
    assert_same_values(job.result(300), expected, 1e-12)
    attempt_logs = job.log().split("starts on")[1:]
    assert ["Found the checkpoint" in log for log in attempt_logs] == [False, True, True]
    large_cluster.client.wait_for_workers(2)
