"""Job directorys that are corrupt, and specs that someone has edited, give clear errors."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import daskdep
from daskdep.cli import main
from daskdep_storage.paths import StoragePath
from daskdep_storage.records import JobRecords
from tests.helpers import run_cli
from tests.integration.jobs.processes import StoredViews

CORRUPTIONS = {
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:30]),
    "binary": lambda file: file.write_bytes(bytes(range(128, 256))),
    "other_json": lambda file: file.write_text("[1, 2]"),
    "nested": lambda file: file.write_text("[" * 100_000),
    "directory": lambda file: (file.unlink(), file.mkdir()),
    "removed": Path.unlink,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = StoredViews(tmp_path_factory.mktemp("finished"), n=80)
    run_cli("run", "cca", *study.inputs, "--out", study.out)
    return study


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.out, tmp_path / "out.zarr")


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("record", ["attempts/2.json", "heartbeats/2.json", "outcomes/2.json"])
@pytest.mark.parametrize("corrupt_file", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_record_is_named_and_result_is_kept(finished, out, record, corrupt_file):
    corrupt_file(out / ".job" / record)
    for command in (["status"], ["status", "--log"], ["jobs"], ["cancel"], ["show"]):
        if (
            command != ["cancel"] or corrupt_file is not Path.unlink
        ):  # That job looks alive for a while.
            invocation = invoke_cli(*command, out)
            assert invocation.exit_code == 0 or (
                record in invocation.stderr and "remove" in invocation.stderr
            ), command
    finished.check(out)


def test_job_reruns_after_records_are_removed(finished, out):
    (out / ".job/attempts/2.json").write_text("")
    again = ["run", "cca", *finished.inputs, "--out", out, "--overwrite", "--ridge", "1"]
    assert f"remove {out}/.job" in run_cli(*again, code=2)
    shutil.rmtree(out / ".job")
    run_cli(*again)
    finished.check(out, ridge=1)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_result_metadata_is_reported(finished, out, corrupt_file):
    corrupt_file(out / "zarr.json")
    for command in ("show", "report"):
        assert str(out) in run_cli(command, out, code=2)
    assert str(out) in run_cli("transform", out, finished.inputs[0], "--out", f"{out}.new", code=2)


@pytest.mark.parametrize("name", ["x/weights", "x/mean"])
@pytest.mark.parametrize(
    "corrupt_file", [CORRUPTIONS["truncated"], CORRUPTIONS["removed"]], ids=["truncated", "removed"]
)
def test_corrupt_result_chunk_raises(finished, out, name, corrupt_file):
    corrupt_file(next(file for file in (out / name / "c").rglob("*") if file.is_file()))
    assert name in run_cli("transform", out, finished.inputs[0], "--out", f"{out}.new", code=2)
    assert name in run_cli("export", out, name, "--out", f"{out}.csv", code=2)
    with pytest.raises(daskdep.InputError, match=name):
        daskdep.transform(out, x=finished.views[0])


def edit_as_failed(out, **changes):
    file = out / ".job/attempts/2.json"
    attempt = json.loads(file.read_text())
    spec = attempt["spec"] | changes.pop("spec", {})
    file.write_text(json.dumps(attempt | changes | {"spec": spec}))
    (out / ".job/outcomes/2.json").write_text('{"state": "failed"}')


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"method": "os.system"}, "no method 'os.system'"),
        ({"method": "ingest"}, "no method 'ingest'"),
        ({"method": "transform"}, "result"),
        ({"method": ["cca"]}, "method"),
        ({"version": 2}, "version"),
        ({"inputs": {}}, "needs the input x"),
        ({"inputs": {"x": "a", "y": "b", "self": "c"}}, "self"),
        ({"parameters": {"n_permutations": 10**15}}, "the limit is"),
        ({"parameters": {"ridge": "__import__('os')"}}, "ridge"),
        ({"parameters": {"x": [[1, 2], [3, 4], [5, 7]]}}, "input x"),
        ({"parameters": []}, "parameters"),
    ],
)
def test_edited_spec_is_rejected(finished, out, spec, cause):
    edit_as_failed(out, spec=spec)
    assert cause in run_cli("resume", out, code=2)
    assert "another spec" in run_cli("run", "cca", *finished.inputs, "--out", out, code=2)
    finished.check(out)


def test_self_dependency_is_rejected(out):
    edit_as_failed(out, after=[str(out)])
    assert "itself" in run_cli("resume", out, code=2)


def test_spec_without_a_later_parameter_is_the_same_job(finished, out):
    for record in Path(out, ".job").rglob("*.json"):
        fields = json.loads(record.read_text())
        if isinstance(fields, dict) and "spec" in fields:
            del fields["spec"]["parameters"]["outliers"]
            record.write_text(json.dumps(fields))
    records = JobRecords(StoragePath(str(out)))
    stored = records.read_latest_attempt()
    assert "outliers" not in stored.spec["parameters"]
    run_cli("run", "cca", *finished.inputs, "--out", out)
    assert records.read_latest_attempt() == stored
    arguments = ("--out", out, "--outliers", "keep")
    assert "another spec (outliers)" in run_cli("run", "cca", *finished.inputs, *arguments, code=2)
