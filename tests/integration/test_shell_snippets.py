"""The manual's shell snippets run in bash, in a directory with the input files that they name."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.helpers import run_cli
from tests.integration.test_docs import PAGES, ROOT, extract_code_blocks

DOCUMENTED_ADDRESS = "tcp://127.0.0.1:8786"
SKIPPED_COMMANDS = ("make ", "pip ", "docker ", "kubectl ", "python deploy/slurm.py ")
"""These install software or need external services, so only the files they name are checked."""
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PAGES_WITH_SHELL_SNIPPETS = [page for page in PAGES if extract_code_blocks(page, ["sh"])]


def create_input_files(page):
    rng = np.random.default_rng(0)
    views = dict(zip(("genes", "lipids"), make_correlated_views(rng, 120, (12, 6)), strict=True))
    for name, values in views.items():
        table = pd.DataFrame(values).add_prefix(name).add_prefix("mouse", axis=0)
        table.to_csv(f"{name}.csv")
        if page.stem != "inputs":  # That page creates the store itself.
            daskdep.ingest(f"{name}.csv", f"study.zarr/{name}")
    daskdep.ingest("genes.csv", "new.zarr/genes")
    genes = pd.read_csv("genes.csv", index_col=0)
    genes.assign(batch=np.where(genes["genes0"] > 0, "early", "late")).to_csv("counts.csv.gz")
    Path("microphones").mkdir()
    for index, signal in enumerate(rng.random((2, 2)) @ rng.laplace(size=(2, 4000))):
        wavfile.write(f"microphones/{index}.wav", 8000, (1000 * signal).astype(np.int16))
    shutil.copytree(ROOT / "deploy", "deploy")
    Path("jobs.toml").write_text("".join(extract_code_blocks(page, ["toml"])), encoding="utf-8")
    if page.stem == "results":
        run_cli("run", "cca", "genes.csv", "lipids.csv", "--out", "cca.zarr")


@contextmanager
def start_cluster(line):
    """Run a `daskdep cluster` line in the background on a free loopback port; yield its address."""
    command = line.partition("#")[0].replace("0.0.0.0", "127.0.0.1")
    with subprocess.Popen(
        ["bash", "-c", f"exec {command} --port 0 --dashboard-port 0"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process.stdout.readline().split("Scheduler: ")[1].strip()
        finally:
            process.terminate()
    assert process.returncode == 0, line


def run_shell_line(line, scheduler_address):
    assert scheduler_address or DOCUMENTED_ADDRESS not in line, f"No cluster is running: {line}"
    command = ["bash", "-ec", line.replace(DOCUMENTED_ADDRESS, scheduler_address or "")]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 0, f"{line}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES_WITH_SHELL_SNIPPETS, ids=lambda page: page.stem)
def test_shell_snippets_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    create_input_files(page)
    script = "".join(extract_code_blocks(page, ["sh"]))
    if "data/" in script:
        Path("data").symlink_to(request.getfixturevalue("shared_data"))
    with ExitStack() as clusters:
        scheduler_address = None
        for line in script.replace("\\\n", "").splitlines():
            if line.startswith(SKIPPED_COMMANDS):
                assert all(Path(file).exists() for file in re.findall(r"deploy/\S+", line)), line
            elif line.startswith("daskdep cluster"):
                clusters.close()
                scheduler_address = clusters.enter_context(start_cluster(line))
            else:
                run_shell_line(line, scheduler_address)
        for job_directory in tmp_path.glob("**/.job"):
            daskdep.Job(job_directory.parent).wait(timeout=60).require_done()
    for out in re.findall(r"--out \"?([^\s\"]+)", script):
        assert Path(out.format(0)).exists() or Path(out.format(1)).exists(), out
