"""Paths on a local file system or an object store, with the guarantees that jobs need."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import fsspec

from daskdep_storage.backends import LOCAL, PARTIAL_SUFFIX, REMOTE, FileInfo, FsspecBackend
from daskdep_storage.errors import InputError
from daskdep_storage.retries import ABSENT_ERRORS, call_with_retries

if TYPE_CHECKING:
    from daskdep_storage.zarr_store import PathStore

JOB_DIRECTORY = ".job"
MAX_CONCURRENT_REQUESTS = 32

_PROTOCOLS_WITH_ACCOUNT_NAMES = {"abfs", "abfss", "az", "ftp", "hdfs", "sftp", "smb", "ssh"}
"""In their URLs, the text before @ names a container or a login. Elsewhere it may be a token."""


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Return an absolute path, or a URL that is checked to hold no credentials."""
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return os.path.abspath(Path(text).expanduser())  # noqa: PTH100 - keeps symbolic links
    url = urlsplit(text)
    has_token = url.username is not None and url.scheme not in _PROTOCOLS_WITH_ACCOUNT_NAMES
    if has_token or url.password or url.query or "::" in text:
        raise InputError(
            "A location must be a plain URL, with no token, password or query, because it is "
            "stored with the result. Give each process its credentials through its environment."
        )
    return text.rstrip("/")


@dataclass(frozen=True)
class StoragePath:
    """A file or directory, identified only by its URL.

    An operation retries transient errors and then raises `OSError`. It reports a file as absent
    only if the store says so.
    """

    url: str

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(f"{self.url}/{name}") if name else self

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def supports_listing(self) -> bool:
        return not self.url.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def real_url(self) -> str:
        """The URL with symbolic links resolved."""
        return os.path.realpath(self.url) if self.is_local else self.url

    @property
    def parents(self) -> list[StoragePath]:
        """The enclosing directories, nearest first, up to a bucket or a top-level directory."""
        head = self.url.rpartition("/")[0]
        if not head or head.endswith(":/"):
            return []
        return [StoragePath(head), *StoragePath(head).parents]

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        """For libraries that take an open file. Do not use it to test whether a file exists."""
        return self._backend.get_file_system(self.url)

    @property
    def _backend(self) -> FsspecBackend:
        return LOCAL if self.is_local else REMOTE

    def _call[T](self, operation: Callable[..., T], *arguments: object) -> T | None:
        """Return the result of an operation on this URL, or None if the path is absent."""
        try:
            return call_with_retries(self.url, partial(operation, self.url, *arguments))
        except ABSENT_ERRORS:
            return None

    def open_zarr_store(self, *, read_only: bool = True) -> PathStore:
        from daskdep_storage.zarr_store import PathStore

        return PathStore(self, read_only=read_only)

    def get_info(self) -> FileInfo | None:
        return self._call(self._backend.get_info)

    def is_file(self) -> bool:
        info = self.get_info()
        return info is not None and info["type"] != "directory"

    def is_directory(self, *, follow_symlinks: bool = True) -> bool:
        if not follow_symlinks and self.is_local and Path(self.url).is_symlink():
            return False
        info = self.get_info()
        return info is not None and info["type"] == "directory"

    def has_file(self, name: str) -> bool:
        return (self / name).is_file()

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """Return the bytes of the file `name`, or None if it is absent."""
        return (self / name)._call(self._backend.read_file, start, stop)

    def list_names(self) -> list[str]:
        """Return the names of the files and directories directly inside."""
        names = self._call(self._backend.list_children) or []
        return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))

    def list_files(self) -> dict[str, FileInfo]:
        """Return every file at any depth by its relative path, which is "" for a file itself."""
        root = fsspec.core.strip_protocol(self.url)
        files = self._call(self._backend.find_files) or {}
        return {path.removeprefix(root).lstrip("/"): files[path] for path in sorted(files)}

    def write(self, name: str, content: bytes | memoryview, *, replace: bool = True) -> None:
        """Write the file `name` atomically.

        With `replace=False` only one writer succeeds, and the others get `FileExistsError`. Each
        writer's `content` must then be unique, because it identifies a write whose reply was lost.
        """
        url = (self / name).url
        try:
            call_with_retries(url, partial(self._backend.write_file, url, content, replace))
        except OSError as error:
            stored = None if replace else self.read(name)
            if stored is None:
                raise
            if stored != content:
                raise FileExistsError(url) from error

    def write_files(self, files: Mapping[str, bytes]) -> None:
        self.map_concurrently(lambda name: self.write(name, files[name]), files)

    def copy_to(self, target: StoragePath, lease_directory: StoragePath) -> None:
        """Copy this file. Locally it is a hard link, and fails unless `lease_directory` exists."""
        copy = partial(self._backend.copy_file, self.url, target.url, lease_directory.url)
        call_with_retries(target.url, copy)

    def delete_file(self, lease_directory: StoragePath | None = None) -> None:
        """Delete this file if it exists; locally, only while `lease_directory` exists."""
        self._call(self._backend.delete_file, lease_directory and lease_directory.url)

    def remove(self, names: Iterable[str]) -> None:
        """Remove files and whole directories, if they exist."""
        for path in (self / name for name in names):
            if not self.is_local:
                path.map_concurrently(
                    StoragePath.delete_file, [path / n for n in path.list_files()]
                )
            elif path.is_directory(follow_symlinks=False):
                path._call(LOCAL.remove_tree)
            else:
                path.delete_file()

    def remove_if_empty(self) -> None:
        if self.is_local:
            with suppress(OSError):
                Path(self.url).rmdir()

    def map_concurrently[T, U](self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Apply a storage operation to each item: concurrently on an object store."""
        if self.is_local:
            return list(map(function, items))
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, items))
