import os
from contextlib import ExitStack
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets and reference values, next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("the public data sets are not in ../shared/data")
    return directory


@pytest.fixture
def configure():
    """A function that sets `daskdep` settings, by name, until the end of the test."""
    with ExitStack() as stack:
        yield lambda settings: stack.enter_context(
            dask.config.set({f"daskdep.{name}": value for name, value in settings.items()})
        )


@pytest.fixture
def small_blocks(configure):
    """Blocks of about 40 rows, so that small inputs take the paths of large ones."""
    configure({"max-block-rows": 40})


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes on loopback."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as running:
        yield running


@pytest.fixture
def client(cluster):
    with cluster.get_client() as connected:
        yield connected
