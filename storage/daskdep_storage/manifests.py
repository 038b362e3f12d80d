"""Which files of an output store belong to its result."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from daskdep_storage.format import COMPRESSOR, METADATA_FILE
from daskdep_storage.paths import StoragePath
from daskdep_storage.records import JobRecords

MANIFEST_FILE = "manifest.json"
_UNREADABLE_ERRORS = ValueError, KeyError, TypeError, AttributeError, RecursionError


def _require_relative_path(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} is not a path inside the output")
    return name


type RelativePath = Annotated[str, AfterValidator(_require_relative_path)]


class Manifest(BaseModel, frozen=True):
    """The files of the result that an attempt produced."""

    attempt: int
    job_digest: str
    """A digest of the job's spec, inputs and library versions."""
    attributes: dict[str, Any]
    """The attributes of the root group, which identify the result."""
    files: list[RelativePath]


def read_result_metadata(root: StoragePath) -> dict[str, Any] | None:
    """Return the root metadata of a daskdep result in any format version, or else None."""
    try:
        metadata = json.loads(root.read(METADATA_FILE) or "{}")
        attributes = metadata["attributes"]
        is_result = "format_version" in attributes and "daskdep" in attributes["versions"]
    except (*_UNREADABLE_ERRORS, IsADirectoryError):
        return None
    return metadata if is_result else None


def list_result_files(records: JobRecords) -> list[str]:
    """Return the files that the current result wrote, which a new result may delete."""
    manifest = records.read_record(Manifest, MANIFEST_FILE)
    metadata = read_result_metadata(records.out)
    if metadata is None:
        return [] if manifest is None or records.out.has_file(METADATA_FILE) else manifest.files
    if manifest is not None and _describe_run(manifest.attributes) == _describe_run(
        metadata["attributes"]
    ):
        return manifest.files
    return _infer_result_files(records.out, metadata)


def _describe_run(attributes: Mapping[str, object]) -> list[object]:
    """Users may add attributes to a stored result, so only these are compared."""
    return [attributes.get(key) for key in ("method", "parameters", "inputs", "versions")]


def list_files_under(root: StoragePath, paths: Iterable[str]) -> set[str]:
    """Return all files under the top-level entries of `root` that contain any of `paths`."""
    top_names = sorted({path.partition("/")[0] for path in paths})
    listings = root.map_concurrently(lambda name: (root / name).list_files(), top_names)
    return {
        f"{name}/{path}" if path else name
        for name, listing in zip(top_names, listings, strict=True)
        for path in listing
    }


def _infer_result_files(out: StoragePath, metadata: Mapping[str, Any]) -> list[str]:
    """Without a manifest, the result is the arrays in its consolidated metadata, and their groups.

    A user may have consolidated it again with more arrays. Those have another compressor, or are
    in a group that is not one of the result's views.
    """
    nodes = (metadata.get("consolidated_metadata") or {}).get("metadata", {})
    groups = {"", "x", "y", *metadata["attributes"].get("inputs", ())}
    arrays = {
        path
        for path, node in nodes.items()
        if path.rpartition("/")[0] in groups and COMPRESSOR in node.get("codecs", ())
    }
    own_nodes = arrays | {path.rpartition("/")[0] for path in arrays}

    def is_own(file: str) -> bool:
        chunk = re.fullmatch(r"(.+)/c(/\d+)*", file)
        parent, _, name = file.rpartition("/")
        return (name == METADATA_FILE and parent in own_nodes) or bool(chunk and chunk[1] in arrays)

    return [METADATA_FILE, *filter(is_own, sorted(list_files_under(out, arrays)))]
