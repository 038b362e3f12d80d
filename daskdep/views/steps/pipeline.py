"""Fits the steps of a view in order, and applies them to its array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.indexers import match_dates
from daskdep.views.labels import format_labels
from daskdep.views.options import InputOptions
from daskdep.views.outliers import find_view_outliers, fit_outlier_bounds
from daskdep.views.partitioning import Partition, build_partition, compute_block_offsets
from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.rows import RawBlock
from daskdep.views.sources import ArraySource
from daskdep.views.steps import temporal
from daskdep.views.steps.arguments import (
    Anomalies,
    Clr,
    Detrend,
    Log1p,
    Rank,
    Resample,
    StepArguments,
)
from daskdep.views.steps.counts import ClrOperation, Log1pOperation
from daskdep.views.steps.operations import Operation, apply_operation
from daskdep.views.steps.ranks import RankOperation, collect_reference
from daskdep.views.steps.regression import (
    GroupSums,
    RegressionOperation,
    TimeRegressors,
    compute_group_sums,
    merge_group_sums,
    solve_regressions,
)
from daskdep.views.steps.resampling import ResampleOperation, load_if_small
from daskdep_workers.execution import Deferred, identity
from daskdep_workers.kernels.outliers import (
    SCREENING_ROW_COUNT,
    ScreeningSummary,
    draw_reference_indices,
    merge_screening_summaries,
    summarize_for_screening,
)
from daskdep_workers.patterns import tree_reduce

if TYPE_CHECKING:
    from daskdep.views.opened_view import OpenedView

type ScanSummary = tuple[GroupSums | None, ScreeningSummary | None]


@dataclass
class StepRunner:
    """Applies steps to an array, and fits those that `parameters` lacks."""

    view: OpenedView
    source: ArraySource
    times: pd.Index
    """Each row's date, or else its numeric label or its position."""
    options: InputOptions
    parameters: dict[str, np.ndarray]
    outlier_bounds: OutlierBounds | None
    needs_screening: bool
    notes: list[str] = field(default_factory=list)
    _has_applied_bounds: bool = False

    @property
    def name(self) -> str:
        return self.view.spec.name

    def run_steps(self, steps: Sequence[StepArguments]) -> None:
        for stage in _iter_stages(steps):
            match stage[0]:
                case Log1p():
                    self.apply_operation(Log1pOperation(self.name))
                case Clr(pseudocount=pseudocount):
                    self.apply_operation(
                        ClrOperation(self.name, pseudocount).adapt_to_chunks(self.source)
                    )
                case Rank():
                    self._run_rank()
                case Resample() as step:
                    self._run_resample(step)
                case _:
                    self._run_regressions(stage)

    def apply_operation(self, operation: Operation) -> None:
        array = apply_operation(self.source.array, self.source.axis, operation)
        self.source = replace(self.source, array=array)

    def _take_outlier_bounds(self) -> OutlierBounds | None:
        bounds = None if self._has_applied_bounds else self.outlier_bounds
        self._has_applied_bounds = True
        return bounds

    def _make_partition(self) -> Partition:
        sources, rows = {self.name: self.source}, {self.name: range(self.source.row_count)}
        offsets = compute_block_offsets(sources, rows, self.source.feature_count)
        return build_partition(sources, rows, offsets)

    def _run_rank(self) -> None:
        if "rank_reference" not in self.parameters:
            self.parameters["rank_reference"] = collect_reference(
                self._make_partition(), self.source.feature_count, self.options.seed
            )
        self.apply_operation(
            RankOperation(np.ascontiguousarray(self.parameters["rank_reference"].T))
        )

    def _run_resample(self, step: Resample) -> None:
        if self.needs_screening:
            self._scan(None)
        self.times, offsets = temporal.make_bins(self.name, self.times, step)
        self.apply_operation(
            ResampleOperation(step.how == "mean", self._take_outlier_bounds(), offsets)
        )
        self.source = replace(self.source, array=load_if_small(self.source.array, self.source.axis))

    def _run_regressions(self, steps: Sequence[StepArguments]) -> None:
        anomalies = next((step for step in steps if isinstance(step, Anomalies)), None)
        regressors = make_time_regressors(self.times, anomalies)
        if ("climatology" if anomalies else "trend") not in self.parameters:
            self._fit_regressions(steps, anomalies, regressors)
        intercepts, slopes = np.zeros((1, self.source.feature_count)), None
        if anomalies:
            intercepts = _complete_climatology(self.parameters["climatology"], anomalies)
            is_absent = np.isnan(intercepts).all(axis=1)[regressors.periods]
            if is_absent.any():
                raise InputError(
                    f"The climatology of {self.name} has no {anomalies.by} for the samples "
                    f"{format_labels(self.times[is_absent])}."
                )
        if any(isinstance(step, Detrend) for step in steps):
            intercepts, slopes = (
                intercepts + self.parameters["trend"][0],
                self.parameters["trend"][1],
            )
        self.apply_operation(
            RegressionOperation(regressors, intercepts, slopes, self._take_outlier_bounds())
        )

    def _fit_regressions(
        self,
        steps: Sequence[StepArguments],
        anomalies: Anomalies | None,
        regressors: TimeRegressors,
    ) -> None:
        base_counts = np.bincount(regressors.periods[regressors.is_in_base], minlength=1)
        if anomalies and (not base_counts.any() or np.median(base_counts[base_counts > 0]) < 2):
            base = f" within base={list(anomalies.base)}" if anomalies.base else ""
            raise InputError(
                f"The step anomalies needs at least two samples of {self.name} in each "
                f"{anomalies.by}{base}; "
                f"its dates range from {self.times.min()} to {self.times.max()}."
            )
        origin = float(regressors.times.mean())
        sums = self._scan(regressors._replace(times=regressors.times - origin))
        assert sums is not None
        period_count = temporal.PERIOD_COUNTS[anomalies.by or "month"] if anomalies else 1
        self.parameters |= solve_regressions(sums, steps, period_count, origin)

    def _scan(self, regressors: TimeRegressors | None) -> GroupSums | None:
        """Sum by group and screen for outliers in one pass. With outliers, sum again."""
        partition, row_count = self._make_partition(), self.source.row_count
        indices = draw_reference_indices(row_count, SCREENING_ROW_COUNT)
        sums, screening = _reduce_blocks(
            partition, regressors, indices if self.needs_screening else None
        )
        self.needs_screening = False
        found = {} if screening is None else find_view_outliers(partition, {self.name: screening})
        if not found:
            return sums
        bounds, note = fit_outlier_bounds(self.view, found[self.name], self.times, self.options)
        self.outlier_bounds = bounds
        self.notes.append(note)
        cleaned = partition.map_view(self.name, partial(_mask_codes, bounds))
        return regressors and _reduce_blocks(cleaned, regressors, None)[0]


