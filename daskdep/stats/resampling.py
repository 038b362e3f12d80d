"""The dependence between samples that every test allows for: time, groups and covariates.

`ResamplingScheme.prepare_test` reduces any design to one or more `ExchangeableSample`s:

- A time series is regressed on the calendar and a smooth trend, prewhitened, and divided by its
  seasonal standard deviation. Circular shifts allow for the autocorrelation that remains.
  Several series, such as ensemble members, are centered, filtered and shifted separately.
- Groups give one sample of deviations within the groups, and one of the group means, for each level
  of nesting. The means are studentized. The p-values are combined by Bonferroni's correction.
- Covariates are regressed out at every level, and so is their effect on a view's variance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.stats.autoregression import find_lagged_rows, prewhiten_views, refit_regression
from daskdep.stats.exchangeable import (
    ExchangeableSample,
    Level,
    center_strata,
    compute_group_means,
    orthonormalize,
)
from daskdep.stats.folds import COVARIATES, GROUPS, list_main_views
from daskdep.stats.row_variance import WithinGroupSums, remove_heteroscedasticity, studentize_means
from daskdep.stats.serial_correlation import count_serial_views
from daskdep.stats.temporal_basis import make_temporal_basis
from daskdep.views import BlockDataset
from daskdep.views.sample_labels import split_series
from daskdep.views.steps.fitted import FittedSteps
from daskdep_workers.kernels.seeding import make_generator

MIN_RESIDUAL_DOF = 4
"""Five exchangeable rows have 120 permutations, enough for a test at the 5% level."""
MIN_RELATIVE_SCALE = 0.25
"""The floor of a fitted seasonal standard deviation, relative to its mean."""
MIN_RELATIVE_VARIANCE = 1e-12
"""A feature with less of its variance left at a level is constant there, up to rounding."""

SERIAL_NOTE = (
    "The views are serially correlated in row order, so the test treats them as a time series. "
    "Pass time_series=False if the order is arbitrary, or groups if it reflects batches."
)


class _LevelRows(NamedTuple):
    """The rows of one level of the design, sorted by stratum."""

    level: Level
    views: list[np.ndarray]
    strata: np.ndarray
    regressors: np.ndarray
    variance_regressors: np.ndarray
    row_ids: np.ndarray
    within_sums: Sequence[WithinGroupSums] = ()
    """For each view, if the rows are group means."""


@dataclass(frozen=True)
class ResamplingScheme:
    """How the samples of a dataset depend on each other."""

    labels: pd.Index
    seed: int = 0
    is_time_series: bool = False
    has_groups: bool = False
    has_covariates: bool = False
    group_hierarchy: np.ndarray | None = None
    """For nested groups, the codes of each group's ancestors: (groups, levels), outermost first."""
    notes: tuple[str, ...] = ()
    steps: tuple[FittedSteps, ...] = ()
    """Of the views that lack the directions that anomalies or detrend removed."""

    @classmethod
    def from_dataset(
        cls, data: BlockDataset, leading_rows: Sequence[np.ndarray] | None = None
    ) -> ResamplingScheme:
        """Describe `data`. Without dates or groups, serial correlation is detected from its rows.

        Pass `leading_rows`, consecutive rows of each numeric view in any linear coordinates, if
        the scan did not collect them.
        """
        has_groups, is_detected = GROUPS in data.views, False
        if not (data.is_time_series or has_groups) and data.options.time_series is None:
            scanned = {} if data.leading_rows is None else data.leading_rows.values
            names = [name for name in list_main_views(data.views) if name in scanned]
            labels = [scanned[name] for name in names if data.views[name].classes is not None]
            if leading_rows is None:
                leading_rows = [scanned[name] for name in names if data.views[name].classes is None]
            is_detected = count_serial_views(leading_rows, labels) >= 2
        return cls(
            data.labels,
            data.options.seed,
            is_time_series=data.is_time_series or is_detected,
            has_groups=has_groups,
            has_covariates=COVARIATES in data.views,
            group_hierarchy=data.views[GROUPS].class_hierarchy if has_groups else None,
            notes=(SERIAL_NOTE,) if is_detected else (),
            steps=tuple(view.steps for view in data.views.values() if view.steps.regressors),
        )

    @property
    def has_independent_rows(self) -> bool:
        return not (self.is_time_series or self.has_groups)

    def prepare_test(
        self,
        views: Sequence[np.ndarray],
        indices: np.ndarray,
        covariates: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        *,
        per_feature: bool = True,
    ) -> list[ExchangeableSample]:
        """Return a sample for each level of the design at which dependence can be tested.

        `views`, `covariates` and the group codes hold the samples with the sorted `indices`, which
        may be a subsample. With `per_feature=False` all features of a view get the same filter and
        row weights, which preserves the rank of the cross-covariance. Combine the levels' p-values
        with `combine_p_values`; there may be no level.
        """
        regressors = np.empty((len(indices), 0)) if covariates is None else covariates
        variance_regressors = regressors[:, :0]
        if self.is_time_series:
            basis = make_temporal_basis(self.labels, indices)
            regressors = np.hstack([regressors, basis.trend, basis.calendar])
            variance_regressors = basis.variance
        if designs := [steps.make_design(indices) for steps in self.steps]:
            columns = {column.tobytes(): column for design in designs for column in design.T}
            regressors = np.column_stack([regressors, *columns.values()])
        strata = np.zeros(len(indices), np.int64)
        rows = _LevelRows("samples", list(views), strata, regressors, variance_regressors, indices)
        levels = [rows] if groups is None else _split_levels(rows, self._list_nested_codes(groups))
        if self.is_time_series and (series := split_series(self.labels[indices])[0]) is not None:
            samples_level, *group_levels = levels
            row_series = series[np.searchsorted(indices, samples_level.row_ids)]
            levels = [_split_strata(samples_level, row_series), *group_levels]
        variances = [view.var(axis=0) for view in views]
        samples = (
            self._prepare_level(level, variances, index, per_feature)
            for index, level in enumerate(levels)
        )
        return [sample for sample in samples if sample is not None]

    def _list_nested_codes(self, groups: np.ndarray) -> list[np.ndarray]:
        """Return the rows' codes at each level of nesting, innermost first."""
        ancestors = () if self.group_hierarchy is None else self.group_hierarchy[groups].T[::-1]
        return [groups, *ancestors]

    def _prepare_level(
        self, rows: _LevelRows, variances: Sequence[np.ndarray], index: int, per_feature: bool
    ) -> ExchangeableSample | None:
        if not len(rows.strata):
            return None
        if rows.within_sums and per_feature:
            rows = _add_size_regressor(rows)
        sample = _make_sample(rows, self.is_time_series)
        if sample.residual_dof < MIN_RESIDUAL_DOF:
            return None
        residuals = [sample.remove_nuisance(view) for view in rows.views]
        for view, variance in zip(residuals, variances, strict=True):
            view[:, view.var(axis=0) <= MIN_RELATIVE_VARIANCE * variance] = 0
        if sum(view.any() for view in residuals) < 2:
            return None
        if rows.within_sums:
            residuals = [
                studentize_means(view, within, sample, per_feature=per_feature)
                for view, within in zip(residuals, rows.within_sums, strict=True)
            ]
        elif not (per_feature or self.is_time_series):
            residuals = [remove_heteroscedasticity(view, sample) for view in residuals]
        if self.is_time_series:
            residuals = [refit_regression(v, sample.nuisance, rows.strata) for v in residuals]
            lagged_rows = find_lagged_rows(rows.strata)
            residuals = prewhiten_views(residuals, lagged_rows, per_feature=per_feature)
            rows = _take_rows(rows._replace(views=[]), lagged_rows[0])
            sample = _make_sample(rows, is_serial=True)
            residuals = [_equalize_variance(v, rows, per_feature) for v in residuals]
        rng = make_generator(self.seed, "nuisance", index)
        views = [sample.make_exchangeable(view, rng) for view in residuals]
        return replace(sample, views=views, depth=index)


