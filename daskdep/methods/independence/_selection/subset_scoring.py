"""The interface for the unbiased HSIC of subsets of the features with the target.

`selection_sums` defines the bandwidth levels, the derivative kernel and the gradient's terms.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._selection.table import SelectionTable
from daskdep.views import RowBlock
from daskdep_workers.kernels.gram import Kernel, compute_median_distance
from daskdep_workers.kernels.independence.kernel_sums import apply_u_centering
from daskdep_workers.kernels.independence.selection_sums import HsicGradient, iter_bandwidth_levels
from daskdep_workers.kernels.seeding import draw_subsample

type ColumnSelector = Callable[[np.ndarray], np.ndarray]
"""Maps a block of all features to the tested columns."""

BANDWIDTH_LEVEL_COUNT = 6
MAX_BANDWIDTH_FACTOR = np.sqrt(2)
"""The bandwidth at level 0, as a multiple of the median distance."""
NULL_ESTIMATE_ROWS = 256
MAX_MEDIAN_ROWS = 128
MIN_EFFECTIVE_PAIRS = 60
"""A bandwidth is too narrow if fewer pairs of rows account for the kernel matrix's norm."""


class FeatureSubset(NamedTuple):
    features: np.ndarray
    kernel: Kernel
    """At bandwidth level 0, the widest."""
    level: int
    """The bandwidth level in use."""

    def get_kernel(self, level: int) -> Kernel:
        factor = 2 ** (level / 2 if self.kernel.name == "gaussian" else level)
        return self.kernel._replace(bandwidth=self.kernel.bandwidth / factor)

    @property
    def derivative_kernel(self) -> Kernel:
        """The sensitivity to one more feature; approximate for the Laplace and distance kernels."""
        kernel = self.get_kernel(self.level)
        if kernel.name == "polynomial":
            return kernel._replace(degree=kernel.degree - 1)
        return kernel._replace(name="laplace") if kernel.name == "distance" else kernel

    def take_columns(self, x: np.ndarray) -> np.ndarray:
        return x.take(self.features, axis=1)


@dataclass
class SubsetScorer(ABC):
    """Computes HSIC and its gradient as means over pairs of distinct rows."""

    table: SelectionTable
    kernel: Kernel
    bandwidth: float | str

    @property
    def level_count(self) -> int:
        is_searched = self.bandwidth == "auto" and self.kernel.name in ("gaussian", "laplace")
        return BANDWIDTH_LEVEL_COUNT if is_searched else 1

    @property
    @abstractmethod
    def kernel_evaluation_count(self) -> float:
        """The cost of `compute_hsic` for one subset."""

    @abstractmethod
    def compute_hsic(self, subsets: Sequence[FeatureSubset]) -> np.ndarray:
        """Return HSIC by subset and bandwidth level."""

    @abstractmethod
    def compute_gradient(
        self, subset: FeatureSubset, select_tested: ColumnSelector | None = None
    ) -> HsicGradient:
        """Return HSIC of `subset`, and its gradient for the tested columns, by default its own."""

    @cached_property
    def _null_rows(self) -> RowBlock:
        """The rows from which median distances and null variances are estimated."""
        rows = self.table.subsample
        return rows.take(draw_subsample(len(rows), NULL_ESTIMATE_ROWS, self.table.seed, "few"))

    def make_subset(self, features: np.ndarray, level: int = 0) -> FeatureSubset:
        bandwidth = self.bandwidth
        if isinstance(bandwidth, str):
            stride = -(-len(self._null_rows) // MAX_MEDIAN_ROWS)
            points = self._null_rows["x"][::stride].take(features, axis=1)
            median = compute_median_distance(points) or 1.0
            bandwidth = median * MAX_BANDWIDTH_FACTOR if self.level_count > 1 else median
        return FeatureSubset(features, self.kernel._replace(bandwidth=float(bandwidth)), level)

    def compute_z_scores(self, subset: FeatureSubset, hsic: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each level's `hsic` over its null standard deviation, and the valid level count.

        The valid levels are the first ones, which satisfy `MIN_EFFECTIVE_PAIRS`, and at least one.
        """
        points, valid_count = subset.take_columns(self._null_rows["x"]), 0
        pair_count, kernel_norms = len(points) * (len(points) - 3), np.empty(len(hsic))
        for level, matrix in enumerate(
            iter_bandwidth_levels(subset.kernel(points, points), len(hsic))
        ):
            squares = np.square(apply_u_centering(matrix), dtype=float)
            total = squares.sum()
            kernel_norms[level] = np.sqrt(2 * total / pair_count) or np.inf
            if valid_count == level:
                valid_count += bool(total**2 > 2 * MIN_EFFECTIVE_PAIRS * np.vdot(squares, squares))
        target_norm = np.linalg.norm(self.table.target_variances)
        return self.table.n_samples * hsic / kernel_norms / target_norm, max(valid_count, 1)

    def estimate_cross_term_std(self, subset: FeatureSubset) -> float:
        """Return the null standard deviation of a standardized, independent column's cross term."""
        points, target = subset.take_columns(self._null_rows["x"]), self._null_rows["target"]
        derivative = subset.derivative_kernel(points, points).astype(float)
        np.fill_diagonal(derivative, 0)
        weights = apply_u_centering(derivative * apply_u_centering(target @ target.T))
        # These rows may miss a rare class, which the target's variances include.
        lower_bound = np.vdot(derivative, derivative) * np.sum(self.table.target_variances**2) / 2
        squared_norm = max(np.vdot(weights, weights), lower_bound)
        pair_count = len(points) * (len(points) - 3)
        return float(np.sqrt(2 * squared_norm / pair_count) / self.table.n_samples)
