"""Applies the rules for missing values and constant features to the input statistics."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.input_statistics import InputStatistics
from daskdep.views.labels import format_labels
from daskdep.views.opened_view import OpenedView
from daskdep.views.options import InputOptions
from daskdep.views.precision import compute_rounding_variances
from daskdep.views.preprocessing import make_missing_value_error, require_stored_chunks
from daskdep_workers.kernels.missing_values import NO_INDEX

MIN_RELATIVE_STD = 2 * np.finfo(np.float64).eps
"""A smaller standard deviation, relative to the mean, is rounding error."""


@dataclass(frozen=True)
class InputValidator:
    """Selects the samples and features to use, and raises `InputError` for invalid values."""

    statistics: InputStatistics
    views: dict[str, OpenedView]
    labels: pd.Index
    options: InputOptions

    def find_incomplete_views(self) -> list[str]:
        """Return the views with a non-finite value outside their empty rows and features."""
        return [name for name in self.views if self._mask_incomplete_features(name).any()]

    def find_imputed_views(self) -> list[str]:
        return self.find_incomplete_views() if self.options.missing == "mean" else []

    def _mask_incomplete_features(self, name: str) -> np.ndarray:
        summary = self.statistics.missing_values[name]
        return (summary.first_nonfinite_rows < NO_INDEX) & ~summary.is_empty_feature

    def _get_missing_rule(self, name: str) -> str:
        """Side inputs need all of their features, so the rules for features do not apply."""
        rule, spec = self.options.missing, self.views[name].spec
        is_unsupported = (rule == "pairwise" and not spec.allows_missing_values) or (
            rule == "drop_features" and spec.is_keyword_only
        )
        return "error" if is_unsupported else rule

    def find_excluded_samples(self) -> tuple[np.ndarray, list[str]]:
        """Return the sorted indices of the samples to exclude, and notes that describe them."""
        excluded, notes = np.empty(0, np.int64), []
        for name, summary in self.statistics.missing_values.items():
            nonempty_features = np.flatnonzero(~summary.is_empty_feature)
            require_stored_chunks(self.statistics.absent_chunks[name], nonempty_features)
            if len(summary.empty_rows) == len(self.labels):
                raise InputError(f"Every value of {name} is missing in the paired samples.")
            if len(summary.empty_rows) and not self.views[name].spec.allows_missing_samples:
                excluded = np.union1d(excluded, summary.empty_rows)
                notes.append(self._make_sample_note(summary.empty_rows, f"with no value in {name}"))
        for name in self.find_incomplete_views():
            if self._get_missing_rule(name) == "error":
                raise self._make_nonfinite_error(name)
            if self.options.missing == "drop":
                summary = self.statistics.missing_values[name]
                rows = np.setdiff1d(
                    summary.incomplete_rows, np.union1d(excluded, summary.empty_rows)
                )
                if len(rows):
                    excluded = np.union1d(excluded, rows)
                    notes.append(self._make_sample_note(rows, f"with missing values in {name}"))
        return excluded, notes

    def _make_nonfinite_error(self, name: str) -> InputError:
        summary = self.statistics.missing_values[name]
        first_rows = np.where(summary.is_empty_feature, NO_INDEX, summary.first_nonfinite_rows)
        sample = self.labels[first_rows.min()]
        feature = self.views[name].features.format_label(int(first_rows.argmin()))
        problem = "a missing or infinite value"
        if (bounds := self.views[name].outlier_bounds) and bounds.is_masked:
            problem = 'a missing value or an outlier (outliers="missing")'
        return make_missing_value_error(name, sample, feature, problem)

    def _make_sample_note(self, indices: np.ndarray, reason: str) -> str:
        examples = format_labels(self.labels[indices])
        return f"Excluded {len(indices):,} of the samples, {reason}: {examples}."

    def fit_metadata(self) -> tuple[dict[str, ViewMetadata], list[str]]:
        """Return each view's features in use, means and scales, and notes on the preprocessing."""
        views = {name: self._fit_view(name) for name in self.views}
        notes = [
            f"Imputed the missing values of {name} with the feature means."
            for name in self.find_imputed_views()
        ]
        for name, view in views.items():
            notes += _make_feature_notes(name, view, self._mask_dropped_features(name))
        return views, notes

    def _mask_dropped_features(self, name: str) -> np.ndarray:
        return self._mask_incomplete_features(name) & (self.options.missing == "drop_features")

    def _fit_view(self, name: str) -> ViewMetadata:
        view, summary = self.views[name], self.statistics.missing_values[name]
        marginals = summary.marginals
        if len(overflowing := np.flatnonzero(~np.isfinite(marginals.sum_of_squares))):
            raise InputError(
                f"Values of {name} are too large to square in float64, in features: "
                f"{view.features.format_labels(overflowing)}."
            )
        n_samples = len(self.labels) - len(summary.empty_rows)
        counts = marginals.counts if self.options.missing == "pairwise" else n_samples
        stds = np.sqrt(np.maximum(marginals.sum_of_squares, 0) / np.maximum(counts - 1, 1))
        varies = stds > MIN_RELATIVE_STD * np.abs(marginals.mean)
        is_dropped = self._mask_dropped_features(name)
        is_usable = varies if view.spec.is_standardized else marginals.counts > 0
        used_indices = np.flatnonzero(is_usable & ~is_dropped)
        if not len(used_indices) and is_usable.any():
            raise InputError(f'missing="drop_features" leaves no feature of {name} that varies.')
        if not len(used_indices):
            raise InputError(f"{name} does not vary: every feature is constant or missing.")
        is_standardized = view.spec.is_standardized and not view.holds_class_codes
        return ViewMetadata(
            features=view.features,
            used_indices=used_indices,
            input_means=np.where(is_dropped, np.nan, marginals.mean),
            input_scales=np.where(varies & (self.options.scale and is_standardized), stds, 1.0),
            classes=view.classes,
            sample_axis=0 if view.has_named_dims else view.source.axis,
            holds_class_codes=view.holds_class_codes,
            is_standardized=is_standardized,
            class_hierarchy=view.class_hierarchy,
            outlier_bounds=view.outlier_bounds,
            steps=view.steps,
            attrs=view.attrs,
            input_stds=stds,
            all_rounding_variances=compute_rounding_variances(
                view.source.array.dtype, marginals.mean, stds
            ),
        )


def _make_feature_notes(name: str, view: ViewMetadata, is_dropped: np.ndarray) -> list[str]:
    unused = np.setdiff1d(np.arange(view.features.size), view.used_indices, assume_unique=True)
    is_missing = np.isnan(view.input_means[unused])
    masks = {
        "entirely missing": is_missing & ~is_dropped[unused],
        "incomplete": is_dropped[unused],
        "constant": ~is_missing,
    }
    return [
        f"Excluded {mask.sum():,} of the {view.features.size:,} features of {name} as {reason}: "
        f"{view.features.format_labels(unused[mask])}."
        for reason, mask in masks.items()
        if mask.any()
    ]
