import pytest

from tests.integration.jobs.processes import ClusterProcesses, StoredViews


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A scheduler and one single-threaded worker."""
    with ClusterProcesses(tmp_path_factory.mktemp("service"), worker_count=1) as processes:
        yield processes


@pytest.fixture
def study(tmp_path):
    return StoredViews(tmp_path, n=200)


@pytest.fixture
def slow_study(tmp_path):
    return StoredViews(tmp_path / "slow")
