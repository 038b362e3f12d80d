"""The data of feature selection: the features and the target's kernel features, in float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.kernel_approximation import fit_nystrom, get_kernel_points, get_subsample
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.independence.sparse_columns import take_columns, to_float32
from daskdep_workers.kernels.moments import Moments, compute_moments, merge_moments
from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.kernels.sparse_rows import SparseRows

TARGET_KERNEL_TOLERANCE = 1e-4
MAX_TARGET_LANDMARKS = 128
MAX_MAGNITUDE = 1e14
"""Sums of squares of larger values, or of those below its inverse, leave the range of float32."""
MIN_RELATIVE_TARGET_VARIANCE = 1e-9
MIN_EXPLAINED_TARGET_VARIANCE = 0.9


class TargetDistribution(NamedTuple):
    """The target's features for each class, or for each row of the subsample."""

    values: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True)
class SelectionTable:
    """Blocks with the views "x" and "target", and the codes of any class labels and groups.

    The inner products of the rows of "target" approximate the centered kernel of y. Its columns
    are centered, uncorrelated and in decreasing order of variance. "x" may be `SparseRows`, except
    in memory and in the subsample.
    """

    blocks: BlockCollection[RowBlock]
    subsample: RowBlock
    """All rows, if the blocks are in memory."""
    n_samples: int
    feature_count: int
    seed: int
    has_classes: bool
    target_variances: np.ndarray
    target_distribution: TargetDistribution
    variance_inflation: np.ndarray
    """The factor by which the design inflates each feature's null variance with the target."""
    encode_target: Callable[[RowBlock], np.ndarray] | None = None
    """Computes "target" from "y", in double precision. A table of residuals has none."""

    def with_rows(self, rows: RowBlock) -> SelectionTable:
        """Return a table in memory that consists of `rows`."""
        blocks = BlockCollection.from_block(rows)
        return replace(self, blocks=blocks, subsample=rows, n_samples=len(rows))

    def load_rows(self) -> SelectionTable:
        if self.blocks.is_in_memory:
            return self
        return self.with_rows(
            concatenate_blocks(self.blocks.map(_densify_block).compute(name="load"))
        )

    def persist(self) -> SelectionTable:
        """Cache the blocks for repeated passes, if they fit in memory."""
        nbytes = 4 * self.n_samples * (self.feature_count + len(self.target_variances) + 4)
        return replace(self, blocks=self.blocks.persist(nbytes))

    def select_features(self, features: np.ndarray) -> SelectionTable:
        table = self._map_rows(partial(_take_features, features))
        inflation = self.variance_inflation[features]
        return replace(table, feature_count=len(features), variance_inflation=inflation)

    def filter_rows(self, select: Callable[[RowBlock], RowBlock], n_samples: int) -> SelectionTable:
        """Keep the `n_samples` rows that `select` returns."""
        return replace(self._map_rows(select), n_samples=n_samples)

    def _map_rows(self, function: Callable[[RowBlock], RowBlock]) -> SelectionTable:
        blocks = self.blocks.map(function)
        subsample = blocks[0] if blocks.is_in_memory else function(self.subsample)
        return replace(self, blocks=blocks, subsample=subsample)


def build_table(data: BlockDataset, target_kernel: Kernel) -> SelectionTable:
    """Fit the target's kernel features by kernel PCA, in one pass over y alone."""
    nystrom = fit_nystrom(
        data, "y", target_kernel, tol=TARGET_KERNEL_TOLERANCE, max_landmarks=MAX_TARGET_LANDMARKS
    )
    summarize = partial(_compute_target_moments, nystrom)
    moments = data.select_views("y").reduce(summarize, merge_moments, name="target")
    variances, axes = np.linalg.eigh(moments.covariance)
    if not variances.max(initial=0) > 1e-12 * np.sum(moments.mean**2):
        raise InputError("The kernel matrix of y is constant. Pass a smaller bandwidth for y.")
    _require_float32_range("x", float(np.ptp(get_subsample(data)["x"])))
    _require_float32_range("y", float(np.sqrt(variances[-1])))
    components = np.flatnonzero(variances > MIN_RELATIVE_TARGET_VARIANCE * variances[-1])[::-1]
    variances, axes = variances[components], axes[:, components]
    mean = moments.mean @ axes

    encode_target = partial(_encode_target, nystrom, axes, mean)
    convert = partial(_convert_block, encode_target)
    subsample, feature_count = convert(get_subsample(data)), data.views["x"].feature_count
    if data.views["y"].holds_class_codes:
        distribution = TargetDistribution(axes - mean, moments.mean)
    else:
        probabilities = np.full(len(subsample), 1 / len(subsample))
        distribution = TargetDistribution(subsample["target"], probabilities)
    is_complete = len(subsample) == data.n_samples
    return SelectionTable(
        BlockCollection.from_block(subsample) if is_complete else data.blocks.map(convert),
        subsample,
        data.n_samples,
        feature_count,
        data.options.seed,
        data.views["y"].holds_class_codes,
        variances,
        distribution,
        np.ones(feature_count),
        encode_target,
    )


def count_leading_columns(variances: np.ndarray) -> int:
    """Return the number of the target's columns that the tests of a numeric target use."""
    explained = variances.cumsum() / variances.sum()
    return int(np.searchsorted(explained, MIN_EXPLAINED_TARGET_VARIANCE)) + 1


def _require_float32_range(view: str, magnitude: float) -> None:
    if magnitude and not 1 / MAX_MAGNITUDE < magnitude < MAX_MAGNITUDE:
        raise InputError(
            f"{view} has values of magnitude {magnitude:.0e}; feature selection in single "
            f"precision requires {1 / MAX_MAGNITUDE:.0e} to {MAX_MAGNITUDE:.0e}. Rescale {view}, "
            "or pass scale=True."
        )


def _compute_target_moments(nystrom: NystromMap, rows: RowBlock) -> Moments:
    return compute_moments([nystrom.compute_features(get_kernel_points(rows, "y", nystrom.kernel))])


def _encode_target(
    nystrom: NystromMap, axes: np.ndarray, mean: np.ndarray, rows: RowBlock
) -> np.ndarray:
    return nystrom.compute_features(get_kernel_points(rows, "y", nystrom.kernel), axes) - mean


def _convert_block(encode_target: Callable[[RowBlock], np.ndarray], rows: RowBlock) -> RowBlock:
    x = rows["x"] if isinstance(rows["x"], SparseRows) else to_float32(rows["x"])
    values = {"x": x, "target": encode_target(rows).astype(np.float32)}
    codes = {name: array for name, array in rows.values.items() if array.ndim == 1}
    return RowBlock(rows.indices, values | codes)


def _take_features(features: np.ndarray, rows: RowBlock) -> RowBlock:
    x: Any = take_columns(rows["x"], features)
    return RowBlock(rows.indices, rows.values | {"x": x})


def _densify_block(rows: RowBlock) -> RowBlock:
    return RowBlock(rows.indices, rows.values | {"x": to_float32(rows["x"])})
