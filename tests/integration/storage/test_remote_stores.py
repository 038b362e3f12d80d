"""Object stores and HTTP servers. Every server is the test's own, on loopback."""

import os
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import zarr

import daskdep
from daskdep_storage import backends, retries
from daskdep_storage.paths import StoragePath, resolve_location
from daskdep_storage.readers.locations import open_location
from daskdep_storage.readers.tables import TableOptions
from tests.helpers import assert_same_values
from tests.integration.storage.stores import run_job, write_shuffled_views
from tests.s3_server import SECRET


class FailingHandler(SimpleHTTPRequestHandler):
    """Answers a path in `server.failures` with its next status code, and has no listings."""

    def send_head(self):
        if status := next(self.server.failures.get(self.path, iter(())), None):
            return self.send_error(status)
        return super().send_head()

    def list_directory(self, path):
        self.send_error(404)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_server(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    handler = partial(FailingHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.failures, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("file", ["zarr.json", "sample/zarr.json", "sample/c/0", "values/c/0/0"])
def test_http_error_is_never_an_absent_file(http_server, tmp_path, file):
    _, views = write_shuffled_views(StoragePath(str(tmp_path)))
    inputs = [f"{http_server.url}/{name}.zarr/values" for name in "xy"]
    http_server.failures[f"/y.zarr/{file}"] = iter([503] * 3)
    assert_same_values(daskdep.cca(*inputs), daskdep.cca(*views))
    for status in 503, 403:
        http_server.failures[f"/y.zarr/{file}"] = iter([status] * 1000)
        with pytest.raises((daskdep.InputError, OSError), match=str(status)):
            daskdep.cca(*inputs)


def test_changed_http_input_is_detected(http_server, tmp_path):
    root = StoragePath(str(tmp_path))
    _, views = write_shuffled_views(root)
    views[1].to_pandas().add_prefix("y").to_csv(tmp_path / "y.csv")
    inputs = f"{http_server.url}/x.zarr/values", f"{http_server.url}/y.csv"
    for name in "x.zarr/values/c/0/0", "y.csv":
        job = run_job(root / "out.zarr", "cca", *inputs, overwrite=True)
        np.testing.assert_allclose(job.result()["correlation"], daskdep.cca(*views)["correlation"])
        os.utime(tmp_path / name, (0, 10**9))
        with pytest.raises(daskdep.InputError, match="inputs have changed"):
            run_job(root / "out.zarr", "cca", *inputs)


def test_credentials_may_cover_only_the_store(s3, monkeypatch):
    inputs, views = write_shuffled_views(StoragePath("s3://bucket/team"))

    def deny_outside_stores(function, url, *arguments):
        if ".zarr" not in url:
            raise PermissionError("Access Denied")
        return function(url, *arguments)

    for name in "get_info", "read_file", "list_children", "find_files":
        function = getattr(backends.REMOTE, name)
        monkeypatch.setattr(backends.REMOTE, name, partial(deny_outside_stores, function))
    job = run_job(StoragePath("s3://bucket/team/out.zarr"), "hsic", *inputs)
    assert_same_values(job.result(), daskdep.hsic(*views))


def test_directory_marker_is_an_empty_output(s3):
    inputs, _ = write_shuffled_views(StoragePath("s3://bucket/marker"))
    s3.call_s3("put_object", Bucket="bucket", Key="marker/out.zarr/", Body=b"")
    job = run_job(StoragePath("s3://bucket/marker/out.zarr"), "hsic", *inputs)
    assert job.result()["p_value"] < 0.01


def test_overwrite_on_memory_file_system(tmp_path):
    inputs, views = write_shuffled_views(StoragePath(str(tmp_path)))
    out = StoragePath(f"memory://{tmp_path.name}/out.zarr")
    run_job(out, "hsic", *inputs)
    assert_same_values(run_job(out, "cca", *inputs, overwrite=True).result(), daskdep.cca(*views))


@pytest.mark.parametrize(
    "template", ["https://{}@host/x", "s3://key:{}@bucket/x", "s3://bucket/x?token={}"]
)
def test_url_with_secret_is_rejected_without_quoting_it(template):
    with pytest.raises(daskdep.InputError, match="plain URL") as raised:
        resolve_location(template.format(SECRET))
    assert SECRET not in str(raised.value)
    assert resolve_location("abfs://container@account/x") == "abfs://container@account/x"


def test_configured_secret_is_not_pickled(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "key", "secret": "configured-secret"})
    inputs, _ = write_shuffled_views(StoragePath("s3://bucket/pickled"))
    opened = open_location(inputs[0], TableOptions(), accept_absent=False)
    assert b"configured-secret" not in pickle.dumps(opened)


@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
@pytest.mark.parametrize("endian", ["little", "big"])
def test_codec_decides_byte_order(tmp_path, dtype, endian):
    x, y = np.random.default_rng(0).standard_normal((2, 50, 3))
    serializer = zarr.codecs.BytesCodec(endian=endian)
    array = zarr.create_array(tmp_path, data=x.astype(dtype), serializer=serializer)
    for view in array, tmp_path:
        assert_same_values(daskdep.cca(view, y), daskdep.cca(x, y))


def test_rectilinear_chunks(tmp_path, small_blocks):
    x, y = np.random.default_rng(0).standard_normal((2, 120, 3))
    array = zarr.create_array(tmp_path, shape=x.shape, chunks=[[10, 70, 40], [1, 2]], dtype="f8")
    array[:] = x
    assert_same_values(daskdep.cca(tmp_path, y), daskdep.cca(x, y))
    (tmp_path / "c/1/1").unlink()
    with pytest.raises(daskdep.InputError, match="c/1/1 is absent"):
        daskdep.cca(tmp_path, y)
