"""An S3 server (moto) on loopback, as a separate process."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import s3fs

from tests.integration.jobs.processes import wait_until

SECRET = "s3cr3t-of-this-test"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_s3_server():
    """Point this process and its children at a new server, and yield a client with `bucket`."""
    port = find_free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key-of-this-test",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with (
        pytest.MonkeyPatch.context() as patch,
        run_process(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        wait_until(lambda: is_listening(port))
        s3fs.S3FileSystem.clear_instance_cache()
        file_system = s3fs.S3FileSystem(use_listings_cache=False)
        file_system.mkdir("bucket")
        yield file_system
        s3fs.S3FileSystem.clear_instance_cache()
