"""The primitive operations on a local file system and on an object store.

Each takes literal paths, never glob patterns, and raises on any error. `StoragePath` adds retries.
"""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import fsspec

from daskdep_storage.errors import InputError

PARTIAL_SUFFIX = ".partial"

type FileInfo = dict[str, Any]


class FsspecBackend:
    """Any fsspec file system. It holds no state, so each process uses its own credentials."""

    def get_file_system(self, url: str) -> fsspec.AbstractFileSystem:
        try:
            # A listing cache would hide the writes of other processes.
            return fsspec.core.url_to_fs(url, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {url}: {error}") from error

    def get_info(self, url: str) -> FileInfo:
        return self.get_file_system(url).info(url)

    def read_file(self, url: str, start: int | None, stop: int | None) -> bytes:
        return self.get_file_system(url).cat_file(url, start=start, end=stop)

    def list_children(self, url: str) -> list[str]:
        """An object store also lists a directory's own marker object, and a file lists itself."""
        root = fsspec.core.strip_protocol(url).rstrip("/")
        paths = {path.rstrip("/") for path in self.get_file_system(url).ls(url, detail=False)}
        return [path.rpartition("/")[2] for path in paths - {root}]

    def find_files(self, url: str) -> dict[str, FileInfo]:
        return self.get_file_system(url).find(url, detail=True)

    def write_file(self, url: str, content: bytes | memoryview, replace: bool) -> None:
        mode = "overwrite" if replace else "create"
        self.get_file_system(url).pipe_file(url, bytes(content), mode=mode)

    def copy_file(self, source: str, target: str, lease_directory: str) -> None:
        self.get_file_system(source).cp_file(source, target)

    def delete_file(self, url: str, lease_directory: str | None) -> None:
        self.get_file_system(url).rm_file(url)


class LocalBackend(FsspecBackend):
    """A file appears atomically, by a rename or a hard link.

    An operation with a `lease_directory` renames the file into or out of that directory. It
    therefore fails once another process has removed the directory, however long it was delayed.
    """

    def get_file_system(self, url: str) -> fsspec.AbstractFileSystem:
        return fsspec.filesystem("file")

    def get_info(self, url: str) -> FileInfo:
        return super().get_info(os.path.realpath(url))

    def read_file(self, url: str, start: int | None, stop: int | None) -> bytes:
        if start is None and stop is None:
            return Path(url).read_bytes()
        return super().read_file(url, start, stop)

    def list_children(self, url: str) -> list[str]:
        return [path.name for path in Path(url).iterdir()]

    def find_files(self, url: str) -> dict[str, FileInfo]:
        return self.get_file_system(url).find(url, detail=True, on_error="raise")

    def write_file(self, url: str, content: bytes | memoryview, replace: bool) -> None:
        path = Path(url)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = _make_temporary_path(path.parent)
        try:
            temporary.write_bytes(content)
            (os.replace if replace else os.link)(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    def copy_file(self, source: str, target: str, lease_directory: str) -> None:
        temporary = _make_temporary_path(lease_directory)
        temporary.hardlink_to(source)
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        temporary.replace(target)

    def delete_file(self, url: str, lease_directory: str | None) -> None:
        if lease_directory is None:
            Path(url).unlink()
        elif not Path(url).is_dir():
            Path(url).replace(_make_temporary_path(lease_directory))

    def remove_tree(self, url: str) -> None:
        """The rename removes the directory atomically, even while another process writes to it."""
        path = Path(url)
        shutil.rmtree(path.rename(_make_temporary_path(path.parent)), ignore_errors=True)


def _make_temporary_path(directory: str | Path) -> Path:
    return Path(directory, f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


LOCAL = LocalBackend()
REMOTE = FsspecBackend()
