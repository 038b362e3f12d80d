"""The cross-covariance of two views on any subset of the folds, as a linear operator."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._step_regression import DesignSums, StepRegression
from daskdep.stats.folds import FoldAssigner
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.canonical.sparse_views import cast_dense_view, concatenate_rows
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.kernels.sparse_moments import multiply_transposed

MAX_ALWAYS_EXPLICIT_ENTRIES = 4 * 10**6
"""Up to this size the matrix is formed explicitly, for any number of rows."""
MAX_FLOAT64_ENTRIES = 250_000
"""Above this size, standardized features are multiplied in float32, which is twice as fast."""
POWER_ITERATIONS = 3
OVERSAMPLING = 7
TILE_ROWS = 64

type CrossCovarianceFolds = FoldProducts | FoldRows


@dataclass(frozen=True)
class CrossCovariance:
    """C = left @ right - x_correction @ y_correction.T, up to a factor.

    If `right` is None, `left` is the explicit product. The low-rank correction holds the centering
    and the deflations.
    """

    left: np.ndarray
    right: np.ndarray | None
    x_correction: np.ndarray
    y_correction: np.ndarray
    sketch: tuple[np.ndarray, np.ndarray] | None = None
    """An orthonormal basis of the leading right singular vectors, and C times that basis."""

    @property
    def dtype(self) -> np.dtype:
        """That of the products. Sparse rows have none of their own."""
        return getattr(self.left, "dtype", np.dtype(np.float64))

    def matmat(self, y_weights: np.ndarray) -> np.ndarray:
        """Return C @ y_weights."""
        cast = y_weights.astype(self.dtype, copy=False)
        product = self.left @ (cast if self.right is None else self.right @ cast)
        return product - self.x_correction @ (self.y_correction.T @ y_weights)

    def rmatmat(self, x_weights: np.ndarray) -> np.ndarray:
        """Return C.T @ x_weights."""
        product = x_weights.T.astype(self.dtype, copy=False) @ self.left
        product = product if self.right is None else product @ self.right
        return product.T - self.y_correction @ (self.x_correction.T @ x_weights)

    def deflate_pair(self, u: np.ndarray, v: np.ndarray) -> CrossCovariance:
        """Return C - Cv uᵀC / uᵀCv, which removes a factor also from the unselected features."""
        x_image, y_image = self.matmat(v[:, None]), self.rmatmat(u[:, None])
        value = float(u @ x_image[:, 0])
        if value <= 1e-12 * np.linalg.norm(x_image):
            return self
        sketch = self.sketch
        if sketch is not None:
            sketch = sketch[0], sketch[1] - x_image @ (y_image.T @ sketch[0]) / value
        return replace(
            self,
            sketch=sketch,
            x_correction=np.hstack([self.x_correction, x_image / value]),
            y_correction=np.hstack([self.y_correction, y_image]),
        )

    def add_sketch(self, seed: int, n_components: int = 1) -> CrossCovariance:
        """Find the leading singular subspace by power iteration, once for all deflations."""
        y_count, rng = len(self.y_correction), make_generator(seed, "sparse_starts")
        basis = rng.standard_normal((y_count, min(n_components + OVERSAMPLING, y_count)))
        for _ in range(POWER_ITERATIONS):
            basis = np.linalg.qr(self.rmatmat(self.matmat(basis)))[0]
        return replace(self, sketch=(basis, self.matmat(basis)))

    def make_initial_weights(self, seed: int) -> np.ndarray:
        """Return y weights as columns: the top singular vector, and the largest entry's feature.

        The second finds a very sparse pair that the noise of many features masks in the first.
        """
        if self.sketch is None:
            return self.add_sketch(seed).make_initial_weights(seed)
        y_count, (basis, image) = len(self.y_correction), self.sketch
        singular_vector = basis @ np.linalg.svd(image, full_matrices=False)[2][0]
        if self.right is not None:
            return singular_vector[:, None]
        column_maxima = np.zeros(y_count)
        x_correction = self.x_correction.astype(self.dtype)
        y_correction = self.y_correction.astype(self.dtype)
        for start in range(0, len(x_correction), TILE_ROWS):
            tile = np.dot(x_correction[start : start + TILE_ROWS], y_correction.T)
            tile -= self.left[start : start + TILE_ROWS]
            np.maximum(column_maxima, np.abs(tile, out=tile).max(axis=0), out=column_maxima)
        return np.column_stack([singular_vector, np.arange(y_count) == column_maxima.argmax()])


class FoldProducts(NamedTuple):
    """For each fold: its number of rows, the sums of x and of y, and xᵀy."""

    sizes: np.ndarray
    x_sums: np.ndarray
    y_sums: np.ndarray
    products: list[np.ndarray]

    def pool_folds(self, counts: np.ndarray) -> CrossCovariance:
        """Return the cross-covariance on the folds whose count is 1."""
        product = _add_matrices([self.products[fold] for fold in np.flatnonzero(counts)])
        x_mean = counts @ self.x_sums / (counts @ self.sizes)
        return CrossCovariance(product, None, x_mean[:, None], (counts @ self.y_sums)[:, None])

    def merge_folds(self, first: int) -> FoldProducts:
        """Merge fold `first` and all later ones."""
        starts = np.arange(first + 1)
        sizes, x_sums, y_sums = (np.add.reduceat(values, starts) for values in self[:3])
        products = [*self.products[:first], _add_matrices(self.products[first:])]
        return FoldProducts(sizes, x_sums, y_sums, products)


def _sum_rows(view: np.ndarray) -> np.ndarray:
    return np.ones(len(view), getattr(view, "dtype", np.float64)) @ view


def _add_matrices(matrices: list[np.ndarray]) -> np.ndarray:
    total = matrices[0].copy()
    for matrix in matrices[1:]:
        total += matrix
    return total


class FoldRows(NamedTuple):
    """The rows themselves, for views whose products would take more memory."""

    sizes: np.ndarray
    x: np.ndarray
    y: np.ndarray
    fold_indices: np.ndarray

    def pool_folds(self, counts: np.ndarray) -> CrossCovariance:
        is_used = counts[self.fold_indices] > 0
        x, y = (self.x, self.y) if is_used.all() else (self.x[is_used], self.y[is_used])
        return CrossCovariance(x.T, y, _sum_rows(x)[:, None] / len(x), _sum_rows(y)[:, None])

    def merge_folds(self, first: int) -> FoldRows:
        sizes = np.add.reduceat(self.sizes, np.arange(first + 1))
        return FoldRows(sizes, self.x, self.y, np.minimum(self.fold_indices, first))


class RefittedFolds(NamedTuple):
    """Folds whose subsets refit the steps anomalies and detrend."""

    folds: CrossCovarianceFolds
    regression: StepRegression
    sums: DesignSums

    @property
    def sizes(self) -> np.ndarray:
        return self.folds.sizes

    def pool_folds(self, counts: np.ndarray) -> CrossCovariance:
        """(X - DA)ᵀ(Y - DB) = XᵀY - AᵀDᵀY - (DᵀX - DᵀDA)ᵀB, where the design D also centers."""
        covariance = self.folds.pool_folds(counts)
        if counts.all():
            return covariance
        a, b = self.regression.fit_coefficients(self.sums, counts)
        gram, x, y = (
            np.tensordot(counts, own, 1) for own in (self.sums.grams, *self.sums.products[:2])
        )
        return replace(
            covariance,
            x_correction=np.vstack([a, x - gram @ a]).T,
            y_correction=np.vstack([y, b]).T,
        )


class FoldedRows(NamedTuple):
    """The rows of x and y, their folds, and each fold's cross-covariance."""

    blocks: BlockCollection[RowBlock]
    assign_folds: FoldAssigner
    folds: CrossCovarianceFolds

    def merge_folds(self, first: int) -> FoldedRows:
        assign_folds = partial(_assign_merged_folds, first, self.assign_folds)
        return FoldedRows(self.blocks, assign_folds, self.folds.merge_folds(first))


