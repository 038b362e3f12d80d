"""The rows in which both features of a pair are observed."""

from typing import NamedTuple

import numpy as np


class PairRows(NamedTuple):
    """Masks of the observed values, as features by rows, or None for a view that is complete.

    A sum has the features of x and of y as its last two axes. Without a mask for the other view,
    that view's axis has length 1, so complete data needs only one sum for each feature.
    """

    row_count: int
    x: np.ndarray | None = None
    y: np.ndarray | None = None

    @property
    def is_complete(self) -> bool:
        return self.x is None and self.y is None

    def take(self, rows: slice) -> PairRows:
        x, y = (None if mask is None else mask[:, rows] for mask in (self.x, self.y))
        return PairRows(len(range(self.row_count)[rows]), x, y)

    def count_rows(self) -> np.ndarray:
        return self.sum_x(np.ones((1, self.row_count)) if self.x is None else self.x.astype(float))

    def fill_missing(
        self, x: np.ndarray, y: np.ndarray, x_fill: int = 0, y_fill: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first axis of `x` and `y` is the features, and the last is the rows."""
        return _fill_missing(x, self.x, x_fill), _fill_missing(y, self.y, y_fill)

    def sum_x(self, terms: np.ndarray) -> np.ndarray:
        """Sum `terms`, whose last axes are x's features and the rows. Missing terms must be 0."""
        return _sum_observed(terms, self.y)

    def sum_y(self, terms: np.ndarray) -> np.ndarray:
        return _sum_observed(terms, self.x).mT


def _sum_observed(terms: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return terms.sum(axis=-1, keepdims=True)
    return np.asarray(np.tensordot(terms, mask.astype(float), (-1, -1)))


def _fill_missing(values: np.ndarray, mask: np.ndarray | None, fill: int) -> np.ndarray:
    if mask is None:
        return values
    return np.where(np.expand_dims(mask, tuple(range(1, values.ndim - 1))), values, fill)
