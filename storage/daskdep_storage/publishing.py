"""Replaces the result in an output store, so that a crash at any step leaves a whole result.

1. The new result is staged in `.job/drafts/N/result`.
2. A commit record beside it lists its files and those of the previous result (a write-ahead log).
3. The previous files are deleted, metadata first; the new ones are copied, root metadata last.
4. The staged result is removed.

During step 3 the output has no root metadata, so xarray opens nothing and daskdep opens the staged
result. Step 3 is idempotent, and the next attempt completes it after a crash.
"""

import math
from collections.abc import Callable, Iterable
from itertools import batched, groupby
from pathlib import PurePosixPath

from pydantic import BaseModel

from daskdep_storage.errors import InputError
from daskdep_storage.format import METADATA_FILE
from daskdep_storage.manifests import (
    MANIFEST_FILE,
    Manifest,
    RelativePath,
    list_files_under,
    list_result_files,
    read_result_metadata,
)
from daskdep_storage.paths import MAX_CONCURRENT_REQUESTS, StoragePath
from daskdep_storage.records import JobRecords

STAGING_DIRECTORY = "drafts"
"""Under `.job`, with a subdirectory for each attempt."""


class Commit(BaseModel, frozen=True):
    manifest: Manifest
    obsolete_files: list[RelativePath]


def get_staging_directory(records: JobRecords, number: int) -> StoragePath:
    return records.directory / f"{STAGING_DIRECTORY}/{number}/result"


def find_result(out: StoragePath) -> StoragePath | None:
    """Return the directory of the complete result of `out`: itself, or a staging directory."""
    if out.has_file(METADATA_FILE):
        return out
    records = JobRecords(out)
    if commit := _find_commit(records):
        return get_staging_directory(records, commit.manifest.attempt)
    return out if out.has_file(METADATA_FILE) else None  # Publishing may have just finished.


def has_result(out: StoragePath) -> bool:
    directory = find_result(out)
    return directory is not None and read_result_metadata(directory) is not None


def commit_staged_result(records: JobRecords, number: int, job_digest: str) -> None:
    """Make the staged result of attempt `number` the output's next result."""
    staging = get_staging_directory(records, number)
    metadata = read_result_metadata(staging)
    if metadata is None:
        raise FileNotFoundError(
            f"The staged result {staging.url} was removed while it was written."
        )
    files = [name for name in staging.list_files() if not PurePosixPath(name).name.startswith(".")]
    obsolete_files = list_result_files(records)
    _check_conflicts(records.out, files, obsolete_files)
    manifest = Manifest(
        attempt=number, job_digest=job_digest, attributes=metadata["attributes"], files=files
    )
    commit = Commit(manifest=manifest, obsolete_files=obsolete_files)
    records.write_record(manifest, f"{STAGING_DIRECTORY}/{number}/{MANIFEST_FILE}")
    records.write_record(commit, f"{STAGING_DIRECTORY}/{number}/commit.json")


def publish_committed_result(
    records: JobRecords, number: int, check_fence: Callable[[], None]
) -> None:
    """Publish the committed result, if there is one, on behalf of attempt `number`.

    `check_fence` raises if a later attempt exists. On a local file system, the attempt's work
    directory also serves as a lease, so a driver that was suspended here can change nothing.
    """
    commit = _find_commit(records)
    if commit is None or _is_published(records, commit.manifest):
        return
    out, manifest = records.out, commit.manifest
    staging = get_staging_directory(records, manifest.attempt)
    lease = records.get_work_directory(number)
    lease.write("lease", b"")

    def apply_in_order(operation: Callable[[str], None], levels: list[list[str]]) -> None:
        for level in levels:
            for names in batched(level, MAX_CONCURRENT_REQUESTS, strict=False):
                check_fence()
                out.map_concurrently(operation, names)

    def copy_file(name: str) -> None:
        (staging / name).copy_to(out / name, lease)

    deletions = _group_by_write_order({METADATA_FILE, *commit.obsolete_files})[::-1]
    apply_in_order(lambda name: (out / name).delete_file(lease), deletions)
    _remove_empty_directories(out, commit.obsolete_files)
    *levels, root_level = _group_by_write_order(manifest.files)
    apply_in_order(copy_file, levels)
    (staging.parents[0] / MANIFEST_FILE).copy_to(records.directory / MANIFEST_FILE, lease)
    apply_in_order(copy_file, [root_level])


def remove_staged_results(records: JobRecords, last_number: int) -> None:
    """Remove the staged results up to attempt `last_number`, except one that is to be published."""
    commit = _find_commit(records)
    is_pending = commit is not None and not _is_published(records, commit.manifest)
    for number in records.list_numbers(STAGING_DIRECTORY):
        if number <= last_number and not (
            commit and is_pending and number == commit.manifest.attempt
        ):
            # Without its root metadata a staged result is invalid, however much of it remains.
            (get_staging_directory(records, number) / METADATA_FILE).delete_file()
            records.directory.remove([f"{STAGING_DIRECTORY}/{number}"])


def _find_commit(records: JobRecords) -> Commit | None:
    for number in reversed(records.list_numbers(STAGING_DIRECTORY)):
        commit = records.read_record(Commit, f"{STAGING_DIRECTORY}/{number}/commit.json")
        if commit and get_staging_directory(records, number).has_file(METADATA_FILE):
            return commit
    return None


def _is_published(records: JobRecords, manifest: Manifest) -> bool:
    """The manifest is replaced after the previous root metadata is deleted, and before the new."""
    current = records.read_record(Manifest, MANIFEST_FILE)
    if current is None or current.attempt < manifest.attempt:
        return False
    return current.attempt > manifest.attempt or records.out.has_file(METADATA_FILE)


def _check_conflicts(out: StoragePath, files: list[str], obsolete_files: list[str]) -> None:
    """Raise if the new result would overwrite, or merge with, files that are not a result's."""
    new_files = set(map(PurePosixPath, files))
    directories = {parent for file in new_files for parent in file.parents}
    for name in sorted(list_files_under(out, files).difference(obsolete_files)):
        path = PurePosixPath(name)
        is_format_2_node = path.name in (".zarray", ".zgroup") and path.parent in directories
        is_marker = path in directories and not out.is_local and (out / name).is_directory()
        if (
            is_format_2_node
            or (path in directories and not is_marker)
            or new_files & {path, *path.parents}
        ):
            raise InputError(
                f"The result would replace {out.url}/{name}, which daskdep did not write. Move "
                "that file and resume the job, or choose another output."
            )


def _group_by_write_order(files: Iterable[str]) -> list[list[str]]:
    """Order the files so that no node opens before it is whole: chunks, then metadata upwards."""

    def get_level(name: str) -> float:
        return name.count("/") if name.rpartition("/")[2] == METADATA_FILE else math.inf

    return [list(level) for _, level in groupby(sorted(files, key=get_level)[::-1], get_level)]


def _remove_empty_directories(out: StoragePath, deleted_files: Iterable[str]) -> None:
    directories = {parent for file in deleted_files for parent in PurePosixPath(file).parents[:-1]}
    for directory in sorted(directories, reverse=True):
        (out / str(directory)).remove_if_empty()
