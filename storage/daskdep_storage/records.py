"""A job's records, in the `.job` directory of its output store.

A job is a sequence of numbered attempts, of which the last is current. Only one process can create
the next number, so one of two submitters wins, and a restarted driver fences its predecessor.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from daskdep_storage.errors import InputError
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath


class Attempt(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A submitter's lock on the output, or the start of a driver for that submission."""

    number: int
    submission_id: str = Field(
        validation_alias="submission", serialization_alias="submission", pattern=r"^[0-9a-f]{32}$"
    )
    name: str
    spec: dict[str, Any]
    fingerprint: str | None
    """The inputs' fingerprint; None while an upstream job has not finished."""
    upstream_outputs: list[str] = Field([], validation_alias="after", serialization_alias="after")
    driver_bytes: float = 0
    has_driver: bool = False
    created: float = Field(default_factory=time.time)

    def make_driver_attempt(self) -> Attempt:
        changes = {"number": self.number + 1, "created": time.time(), "has_driver": True}
        return self.model_copy(update=changes)


class Heartbeat(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    state: Literal["queued", "running"] = "queued"
    stage: str = ""
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    trace: list[float] = []
    time: float = Field(default_factory=time.time)


class Outcome(BaseModel, frozen=True):
    state: Literal["done", "failed", "cancelled"]
    error: str | None = None
    is_bad_input: bool = False
    time: float = Field(default_factory=time.time)


@dataclass(frozen=True)
class JobRecords:
    out: StoragePath

    @property
    def directory(self) -> StoragePath:
        return self.out / JOB_DIRECTORY

    def list_numbers(self, subdirectory: str) -> list[int]:
        """Return the sorted attempt numbers that name the entries of `subdirectory`."""
        stems = (
            name.removesuffix(".json") for name in (self.directory / subdirectory).list_names()
        )
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read_latest_attempt(self) -> Attempt | None:
        if not (numbers := self.list_numbers("attempts")):
            return None
        name = f"attempts/{numbers[-1]}.json"
        attempt = self.read_record(Attempt, name)
        if attempt is None or attempt.number != numbers[-1]:
            raise self._make_corruption_error(name, "It has another number")
        return attempt

    def create_attempt(self, attempt: Attempt) -> bool:
        """Create the record, and return False if another process has taken its number."""
        try:
            self.write_record(attempt, f"attempts/{attempt.number}.json", replace=False)
        except FileExistsError:
            return False
        return True

    def is_superseded(self, attempt: Attempt) -> bool:
        return self.directory.has_file(f"attempts/{attempt.number + 1}.json")

    def read_heartbeat(self, number: int) -> Heartbeat | None:
        return self.read_record(Heartbeat, f"heartbeats/{number}.json")

    def write_heartbeat(self, number: int, heartbeat: Heartbeat) -> None:
        self.write_record(heartbeat, f"heartbeats/{number}.json")

    def read_outcome(self, number: int) -> Outcome | None:
        return self.read_record(Outcome, f"outcomes/{number}.json")

    def write_outcome(self, number: int, outcome: Outcome) -> None:
        self.write_record(outcome, f"outcomes/{number}.json")

    def read_fingerprint(self, attempt: Attempt) -> str | None:
        """Return the fingerprint of the attempt's inputs, if it is known yet."""
        if attempt.fingerprint is not None:
            return attempt.fingerprint
        content = self.directory.read(f"fingerprints/{attempt.submission_id}")
        return None if content is None else content.decode(errors="replace")

    def write_fingerprint(self, attempt: Attempt, fingerprint: str) -> None:
        """Record the fingerprint of a job that had to wait for its inputs."""
        if attempt.fingerprint is None:
            self.directory.write(f"fingerprints/{attempt.submission_id}", fingerprint.encode())

    def request_cancellation(self, attempt: Attempt) -> None:
        self.directory.write(f"cancel/{attempt.submission_id}", b"")

    def is_cancellation_requested(self, attempt: Attempt) -> bool:
        return self.directory.has_file(f"cancel/{attempt.submission_id}")

    def write_log(self, number: int, text: str) -> None:
        self.directory.write(f"logs/{number}.log", text.encode())

    def read_logs(self) -> str:
        """Return the logs of all attempts, in order."""
        logs = self.directory / "logs"
        names = sorted(logs.list_names(), key=lambda name: (len(name), name))
        return "".join((logs.read(name) or b"").decode(errors="replace") for name in names)

    def get_work_directory(self, number: int) -> StoragePath:
        """Return the directory for an attempt's temporary files, which its successor removes."""
        return self.directory / "work" / str(number)

    def remove_work_directories(self, last_number: int) -> None:
        numbers = self.list_numbers("work")
        self.directory.remove(f"work/{number}" for number in numbers if number <= last_number)

    def get_input_directory(self, copy_id: str) -> StoragePath:
        """Return the directory for the copy of an input that is not a location."""
        return self.directory / "inputs" / copy_id

    def remove_inputs(self, kept_ids: Collection[str] = ()) -> None:
        inputs = self.directory / "inputs"
        inputs.remove(name for name in inputs.list_names() if name not in kept_ids)
        inputs.remove_if_empty()

    def get_checkpoint_directory(self, digest: str) -> StoragePath:
        return self.directory / "checkpoints" / digest

    def remove_checkpoints(self, kept_digest: str | None = None) -> None:
        checkpoints = self.directory / "checkpoints"
        checkpoints.remove(name for name in checkpoints.list_names() if name != kept_digest)

    def remove_if_empty(self) -> None:
        """Remove the directories that a rejected submission created."""
        self.directory.remove_if_empty()
        self.out.remove_if_empty()

    def read_record[Record: BaseModel](self, record_type: type[Record], name: str) -> Record | None:
        try:
            content = self.directory.read(name)
            return None if content is None else record_type.model_validate_json(content)
        except IsADirectoryError:
            raise self._make_corruption_error(name, "It is a directory") from None
        except ValidationError as error:
            raise self._make_corruption_error(name, error.errors()[0]["msg"]) from None

    def write_record(self, record: BaseModel, name: str, *, replace: bool = True) -> None:
        self.directory.write(name, record.model_dump_json(indent=1).encode(), replace=replace)

    def _make_corruption_error(self, name: str, reason: str) -> InputError:
        return InputError(
            f"The job record {self.directory.url}/{name} is corrupt. {reason}. To run the job "
            f"again, remove {self.directory.url}; a finished result opens without it."
        )