def combine_p_values(p_values: Iterable[np.ndarray | float]) -> np.ndarray:
    """Combine the levels' p-values by Bonferroni's correction. NaN means not tested."""
    stacked = np.array(list(p_values) or [np.nan], float)
    return np.minimum(np.fmin.reduce(stacked) * np.isfinite(stacked).sum(axis=0), 1)


def _make_sample(rows: _LevelRows, is_serial: bool) -> ExchangeableSample:
    nuisance = orthonormalize(center_strata(rows.regressors, rows.strata))
    return ExchangeableSample(
        rows.level, rows.views, rows.strata, is_serial, nuisance, rows.row_ids
    )


def _take_rows(rows: _LevelRows, selection: np.ndarray) -> _LevelRows:
    return _LevelRows(
        rows.level,
        [view[selection] for view in rows.views],
        rows.strata[selection],
        rows.regressors[selection],
        rows.variance_regressors[selection],
        rows.row_ids[selection],
        [within.take(selection) for within in rows.within_sums],
    )


def _split_strata(rows: _LevelRows, series: np.ndarray) -> _LevelRows:
    """Make a stratum of each series within each stratum."""
    codes = pd.factorize(rows.strata * (series.max(initial=0) + 1) + series)[0]
    order = np.argsort(codes, kind="stable")
    return _take_rows(rows._replace(strata=codes), order[np.bincount(codes)[codes[order]] > 1])


