"""Limits BLAS to one thread for small matrices, and while tasks run in parallel."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from daskdep_workers.context import get_context, use_context

MAX_SINGLE_THREADED_ORDER = 600
"""Factorizations up to this order were measured to be slower on two threads than on one."""

_lock = threading.Lock()
_active_limit = ExitStack()
_reference_count = 0


@cache
def _get_controller() -> ThreadpoolController:
    """SciPy bundles its own BLAS, which the limit would miss if it were loaded later."""
    importlib.import_module("scipy.linalg")
    return ThreadpoolController()


def _change_reference_count(change: int) -> None:
    """The limit is process-wide, so the first reference sets it and the last one removes it."""
    global _reference_count
    with _lock:
        if _reference_count == 0:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _reference_count += change
        if _reference_count == 0:
            _active_limit.close()


@contextmanager
def select_blas_threads(matrix_order: float) -> Iterator[None]:
    """Use one BLAS thread or all of them, whichever is faster for matrices of `matrix_order`.

    Calls may be nested, and the innermost one applies. Inside a task it has no effect.
    """
    context, needs_limit = get_context(), matrix_order <= MAX_SINGLE_THREADED_ORDER
    if context.is_inside_task or needs_limit == context.limits_blas:
        yield
        return
    change = 1 if needs_limit else -1
    _change_reference_count(change)
    try:
        with use_context(limits_blas=needs_limit):
            yield
    finally:
        _change_reference_count(-change)
