"""Refits the steps anomalies and detrend on the training folds of a cross-validation.

Residuals of all rows sum to 0 in each calendar period, so the training rows would otherwise reveal
the held-out ones. Regressing those residuals on the steps' design gives the training residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._folds import Folds, MomentFolds, RowFolds
from daskdep.stats.folds import FoldAssigner, list_main_views
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.steps.fitted import FittedSteps
from daskdep_workers.kernels.moments import Moments


class DesignSums(NamedTuple):
    """Each fold's weighted products of the joint design with itself, and with the features."""

    grams: np.ndarray
    products: list[np.ndarray]
    """For each view, and then any covariates: (folds, regressors, features)."""


@dataclass(frozen=True)
class StepRegression:
    """The joint design is an intercept, followed by the regressors of each view."""

    steps: Sequence[FittedSteps]
    n_folds: int

    @classmethod
    def from_dataset(cls, data: BlockDataset, n_folds: int) -> StepRegression | None:
        steps = [data.views[name].steps for name in list_main_views(data.views)]
        return cls(steps, n_folds) if any(own.regressors for own in steps) else None

    def make_design(self, indices: np.ndarray) -> np.ndarray:
        designs = (own.make_design(indices) for own in self.steps)
        return np.hstack([np.ones((len(indices), 1)), *designs])

    def sum_rows(self, indices: np.ndarray, rows: RowFolds) -> DesignSums:
        design = self.make_design(indices)
        masks = [rows.fold_indices == fold for fold in range(self.n_folds)]
        weighted = [design[mask].T * rows.sample_weights[mask] for mask in masks]
        grams, *products = (
            np.array([own @ values[mask] for own, mask in zip(weighted, masks, strict=True)])
            for values in (design, *rows.views, rows.covariates)
        )
        return DesignSums(grams, products)

    def sum_dataset(self, data: BlockDataset, assign_folds: FoldAssigner) -> DesignSums:
        """Take one pass."""
        summarize = partial(self.sum_block, list_main_views(data.views), assign_folds)
        return data.reduce(summarize, name="step_design")

    def sum_block(self, names: list[str], assign_folds: FoldAssigner, rows: RowBlock) -> DesignSums:
        views = [rows[name] for name in names]
        return self.sum_rows(rows.indices, RowFolds.from_block(rows, views, assign_folds(rows)))

    def fit_coefficients(self, sums: DesignSums, counts: np.ndarray) -> list[np.ndarray]:
        """Return each view's coefficients on the joint design, from the folds with `counts`."""
        gram, start, coefficients = np.tensordot(counts, sums.grams, 1), 1, []
        for steps, products in zip(self.steps, sums.products, strict=False):
            stop = start + steps.make_design(np.empty(0, int)).shape[1]
            used, slopes = np.r_[0, start:stop], np.zeros(products.shape[1:])
            inverse = np.linalg.pinv(gram[np.ix_(used, used)], 1e-10, hermitian=True)
            slopes[used] = inverse @ np.tensordot(counts, products, 1)[used]
            coefficients.append(slopes)
            start = stop
        return coefficients

    def refit_rows(self, indices: np.ndarray, rows: RowFolds, counts: np.ndarray) -> RowFolds:
        design = self.make_design(indices)
        coefficients = self.fit_coefficients(self.sum_rows(indices, rows), counts)
        pairs = zip(rows.views, coefficients, strict=True)
        return replace(rows, views=[view - design @ slopes for view, slopes in pairs])

    def refit_moments(self, sums: DesignSums, folds: MomentFolds, counts: np.ndarray) -> Folds:
        slopes = np.hstack([*self.fit_coefficients(sums, counts), 0 * sums.products[-1][0]])
        by_fold = zip(folds.moments, sums.grams, np.concatenate(sums.products, axis=2), strict=True)
        return replace(folds, moments=[_subtract_fit(slopes, *fold) for fold in by_fold])


def _subtract_fit(
    slopes: np.ndarray, moments: Moments, gram: np.ndarray, products: np.ndarray
) -> Moments:
    """Return the moments of the features minus the design times `slopes`."""
    totals, means = gram[0], gram[0] / (gram[0, 0] or 1)
    centered_gram = gram - np.outer(totals, means)
    half = slopes.T @ (products - np.outer(totals, moments.mean) - centered_gram @ slopes / 2)
    mean = moments.mean - means @ slopes
    return Moments(moments.n_samples, np.zeros(len(mean)), mean, moments.scatter - half - half.T)
