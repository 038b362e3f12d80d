"""The step rank: van der Waerden's normal scores, relative to a stored reference sample."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from daskdep.views.partitioning import Partition
from daskdep.views.rows import RawBlock
from daskdep.views.steps.operations import FeatureIndexer, Operation
from daskdep_workers.execution import identity
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import map_tasks

FLOAT32_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
MAX_REFERENCE_VALUES = 2**23
MIN_REFERENCE_ROWS = 1000
"""The default of scikit-learn's `QuantileTransformer`. Ranks are then within 1.6% (one s.e.)."""


@dataclass(frozen=True)
class RankOperation(Operation):
    reference: np.ndarray
    """(features, reference rows), each feature's values in ascending order, and NaN last."""

    def apply(self, values: np.ndarray, rows: slice, features: FeatureIndexer) -> np.ndarray:
        from scipy.special import ndtri

        reference = self.reference[features]
        sizes = np.count_nonzero(~np.isnan(reference), axis=1)
        ranks = np.array(list(map(_compute_ranks, np.ascontiguousarray(values.T), reference))).T
        scores = np.where(np.isnan(values), np.nan, ndtri(ranks / (sizes + 1)))
        return scores.astype(values.dtype, order="C")


def _compute_ranks(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Ties get their mean rank, and a value between two ranks gets their midpoint."""
    order, ranks = np.argsort(values), np.empty(len(values))
    ordered = values[order]
    # An earlier step rounds equal counts differently in another dtype than that of the fit.
    tolerance = (
        0 if values.dtype == reference.dtype else FLOAT32_TOLERANCE * np.abs(np.nan_to_num(ordered))
    )
    left, right = (
        reference.searchsorted(ordered - tolerance),
        reference.searchsorted(ordered + tolerance, "right"),
    )
    ranks[order] = (left + right + 1) / 2
    return ranks


def collect_reference(partition: Partition, feature_count: int, seed: int) -> np.ndarray:
    """Return the sorted values of all rows, or of a seeded subsample, as (rows, features)."""
    size = max(MAX_REFERENCE_VALUES // feature_count, MIN_REFERENCE_ROWS)
    indices = draw_subsample(partition.block_offsets[-1], size, seed)
    calls = partition.zip_views(partial(_select_rows, indices), partition.raw_blocks)
    return np.sort(np.concatenate(map_tasks(identity, calls, name="rank")), axis=0)


def _select_rows(indices: np.ndarray, start: int, block: RawBlock) -> np.ndarray:
    first, last = np.searchsorted(indices, [start, start + len(block.values)])
    return block.values[indices[first:last] - start]
