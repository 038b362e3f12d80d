import errno
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import daskdep
from daskdep.cli import main
from daskdep_storage.records import JobRecords
from tests.helpers import assert_same_values, run_cli, write_zarr
from tests.integration.jobs.processes import StoredViews


@pytest.fixture
def study(tmp_path):
    return StoredViews(tmp_path, n=200)


def run_cca(study, *flags, out=None, code=0):
    return run_cli("run", "cca", *study.inputs, "--out", out or study.out, *flags, code=code)


def test_importing_the_cli_does_not_import_numerical_libraries():
    check = "import sys, daskdep.cli; assert not {'numpy', 'dask', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("command", main.commands)
def test_every_command_prints_help(command):
    assert "Usage:" in run_cli(command, "--help")


def test_help_lists_methods_and_flags():
    assert "--n-components" in run_cli("run", "cca", "--help")
    assert "canonical correlation" in run_cli("methods").lower()
    assert r"| `n_components` | `int \| None` | `None` |" in run_cli("methods", "gcca")


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        (["--ridge", "0.1,0.2", "--no-scores"], {"ridge": [0.1, 0.2], "scores": False}),
        (["--ridge", "y=1,x=auto", "--scale", "false"], {"ridge": [0, 1], "scale": False}),
        (["--time-series", "--lag", "-2", "--sample-dim", "0"], {"time_series": True, "lag": -2}),
    ],
)
def test_flags_match_python_parameters(study, flags, parameters):
    run_cca(study, *flags)
    study.check(**parameters)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--ridge", "-1"], "ridge=-1"), (["--rigde", "1"], "--ridge"), (["z.zarr"], "takes x and y")],
)
def test_usage_error_exits_with_2_and_creates_no_output(study, flags, message):
    assert message in run_cca(study, *flags, code=2)
    assert not Path(study.out).exists()


def test_run_can_be_repeated_after_a_missing_value_error(study):
    zarr.open_array(study.inputs[0])[3, 1] = study.views[0][3, 1] = np.nan
    assert "sample 3, feature 1" in run_cca(study, code=2)
    summary = run_cca(study, "--missing", "drop")
    (note,) = xr.open_datatree(study.out).attrs["notes"]
    assert "cca of 199 samples" in summary
    assert note in summary
    study.check(missing="drop")


def test_overwrite_never_modifies_a_path_that_is_not_a_result(study, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory/notes.txt").write_text("user data")
    (tmp_path / "link").symlink_to(study.inputs[0])
    write_zarr(tmp_path / "store.zarr", np.eye(2))
    paths_before = sorted(tmp_path.rglob("*"))
    outputs = ["directory", "directory/notes.txt", "directory/notes.txt/a", "store.zarr"]
    for out in [*outputs, "x.zarr", "link/in", "."]:
        run_cca(study, "--overwrite", out=tmp_path / out, code=2)
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_failed_overwrite_keeps_the_result_and_unrelated_files(study, monkeypatch):
    run_cca(study)
    Path(study.out, "notes.txt").write_text("user data")
    assert "--overwrite" in run_cca(study, "--ridge", 1, code=2)
    write_record = JobRecords.write_record

    def fail_to_commit(records, record, name, **options):
        if name.endswith("commit.json"):
            raise OSError(errno.ENOSPC, "no space left")
        return write_record(records, record, name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(JobRecords, "write_record", fail_to_commit)
        assert "no space left" in run_cca(study, "--ridge", 1, "--overwrite", code=1)
    study.check()
    run_cca(study, "--no-scores", "--overwrite")
    study.check(scores=False)
    assert not Path(study.out, "x/scores").exists()
    assert Path(study.out, "notes.txt").read_text() == "user data"


def test_checksum_detects_a_corrupt_result_chunk(study):
    run_cca(study)
    chunk = Path(study.out, "x/scores/c/0/0")
    content = bytearray(chunk.read_bytes())
    content[len(content) // 2] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(RuntimeError):
        xr.open_datatree(study.out)["x/scores"].load()


@pytest.mark.parametrize("templates", [["--y", "{y}"], ["y={y}"], ["{x}", "{y}"]])
def test_transform_accepts_views_by_flag_name_or_position(study, tmp_path, templates):
    run_cca(study)
    x, y = study.inputs
    arguments = [template.format(x=x, y=y) for template in templates]
    run_cli("transform", study.out, *arguments, "--out", tmp_path / "transformed")
    transformed = xr.open_datatree(tmp_path / "transformed", engine="zarr")
    xr.testing.assert_allclose(transformed["y/scores"], xr.open_datatree(study.out)["y/scores"])


def test_predict_matches_python(study, tmp_path):
    run_cca(study)
    out = tmp_path / "predicted.zarr"
    run_cli("predict", study.out, study.inputs[0], "--out", out)
    assert_same_values(xr.open_datatree(out), daskdep.predict(study.out, x=study.views[0]))


def test_show_selects_entries_and_escapes_control_characters(study, tmp_path):
    names = ["a", "b", "[red]c", "d\x1b[2J", "e"]
    pd.DataFrame(study.views[0], columns=names).to_csv(tmp_path / "x.csv", index=False)
    flags = ["--ridge", 1, "--time-series", "true", "--n-permutations", 0]
    run_cli("run", "cca", tmp_path / "x.csv", study.inputs[1], "--out", study.out, *flags)
    text = run_cli("show", study.out, "x/loadings")
    assert "[red]c" in text
    assert r"d\x1b[2J" in text

    loadings = xr.open_datatree(study.out)["x/loadings"]
    selection = ["--sel", "component=1", "--top", 2]
    top = json.loads(run_cli("show", study.out, "x/loadings", *selection, "--json"))
    assert top["coords"]["feature"] == list(abs(loadings[:, 1]).to_series().nlargest(2).index)
    summary = json.loads(run_cli("show", study.out, "--json"))
    assert summary["variables"]["p_value"]["values"][0] is None
    assert "x/weights, y/weights" in run_cli("show", study.out, "weights", code=2)
    assert "no result" in run_cli("show", tmp_path, code=2)


def test_report_defaults_to_the_name_of_the_result(study):
    run_cca(study)
    expected_file = Path(study.out).with_suffix(".html")
    assert run_cli("report", study.out).strip() == str(expected_file)
    assert "data:image/png" in expected_file.read_text()


def test_newer_format_version_and_missing_job_are_input_errors(study):
    run_cca(study)
    metadata = Path(study.out, "zarr.json")
    metadata.write_text(metadata.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "Upgrade daskdep" in run_cli("show", study.out, code=2)
    assert "no job" in run_cli("status", study.inputs[0], code=2)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_appears_only_on_a_terminal(
    study, capsys, monkeypatch, configure, is_terminal
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    configure({"progress-delay-seconds": 0})
    daskdep.cca(*study.views)
    assert ("%" in capsys.readouterr().err) == is_terminal