def _iter_stages(steps: Sequence[StepArguments]) -> Iterator[list[StepArguments]]:
    """Yield each step alone, except that adjacent regressions share their pass."""
    for _, stage in groupby(steps, lambda step: isinstance(step, Anomalies | Detrend) or step):
        yield list(stage)


def make_time_regressors(times: pd.Index, anomalies: Anomalies | None) -> TimeRegressors:
    periods, is_in_base = np.zeros(len(times), np.int16), np.ones(len(times), bool)
    if anomalies and anomalies.by:
        periods = temporal.compute_period_codes(times, anomalies.by)
    if anomalies and anomalies.base:
        try:
            is_in_base = np.isin(np.arange(len(times)), match_dates(times, *anomalies.base))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"base of anomalies takes two dates; got {anomalies.base}.") from error
    return TimeRegressors(periods, is_in_base, temporal.convert_to_numbers(times))


def _complete_climatology(climatology: np.ndarray, step: Anomalies) -> np.ndarray:
    """Without a leap year in the base period, day 366 gets the mean of day 365."""
    if step.by == "dayofyear" and np.isnan(climatology[-1]).all():
        return np.vstack([climatology[:-1], climatology[-2]])
    return climatology


def _mask_codes(bounds: OutlierBounds, block: RawBlock) -> RawBlock:
    return RawBlock(bounds.mask_codes(block.values), block.absent_chunks)


def _reduce_blocks(
    partition: Partition, regressors: TimeRegressors | None, screening_indices: np.ndarray | None
) -> ScanSummary:
    (blocks,), offsets = partition.raw_blocks.values(), partition.block_offsets
    calls = [
        Deferred(
            _summarize_block,
            block,
            start,
            regressors and regressors.take(slice(start, stop)),
            screening_indices,
        )
        for block, start, stop in zip(blocks, offsets, offsets[1:], strict=False)
    ]
    return tree_reduce(identity, _merge_summaries, calls, name="steps")


def _summarize_block(
    block: RawBlock,
    start: int,
    regressors: TimeRegressors | None,
    screening_indices: np.ndarray | None,
) -> ScanSummary:
    sums = regressors and compute_group_sums(block.values, regressors)
    if screening_indices is None:
        return sums, None
    return sums, summarize_for_screening(block.values, start, screening_indices)


def _merge_summaries(earlier: ScanSummary, later: ScanSummary) -> ScanSummary:
    sums = earlier[0] and later[0] and merge_group_sums(earlier[0], later[0])
    return sums, earlier[1] and later[1] and merge_screening_summaries(earlier[1], later[1])
