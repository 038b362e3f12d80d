"""Rows that are exchangeable under the null hypothesis, with the permutations that are valid."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from daskdep_workers.kernels.slicing import iter_slices

type Level = Literal["samples", "within_groups", "between_groups"]

RANK_TOLERANCE = 1e-7
"""Relative to a regressor of unit variance. It removes aliased harmonics and exact collinearity."""
MIN_RESIDUAL_VARIANCE = 1e-6
MAX_BATCH_VALUES = 2**20


@dataclass(frozen=True)
class ExchangeableSample:
    """Views whose rows may be permuted by `draw_permutations` if they are independent."""

    level: Level
    views: list[np.ndarray]
    strata: np.ndarray
    """Each row's stratum, in ascending order. A row stays in its stratum."""
    is_serial: bool
    """Whether each stratum is a series, which is shifted circularly instead of shuffled."""
    nuisance: np.ndarray
    """An orthonormal basis of the regressors that the test conditions on, centered by stratum."""
    row_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The index of each row's sample, or the code of its group."""
    depth: int = 0
    """The number of times that the rows were averaged over groups."""

    @property
    def row_count(self) -> int:
        return len(self.strata)

    @property
    def residual_dof(self) -> int:
        return self.row_count - len(self._stratum_sizes) - self.nuisance.shape[1]

    @cached_property
    def _stratum_sizes(self) -> np.ndarray:
        return np.unique(self.strata, return_counts=True)[1]

    @cached_property
    def residual_variances(self) -> np.ndarray:
        """Of each row, if the errors have unit variance: 1 minus its leverage."""
        sizes = self._stratum_sizes
        leverages = np.repeat(1 / sizes, sizes) + np.vecdot(self.nuisance, self.nuisance)
        return np.maximum(1 - leverages, MIN_RESIDUAL_VARIANCE)

    def draw_permutations(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw row orders with shape (count, rows), uniformly from the group of valid ones."""
        sizes = self._stratum_sizes
        starts = np.repeat(sizes.cumsum() - sizes, sizes)
        if self.is_serial:
            shifts = rng.integers(sizes, size=(count, len(sizes))).repeat(sizes, axis=1)
            directions = rng.choice([-1, 1], (count, len(sizes))).repeat(sizes, axis=1)
            offsets = np.arange(self.row_count) - starts
            return starts + (directions * offsets + shifts) % np.repeat(sizes, sizes)
        if len(sizes) == 1:
            return rng.permuted(
                np.broadcast_to(np.arange(self.row_count), (count, sizes[0])), axis=1
            )
        return np.argsort(starts + rng.random((count, self.row_count)), axis=1)

    def remove_nuisance(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of a regression on the strata and the nuisance basis."""
        centered = center_strata(values, self.strata)
        return centered - self.nuisance @ (self.nuisance.T @ centered)

    def make_exchangeable(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Replace the nuisance component of `values` by that of a random permutation.

        The residuals of all views lack the same directions, and a permutation test would take that
        for dependence. Independent draws in those directions restore exchangeability.
        """
        residuals = self.remove_nuisance(values)
        if not self.nuisance.size:
            return residuals
        permuted = residuals[np.argsort(self.strata + rng.random(self.row_count))]
        variance_ratio = 1 + self.nuisance.shape[1] / max(self.residual_dof, 1)
        return residuals + self.nuisance @ (np.sqrt(variance_ratio) * self.nuisance.T @ permuted)

    def whiten_residuals(self, residuals: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Give the residuals of errors with `variances` the covariance of those of equal errors.

        `variances` has one column, or one for each column of `residuals`. Dividing by its root is
        not enough: that amplifies the error of the regression, in the same rows of all views.
        """
        weights = variances.T[..., None] ** -0.5
        if len(weights) == 1:
            return self._whiten_batch(residuals[None], weights)[0]
        size = max(MAX_BATCH_VALUES // (self.nuisance.size + self.row_count), 1)
        batches = [
            self._whiten_batch(residuals.T[columns, :, None], weights[columns])[..., 0]
            for columns in iter_slices(len(weights), size)
        ]
        return np.concatenate(batches).T

    def _whiten_batch(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Take weighted least-squares residuals, and reflect them into the unweighted ones' space.

        The reflection exchanges the principal vectors of the two spans of the regressors.
        """
        values, weighted = (self._whiten_strata(own, weights) for own in (values, self.nuisance))
        if not self.nuisance.size:
            return values
        basis = weighted @ np.linalg.inv(np.linalg.cholesky(weighted.mT @ weighted)).mT
        values -= basis @ (basis.mT @ values)
        left, cosines, right = np.linalg.svd(self.nuisance.T @ basis)
        overlaps = left.mT @ (self.nuisance.T @ values) / (1 + cosines[..., None])
        return np.asarray(
            values - self.nuisance @ (left @ overlaps) - basis @ (right.mT @ overlaps)
        )

    def _whiten_strata(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The same for the strata's indicators, which are orthogonal and need no factorization."""
        sizes = self._stratum_sizes

        def sum_strata(terms: np.ndarray) -> np.ndarray:
            return np.add.reduceat(terms, sizes.cumsum() - sizes, axis=1).repeat(sizes, axis=1)

        unit = np.repeat(sizes**-0.5, sizes)[:, None]
        basis, values = weights / np.sqrt(sum_strata(weights**2)), values * weights
        values -= basis * sum_strata(basis * values)
        return values - (unit + basis) / (1 + sum_strata(unit * basis)) * sum_strata(unit * values)


def compute_group_means(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the size of each run of equal values in `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
    sizes = np.diff(starts, append=len(groups))
    return np.add.reduceat(values, starts) / sizes[:, None], sizes


def center_strata(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    means, sizes = compute_group_means(values, strata)
    return values - (means if len(sizes) == 1 else means.repeat(sizes, axis=0))


def orthonormalize(regressors: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of regressors whose values are of order 1."""
    if not regressors.size:
        return regressors
    basis, singular_values, _ = np.linalg.svd(regressors, full_matrices=False)
    return basis[:, singular_values > RANK_TOLERANCE * np.sqrt(len(regressors))]
