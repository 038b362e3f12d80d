"""A call that exceeds the memory limit is rejected before any value is read."""

import subprocess
import sys

import pytest
import zarr

import daskdep
from daskdep.registry import load_method
from daskdep.views.sources import ArraySource
from daskdep_workers.context import Resources, use_context
from tests.problems import PROBLEMS

ONE_GIGABYTE_WORKERS = Resources(2, 1, 10**9)


def create_empty_array(directory, name, shape, chunks):
    """Write only the metadata of an array, and return its location."""
    ndim, location = 1 if name == "kind" else 2, directory / f"{name}.zarr"
    zarr.create_array(location, shape=shape[:ndim], chunks=chunks[:ndim], dtype="f4")
    return location


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((10**7, 100), (10**7, 100)), ((20_000, 2 * 10**7), (10, 10**5))],
    ids=["single_large_chunk", "many_features"],
)
def test_oversized_input_is_rejected_before_reading(name, shape, chunks, tmp_path, monkeypatch):
    monkeypatch.setattr(ArraySource, "read_region", lambda *_: pytest.fail("A value was read."))
    inputs = [create_empty_array(tmp_path, view, shape, chunks) for view in PROBLEMS[name].views]
    with (
        pytest.raises(daskdep.InputError, match=r"needs about|up to|most|limit|Use fewer"),
        use_context(assumed_resources=ONE_GIGABYTE_WORKERS),
    ):
        load_method(name)(*inputs)


def test_ulimit_lowers_the_memory_limit(tmp_path):
    inputs = [create_empty_array(tmp_path, view, (10**7, 100), (10**7, 100)) for view in "xy"]
    command = [sys.executable, "-m", "daskdep", "run", "cca", *inputs, "--no-cluster"]
    limited = ["bash", "-c", 'ulimit -v 4194304; exec "$@"', "-", *command, "--out", "out.zarr"]
    process = subprocess.run(limited, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 2
    assert "has 4.00 GiB. Store the inputs in smaller chunks" in process.stderr
    assert not (tmp_path / "out.zarr").exists()
