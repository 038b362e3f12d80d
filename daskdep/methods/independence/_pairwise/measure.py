"""The interface of a dependence measure: encode each feature, sum over rows, then test."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep_workers.kernels.independence.feature_maps import fit_bin_encoder

type FeatureEncoder = Callable[[np.ndarray], np.ndarray]


class PairwiseResult(NamedTuple):
    """Arrays of features of x by features of y."""

    statistic: np.ndarray
    p_value: np.ndarray

    def mask_pairs(self, is_undefined: np.ndarray) -> PairwiseResult:
        if not is_undefined.any():
            return self
        return PairwiseResult(*(np.where(is_undefined, np.nan, values) for values in self))


@dataclass(frozen=True)
class DependenceMeasure[Encoder: FeatureEncoder, Sums](ABC):
    """A measure of dependence between single features.

    If `is_streamed`, the encoders are fitted on a subsample and `compute_sums` receives blocks of
    rows. Otherwise both receive all `n_samples` rows.
    """

    n_samples: int
    is_streamed: bool
    is_monotonic: ClassVar[bool] = True
    """If False, it detects any form of dependence, and treats class labels as one feature."""
    needs_reference: ClassVar[bool] = True
    """Whether `fit_encoder` reads its reference rows."""
    flops_per_row: ClassVar[float] = 0.5
    """The approximate cost of one pair of features, at 10 operations per nanosecond."""
    missing_flops_per_row: ClassVar[float] = 4
    """The additional cost if values are missing."""
    max_components: ClassVar[int] = 1
    """The number of components of a numeric feature in `design_test`."""
    whitens_components: ClassVar[bool] = False

    @property
    def sums_per_pair(self) -> int:
        """The approximate size of the sums of one pair of features."""
        return 1

    @abstractmethod
    def fit_encoder(self, reference: np.ndarray, class_count: int) -> Encoder:
        """Fit on `reference`, samples by features. `class_count` is 0 unless it is class codes.

        Missing values are NaN.
        """

    def encode_values(self, encoder: Encoder, values: np.ndarray) -> np.ndarray:
        """Convert samples by features to the form that `compute_sums` takes."""
        return encoder(values)

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Return the scores that `design_test` correlates if `is_monotonic`: by default ranks."""
        return fit_bin_encoder(values, len(values), as_ranks=True)(values).T

    def expand_residuals(self, residuals: np.ndarray) -> np.ndarray:
        """Convert samples by features to the features by components by samples of `design_test`."""
        return residuals.T[:, None]

    @abstractmethod
    def compute_sums(
        self, x_encoder: Encoder, x: np.ndarray, y_encoder: Encoder, y: np.ndarray, rows: PairRows
    ) -> Sums:
        """Return the additive summary of encoded rows. Missing values are encoded arbitrarily."""

    @abstractmethod
    def compute_result(self, sums: Sums, x_encoder: Encoder, y_encoder: Encoder) -> PairwiseResult:
        """Compute the statistics and p-values from the sums over all rows, if independent."""


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return 0 where `denominator` is 0, as for a feature whose values all lie in one bin."""
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 0)
