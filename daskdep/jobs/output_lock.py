"""Decides whether a job may write to an output, and locks the output for it."""

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from daskdep.contract.parameters import to_json_value
from daskdep.errors import InputError
from daskdep.jobs.spec import TRANSFORM_METHODS, JobSpec
from daskdep.jobs.status import read_status
from daskdep.registry import load_method
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath
from daskdep_storage.publishing import has_result
from daskdep_storage.readers.zarr_nodes import METADATA_FILES
from daskdep_storage.records import Attempt, JobRecords

if TYPE_CHECKING:
    from daskdep.jobs.staging import InputCopy

_OVERWRITE_ADVICE = "Choose another output, or replace it with --overwrite (overwrite=True)."


@dataclass(frozen=True)
class JobRequest:
    spec: JobSpec
    out: str
    name: str
    overwrite: bool = False
    upstream_outputs: list[str] = field(default_factory=list)
    """The outputs of the unfinished jobs that produce its inputs."""
    is_resume: bool = False
    input_copies: list[InputCopy] = field(default_factory=list)
    """The inputs that have yet to be written to the job's directory."""

    @property
    def records(self) -> JobRecords:
        return JobRecords(StoragePath(self.out))

    def check_output(self) -> None:
        """Raise if the output overlaps an input, or holds anything but a daskdep job or result."""
        out = StoragePath(self.out)
        for location in self.spec.locations:
            if is_subpath(location, self.out) or is_subpath(self.out, location):
                raise InputError(f"The output {self.out} and the input {location} overlap.")
        if self.out in self.upstream_outputs:
            raise InputError(f"The job {self.out} is recorded as waiting for itself.")
        try:
            if out.is_file():
                raise InputError(f"{self.out} is a file. Choose another output.")
            names = set(out.list_names()) - {JOB_DIRECTORY}
            is_job = self.records.read_latest_attempt() and names.isdisjoint(METADATA_FILES)
            if names and not (is_job or has_result(out)):
                raise InputError(f"{self.out} exists and is no daskdep result.")
        except OSError as error:
            raise InputError(f"Cannot reach the output {self.out}: {error}") from error

    def needs_attempt(self, fingerprint: str | None, latest: Attempt | None) -> bool:
        """Return False if the output has this job, active or done. Raise if it has another."""
        records = self.records
        if latest is None:
            if has_result(records.out) and not self.overwrite:
                raise InputError(f"{self.out} holds a result. {_OVERWRITE_ADVICE}")
            return True
        status = read_status(records, latest)
        difference = self._describe_difference(fingerprint, latest)
        if status.is_active:
            if difference:
                raise InputError(
                    f"{self.out} has a {status.state} job {difference}. Cancel it first."
                )
            # A job that is about to stop is resumed at once; the new attempt fences its driver.
            return records.is_cancellation_requested(latest)
        is_stored, outcome = has_result(records.out), records.read_outcome(latest.number)
        was_rejected = outcome is not None and outcome.is_bad_input and not is_stored
        if difference and not (self.overwrite or (was_rejected and not self.is_resume)):
            raise InputError(f"{self.out} holds a job {difference}. {_OVERWRITE_ADVICE}")
        return self.overwrite or status.state != "done" or not is_stored

    def _describe_difference(self, fingerprint: str | None, latest: Attempt) -> str | None:
        requested = self.spec.model_dump(mode="json")
        if requested != (stored := self._fill_defaults(latest.spec)):
            parameters = stored.get("parameters")
            stored = stored | (parameters if isinstance(parameters, dict) else {})
            fields = requested | requested["parameters"]
            changed = [k for k, v in fields.items() if stored.get(k) != v and k != "parameters"]
            return f"with another spec ({', '.join(changed)})"
        is_unchanged = self.records.read_fingerprint(latest) in (None, fingerprint)
        return None if is_unchanged else "whose inputs have changed since"

    def _fill_defaults(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults of the parameters that were introduced after a spec was stored."""
        parameters, method = stored.get("parameters"), self.spec.method
        is_comparable = stored.get("method") == method and isinstance(parameters, dict)
        if not is_comparable or method in TRANSFORM_METHODS:
            return stored
        fields = load_method(method).model.model_fields.items()
        defaults = {name: field.default for name, field in fields if not field.is_required()}
        return stored | {"parameters": to_json_value(defaults) | parameters}

    def lock_output(self, fingerprint: str | None, driver_bytes: float) -> Attempt | None:
        """Create an attempt, or return None if the output already has this job."""
        while self.needs_attempt(fingerprint, latest := self.records.read_latest_attempt()):
            attempt = Attempt(
                number=latest.number + 1 if latest else 1,
                submission_id=uuid.uuid4().hex,
                name=self.name,
                spec=self.spec.model_dump(mode="json"),
                fingerprint=fingerprint,
                upstream_outputs=self.upstream_outputs,
                driver_bytes=driver_bytes,
            )
            try:
                if self.records.create_attempt(attempt):
                    return attempt
            except OSError as error:
                raise InputError(f"Cannot write to {self.out}: {error}") from error
        return None


def is_subpath(location: str, directory: str) -> bool:
    """Tell whether `location` is `directory` or inside it, after resolving symbolic links."""
    inner, outer = StoragePath(location).real_url, StoragePath(directory).real_url
    return f"{inner}/".startswith(f"{outer}/")