def _split_levels(rows: _LevelRows, nested_codes: list[np.ndarray]) -> Iterator[_LevelRows]:
    """Yield the rows within groups, then the group means within their parents, and so on."""
    level: Level = "within_groups"
    while nested_codes:
        # Renumbering by first appearance keeps the groups of a time series in order.
        codes, group_ids = pd.factorize(nested_codes[0])
        order = np.argsort(codes, kind="stable")
        rows = _take_rows(rows._replace(level=level, strata=codes), order)
        sizes = np.bincount(codes)
        yield _take_rows(rows, sizes[rows.strata] > 1)
        nested_codes = [parents[order[sizes.cumsum() - sizes]] for parents in nested_codes[1:]]
        rows, level = _average_groups(rows, group_ids), "between_groups"
    yield rows


def _average_groups(rows: _LevelRows, group_ids: np.ndarray) -> _LevelRows:
    regressors, *views = (
        compute_group_means(values, rows.strata)[0] for values in (rows.regressors, *rows.views)
    )
    within = _make_sample(rows, is_serial=False)
    within_sums = [WithinGroupSums.from_rows(view, within) for view in rows.views]
    strata = np.zeros(len(group_ids), np.int64)
    return _LevelRows(
        "between_groups", views, strata, regressors, regressors[:, :0], group_ids, within_sums
    )


def _add_size_regressor(rows: _LevelRows) -> _LevelRows:
    """A skewed feature's mean correlates with its own variance, by an amount that sizes explain."""
    sizes = rows.within_sums[0].sizes
    return rows._replace(regressors=np.hstack([rows.regressors, sizes.min() / sizes]))


def _equalize_variance(values: np.ndarray, rows: _LevelRows, per_feature: bool) -> np.ndarray:
    """Divide by the standard deviation, estimated by regressing absolute values on time."""
    regressors = rows.variance_regressors
    # Unlike a mean of absolute values, a row's norm does not depend on the view's coordinates.
    magnitudes = np.abs(values) if per_feature else np.linalg.norm(values, axis=1, keepdims=True)
    means = magnitudes.mean(axis=0)
    basis = orthonormalize(regressors - regressors.mean(axis=0))
    relative_scales = 1 + basis @ (basis.T @ magnitudes) / np.where(means > 0, means, 1)
    scales = np.maximum(relative_scales, MIN_RELATIVE_SCALE)
    values = values / scales
    if per_feature:
        return values
    # Dividing amplifies the error of the fitted trend in the same rows of all views, which wide
    # views would show as dependence. Weighted least squares removes it.
    weighted = orthonormalize(np.column_stack([np.ones(len(values)), rows.regressors]) / scales)
    return values - weighted @ (weighted.T @ values)
