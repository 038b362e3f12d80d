"""Per-fold statistics in memory, from which any subset or resample is fitted without a pass.

`MomentFolds` keeps each fold's moments and `RowFolds` the rows themselves; they have the same
methods. `counts` gives the multiplicity of each fold in a fit: 0 or 1 in cross-validation, and any
number in a bootstrap, where each resampling unit is a fold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._eigenproblem import (
    MIN_RELATIVE_VARIANCE,
    WhitenedViews,
    WhiteningOptions,
    whiten_covariance,
    whiten_covariates,
    whiten_wide_rows,
)
from daskdep.methods.canonical._scores import ScoreCovariances
from daskdep.stats.folds import get_covariates, get_sample_weights
from daskdep.views import RowBlock
from daskdep_workers.kernels.moments import Moments, pool_moments

type Folds = MomentFolds | RowFolds
type RefitFolds = Callable[[np.ndarray], Folds]
"""Maps `counts` to all folds, after preprocessing that is fitted to the training ones."""


@dataclass(frozen=True)
class MomentFolds:
    moments: list[Moments]
    """Each fold's joint moments of the views, followed by any covariates."""
    sizes: np.ndarray
    """Each fold's unweighted number of rows."""
    feature_counts: list[int]
    options: list[WhiteningOptions]

    @cached_property
    def _slices(self) -> list[slice]:
        """The columns of each view, and last of the covariates."""
        offsets = [0, *accumulate(self.feature_counts), len(self.moments[0].shift)]
        return [slice(*span) for span in pairwise(offsets)]

    def whiten_views(
        self, counts: np.ndarray | None = None, *, for_ridge: bool, allow_cholesky: bool = False
    ) -> WhitenedViews:
        """Whiten each view on the training folds, by default all; see `whiten_covariance`."""
        counts = np.ones(len(self.sizes), int) if counts is None else counts
        means, covariance, slopes, covariate_rank = self._pool_folds(counts)
        n_samples = int(self.sizes[counts > 0].sum()) - covariate_rank
        sums_of_squares = sum(fold.scatter.diagonal() for fold in self.moments)
        min_variances = MIN_RELATIVE_VARIANCE * sums_of_squares / self.sizes.sum()
        slices = self._slices[:-1]
        whitenings = [
            whiten_covariance(
                covariance[span, span],
                min_variances[span],
                n_samples,
                options,
                for_ridge=for_ridge,
                allow_cholesky=allow_cholesky,
            )
            for span, options in zip(slices, self.options, strict=True)
        ]
        cross_covariances = {
            (i, j): whitenings[i].basis.T @ covariance[slices[i], slices[j]] @ whitenings[j].basis
            for i, j in combinations(range(len(slices)), 2)
        }
        view_means = [means[span] for span in self._slices]
        view_slopes = [slopes[:, span] for span in slices]
        return WhitenedViews(n_samples, whitenings, cross_covariances, view_means, view_slopes)

    def compute_score_products(
        self, training: WhitenedViews, weights: Sequence[np.ndarray], fold: int
    ) -> np.ndarray:
        """Sum the products of the scores that `transform` would give on `fold`.

        Each view's weights are (..., features, components); the result is
        (..., components, views, views).
        """
        moments, (*slices, covariates) = self.moments[fold], self._slices
        mean_difference = moments.mean - np.concatenate(training.means)
        scatter = moments.scatter + moments.n_samples * np.outer(mean_difference, mean_difference)
        if covariates.stop > covariates.start:
            slopes = np.hstack(training.covariate_slopes)
            scatter = scatter[: covariates.start] - slopes.T @ scatter[covariates]
            scatter = scatter[:, : covariates.start] - scatter[:, covariates] @ slopes
        view_count = len(slices)
        products = np.empty((*weights[0].shape[:-2], weights[0].shape[-1], view_count, view_count))
        for j in range(view_count):
            feature_products = scatter[: slices[j].stop, slices[j]] @ weights[j]
            for i in range(j + 1):
                product = (weights[i] * feature_products[..., slices[i], :]).sum(axis=-2)
                products[..., i, j] = products[..., j, i] = product
        return products

    def compute_score_covariances(
        self, counts: np.ndarray, weights: Sequence[np.ndarray]
    ) -> list[ScoreCovariances]:
        _, covariance, slopes, _ = self._pool_folds(counts)
        views = list(zip(self._slices[:-1], weights, strict=True))
        by_view = [covariance[:, span] @ view_weights for span, view_weights in views]
        total = sum(by_view[1:], by_view[0])
        return [
            ScoreCovariances(
                view_weights,
                slopes[:, span].T,
                covariance.diagonal()[span],
                within=covariances[span],
                between=total[span] - covariances[span],
            )
            for (span, view_weights), covariances in zip(views, by_view, strict=True)
        ]

    def _pool_folds(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Return the means, the views' partial covariance and slopes, and the covariate rank."""
        pooled = pool_moments(
            fold
            if count == 1
            else fold._replace(n_samples=count * fold.n_samples, scatter=count * fold.scatter)
            for fold, count in zip(self.moments, counts, strict=True)
            if count
        )
        covariance, covariates = pooled.scatter / _compute_dof(pooled.n_samples), self._slices[-1]
        views = slice(covariates.start)
        basis = whiten_covariates(covariance[covariates, covariates])
        coefficients = basis.T @ covariance[covariates, views]
        partial_covariance = covariance[views, views]
        if len(coefficients):
            partial_covariance = partial_covariance - coefficients.T @ coefficients
        return pooled.mean, partial_covariance, basis @ coefficients, len(coefficients)


@dataclass(frozen=True)
class RowFolds:
    views: list[np.ndarray]
    covariates: np.ndarray
    sample_weights: np.ndarray
    fold_indices: np.ndarray
    options: list[WhiteningOptions]

    @classmethod
    def from_block(
        cls,
        rows: RowBlock,
        views: list[np.ndarray],
        fold_indices: np.ndarray,
        options: list[WhiteningOptions] | None = None,
    ) -> RowFolds:
        """Combine the coordinates in `views` with the side inputs in `rows`."""
        options = options or [WhiteningOptions()] * len(views)
        return cls(views, get_covariates(rows), get_sample_weights(rows), fold_indices, options)

    def __len__(self) -> int:
        return len(self.fold_indices)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.fold_indices, self.sample_weights > 0).astype(int)

    @property
    def feature_counts(self) -> list[int]:
        return [view.shape[1] for view in self.views]

    def select_rows(self, mask: np.ndarray) -> RowFolds:
        return RowFolds(
            [view[mask] for view in self.views],
            self.covariates[mask],
            self.sample_weights[mask],
            self.fold_indices[mask],
            self.options,
        )

    def whiten_views(
        self, counts: np.ndarray | None = None, *, for_ridge: bool, allow_cholesky: bool = False
    ) -> WhitenedViews:
        weights = self.sample_weights * (1 if counts is None else counts[self.fold_indices])
        rows = np.flatnonzero(weights)
        regression = CovariateRegression.from_covariates(self.covariates[rows], weights[rows])
        n_samples = len(rows) - regression.basis.shape[1]
        means, slopes, whitenings, whitened = [], [], [], []
        for view, options in zip(self.views, self.options, strict=True):
            fit = regression.regress_values(view[rows])
            if view.shape[1] >= n_samples - 1:
                whitening, whitened_rows = whiten_wide_rows(fit.residuals, n_samples, options)
            else:
                whitening = whiten_covariance(
                    fit.residuals.T @ fit.residuals,
                    MIN_RELATIVE_VARIANCE * np.einsum("ij,ij->j", view, view) / len(view),
                    n_samples,
                    options,
                    for_ridge=for_ridge,
                    allow_cholesky=allow_cholesky,
                )
                whitened_rows = fit.residuals @ whitening.basis
            means.append(fit.means)
            slopes.append(fit.slopes)
            whitenings.append(whitening)
            whitened.append(whitened_rows)
        pairs = combinations(range(len(whitened)), 2)
        cross = {(i, j): whitened[i].T @ whitened[j] for i, j in pairs}
        return WhitenedViews(n_samples, whitenings, cross, [*means, regression.means], slopes)

    def compute_scores(
        self, training: WhitenedViews, weights: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return each view's scores, as `transform` would give them."""
        covariates = self.covariates - training.means[-1]
        return [
            (view - mean) @ view_weights - covariates @ (slopes @ view_weights)
            for view, mean, slopes, view_weights in zip(
                self.views, training.means[:-1], training.covariate_slopes, weights, strict=True
            )
        ]

    def compute_score_products(
        self, training: WhitenedViews, weights: Sequence[np.ndarray], fold: int
    ) -> np.ndarray:
        rows = self.select_rows(self.fold_indices == fold)
        scores = np.stack(rows.compute_scores(training, weights), axis=-1).swapaxes(-2, -3)
        return scores.mT @ (scores * rows.sample_weights[:, None])

    def compute_residual_scores(
        self, counts: np.ndarray, weights: Sequence[np.ndarray]
    ) -> list[ResidualScores]:
        sample_weights = self.sample_weights * counts[self.fold_indices]
        regression = CovariateRegression.from_covariates(self.covariates, sample_weights)
        scores = [
            regression.regress_values(view @ view_weights).residuals
            for view, view_weights in zip(self.views, weights, strict=True)
        ]
        return [ResidualScores(regression, own, sum(scores) - own) for own in scores]

    def compute_score_covariances(
        self, counts: np.ndarray, weights: Sequence[np.ndarray]
    ) -> list[ScoreCovariances]:
        scores = self.compute_residual_scores(counts, weights)
        return list(map(ResidualScores.compute_covariances, scores, self.views, weights))


def set_pc_counts(folds: Folds, pc_counts: Sequence[int | None]) -> Folds:
    """Return folds that reduce each view to its number of principal components in every fit."""
    pairs = zip(folds.options, pc_counts, strict=True)
    return replace(folds, options=[options._replace(n_pcs=count) for options, count in pairs])


class RegressionFit(NamedTuple):
    means: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray
    """Scaled by row, so that `residuals.T @ residuals` is their weighted covariance."""


class CovariateRegression(NamedTuple):
    """Weighted least squares on an intercept and the covariates."""

    normalized_weights: np.ndarray
    row_scales: np.ndarray
    means: np.ndarray
    basis: np.ndarray
    whitened_covariates: np.ndarray

    @classmethod
    def from_covariates(cls, covariates: np.ndarray, weights: np.ndarray) -> CovariateRegression:
        normalized_weights = weights / weights.sum()
        row_scales = np.sqrt(weights / _compute_dof(weights.sum()))[:, None]
        means = normalized_weights @ covariates
        centered = (covariates - means) * row_scales
        basis = whiten_covariates(centered.T @ centered)
        return cls(normalized_weights, row_scales, means, basis, centered @ basis)

    def regress_values(self, values: np.ndarray) -> RegressionFit:
        means = self.normalized_weights @ values
        residuals = values - means
        residuals *= self.row_scales
        coefficients = self.whitened_covariates.T @ residuals
        if len(coefficients):
            residuals -= self.whitened_covariates @ coefficients
        return RegressionFit(means, self.basis @ coefficients, residuals)


class ResidualScores(NamedTuple):
    """One view's scores and the sum of the other views' scores, as residuals of `regression`."""

    regression: CovariateRegression
    own: np.ndarray
    others: np.ndarray

    def compute_covariances(self, features: np.ndarray, weights: np.ndarray) -> ScoreCovariances:
        """Return the covariances of any of the view's `features`, which have `weights`."""
        _, slopes, residuals = self.regression.regress_values(features)
        within, between = np.hsplit(residuals.T @ np.hstack([self.own, self.others]), 2)
        variances = np.einsum("ij,ij->j", residuals, residuals)
        return ScoreCovariances(weights, slopes.T, variances, within, between)


def _compute_dof(total_weight: float) -> float:
    """Return n - 1, kept positive for training rows that hold little of the total weight."""
    return max(total_weight - 1, total_weight / 2)
