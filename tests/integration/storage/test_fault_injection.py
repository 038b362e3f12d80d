"""Each storage call of a job that overwrites a result fails in turn."""

import re

import dask
import pytest
import xarray as xr

import daskdep
from daskdep_storage.results import open_result
from tests.integration.storage.faults import (
    FAULT_MESSAGE,
    WRITE_OPERATIONS,
    FaultInjector,
    ProcessKilled,
)
from tests.integration.storage.stores import read_files, run_job, write_shuffled_views

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

MODES = ["error", "outage", "lost_reply", "kill"]
OUTPUT = "run[1].zarr"
ATTEMPT_ID = re.compile(r"[0-9a-f]{8,}")
USER_FILES = {
    f"{OUTPUT}/notes.txt": b"notes",
    f"{OUTPUT}/x/export.csv": b"export",
    f"{OUTPUT}/nested.zarr/zarr.json": b"{}",
    "run1.zarr/zarr.json": b"sibling",
}


def select_result_names(names):
    return {name for name in names if not name.startswith(".job")}


class OverwriteScenario:
    """A stored result, files of the user around it, and a job that replaces the result."""

    def __init__(self, root, method):
        self.root, self.out = root, root / OUTPUT
        (x, y), _ = write_shuffled_views(root)
        if method == "cca":
            old_job = ["cca", x, y], {"ridge": 1, "scores": False}
            self.job = ["cca", x, y], {"n_components": 1}
        else:
            fit = run_job(root / "fit.zarr", "cca", x, y).out
            old_job = ["predict", fit], {"x": x}
            self.job = ["transform", fit], {"x": x, "y": y}
        self.old_result = run_job(self.out, *old_job[0], **old_job[1]).result().load()
        root.write_files(USER_FILES)
        self.initial_output = read_files(self.out)
        self.initial_versions, self.other_versions = self.list_versions()
        self.checked_states = set()
        with FaultInjector().install() as recorder:
            self.run_overwrite()
        self.points = list(recorder.calls)
        self.new_result = open_result(self.out.url).load()
        self.final_names = select_result_names(self.list_versions()[0])

    def run_overwrite(self):
        with dask.config.set({"daskdep.checkpoint-seconds": 0}):
            run_job(self.out, *self.job[0], overwrite=True, **self.job[1])

    def list_versions(self):
        """Return the versions of the result's files and of all other files."""
        output, other = {}, {}
        for name, info in self.root.list_files().items():
            is_output = name.startswith(OUTPUT) and name not in USER_FILES
            version = info["size"], info.get("ETag") or info["mtime"]
            (output if is_output else other)[name.removeprefix(f"{OUTPUT}/")] = version
        return output, other

    def reset_output(self):
        """Restore the files that the previous run changed."""
        versions, _ = self.list_versions()
        changed = {name for name, _ in versions.items() ^ self.initial_versions.items()}
        self.out.map_concurrently(
            lambda name: (self.out / name).delete_file(), sorted(changed & versions.keys())
        )
        self.out.write_files({n: c for n, c in self.initial_output.items() if n in changed})
        self.initial_versions, _ = self.list_versions()

    def identify_result(self, tree):
        is_new = tree.load().identical(self.new_result)
        assert is_new or tree.identical(self.old_result)
        return "new" if is_new else "old"

    def check_fault(self, point, mode):
        """Return whether the fault fired; the number of heartbeats varies between runs."""
        self.reset_output()
        error = None
        with FaultInjector(point, mode).install() as injector:
            try:
                self.run_overwrite()
            except (daskdep.InputError, daskdep.JobError, OSError, ProcessKilled) as raised:
                error = raised
        if mode == "outage":
            assert error is None or FAULT_MESSAGE in str(error)
        elif mode != "kill":
            assert error is None
        if error is None or self.record_new_state(mode):
            self.check_stored_result(has_failed=error is not None)
        return injector.has_fired

    def record_new_state(self, mode):
        """Return whether no earlier fault left the same files; most faults in reads do."""
        versions, other_versions = self.list_versions()
        assert other_versions == self.other_versions
        changed = {name for name, _ in versions.items() ^ self.initial_versions.items()}
        state = mode, frozenset((ATTEMPT_ID.sub("", name), name in versions) for name in changed)
        is_new = state not in self.checked_states
        self.checked_states.add(state)
        return is_new

    def check_stored_result(self, *, has_failed):
        stored = self.identify_result(open_result(self.out.url, chunked=False))
        assert has_failed or stored == "new"
        if has_failed:
            if self.out.has_file("zarr.json"):
                self.identify_result(xr.open_datatree(self.out.open_zarr_store(), engine="zarr"))
            self.check_recovery(is_committed=stored == "new")
        versions, other_versions = self.list_versions()
        assert select_result_names(versions) == self.final_names
        assert other_versions == self.other_versions

    def check_recovery(self, *, is_committed):
        job = daskdep.Job(self.out.url)
        with dask.config.set({"daskdep.lost-after": 0}):
            if is_committed and job.status().state == "done":
                return
            self.run_overwrite()
        assert not is_committed or "has already computed the result" in job.log()
        assert self.identify_result(open_result(self.out.url, chunked=False)) == "new"


def check_faults(scenario, cases):
    fired_count = 0
    for point, mode in cases:
        try:
            fired_count += scenario.check_fault(point, mode)
        except BaseException as error:
            error.add_note(f"With {mode} at {point}")
            raise
    print(f"{fired_count} faults fired at {len({point for point, _ in cases})} points.")
    assert fired_count > 0.9 * len(cases)


@pytest.mark.parametrize(
    "root", ["local", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_sample_of_faults(root):
    scenario = OverwriteScenario(root, "transform")
    points = scenario.points[:: 13 if root.is_local else 61]
    check_faults(scenario, [(point, MODES[index % 4]) for index, point in enumerate(points)])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_every_fault(root, mode):
    """`transform` has few outputs, which keeps this short. A read has no effect to lose."""
    scenario = OverwriteScenario(root, "transform")
    points = [p for p in scenario.points if mode != "lost_reply" or p.operation in WRITE_OPERATIONS]
    check_faults(scenario, [(point, mode) for point in points])


@pytest.mark.slow
def test_every_checkpoint_fault(root):
    scenario = OverwriteScenario(root, "cca")
    points = [point for point in scenario.points if "/checkpoints" in point.url]
    check_faults(scenario, [(point, mode) for point in points for mode in MODES])
