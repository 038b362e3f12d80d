"""The lattice of a self-organizing map."""

from typing import NamedTuple

import numpy as np


class Lattice(NamedTuple):
    """A grid of units in row-major order. If hexagonal, odd rows are shifted right by 0.5."""

    row_count: int
    column_count: int
    is_hexagonal: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, self.column_count

    @property
    def size(self) -> int:
        return self.row_count * self.column_count

    @property
    def positions(self) -> np.ndarray:
        """The vertical and horizontal coordinates of each unit. The nearest units are 1 apart."""
        rows, columns = np.divmod(np.arange(self.size), self.column_count)
        if self.is_hexagonal:
            return np.column_stack([rows * np.sqrt(0.75), columns + rows % 2 / 2])
        return np.column_stack([rows, columns]).astype(float)

    def are_adjacent(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compare pairs of units. A unit has 6 neighbors if hexagonal, and otherwise 8."""
        positions = self.positions
        # Squared distances are 1 or 2 between neighbors, and at least 3 between other units.
        return ((positions[first] - positions[second]) ** 2).sum(axis=-1) < 2.5

    def find_neighbors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the 8 units that surround each unit, and a mask of those that are adjacent."""
        units = np.arange(self.size)[:, None]
        row_offsets, column_offsets = np.delete(np.indices((3, 3)).reshape(2, 9) - 1, 4, axis=1)
        rows = units // self.column_count + row_offsets
        columns = units % self.column_count + column_offsets
        is_inside = (rows >= 0) & (rows < self.row_count)
        is_inside &= (columns >= 0) & (columns < self.column_count)
        surrounding = np.where(is_inside, rows * self.column_count + columns, units)
        return surrounding, is_inside & self.are_adjacent(units, surrounding)

    def smooth_values(self, values: np.ndarray, radius: float) -> np.ndarray:
        """Return Σ_j exp(-|r_i - r_j|² / 2 radius²) values_j, as a separable convolution."""

        def compute_weights(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
            return np.exp(-0.5 * ((targets[:, None] - sources) / radius) ** 2)

        positions = self.positions.reshape(*self.shape, 2)
        row_positions, grid = positions[:, 0, 0], values.reshape(self.row_count, -1)
        period = min(1 + self.is_hexagonal, self.row_count)
        smoothed = np.zeros((*self.shape, values.shape[1]))
        for source in range(period):
            vertical = (
                compute_weights(row_positions, row_positions[source::period]) @ grid[source::period]
            )
            vertical = vertical.reshape(smoothed.shape)
            for target in range(period):
                weights = compute_weights(positions[target, :, 1], positions[source, :, 1])
                smoothed[target::period] += weights @ vertical[target::period]
        return smoothed.reshape(values.shape)
