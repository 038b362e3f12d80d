"""Converts column blocks to the residuals of their components, at each level of the design.

Features with the same missing values are regressed together, on the rows that they have.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.methods.independence._design_rows import (
    DesignRows,
    LevelKey,
    NullVariance,
)
from daskdep.methods.independence._pairwise.correlation_test import compute_power_sums
from daskdep.methods.independence._pairwise.evaluation import AnyMeasure
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.null_distributions import ShapeMoments
from daskdep.stats.resampling import MIN_RESIDUAL_DOF
from daskdep_workers.kernels.seeding import make_generator

MIN_COMPONENT_VARIANCE = 1e-9


class LevelComponents(NamedTuple):
    """The residuals of a column block at one level of the design."""

    values: np.ndarray
    """Features by components by rows."""
    null_variance: NullVariance
    dof_fractions: np.ndarray
    """Each feature's residual degrees of freedom per observed row."""
    is_observed: np.ndarray | None = None


class PreparedBlock(NamedTuple):
    columns: slice
    levels: dict[LevelKey, LevelComponents]


class _PatternComponents(NamedTuple):
    """Those of the features of a block that have the same missing values."""

    features: np.ndarray
    row_ids: np.ndarray
    components: LevelComponents


@dataclass(frozen=True)
class BlockPreparer:
    """Converts column blocks of one view to components. It holds no data, so tasks can take it."""

    rows: DesignRows
    measure: AnyMeasure
    view: str
    is_categorical: bool

    def __call__(self, item: tuple[slice, np.ndarray]) -> PreparedBlock:
        columns, values = item
        features, is_observed = np.arange(columns.start, columns.stop), np.isfinite(values)
        if is_observed.all():
            samples = self._prepare_samples(features, values)
            return PreparedBlock(columns, {key: self._encode(own) for key, own in samples.items()})
        if self.is_categorical:
            is_observed = is_observed.all(axis=1, keepdims=True)
        patterns: dict[LevelKey, list[_PatternComponents]] = {}
        for own, mask in _iter_missing_patterns(is_observed):
            subset = values[mask] if self.is_categorical else values[np.ix_(mask, own)]
            preparer = replace(self, rows=self.rows.take(mask))
            for key, sample in preparer._prepare_samples(features[own], subset).items():
                pattern = _PatternComponents(own, sample.row_ids, self._encode(sample))
                patterns.setdefault(key, []).append(pattern)
        levels = {
            key: _merge_patterns(patterns[key], level, len(features))
            for key, level in self.rows.describe_levels().items()
            if key in patterns
        }
        return PreparedBlock(columns, levels)

    def _prepare_samples(
        self, features: np.ndarray, values: np.ndarray
    ) -> dict[LevelKey, ExchangeableSample]:
        if self.is_categorical:
            return self.rows.prepare_columns(values)
        if self.measure.is_monotonic:
            return self.rows.prepare_columns(self.measure.compute_scores(values))
        return self._prepare_continuous(features, values)

    def _prepare_continuous(
        self, features: np.ndarray, values: np.ndarray
    ) -> dict[LevelKey, ExchangeableSample]:
        """Return the residuals of each feature or of its normal scores, whichever are more normal.

        The residuals of tied or very skewed values are nearly a function of the regressors, which
        bins and kernels would detect. Normal scores avoid that, but distort an additive effect.
        """
        dithered, scores = np.empty((2, *values.shape))
        for index, column in enumerate(values.T):
            keys = int(features[index]), int(self.rows.indices[0])
            rng = make_generator(self.rows.scheme.seed, self.view, *keys)
            dithered[:, index], scores[:, index] = _break_ties(column, rng)
        samples = self.rows.prepare_columns(scores)
        for key, sample in self.rows.prepare_columns(dithered).items():
            if key in samples:
                (residuals,), (score_residuals,) = sample.views, samples[key].views
                is_better = _compute_jarque_bera(residuals) < _compute_jarque_bera(score_residuals)
                samples[key] = replace(
                    sample, views=[np.where(is_better, residuals, score_residuals)]
                )
        return samples

    def _encode(self, sample: ExchangeableSample) -> LevelComponents:
        (residuals,) = sample.views
        if self.is_categorical:
            components = residuals.T[None]
        else:
            components = self.measure.expand_residuals(residuals)
        if not self.measure.is_monotonic:
            flattened = sample.remove_nuisance(components.reshape(-1, sample.row_count).T)
            components = self._orthogonalize(flattened.T.reshape(components.shape))
        dof_fractions = np.full(len(components), sample.residual_dof / sample.row_count)
        null_variance = NullVariance.from_residuals(sample, components)
        return LevelComponents(components, null_variance, dof_fractions)

    def _orthogonalize(self, components: np.ndarray) -> np.ndarray:
        """Return each feature's leading principal components, whitened for a contingency table."""
        eigenvalues, axes = np.linalg.eigh(components @ components.mT)
        is_kept = eigenvalues > MIN_COMPONENT_VARIANCE * components.shape[2]
        scales = is_kept.astype(float)
        if self.measure.whitens_components:
            scales /= np.sqrt(np.where(is_kept, eigenvalues, 1))
        count = max(is_kept.sum(axis=1).max(), 1)
        count = count if self.is_categorical else min(count, self.measure.max_components)
        return (axes * scales[:, None])[..., -count:].mT @ components


