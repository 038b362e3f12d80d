"""Retries transient storage errors, and keeps them distinct from an absent file."""

import errno
from collections.abc import Callable
from time import monotonic, sleep

RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
MAX_RETRY_SECONDS = 10
"""A client that has already retried for this long, as botocore does, is not called again."""

ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError)
_PERMANENT_ERRORS = (*ABSENT_ERRORS, FileExistsError, IsADirectoryError, PermissionError)
_PERMANENT_ERRNOS = {
    errno.EDQUOT,
    errno.EINVAL,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ENOTEMPTY,
    errno.EROFS,
    errno.EXDEV,
}
_HTTP_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
_CLIENT_PACKAGES = ("aiohttp", "azure", "botocore", "gcsfs", "google")


def call_with_retries[T](url: str, operation: Callable[[], T]) -> T:
    """Call `operation` on `url` with exponential backoff. Every storage error is an `OSError`."""
    delays, deadline = iter(RETRY_DELAYS_SECONDS), monotonic() + MAX_RETRY_SECONDS
    while True:
        try:
            return operation()
        except Exception as original:
            error = _translate_error(original, url)
            if error is None:
                raise
            if isinstance(error, _PERMANENT_ERRORS) or error.errno in _PERMANENT_ERRNOS:
                raise error from (error.__cause__ if error is original else original)
            delay = next(delays, None)
            if delay is None or monotonic() > deadline:
                raise OSError(f"Cannot access {url} after retries: {error}") from original
        sleep(delay)


def _translate_error(error: Exception, url: str) -> OSError | None:
    """Return the `OSError` for a storage error, or None for any other exception."""
    # fsspec's HTTP file system reports every failure of `info` as a FileNotFoundError.
    cause = error.__cause__
    is_masked = isinstance(error, FileNotFoundError) and url.startswith(("http://", "https://"))
    if is_masked and isinstance(cause, Exception):
        error = cause
    if type(error).__module__.startswith(_CLIENT_PACKAGES):
        error_type = _HTTP_ERRORS.get(getattr(error, "status", 0), ConnectionError)
        return error_type(f"{url}: {error}")
    return error if isinstance(error, OSError) else None
