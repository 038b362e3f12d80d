"""The lengths of straight line segments in the Fisher metric of a `ClassMixture`.

Rows are given by their logits. On the segment from logits a to logits b, class c has the
unnormalized probability q_c(t) = Σ_k ψ_kc exp((1 - t) a_k) exp(t b_k). The length is the integral
of the speed, which is the standard deviation of q'_c / q_c under p(c) ∝ q_c. Both q and q' are sums
of products of a factor of a and a factor of b, so for a tile of pairs they are matrix products.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.memberships import MIN_LOGIT, iter_row_batches
from daskdep_workers.kernels.metric.fisher import compute_fisher_factors, exponentiate_logits
from daskdep_workers.kernels.slicing import iter_slices

TILE_COLUMNS = 64
TILE_CLASS_ROWS = 192
"""Rows times classes. Products of this shape stay in the cache, and BLAS does not pack them."""
MAX_PANEL_BYTES = 16 * 2**20
"""The size of the right-hand factors that are precomputed for a panel of adjacent tiles."""
MAX_FLOAT32_LOGIT_RANGE = 120.0
"""If the median row's logits span more than this, too many pairs would underflow in float32."""


class ExponentRange(NamedTuple):
    """Keeps factors within the range of `dtype`, as exp(shift + max(logit, min_logit)).

    A pair whose terms are all near the lower bound is recomputed with a shift of its own.
    """

    dtype: type[np.floating]
    shift: float
    min_logit: float

    def exponentiate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(np.maximum(logits, self.min_logit) + self.shift)

    @property
    def min_normalizer(self) -> float:
        """The smallest Σ_c q_c that the lower bound does not affect."""
        return float(np.exp(2 * self.shift + 0.6 * self.min_logit))


FLOAT64_RANGE = ExponentRange(np.float64, 0.0, MIN_LOGIT)
FLOAT32_RANGE = ExponentRange(np.float32, 36.0, -72.0)


def compute_local_distances(
    starts: np.ndarray, ends: np.ndarray, class_proportions: np.ndarray
) -> np.ndarray:
    """Return √(dxᵀ J dx) from each of `starts` to each of `ends`, with J evaluated at the start."""
    distances = np.empty((len(starts), len(ends)))
    panels = [(part, ends[part].T.copy()) for part in iter_slices(len(ends), 4 * TILE_COLUMNS)]
    for rows in iter_slices(len(starts), _choose_tile_rows(class_proportions)):
        factors = compute_fisher_factors(starts[rows], class_proportions)
        start_scores = np.einsum("cnk,nk->cn", factors, starts[rows])
        for columns, panel in panels:
            end_scores = factors.reshape(-1, len(class_proportions)) @ panel
            distances[rows, columns] = _compute_difference_norms(
                end_scores.reshape(*start_scores.shape, -1), start_scores
            )
    return distances


