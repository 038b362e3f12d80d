"""Estimates the peak memory of a call, to reject it before any value is read if it cannot fit."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from dask.utils import format_bytes

from daskdep.errors import InputError
from daskdep.views import AlignedViews
from daskdep_workers.context import get_client, get_local_resources, get_resources

INTERPRETER_BYTES = 290 * 2**20
"""The memory of Python and the imported libraries, without data."""
MAX_TEMPORARY_BYTES = 96 * 2**20
"""Three blocks: the temporary arrays of any task, including what the allocator retains."""
TEXT_LABEL_BYTES = 100
NUMERIC_LABEL_BYTES = 24
MIN_CHECKED_BYTES = 64 * 2**20
"""A smaller requirement is accepted without querying the available memory."""


class MemoryEstimate(NamedTuple):
    """A method's peak bytes in addition to its blocks: in the driver, and in each running task."""

    driver: float = 0
    task: float = 0
    advice: str = "Use fewer features"


def count_pending_summaries(inputs: AlignedViews) -> int:
    """Return the number of unmerged summaries that a worker may hold if workers run unevenly."""
    return 2 * (len(inputs.block_offsets) - 2).bit_length()


def _estimate_block_bytes(inputs: AlignedViews, row_count: int) -> int:
    """Return a task's peak while it reads a block: raw, preprocessed, and a chunk being decoded."""
    sources = [view.source for view in inputs.views.values()]
    raw_row_bytes = sum(
        source.feature_count * source.array.dtype.itemsize for source in sources if source.is_lazy
    )
    preprocessed_row_bytes = 8 * max(inputs.feature_counts.values())
    chunk_bytes = max(
        math.ceil(math.prod(source.chunk_shape) * source.bytes_per_value) for source in sources
    )
    return row_count * raw_row_bytes + max(row_count * preprocessed_row_bytes, 2 * chunk_bytes)


def _estimate_label_bytes(inputs: AlignedViews) -> int:
    """Return the size of every view's sample labels and of the row indices that align it."""
    if isinstance(inputs.labels, pd.RangeIndex):
        return 0
    bytes_per_label = TEXT_LABEL_BYTES if inputs.labels.dtype.kind == "O" else NUMERIC_LABEL_BYTES
    return bytes_per_label * inputs.n_samples * len(inputs.views)


class MemoryRequirement(NamedTuple):
    """The total bytes that a call needs in the driver and in each task."""

    description: str
    driver: float
    task: float
    n_blocks: int
    advice: str

    @classmethod
    def from_estimate(
        cls, method: str, inputs: AlignedViews, estimate: MemoryEstimate
    ) -> MemoryRequirement:
        """Add the memory of the blocks and labels to a method's own `estimate`."""
        shapes = ", ".join(
            f"{name} {inputs.n_samples:,} × {feature_count:,}"
            for name, feature_count in inputs.feature_counts.items()
        )
        row_count = int(np.diff(inputs.block_offsets).max())
        block_bytes = _estimate_block_bytes(inputs, row_count)
        label_bytes = _estimate_label_bytes(inputs)
        temporary_bytes = min(
            3 * 8 * row_count * sum(inputs.feature_counts.values()), MAX_TEMPORARY_BYTES
        )
        bytes_by_advice = {
            estimate.advice: max(estimate.task, estimate.driver),
            "Store the inputs in smaller chunks": block_bytes,
            "Store the inputs without sample labels, in the same row order": label_bytes,
        }
        return cls(
            description=f"{method} on {shapes}",
            driver=estimate.driver + label_bytes,
            task=block_bytes + max(estimate.task, temporary_bytes),
            n_blocks=len(inputs.block_offsets) - 1,
            advice=max(bytes_by_advice, key=bytes_by_advice.__getitem__),
        )

    def compute_peak(self, *, includes_driver: bool = True) -> float:
        """Return the peak bytes of a process that runs tasks."""
        thread_count = min(get_resources().threads, self.n_blocks)
        return INTERPRETER_BYTES + includes_driver * self.driver + thread_count * self.task

    def require_fit(self, *, driver_on_worker: bool = False) -> None:
        """Raise `InputError` if a worker or the driver would run out of memory."""
        if self.driver + self.task < MIN_CHECKED_BYTES:
            return
        if get_client() is None:
            self._check_limit(self.compute_peak(), "this machine", get_resources().memory)
            return
        worker_bytes = self.compute_peak(includes_driver=driver_on_worker)
        self._check_limit(worker_bytes, "a worker", get_resources().memory)
        if not driver_on_worker:
            driver_bytes = INTERPRETER_BYTES + self.driver
            self._check_limit(driver_bytes, "this machine", get_local_resources().memory)

    def _check_limit(self, required_bytes: float, host: str, available_bytes: int) -> None:
        if required_bytes > available_bytes:
            raise InputError(
                f"{self.description} needs about {format_bytes(int(required_bytes))} of memory in "
                f"one process, but {host} has {format_bytes(available_bytes)}. {self.advice}, or "
                "increase the memory limit."
            )
