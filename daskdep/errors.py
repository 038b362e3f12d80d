"""The public exception types."""

from daskdep_storage.errors import InputError

__all__ = ["InputError", "JobError"]


class JobError(RuntimeError):
    """A job has no result: it failed, was cancelled or was lost. The message gives the cause."""
