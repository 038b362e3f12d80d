"""The settings under `daskdep` in Dask's configuration, with their defaults."""

from typing import Any

import dask

DEFAULT_SETTINGS = {
    "checkpoint-seconds": 10,
    "lost-after": 15,
    "max-block-rows": 2**18,
    "column-block-bytes": 12 * 2**20,  # As float64.
    "max-column-block-bytes": 256 * 2**20,
    "max-selection-values": 2**23,
    "progress-delay-seconds": 1.0,
    "task-batch-size": 0,  # 0 scales with the cluster's thread count.
    "cache-fraction": 0.4,  # Of the workers' memory. Dask starts to spill at 0.6.
    "in-memory-cache-bytes": 48 * 2**20,
    "max-loaded-labels": 2**18,
    "ingest-chunk-bytes": 16 * 2**20,
}
PARTITION_SETTINGS = (
    "max-block-rows",
    "column-block-bytes",
    "max-column-block-bytes",
    "max-selection-values",
)
"""A checkpoint is valid only under the same values of these."""


def get_setting(name: str) -> Any:
    return dask.config.get(f"daskdep.{name}", DEFAULT_SETTINGS[name])
