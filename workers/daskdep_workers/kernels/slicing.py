"""Consecutive slices of an axis, which bound the size of temporary arrays."""

from collections.abc import Iterator

CACHE_VALUE_COUNT = 2**16
"""512 KiB of float64, so that a temporary array stays in the CPU cache."""


def iter_slices(length: int, size: int) -> Iterator[slice]:
    """Yield slices of `size` indices that cover `range(length)`. The last one may be shorter."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def iter_row_batches(row_count: int, values_per_row: int, min_rows: int = 16) -> Iterator[slice]:
    """Yield row slices for which an array with `values_per_row` columns fits in the CPU cache."""
    return iter_slices(row_count, max(CACHE_VALUE_COUNT // values_per_row, min_rows))
