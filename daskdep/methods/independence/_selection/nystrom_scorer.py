"""Scores feature subsets by the Nyström approximation, in one pass per call.

Only pairs of rows from different folds enter the sums, which makes the estimate unbiased.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._selection.subset_scoring import (
    ColumnSelector,
    FeatureSubset,
    SubsetScorer,
)
from daskdep.views import RowBlock
from daskdep_workers.kernels.gram import GramMatrix, Kernel
from daskdep_workers.kernels.independence.selection_sums import (
    HsicGradient,
    compute_landmark_moments,
    compute_landmark_products,
)
from daskdep_workers.kernels.independence.sparse_columns import to_float32
from daskdep_workers.kernels.nystrom import select_landmarks
from daskdep_workers.kernels.seeding import assign_folds, draw_subsample, make_generator

FOLD_COUNT = 8
KERNEL_TOLERANCE = 0.01
MAX_LANDMARKS = 256
MAX_LANDMARK_CANDIDATES = 2048
MAX_TARGET_COLUMNS = 20


class _Folds(NamedTuple):
    assign: Callable[[np.ndarray], np.ndarray]
    """Maps sample indices to fold indices."""
    target_means: np.ndarray
    pair_count: float
    """The number of ordered pairs of rows from different folds."""

    def sort_rows(self, rows: RowBlock) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return x and the target sorted by fold, and the folds' offsets.

        The target is centered within each fold.
        """
        folds = self.assign(rows.indices).astype(np.int8)
        order = np.argsort(folds, kind="stable")
        target = rows["target"][:, : self.target_means.shape[1]] - self.target_means[folds]
        offsets = np.searchsorted(folds[order], np.arange(FOLD_COUNT + 1)).tolist()
        return to_float32(rows["x"]).take(order, axis=0), target.take(order, axis=0), offsets


class NystromScorer(SubsetScorer):
    @property
    def kernel_evaluation_count(self) -> float:
        return self.table.n_samples * MAX_LANDMARKS

    def compute_hsic(self, subsets: Sequence[FeatureSubset]) -> np.ndarray:
        landmarks = list(map(self._select_landmarks, subsets))
        summarize = partial(_sum_products, self._folds, subsets, landmarks, self.level_count)
        products = self.table.blocks.reduce(summarize, name="selection_trials")
        return np.array(list(map(self._compute_level_hsic, subsets, landmarks, products)))

    def compute_gradient(
        self, subset: FeatureSubset, select_tested: ColumnSelector | None = None
    ) -> HsicGradient:
        landmarks, folds = self._select_landmarks(subset), self._folds
        select_tested = select_tested or subset.take_columns
        summarize = partial(_sum_moments, folds, subset, landmarks, self.level_count, select_tested)
        products, moments = self.table.blocks.reduce(summarize, name="selection_round")
        moments = _whiten_sums(subset.derivative_kernel, landmarks, moments)
        constant, (linear, quadratic) = moments[..., :1], np.split(moments[..., 1:], 2, axis=-1)
        return HsicGradient(
            self._compute_level_hsic(subset, landmarks, products),
            _sum_across_folds(linear, linear) / folds.pair_count,
            _sum_across_folds(quadratic, constant) / folds.pair_count,
        )

    @cached_property
    def _folds(self) -> _Folds:
        seed = self.table.seed
        assign = partial(assign_folds, n=0, n_folds=FOLD_COUNT, seed=seed, contiguous=False)
        sums = self.table.blocks.reduce(partial(_sum_by_fold, assign), name="selection_folds")
        row_counts = sums[:, :1]
        means = sums[:, 1 : 1 + MAX_TARGET_COLUMNS] / np.maximum(row_counts, 1)
        pair_count = row_counts.sum() ** 2 - np.sum(row_counts**2)
        return _Folds(assign, means.astype(np.float32), pair_count)

    def _select_landmarks(self, subset: FeatureSubset) -> np.ndarray:
        x, rng = self.table.subsample["x"], make_generator(self.table.seed, "selection_landmarks")
        candidates = subset.take_columns(x)[draw_subsample(len(x), MAX_LANDMARK_CANDIDATES, 0)]
        kernel = subset.get_kernel(subset.level)
        nystrom = select_landmarks(
            kernel, candidates.astype(float), rng, tol=KERNEL_TOLERANCE, max_landmarks=MAX_LANDMARKS
        )
        return (nystrom.landmarks if nystrom.rank else candidates[:1]).astype(np.float32)

    def _compute_level_hsic(
        self, subset: FeatureSubset, landmarks: np.ndarray, products: np.ndarray
    ) -> np.ndarray:
        whitened = (
            _whiten_sums(subset.get_kernel(level), landmarks, sums)
            for level, sums in enumerate(products)
        )
        totals = np.array([_sum_across_folds(sums, sums) for sums in whitened])
        return totals / self._folds.pair_count


def _sum_by_fold(assign: Callable[[np.ndarray], np.ndarray], rows: RowBlock) -> np.ndarray:
    """Return each fold's row count and sum of the target."""
    indicators = assign(rows.indices) == np.arange(FOLD_COUNT)[:, None]
    return indicators @ np.column_stack([np.ones(len(rows)), rows["target"]])


def _sum_products(
    folds: _Folds,
    subsets: Sequence[FeatureSubset],
    landmarks: list[np.ndarray],
    level_count: int,
    rows: RowBlock,
) -> list[np.ndarray]:
    x, target, offsets = folds.sort_rows(rows)
    grams = (
        GramMatrix(subset.kernel, subset.take_columns(x), points)
        for subset, points in zip(subsets, landmarks, strict=True)
    )
    return [compute_landmark_products(gram, level_count, target, offsets) for gram in grams]


def _sum_moments(
    folds: _Folds,
    subset: FeatureSubset,
    landmarks: np.ndarray,
    level_count: int,
    select_tested: ColumnSelector,
    rows: RowBlock,
) -> tuple[np.ndarray, np.ndarray]:
    x, target, offsets = folds.sort_rows(rows)
    points = subset.take_columns(x)
    gram = GramMatrix(subset.kernel, points, landmarks)
    derivative = GramMatrix(subset.derivative_kernel, points, landmarks)
    return (
        compute_landmark_products(gram, level_count, target, offsets),
        compute_landmark_moments(derivative, target, select_tested(x), offsets),
    )


def _whiten_sums(kernel: Kernel, landmarks: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Convert sums of kernel values, by fold and landmark, to sums of Nyström features."""
    from scipy.linalg import cholesky, solve_triangular

    matrix = kernel(landmarks.astype(float), landmarks.astype(float))
    jitter = 1e-7 * matrix.trace() or 1  # Covers the rounding error of the float32 sums.
    factor = cholesky(matrix + jitter * np.eye(len(matrix)), lower=True)
    by_landmark = np.moveaxis(sums, 1, 0)
    whitened = solve_triangular(factor, by_landmark.reshape(len(factor), -1), lower=True)
    return np.moveaxis(whitened.reshape(by_landmark.shape), 0, 1)


def _sum_across_folds(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sum the products between different folds, over landmarks and target columns."""
    return (first * (second.sum(axis=0) - second)).sum(axis=(0, 1, 2))
