"""Directories for rechunked copies of inputs."""

import tempfile
import weakref

from daskdep_storage.paths import StoragePath


def make_temporary_directory() -> StoragePath:
    """Create a local directory that is removed when the returned object is garbage-collected."""
    directory = StoragePath(tempfile.mkdtemp(prefix="daskdep-"))
    weakref.finalize(directory, directory.parents[0].remove, [directory.name])
    return directory