class LineMetric(NamedTuple):
    """The length of a segment by the trapezoidal rule with `n_steps` intervals.

    This is the mean of both directions of Klami's T-point approximation, a left Riemann sum: the
    two directions evaluate the speed at the same points except for the endpoints.
    """

    class_proportions: np.ndarray
    n_steps: int
    allows_float32: bool = False
    """Whether tiles may use float32, which is twice as fast and accurate to about 1e-5."""

    @property
    def dtype(self) -> type[np.floating]:
        """The dtype in which to store a matrix of these distances."""
        return np.float32 if self.allows_float32 else np.float64

    def compute_cross_distances(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the distance from each of `starts` to each of `ends`."""
        speeds = compute_local_distances(starts, ends, self.class_proportions)
        speeds += compute_local_distances(ends, starts, self.class_proportions).T
        speeds *= 0.5
        return self._integrate_tiles(speeds, starts, ends, upper_only=False)

    def compute_pairwise_distances(self, logits: np.ndarray) -> np.ndarray:
        """Return an exactly symmetric matrix with a zero diagonal, computing only one triangle."""
        distances = compute_local_distances(logits, logits, self.class_proportions)
        _symmetrize(distances, 0.5)
        _symmetrize(self._integrate_tiles(distances, logits, logits, upper_only=True), 0.0)
        return distances

    def compute_candidate_distances(
        self,
        starts: np.ndarray,
        ends: np.ndarray,
        candidates: np.ndarray,
        *,
        directed: bool = False,
    ) -> np.ndarray:
        """Return the distance from each `starts[i]` to `ends[candidates[i]]`.

        With `directed` it is the left Riemann sum, not the mean of both directions.
        """
        weights = np.full(self.n_steps + 1, 1 / self.n_steps)
        weights[[0, -1]] *= (1, 0) if directed else (0.5, 0.5)
        distances, count = np.empty(candidates.shape), candidates.shape[1]
        for rows in iter_row_batches(len(starts), 2 * count * len(self.class_proportions)):
            origins = np.repeat(starts[rows].T, count, axis=1)
            changes = np.subtract(ends.take(candidates[rows].ravel(), axis=0).T, origins, order="C")
            distances[rows] = self._integrate_pairs(origins, changes, weights).reshape(-1, count)
        return distances

    def _integrate_pairs(
        self, starts: np.ndarray, changes: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the lengths of segments that are given as kernels by pairs.

        If no logit can underflow, each step updates the exponentials by one multiplication.
        """
        is_in_range = min(starts.min(), (starts + changes).min()) > MIN_LOGIT
        terms = exponentiate_logits(starts)
        ratios = np.exp(changes / self.n_steps) if is_in_range else None
        lengths = np.zeros(starts.shape[1])
        for step, weight in enumerate(weights):
            if step and ratios is not None:
                terms *= ratios
            elif step:
                logits = starts + changes * (step / self.n_steps)
                terms = exponentiate_logits(logits - logits.max(axis=0))
            unnormalized = self.class_proportions.T @ terms
            derivatives = self.class_proportions.T @ (terms * changes)
            _add_speeds(unnormalized, derivatives, weight, 0.0, lengths)
        return lengths

    def _integrate_tiles(
        self, speeds: np.ndarray, starts: np.ndarray, ends: np.ndarray, *, upper_only: bool
    ) -> np.ndarray:
        """Convert the mean speeds at the endpoints to distances, in place."""
        if self.n_steps == 1:
            return speeds
        exponents = self._choose_exponent_range(starts, ends)
        tiles = list(iter_slices(len(ends), TILE_COLUMNS))
        tile_rows = _choose_tile_rows(self.class_proportions)
        tile_bytes = 16 * TILE_COLUMNS * len(self.class_proportions) * self.n_steps
        for panel in iter_slices(len(tiles), max(MAX_PANEL_BYTES // tile_bytes, 1)):
            right_factors = [
                (columns, self._compute_right_factors(ends[columns], exponents))
                for columns in tiles[panel]
            ]
            row_count = tiles[panel][-1].stop if upper_only else len(starts)
            for rows in iter_slices(row_count, tile_rows):
                left = self._compute_left_factors(starts[rows], exponents)
                for columns, right in right_factors:
                    if not upper_only or columns.stop > rows.start:
                        speeds[rows, columns] += self._sum_interior_speeds(left, right, exponents)
        speeds /= self.n_steps
        for row in np.flatnonzero(~np.isfinite(speeds.sum(axis=1))):
            underflowed = np.flatnonzero(~np.isfinite(speeds[row]))
            speeds[row, underflowed] = self.compute_candidate_distances(
                starts[row : row + 1], ends, underflowed[None]
            )[0]
        return speeds

    def _choose_exponent_range(self, starts: np.ndarray, ends: np.ndarray) -> ExponentRange:
        median_range = -np.median(np.r_[starts.min(axis=1), ends.min(axis=1)])
        uses_float32 = self.allows_float32 and median_range < MAX_FLOAT32_LOGIT_RANGE
        return FLOAT32_RANGE if uses_float32 else FLOAT64_RANGE

    @property
    def _interior_points(self) -> np.ndarray:
        """The values of t strictly between 0 and 1."""
        return np.arange(1, self.n_steps)[:, None, None] / self.n_steps

    def _compute_left_factors(self, a: np.ndarray, exponents: ExponentRange) -> np.ndarray:
        """Return steps by (classes × rows) by [ψ exp((1 - t) a), -a ψ exp((1 - t) a)]."""
        terms = exponents.exponentiate((1 - self._interior_points) * a)
        stacked: np.ndarray = np.concatenate([terms, terms * -a], axis=2, dtype=exponents.dtype)
        proportions = np.tile(self.class_proportions.T, 2).astype(exponents.dtype)
        factors = stacked[:, None] * proportions[:, None]
        return factors.reshape(len(factors), -1, stacked.shape[2])

    def _compute_right_factors(self, b: np.ndarray, exponents: ExponentRange) -> np.ndarray:
        """Return steps by [b exp(t b), exp(t b)] by columns."""
        logits = np.ascontiguousarray(b.T)
        terms = exponents.exponentiate(self._interior_points * logits)
        return np.concatenate([terms * logits, terms], axis=1, dtype=exponents.dtype)

    def _sum_interior_speeds(
        self, left_factors: np.ndarray, right_factors: np.ndarray, exponents: ExponentRange
    ) -> np.ndarray:
        """Return the sum of the speeds at the interior points; NaN where the factors underflow."""
        kernel_count, class_count = self.class_proportions.shape
        products = np.empty((2, left_factors.shape[1], right_factors.shape[2]), left_factors.dtype)
        unnormalized, derivatives = products
        q_by_class, derivatives_by_class = products.reshape(2, class_count, -1)
        total = np.zeros(unnormalized.size // class_count, products.dtype)
        min_normalizer = exponents.min_normalizer
        for left, right in zip(left_factors, right_factors, strict=True):
            np.matmul(left[:, :kernel_count], right[kernel_count:], out=unnormalized)
            np.matmul(left, right, out=derivatives)
            _add_speeds(q_by_class, derivatives_by_class, 1.0, min_normalizer, total)
        return total.reshape(-1, right_factors.shape[2])


def _choose_tile_rows(class_proportions: np.ndarray) -> int:
    return min(max(TILE_CLASS_ROWS // class_proportions.shape[1], 2), TILE_COLUMNS)


@compile_lazily
def _add_speeds(
    q: np.ndarray, derivatives: np.ndarray, weight: float, min_normalizer: float, out: np.ndarray
) -> None:
    """Add `weight` times each pair's speed to `out`, from q and q' as classes by pairs."""
    class_count, pair_count = q.shape
    inverse, mean, squares = np.zeros_like(out), np.zeros_like(out), np.zeros_like(out)
    for c in range(class_count):
        for j in range(pair_count):
            inverse[j] += q[c, j]
            mean[j] += derivatives[c, j]
    for j in range(pair_count):
        inverse[j] = np.reciprocal(inverse[j]) if inverse[j] > min_normalizer else np.nan
        mean[j] *= inverse[j]
    for c in range(class_count):
        for j in range(pair_count):
            squares[j] += q[c, j] * (derivatives[c, j] / q[c, j] - mean[j]) ** 2
    for j in range(pair_count):
        out[j] += weight * np.sqrt(squares[j] * inverse[j])


@compile_lazily
def _compute_difference_norms(ends: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the norm of `ends[:, i, j] - starts[:, i]` for each i and j."""
    class_count, row_count, column_count = ends.shape
    norms = np.zeros((row_count, column_count))
    for i in range(row_count):
        row = norms[i]
        for c in range(class_count):
            start = starts[c, i]
            for j in range(column_count):
                row[j] += (ends[c, i, j] - start) ** 2
        for j in range(column_count):
            row[j] = np.sqrt(row[j])
    return norms


@compile_lazily
def _symmetrize(matrix: np.ndarray, lower_weight: float) -> None:
    """Write a weighted mean of the two triangles to both, by blocks, and zero the diagonal."""
    size = len(matrix)
    for first in range(0, size, 16):
        for j in range(first, size):
            for i in range(first, min(first + 16, j)):
                mean = (1 - lower_weight) * matrix[i, j] + lower_weight * matrix[j, i]
                matrix[i, j] = matrix[j, i] = mean
    for i in range(size):
        matrix[i, i] = 0.0
