"""The steps of a view between its opening, which reads no values, and their fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.alignment import make_indexer
from daskdep.views.indexers import Indexers
from daskdep.views.labels import format_labels, has_dates
from daskdep.views.options import InputOptions
from daskdep.views.sources import ArraySource
from daskdep.views.steps import temporal
from daskdep.views.steps.arguments import (
    Anomalies,
    Detrend,
    NormalizeTotal,
    Resample,
    StepArguments,
)
from daskdep.views.steps.counts import NormalizeTotalOperation
from daskdep.views.steps.operations import FeatureIndexer, Operation, get_float_dtype
from daskdep.views.steps.pipeline import StepRunner, make_time_regressors
from daskdep.views.steps.resampling import load_if_small
from daskdep.views.subarrays import select_entries
from daskdep_storage.arrays import AbsentChunk, Region, StoredArray

if TYPE_CHECKING:
    from daskdep.views.opened_view import OpenedView


def resolve_steps(
    view: str, steps: Sequence[StepArguments], times: pd.Index
) -> tuple[tuple[StepArguments, ...], pd.Index]:
    """Return the steps with their automatic arguments, and the times of the rows they produce."""
    resolved = []
    for step in steps:
        if isinstance(step, Resample):
            times = temporal.make_bins(view, times, step).dates
        elif isinstance(step, Anomalies):
            temporal.require_dates(view, "anomalies", times)
            step = step.model_copy(update={"by": step.by or temporal.choose_period(times)})
        elif isinstance(step, Detrend):
            along = "dates" if has_dates(times) else "numbers"
            if step.along not in (None, along):
                raise InputError(
                    f"The step detrend of {view} runs along {step.along}, but its samples are "
                    f"labeled by {along}: {format_labels(times)}."
                )
            step = step.model_copy(update={"along": along})
        resolved.append(step)
    return tuple(resolved), times


@dataclass(frozen=True)
class MaskOperation(Operation):
    """Makes the features outside a selection missing, where it is no product of index sets."""

    is_selected: np.ndarray

    def apply(self, values: np.ndarray, rows: slice, features: FeatureIndexer) -> np.ndarray:
        return np.where(self.is_selected[features], values, np.nan)


class PendingArray(StoredArray):
    """Has the shape of the result of the steps, which `run_steps` replaces it with."""

    def __init__(
        self, source: ArraySource, indexers: Indexers, times: pd.Index, shape: tuple[int, ...]
    ) -> None:
        self.source, self.indexers, self.times = source, indexers, times
        self.shape, self.chunks = shape, source.chunk_shape
        self.dtype = get_float_dtype(source.array.dtype)

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        raise RuntimeError("The steps of a view must be run before its values are read.")


def run_steps(
    view: OpenedView, options: InputOptions, *, needs_screening: bool
) -> tuple[OpenedView, list[str]]:
    """Return the view with its steps fitted and applied, and notes."""
    pending, fitted = view.source.array, view.steps
    if not isinstance(pending, PendingArray):
        return view, []
    steps, axis, indices = fitted.steps, view.source.axis, dict(pending.indexers.indices)
    runner = StepRunner(
        view,
        pending.source,
        pending.times,
        options,
        dict(fitted.parameters),
        fitted.outlier_bounds,
        needs_screening,
    )
    if steps and isinstance(steps[0], NormalizeTotal):
        rows = {axis: indices.pop(axis)} if axis in indices else {}
        runner.source = ArraySource(select_entries(runner.source.array, axis, rows), axis)
        normalize = NormalizeTotalOperation(runner.name, steps[0].target_sum)
        runner.apply_operation(normalize.adapt_to_chunks(runner.source))
        steps = steps[1:]
    runner.source = ArraySource(select_entries(runner.source.array, axis, indices), axis)
    if pending.indexers.feature_mask is not None:
        runner.apply_operation(MaskOperation(pending.indexers.feature_mask))
    runner.run_steps(steps)
    array = runner.source.array
    fitted = replace(fitted, parameters=runner.parameters, outlier_bounds=runner.outlier_bounds)
    if fitted.has_step(Anomalies) or fitted.has_step(Detrend):
        regressors = make_time_regressors(runner.times, _get_final_anomalies(steps, runner.times))
        fitted = replace(fitted, regressors=regressors.take(make_indexer(view.row_indices)))
    return replace(
        view,
        source=ArraySource(array if pending.source.is_lazy else load_if_small(array, axis), axis),
        steps=fitted,
        is_screened=view.is_screened or (needs_screening and not runner.needs_screening),
    ), runner.notes


def _get_final_anomalies(steps: Sequence[StepArguments], times: pd.Index) -> Anomalies | None:
    """Return the calendar period of the anomalies, or after a later resample that of `times`."""
    final = None
    for step in steps:
        if isinstance(step, Anomalies):
            final = Anomalies(by=step.by)
        elif final and isinstance(step, Resample):
            final = Anomalies(by=temporal.choose_period(times))
    return final
