"""The checks before a job is queued, run on the workers that will run it."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import Client

from daskdep.contract.memory import MemoryRequirement
from daskdep.errors import InputError
from daskdep.jobs.redaction import redact_secrets
from daskdep.jobs.spec import JobSpec
from daskdep_storage.fingerprints import compute_fingerprint
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.locations import find_input_storage
from daskdep_storage.readers.zarr_nodes import METADATA_FILES
from daskdep_storage.records import JobRecords
from daskdep_workers.execution import run_as_task

MATCHED_PACKAGES = ("daskdep", "distributed", "numpy", "xarray", "zarr")
WORKER_TIMEOUT_SECONDS = 30


class InputInspection(NamedTuple):
    fingerprint: str
    memory: MemoryRequirement
    stored_bytes: int
    """The size of the inputs that are not in memory."""


def inspect_inputs(spec: JobSpec, records: JobRecords) -> InputInspection:
    """Open and align the inputs in this process."""
    call = spec.bind_call(records)
    inputs = call.open(keeps_labels_stored=True)
    arrays = [view.source for view in inputs.views.values() if view.source.is_lazy]
    nbytes = sum(a.row_count * a.feature_count * a.array.dtype.itemsize for a in arrays)
    memory = MemoryRequirement.from_estimate(spec.method, inputs, call.estimate_memory(inputs))
    return InputInspection(compute_fingerprint(spec.locations), memory, nbytes)


def check_cluster(client: Client) -> None:
    """Require workers, and the client's package versions everywhere. Dask checks only its own."""
    if not client.nthreads():
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError("The cluster has no workers to check the job and run it.") from None
    reports: Any = client.get_versions(packages=MATCHED_PACKAGES)
    expected = reports["client"]["packages"]
    for process, report in {"The scheduler": reports["scheduler"], **reports["workers"]}.items():
        for package in MATCHED_PACKAGES:
            version = report["packages"].get(package)
            if version != expected[package]:
                installed = f"{package} {version}" if version else f"no {package}"
                raise InputError(
                    f"{process} has {installed}, and this process has {package} "
                    f"{expected[package]}. Install the same versions everywhere."
                )


def compute_fingerprint_on_cluster(client: Client, spec: JobSpec) -> str:
    worker = min(client.nthreads())
    return _run_on_workers(client, compute_fingerprint, spec.locations, workers=[worker])[worker]


def inspect_on_cluster(client: Client, spec: JobSpec, records: JobRecords) -> InputInspection:
    """Open the inputs on one worker, and check that the job fits in the workers' memory."""
    worker = min(client.nthreads())
    inspection = _run_on_workers(client, inspect_inputs, spec, records, workers=[worker])[worker]
    inspection.memory.require_fit(driver_on_worker=True)
    return inspection


def check_access(client: Client, inputs: list[str], records: JobRecords) -> None:
    """Check that every worker reads the inputs, and writes to the output that this process sees."""
    probe_name = f"probe-{uuid.uuid4().hex}"
    try:
        _write_probe(records.directory, probe_name)
        _run_on_workers(client, _probe_storage, inputs, records.directory, probe_name)
    finally:
        records.directory.remove([probe_name])
        records.remove_if_empty()


def _write_probe(directory: StoragePath, name: str) -> None:
    try:
        directory.write(name, b"")
    except OSError as error:
        raise InputError(f"Cannot write to {directory.parents[0].url}: {error}") from error


def _probe_storage(inputs: list[str], directory: StoragePath, probe_name: str) -> None:
    for location in inputs:
        path = find_input_storage(location)[0]
        if not (any(map(path.has_file, METADATA_FILES)) or path.is_file() or path.list_names()):
            raise InputError(f"The input {location} is not accessible.")
    if not directory.has_file(probe_name):
        raise InputError(f"The output {directory.parents[0].url} is not accessible.")
    _write_probe(directory, probe_name)


def _run_on_workers[T](
    client: Client, function: Callable[..., T], *arguments: object, workers: list[str] | None = None
) -> dict[str, T]:
    results = client.run(_run_in_thread, function, *arguments, workers=workers, on_error="return")
    for worker, result in results.items():
        if isinstance(result, InputError):
            raise InputError(f"{result} (Checked on the worker {worker}.)")
        if isinstance(result, Exception):
            raise result
    return results


async def _run_in_thread[T](function: Callable[..., T], *arguments: object) -> T | InputError:
    """A check must neither wait for a task slot nor block the worker's event loop."""
    try:
        return await asyncio.to_thread(run_as_task, function, *arguments)
    except (InputError, OSError) as error:
        return InputError(redact_secrets(str(error)))
