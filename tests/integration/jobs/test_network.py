"""Object stores, TLS and what listens where. Every server here is the test's own, on loopback."""

import json
import re
import subprocess

import psutil
import pytest
import trustme
import zarr

import daskdep
from daskdep.jobs.redaction import redact_secrets
from tests.helpers import run_cli
from tests.integration.jobs.processes import (
    DASKDEP,
    ClusterProcesses,
    StoredViews,
    wait_for_stage,
)
from tests.s3_server import SECRET, run_process, run_s3_server


@pytest.fixture
def bucket():
    with run_s3_server() as file_system:
        yield file_system


def test_job_lifecycle_on_s3(bucket, tmp_path):
    study = StoredViews("s3://bucket/slow", n=800)
    bucket.pipe("bucket/theirs/notes.txt", b"mine")
    with ClusterProcesses(tmp_path) as processes:
        with pytest.raises(daskdep.InputError, match="no daskdep result"):
            study.submit(processes.address, out="s3://bucket/theirs", overwrite=True)
        job = study.submit(processes.address)
        wait_for_stage(job, progress=0)
        assert "cancelled" in run_cli("cancel", job.out)
        job.resume(processes.address).result(90)
        study.check()
        assert study.submit(processes.address).status().state == "done"
        study.submit(processes.address, scores=False, ridge=1, overwrite=True).result(90)
        study.check(scores=False, ridge=1)
        zarr.open_array(study.inputs[0])[0] = 0
        with pytest.raises(daskdep.InputError, match="inputs have changed"):
            study.submit(processes.address, scores=False, ridge=1)
    assert [listed["state"] for listed in json.loads(run_cli("jobs", "s3://bucket", "--json"))] == [
        "done"
    ]
    files = bucket.cat(bucket.find("bucket/slow/out.zarr"))
    assert not any("scores" in name or "/work/" in name or "/drafts/" in name for name in files)
    assert not any(SECRET.encode() in content for content in files.values())


def test_secrets_are_absent_from_specs_and_messages(monkeypatch, study):
    for location in (f"s3://key:{SECRET}@bucket/x", f"s3://bucket/x?token={SECRET}"):
        assert SECRET not in run_cli(
            "run", "cca", location, study.inputs[1], "--out", study.out, code=2
        )
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    assert redact_secrets(f"bad token {SECRET}") == "bad token <AWS_SESSION_TOKEN>"


def test_cluster_binds_loopback_and_runs_job_over_tls(study, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    files = {
        "ca-file": authority.cert_pem,
        "cert": certificate.cert_chain_pems[0],
        "key": certificate.private_key_pem,
    }
    tls = []
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
        tls += [f"--tls-{name}", tmp_path / name]
    command = [*DASKDEP, "cluster", "--port", 0, "--workers", 1, *tls]
    with run_process(*command, stdout=subprocess.PIPE, text=True) as process:
        address = re.search(r"tls://\S+", process.stdout.readline())[0]
        job = ["submit", "cca", *study.inputs, "--out", study.out, "--scheduler", address]
        assert "Cannot reach" in run_cli(*job, code=2)
        run_cli(*job, *tls)
        run_cli("wait", study.out, "--timeout", 60)
        process_tree = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        hosts = {
            c.laddr.ip for p in process_tree for c in p.net_connections() if c.status == "LISTEN"
        }
    assert hosts == {"127.0.0.1"}
    study.check()


def test_non_loopback_host_requires_tls():
    assert "needs TLS" in run_cli("cluster", "--host", "0.0.0.0", code=2)


def test_demo_runs(tmp_path):
    demo = subprocess.run([*DASKDEP, "demo", tmp_path], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "http://127.0.0.1" in demo.stderr
    assert daskdep.Job(tmp_path / "cca.zarr").result()["heldout_correlation"][0] > 0.7
