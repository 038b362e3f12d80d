import uuid

import pytest

from daskdep_storage.paths import StoragePath
from tests.s3_server import run_s3_server


@pytest.fixture(scope="module")
def s3():
    with run_s3_server() as file_system:
        yield file_system


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """An empty directory on each kind of store."""
    if request.param == "local":
        return StoragePath(str(tmp_path))
    request.getfixturevalue("s3")
    return StoragePath(f"s3://bucket/{uuid.uuid4().hex[:8]}")
