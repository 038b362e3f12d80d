"""The HSIC test with one kernel for each view, on all rows, which must be independent."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.independence._estimate import HsicEstimate
from daskdep.methods.independence._exact import compute_exact_estimate
from daskdep.methods.independence._kernel_matrices import (
    Kernels,
    NystromMaps,
    assemble_kernel_matrices,
    compute_nystrom_features,
)
from daskdep.methods.independence._landmarks import fit_nystrom_maps
from daskdep.methods.independence._nystrom import NystromEstimate, compute_nystrom_estimate
from daskdep.methods.independence._permutation_statistics import (
    estimate_landmark_flops,
    make_landmark_statistic,
    make_matrix_statistic,
)
from daskdep.stats.null_distributions import compute_gamma_tail, compute_spectral_tail
from daskdep.stats.permutation_test import (
    PermutationStatistic,
    draw_permutations,
    run_permutation_test,
)
from daskdep.views import BlockDataset

type Null = Literal["auto", "permutation", "gamma", "spectral", "time"]

MAX_AUTO_PERMUTATION_ROWS = 500
MAX_OUTLIER_VARIANCE_RATIO = 0.1
"""Above this the spectral null is inaccurate, and "auto" uses permutations with more rows too."""
MAX_AUTO_PERMUTATION_FLOPS = 1e8
"""Per draw."""
MAX_MATRIX_ROWS = 2000
"""Up to this many rows, permutations use whole kernel matrices."""
MAX_PERMUTED_VALUES = 2**24
"""Rows times the sum of the numbers of landmarks and features."""


@dataclass
class HsicTest:
    """One test of independence. The statistic is exact if `maps` is None."""

    data: BlockDataset
    kernels: Kernels
    maps: NystromMaps | None
    null: Null
    n_permutations: int | None
    tol: float
    chosen: dict[str, str | int] = field(default_factory=dict)
    """The choices that `compute_p_value` makes."""
    notes: list[str] = field(default_factory=list)

    @cached_property
    def null_maps(self) -> NystromMaps:
        """Resampling many rows uses landmarks even if the statistic is exact."""
        return self.maps or fit_nystrom_maps(self.data, self.kernels, None, self.tol)

    @cached_property
    def nystrom(self) -> NystromEstimate:
        return compute_nystrom_estimate(self.data, self.null_maps)

    @cached_property
    def estimate(self) -> HsicEstimate:
        if self.maps:
            return self.nystrom.estimate
        return compute_exact_estimate(self.data, self.kernels)

    def compute_p_value(self) -> float:
        null = self.chosen["null"] = self._choose_null() if self.null == "auto" else self.null
        if null != "permutation":
            return _compute_asymptotic_p_value(self.estimate, null)
        p_value, self.chosen["n_permutations"] = run_permutation_test(
            self._make_permutation_statistic(),
            draw_permutations,
            self.n_permutations,
            name="hsic_null",
            seed=self.data.options.seed,
        )
        return p_value

    def _choose_null(self) -> Null:
        n_samples = self.estimate.n_samples
        if n_samples <= MAX_AUTO_PERMUTATION_ROWS:
            return "permutation"
        if self.estimate.outlier_variance_ratio < MAX_OUTLIER_VARIANCE_RATIO:
            return "spectral"
        if n_samples <= MAX_MATRIX_ROWS or (
            self._can_load_features()
            and estimate_landmark_flops(n_samples, self.null_maps) < MAX_AUTO_PERMUTATION_FLOPS
        ):
            return "permutation"
        self.notes.append(
            "A few rare or extreme samples dominate the statistic, so the spectral p_value is "
            "approximate, and biased downward in the far tail."
        )
        return "spectral"

    def _can_load_features(self) -> bool:
        column_count = sum(
            nystrom.rank + nystrom.landmarks.shape[1] for nystrom in self.null_maps.values()
        )
        return self.data.n_samples * column_count <= MAX_PERMUTED_VALUES

    def _make_permutation_statistic(self) -> PermutationStatistic:
        n_samples = self.estimate.n_samples
        if n_samples <= MAX_MATRIX_ROWS and not self.maps:
            return make_matrix_statistic(assemble_kernel_matrices(self.data, self.kernels))
        if n_samples <= MAX_MATRIX_ROWS and len(self.kernels) == 2:
            views = compute_nystrom_features(self.data.load_rows(), self.null_maps)
            return make_matrix_statistic(np.array([features @ features.T for features in views]))
        if n_samples <= MAX_MATRIX_ROWS or self._can_load_features():
            return make_landmark_statistic(self.data.load_rows(), self.null_maps)
        raise InputError(
            f'n_samples={n_samples:,} exceeds the memory limit of null="permutation". Use '
            'null="spectral", which is accurate at this size, or a smaller n_landmarks.'
        )


def _compute_asymptotic_p_value(estimate: HsicEstimate, null: Null) -> float:
    null_std = np.sqrt(max(estimate.null_variance, 0))
    if not null_std > 1e-7 * estimate.null_mean:  # Every permutation gives the same statistic.
        return 1.0
    z_score = (estimate.statistic - estimate.null_mean) / null_std
    if null == "gamma":
        return float(compute_gamma_tail(z_score, 2 * null_std / estimate.null_mean))
    return float(compute_spectral_tail(np.array([z_score]), estimate.null_weights[None])[0])
