"""The steps anomalies and detrend: regressions on the calendar period and on time.

One pass gives the sums that both need. Each is then solved on the residuals of the other, in the
order of the steps, without reading the data again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.steps.arguments import Anomalies, StepArguments
from daskdep.views.steps.operations import FeatureIndexer, Operation
from daskdep_workers.kernels.slicing import iter_row_batches


class TimeRegressors(NamedTuple):
    """For each row: its calendar period, whether it is in the base period, and its time."""

    periods: np.ndarray
    is_in_base: np.ndarray
    times: np.ndarray

    def take(self, rows: slice | np.ndarray) -> TimeRegressors:
        return TimeRegressors(*(field[rows] for field in self))


class GroupSums(NamedTuple):
    """Sums over the observed values of each group of rows. A group is 2 · period + is_in_base."""

    groups: np.ndarray
    value_sums: np.ndarray
    """(groups, features)."""
    time_moments: np.ndarray
    """The sums of 1, t and t², as (3, groups, features), or (3, groups, 1) if they are equal for
    all features that are observed at all, as with a land mask."""
    time_products: np.ndarray
    """Each feature's sum of t · value."""
    is_observed: np.ndarray


def compute_group_sums(values: np.ndarray, regressors: TimeRegressors) -> GroupSums:
    from scipy.sparse import csr_array

    groups, codes = np.unique(2 * regressors.periods + regressors.is_in_base, return_inverse=True)
    times, row_indices = regressors.times, np.arange(len(values))
    indicators = csr_array((np.ones(len(values)), (codes, row_indices)))
    design = csr_array(
        (
            np.r_[np.ones(len(values)), times],
            (np.r_[codes, 0 * codes + len(groups)], np.r_[row_indices, row_indices]),
        )
    )
    sums, is_finite = design @ values, np.ones((len(values), 1), bool)
    is_observed = np.isfinite(sums[:-1].sum(axis=0))
    if not np.isnan(values[:, ~is_observed]).all():
        is_finite = np.isfinite(values)
        sums, is_observed = design @ np.where(is_finite, values, 0), is_finite.any(axis=0)
    sums[:, ~is_observed] = 0
    time_moments = np.stack([(indicators * times**power) @ is_finite for power in range(3)])
    return GroupSums(groups, sums[:-1], time_moments, sums[-1], is_observed)


def merge_group_sums(first: GroupSums, second: GroupSums) -> GroupSums:
    groups = np.union1d(first.groups, second.groups)
    moments = [part.time_moments for part in (first, second)]
    if not np.array_equal(first.is_observed, second.is_observed):
        moments = [part.time_moments * part.is_observed for part in (first, second)]
    elif moments[0].shape[2] != moments[1].shape[2]:
        moments = [each * first.is_observed for each in moments]
    value_sums = np.zeros((len(groups), len(first.is_observed)))
    time_moments = np.zeros((3, len(groups), moments[0].shape[2]))
    for part, part_moments in zip((first, second), moments, strict=True):
        rows = np.searchsorted(groups, part.groups)
        value_sums[rows] += part.value_sums
        time_moments[:, rows] += part_moments
    time_products = first.time_products + second.time_products
    is_observed = first.is_observed | second.is_observed
    return GroupSums(groups, value_sums, time_moments, time_products, is_observed)


@np.errstate(invalid="ignore", divide="ignore")
def solve_regressions(
    sums: GroupSums, steps: Sequence[StepArguments], period_count: int, time_origin: float
) -> dict[str, np.ndarray]:
    """Return `climatology` and `trend`, which is the intercept and the slope, for those of `steps`.

    The times in `sums` are relative to `time_origin`, and the intercept is that at time 0.
    """
    counts, time_sums, squared_time_sums = sums.time_moments
    periods, is_in_base = sums.groups // 2, sums.groups % 2 == 1
    residual_sums, time_products = sums.value_sums.copy(), sums.time_products
    parameters = {}
    for step in steps:
        if isinstance(step, Anomalies):
            climatology = np.full((period_count, len(time_products)), np.nan)
            climatology[periods[is_in_base]] = residual_sums[is_in_base] / counts[is_in_base]
            climatology[:, ~sums.is_observed] = np.nan
            means = np.nan_to_num(climatology[periods], copy=False)
            residual_sums -= counts * means
            time_products = time_products - (time_sums * means).sum(axis=0)
            parameters["climatology"] = climatology
        else:
            count, total = counts.sum(axis=0), residual_sums.sum(axis=0)
            mean_time = time_sums.sum(axis=0) / count
            time_scatter = squared_time_sums.sum(axis=0) - count * mean_time**2
            slope = np.where(count > 1, (time_products - mean_time * total) / time_scatter, 0)
            intercept = total / count - slope * mean_time
            residual_sums -= np.nan_to_num(counts * intercept + time_sums * slope)
            parameters["trend"] = np.stack([intercept - slope * time_origin, slope])
    return parameters


@dataclass(frozen=True)
class RegressionOperation(Operation):
    """Subtracts `intercepts[period] + time · slopes`."""

    regressors: TimeRegressors
    intercepts: np.ndarray
    slopes: np.ndarray | None
    outlier_bounds: OutlierBounds | None

    def apply(self, values: np.ndarray, rows: slice, features: FeatureIndexer) -> np.ndarray:
        bounds = self.outlier_bounds and self.outlier_bounds.select_features(features)
        cleaned = values if bounds is None else bounds.mask_codes(values)
        periods, _, times = self.regressors.take(rows)
        intercepts = self.intercepts[:, features]
        slopes = None if self.slopes is None else self.slopes[features]
        residuals = np.empty(values.shape, values.dtype)
        for batch in iter_row_batches(len(values), values.shape[1], min_rows=1):
            fitted = intercepts[periods[batch]]
            if slopes is not None:
                fitted += times[batch, None] * slopes
            np.subtract(cleaned[batch], fitted, out=residuals[batch], casting="same_kind")
        if bounds is not None and not bounds.is_masked:
            residuals[np.isnan(cleaned) & ~np.isnan(values)] = 0
        return residuals