def _break_ties(values: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Order equal values at random. Return the values scaled to [0, 1], and their normal scores.

    Equal values are distributed evenly between the midpoints to the adjacent distinct values.
    """
    from scipy.special import ndtri

    shuffled, ranks = rng.permutation(len(values)), np.empty(len(values))
    ranks[shuffled[np.argsort(values[shuffled], kind="stable")]] = np.arange(len(values)) + 0.5
    levels, counts = np.unique(values, return_counts=True)
    padded = np.pad((levels - levels[0]) / (np.ptp(levels) or 1), 1, "reflect", reflect_type="odd")
    dithered = np.interp(ranks, np.r_[0, counts.cumsum()], (padded[1:] + padded[:-1]) / 2)
    return dithered, ndtri(ranks / len(values))


def _compute_jarque_bera(residuals: np.ndarray) -> np.ndarray:
    """Return each column's statistic, up to a factor. It is infinite for a constant column."""
    moments = ShapeMoments.from_raw_moments(
        compute_power_sums(residuals.T)[..., 0] / len(residuals)
    )
    statistics = moments.skewness**2 + moments.excess_kurtosis**2 / 4
    return np.where(np.isfinite(moments.variance), statistics, np.inf)


def _iter_missing_patterns(is_observed: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of features with the same observed rows, and the mask of those rows."""
    codes = pd.factorize(
        np.array([own.tobytes() for own in np.packbits(is_observed.T, 1)], object)
    )[0]
    for features in np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1]):
        if (mask := is_observed[:, features[0]]).sum() > MIN_RESIDUAL_DOF:
            yield features, mask


def _merge_patterns(
    patterns: list[_PatternComponents], level: ExchangeableSample, feature_count: int
) -> LevelComponents:
    """Align the patterns with the rows that complete features have at `level`."""
    width = max(pattern.components.values.shape[1] for pattern in patterns)
    values = np.zeros((feature_count, width, level.row_count))
    variances, dof_fractions = np.zeros((feature_count, level.row_count)), np.zeros(feature_count)
    is_observed, level_ids = np.zeros(variances.shape, bool), pd.Index(level.row_ids)
    for features, row_ids, own in patterns:
        rows = level_ids.get_indexer(pd.Index(row_ids))
        is_kept, rows = rows >= 0, rows[rows >= 0]
        values[np.ix_(features, range(own.values.shape[1]), rows)] = own.values[..., is_kept]
        variances[np.ix_(features, rows)] = own.null_variance.variances[:, is_kept]
        is_observed[np.ix_(features, rows)], dof_fractions[features] = True, own.dof_fractions
    null_variance = NullVariance.from_variances(variances, values, level.is_serial)
    return LevelComponents(values, null_variance, dof_fractions, is_observed)
