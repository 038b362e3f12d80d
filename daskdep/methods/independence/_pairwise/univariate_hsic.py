"""HSIC between single features."""

from functools import reduce
from typing import ClassVar

import numpy as np

from daskdep.methods.independence._pairwise.component_test import ComponentSums
from daskdep.methods.independence._pairwise.measure import DependenceMeasure, PairwiseResult
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep_workers.kernels.independence.feature_maps import GaussianEncoder, fit_gaussian_encoder
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.patterns import add_summaries

MAX_BATCH_VALUES = 2**19
MIN_BATCH_ROWS = 256


class UnivariateHsic(DependenceMeasure[GaussianEncoder, ComponentSums]):
    """HSIC with a Gaussian kernel of median bandwidth on each feature, and the spectral null."""

    is_monotonic: ClassVar[bool] = False
    flops_per_row: ClassVar[float] = 80
    missing_flops_per_row: ClassVar[float] = 160
    max_components: ClassVar[int] = 5

    @property
    def sums_per_pair(self) -> int:
        return 256

    def fit_encoder(self, reference: np.ndarray, class_count: int) -> GaussianEncoder:
        return fit_gaussian_encoder(reference, class_count)

    def encode_values(self, encoder: GaussianEncoder, values: np.ndarray) -> np.ndarray:
        """The components are many times larger, so `compute_sums` encodes one batch at a time."""
        return values

    def expand_residuals(self, residuals: np.ndarray) -> np.ndarray:
        return fit_gaussian_encoder(residuals)(residuals)

    def compute_sums(
        self,
        x_encoder: GaussianEncoder,
        x: np.ndarray,
        y_encoder: GaussianEncoder,
        y: np.ndarray,
        rows: PairRows,
    ) -> ComponentSums:
        component_count = x_encoder.means.size + y_encoder.means.size
        size = max(MAX_BATCH_VALUES // component_count, MIN_BATCH_ROWS)
        sums = (
            ComponentSums.from_components(
                x_encoder(x[batch]), y_encoder(y[batch]), rows.take(batch)
            )
            for batch in iter_slices(len(x), size)
        )
        return reduce(add_summaries, sums)

    def compute_result(
        self, sums: ComponentSums, x_encoder: GaussianEncoder, y_encoder: GaussianEncoder
    ) -> PairwiseResult:
        return sums.compute_result()