def _assign_merged_folds(first: int, assign_folds: FoldAssigner, rows: RowBlock) -> np.ndarray:
    return np.minimum(assign_folds(rows), first)


def prefers_explicit_matrix(n_samples: int, x_count: int, y_count: int, n_folds: int) -> bool:
    """Return whether `FoldProducts` is used, given the feature counts of x and y."""
    values_per_fold = n_samples * (x_count + y_count) // n_folds
    return x_count * y_count <= max(MAX_ALWAYS_EXPLICIT_ENTRIES, values_per_fold)


def load_folded_rows(
    data: BlockDataset, assign_folds: FoldAssigner, n_folds: int, rows: RowBlock | None = None
) -> FoldedRows:
    """Collect the folds' products, or their rows, in one pass. `rows` replace those of `data`."""
    blocks = data.blocks if rows is None else BlockCollection.from_block(rows)
    x_count, y_count = data.views["x"].feature_count, data.views["y"].feature_count
    is_float32 = data.options.scale and x_count * y_count > MAX_FLOAT64_ENTRIES
    dtype = np.float32 if is_float32 else np.float64
    if prefers_explicit_matrix(data.n_samples, x_count, y_count, n_folds):
        summarize = partial(compute_fold_products, assign_folds, n_folds, dtype)
        return FoldedRows(blocks, assign_folds, blocks.reduce(summarize, name="cross_products"))
    loaded = blocks.compute(name="load")
    x, y = (
        cast_dense_view(concatenate_rows([own[name] for own in loaded]), dtype) for name in "xy"
    )
    fold_indices = np.concatenate(list(map(assign_folds, loaded)))
    sizes = np.bincount(fold_indices, minlength=n_folds)
    return FoldedRows(blocks, assign_folds, FoldRows(sizes, x, y, fold_indices))


def compute_fold_products(
    assign_folds: FoldAssigner, n_folds: int, dtype: type, rows: RowBlock
) -> FoldProducts:
    masks = assign_folds(rows) == np.arange(n_folds)[:, None]
    folds = [[cast_dense_view(rows[name][mask], dtype) for name in "xy"] for mask in masks]
    x_sums, y_sums = (np.array(list(map(_sum_rows, view))) for view in zip(*folds, strict=True))
    products: list[np.ndarray] = [
        multiply_transposed(x, y).astype(dtype, copy=False) for x, y in folds
    ]
    return FoldProducts(masks.sum(axis=1), x_sums, y_sums, products)
