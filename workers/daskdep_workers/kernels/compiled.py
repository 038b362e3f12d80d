"""Lazy compilation of loops with Numba."""

from collections.abc import Callable
from functools import cache, partial, wraps

COMPILER_BYTES = 90 * 2**20
"""The memory that Numba adds to a process."""


def compile_lazily[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `function` on its first call. It releases the GIL, so worker heartbeats continue.

    Sums may be reordered, which lets loops vectorize; NaN and infinity keep their semantics. Numba
    is also imported on the first call, so one compiled function cannot call another.
    """

    @wraps(function)
    def call_compiled(*arguments: object) -> Result:
        return _get_dispatcher(function)(*arguments)

    return call_compiled


@cache
def _get_dispatcher(function: Callable) -> Callable:
    import numba

    jit = partial(numba.njit, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # No cache directory is writable.
        return jit()(function)
