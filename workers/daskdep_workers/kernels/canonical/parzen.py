"""Binned Parzen density estimates of up to three scores, in time linear in the number of rows.

Rows are binned onto a grid with a cubic B-spline, the grid is smoothed, and the result is
interpolated with the same spline. The three steps compose to a Gaussian kernel. The estimate is
smooth in the scores, so its gradient is exact.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily

MAX_ABS_SCORE = 7.0
"""The extent of the grid in standard deviations; larger scores are clipped."""
NODES_PER_BANDWIDTH = 1.5
SPLINE_VARIANCE = 1 / 3
"""The variance of a cubic B-spline with unit knot spacing."""


@dataclass(frozen=True)
class ParzenGrid:
    """A regular grid for sums of a Gaussian kernel whose value at distance 0 is 1."""

    bandwidth: float

    @cached_property
    def spacing(self) -> float:
        return self.bandwidth / NODES_PER_BANDWIDTH

    @cached_property
    def nodes_per_axis(self) -> int:
        return int(2 * MAX_ABS_SCORE / self.spacing) + 4

    @cached_property
    def smoothing_matrix(self) -> np.ndarray:
        nodes = np.arange(self.nodes_per_axis)
        variance = NODES_PER_BANDWIDTH**2 - 2 * SPLINE_VARIANCE
        matrix = np.exp(-np.minimum(np.subtract.outer(nodes, nodes) ** 2 / (2 * variance), 60))
        return matrix * NODES_PER_BANDWIDTH / np.sqrt(variance)

    def bin_scores(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted histogram, with three axes of which unused ones have length 1."""
        dimensions = scores.shape[1]
        grid = np.zeros((self.nodes_per_axis,) * dimensions + (1,) * (3 - dimensions))
        _apply_spline(np.ascontiguousarray(scores), self.spacing, weights, grid, np.empty((0, 4)))
        return grid

    def smooth_histogram(self, grid: np.ndarray) -> np.ndarray:
        shape, matrix = grid.shape, self.smoothing_matrix
        grid = (matrix @ grid.reshape(shape[0], -1)).reshape(shape)
        if shape[2] > 1:
            return matrix @ grid @ matrix
        return (grid[..., 0] @ matrix)[..., None] if shape[1] > 1 else grid

    def interpolate_sums(
        self, scores: np.ndarray, smoothed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sum of all rows' kernels at each row, and its gradient."""
        out = np.zeros((len(scores), 4))
        _apply_spline(np.ascontiguousarray(scores), self.spacing, np.empty(0), smoothed, out)
        return out[:, 0], out[:, 1 : 1 + scores.shape[1]]


@compile_lazily
def _apply_spline(
    scores: np.ndarray, spacing: float, weights: np.ndarray, grid: np.ndarray, out: np.ndarray
) -> None:
    """Add `weights` to `grid`; if `weights` is empty, interpolate value and gradient into `out`."""
    dimensions = scores.shape[1]
    corner, spline, slope = np.zeros(3, np.int64), np.ones((3, 4)), np.zeros((3, 4))
    j_count, k_count = 4 if dimensions > 1 else 1, 4 if dimensions > 2 else 1
    for row in range(len(scores)):
        for axis in range(dimensions):
            score = min(max(scores[row, axis], -MAX_ABS_SCORE), MAX_ABS_SCORE)
            coordinate = (score + MAX_ABS_SCORE) / spacing
            corner[axis] = int(coordinate)
            t = coordinate - corner[axis]
            s = 1 - t
            spline[axis, 0], spline[axis, 1] = s * s * s / 6, 2 / 3 - t * t * (1 - t / 2)
            spline[axis, 3], spline[axis, 2] = t * t * t / 6, 2 / 3 - s * s * (1 - s / 2)
            slope[axis, 0], slope[axis, 1] = -s * s / 2, t * (1.5 * t - 2)
            slope[axis, 3], slope[axis, 2] = t * t / 2, s * (2 - 1.5 * s)
            for node in range(4):
                slope[axis, node] *= (abs(score) < MAX_ABS_SCORE) / spacing
        for k in range(k_count):
            for j in range(j_count):
                j_node, k_node, jk_weight = (
                    corner[1] + j,
                    corner[2] + k,
                    spline[1, j] * spline[2, k],
                )
                if len(weights):
                    for i in range(4):
                        grid[corner[0] + i, j_node, k_node] += (
                            weights[row] * jk_weight * spline[0, i]
                        )
                    continue
                value = derivative = 0.0
                for i in range(4):
                    value += grid[corner[0] + i, j_node, k_node] * spline[0, i]
                    derivative += grid[corner[0] + i, j_node, k_node] * slope[0, i]
                out[row, 0] += value * jk_weight
                out[row, 1] += derivative * jk_weight
                out[row, 2] += value * slope[1, j] * spline[2, k]
                out[row, 3] += value * spline[1, j] * slope[2, k]
