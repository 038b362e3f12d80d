"""A method's aligned inputs, and the scan that converts them to a `BlockDataset`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.alignment import RowSelection
from daskdep.views.classes import encode_one_hot
from daskdep.views.dataset import BlockDataset, ViewMetadata, make_fold_assigner
from daskdep.views.features import match_features
from daskdep.views.input_statistics import BlockScanner, InputStatistics, merge_input_statistics
from daskdep.views.opened_view import OpenedView
from daskdep.views.options import InputOptions
from daskdep.views.outliers import find_view_outliers, fit_outlier_bounds
from daskdep.views.partitioning import Partition, build_partition, compute_block_offsets
from daskdep.views.preprocessing import MissingValueFilter, Preprocessor, impute_entries
from daskdep.views.rows import RawBlock, RowBlock
from daskdep.views.sources import ArraySource
from daskdep.views.steps.pending import run_steps
from daskdep.views.validation import InputValidator
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.execution import identity
from daskdep_workers.kernels.moments import Moments, pool_moments
from daskdep_workers.kernels.outliers import SCREENING_ROW_COUNT, Outliers, draw_reference_indices
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import tree_reduce

MIN_SAMPLES = 3
MAX_SPARSE_DENSITY = 0.25
"""Above it, BLAS on the dense rows is faster than the sparse kernels."""
MAX_LEADING_ROWS = 512
MIN_LEADING_ROWS = 64
MAX_LEADING_VALUES = 2**19


@dataclass(frozen=True)
class AlignedViews:
    """Aligned views whose values have not been read. A method starts by scanning them."""

    views: dict[str, OpenedView]
    labels: pd.Index
    sample_coords: dict[str, xr.Variable]
    options: InputOptions
    is_time_series: bool
    is_lazy: bool
    dropped_counts: dict[str, int]
    notes: list[str]
    unpaired: AlignedViews | None = None
    """The view that has its own samples, if the method has one."""

    @property
    def n_samples(self) -> int:
        """The number of samples, before any are excluded for missing values."""
        return len(self.labels)

    @property
    def feature_counts(self) -> dict[str, int]:
        """Each view's number of features, before any are excluded."""
        return {name: view.features.size for name, view in self.views.items()}

    @property
    def max_rank(self) -> int:
        """The rank that the concatenated views have at most."""
        return min(self.n_samples, sum(self.feature_counts.values()))

    @cached_property
    def block_offsets(self) -> list[int]:
        """The index of each block's first sample, followed by `n_samples`."""
        values_per_row = sum(view.values_per_row for view in self.views.values())
        return compute_block_offsets(self._sources, self._row_selections, values_per_row)

    def keep_sparse(self) -> AlignedViews:
        """Let the blocks of sparse views be `SparseRows`, with as many rows as their entries allow.

        A view stays dense if that is faster: if it has few zeros, or if all data fits in a block.
        """
        if len(self.block_offsets) == 2:
            return self
        views = {
            name: replace(view, source=replace(view.source, keeps_sparsity=True))
            for name, view in self.views.items()
            if (density := view.source.density) is not None
            and density <= MAX_SPARSE_DENSITY
            and (isinstance(view.row_indices, range) or view.row_indices.min() >= 0)
            and not view.spec.is_keyword_only
        }
        return replace(self, views=self.views | views) if views else self

    @property
    def _sources(self) -> dict[str, ArraySource]:
        return {name: view.source for name, view in self.views.items()}

    @property
    def _row_selections(self) -> dict[str, RowSelection]:
        return {name: view.row_indices for name, view in self.views.items()}

    @property
    def _optional_views(self) -> frozenset[str]:
        views = self.views.items()
        return frozenset(name for name, view in views if view.spec.allows_missing_samples)

    @property
    def unscreened_views(self) -> tuple[str, ...]:
        """The views to which the outlier rule has yet to be applied."""
        return tuple(
            name
            for name, view in self.views.items()
            if self.options.outliers != "keep"
            and view.spec.is_standardized
            and view.classes is None
            and not view.is_screened
        )

    def run_steps(self, *, is_fit: bool = True) -> AlignedViews:
        """Fit and apply the views' steps. A step that learns from the data takes one pass."""
        views, notes = {}, list(self.notes)
        for name, view in self.views.items():
            needs_screening = is_fit and name in self.unscreened_views
            views[name], view_notes = run_steps(view, self.options, needs_screening=needs_screening)
            notes += view_notes
        return replace(
            self,
            views=views,
            notes=notes,
            unpaired=self.unpaired and self.unpaired.run_steps(is_fit=is_fit),
        )

    def skip_screening(self, names: Collection[str]) -> AlignedViews:
        """Exempt views from the outlier rule, such as precomputed kernels."""
        exempt = {name: replace(self.views[name], is_screened=True) for name in names}
        return replace(self, views=self.views | exempt)

    def with_outliers(self, outliers: Mapping[str, Outliers]) -> AlignedViews:
        """Record the outcome of the outlier rule. The caller applies the bounds to the blocks."""
        views, notes = self.skip_screening(self.views).views, list(self.notes)
        for name, found in outliers.items():
            bounds, note = fit_outlier_bounds(views[name], found, self.labels, self.options)
            views[name] = replace(views[name], outlier_bounds=bounds)
            notes.append(note)
        return replace(self, views=views, notes=notes)

    def scan(self, subsample: int = 0) -> BlockDataset:
        """Validate the values and fit the preprocessors in one pass.

        The same pass collects `subsample` rows in `BlockDataset.subsample`.
        """
        return self._scan_partition(self.make_partition(), 0, subsample)[0]

    def scan_moments(
        self, n_folds: int = 1, subsample: int = 0
    ) -> tuple[BlockDataset, list[Moments]]:
        """Run `scan`, and in the same pass compute each fold's joint moments.

        The moments are those of the preprocessed views, in the columns `BlockDataset.view_slices`.
        With fewer samples than `n_folds`, some folds are empty.
        """
        data, fold_moments = self._scan_partition(self.make_partition(), n_folds, subsample)
        return data, _standardize_moments(fold_moments, data)

    def preprocess_like_fit(self, fitted: Mapping[str, ViewMetadata]) -> BlockDataset:
        """Preprocess the views like those of an earlier fit. Makes no pass and keeps all labels."""
        views = {name: fitted[name] for name in self.views}
        preprocessors = {
            name: view.make_preprocessor(
                match_features(name, self.views[name].features, view.features, view.used_indices),
                imputes=self.options.missing == "mean",
            )
            for name, view in views.items()
        }
        row_filter = MissingValueFilter(
            {name: (view.features, view.used_indices) for name, view in views.items()},
            raises_on_missing=self.options.missing in ("error", "drop_features"),
            optional_views=self._optional_views,
            incomplete_views=frozenset(
                name
                for name, view in self.views.items()
                if view.spec.allows_missing_values and self.options.missing == "pairwise"
            ),
        )
        data = self._make_dataset(views, self.make_partition(), preprocessors)
        return replace(data, missing_value_filter=row_filter)

    def make_partition(self) -> Partition:
        """Return the raw blocks, with class labels one-hot encoded in numeric views."""
        partition = build_partition(self._sources, self._row_selections, self.block_offsets)
        for name, view in self.views.items():
            if view.is_one_hot:
                partition = partition.map_view(name, partial(_encode_block, view.features.size))
        return partition

    def require_min_samples(self) -> None:
        if self.n_samples < MIN_SAMPLES:
            problem = (
                f"At least {MIN_SAMPLES} samples are required; got n_samples={self.n_samples}."
            )
            raise InputError(" ".join([problem, *self.notes]))

    def exclude_samples(self, indices: np.ndarray, notes: list[str]) -> AlignedViews:
        """Remove samples from the labels and coordinates. The caller removes them from blocks."""
        is_kept = np.ones(self.n_samples, bool)
        is_kept[indices] = False
        return replace(
            self,
            views={
                name: replace(view, steps=view.steps.select_samples(is_kept))
                for name, view in self.views.items()
            },
            labels=self.labels[is_kept],
            sample_coords={name: values[is_kept] for name, values in self.sample_coords.items()},
            dropped_counts={
                name: count + len(indices) for name, count in self.dropped_counts.items()
            },
            notes=self.notes + notes,
        )

    def fit_dataset(self, validator: InputValidator, partition: Partition) -> BlockDataset:
        """Return the dataset whose preprocessors are fitted to the validated statistics."""
        views, notes = validator.fit_metadata()
        imputed_views = validator.find_imputed_views()
        preprocessors = {
            name: view.make_preprocessor(view.used_indices, imputes=name in imputed_views)
            for name, view in views.items()
        }
        data = self._make_dataset(views, partition, preprocessors)
        is_pairwise = self.options.missing == "pairwise"
        incomplete_views = frozenset(validator.find_incomplete_views() if is_pairwise else ())
        return replace(data, notes=self.notes + notes, incomplete_views=incomplete_views)

    def _make_dataset(
        self,
        views: dict[str, ViewMetadata],
        partition: Partition,
        preprocessors: dict[str, Preprocessor],
    ) -> BlockDataset:
        return BlockDataset(
            views,
            self.labels,
            self.sample_coords,
            partition,
            preprocessors,
            self.options,
            self.is_time_series,
            self.is_lazy,
            self.dropped_counts,
            self.notes,
            values_per_row={
                name: view.values_per_row
                for name, view in self.views.items()
                if view.source.keeps_sparsity
            },
        )

    def _scan_partition(
        self, partition: Partition, n_folds: int, subsample_size: int
    ) -> tuple[BlockDataset, list[Moments]]:
        """Excluded samples take another pass, outliers two or three, and imputed moments one."""
        self.require_min_samples()
        subsample_indices = draw_subsample(self.n_samples, subsample_size, self.options.seed)
        leading_indices = np.arange(self._count_leading_rows())
        collected_indices = np.union1d(subsample_indices, leading_indices)
        cleaned = self._replace_outliers(partition)
        statistics = self._compute_statistics(cleaned, n_folds, collected_indices)
        validator = InputValidator(statistics, self.views, self.labels, self.options)
        excluded, notes = validator.find_excluded_samples()
        if len(excluded):
            remaining = self.exclude_samples(excluded, notes)
            return remaining._scan_partition(
                partition.drop_samples(excluded), n_folds, subsample_size
            )
        if outliers := find_view_outliers(partition, statistics.screening):
            return self.with_outliers(outliers)._scan_partition(partition, n_folds, subsample_size)
        data, fold_moments = self.fit_dataset(validator, partition), statistics.fold_moments
        if n_folds and (imputed_views := validator.find_imputed_views()):
            for name in imputed_views:
                impute = partial(_impute_block, data.views[name].input_means)
                cleaned = cleaned.map_view(name, impute)
            screened = self.skip_screening(self.views)
            fold_moments = screened._compute_statistics(cleaned, n_folds, np.arange(0)).fold_moments
        subsample_values = {
            name: preprocess(RawBlock(statistics.subsample[name], {}))
            for name, preprocess in data.preprocessors.items()
        }
        rows = RowBlock(statistics.subsample.indices, subsample_values)
        is_subsample = len(rows) == len(subsample_indices)
        subsample = rows if is_subsample else rows.select_samples(subsample_indices)
        leading_rows = rows.take(slice(len(leading_indices))) if len(leading_indices) else None
        return replace(data, subsample=subsample, leading_rows=leading_rows), fold_moments

    def _replace_outliers(self, partition: Partition) -> Partition:
        for name, view in self.views.items():
            if view.outlier_bounds is not None:
                partition = partition.map_view(name, view.outlier_bounds.apply_to_block)
        return partition

    def _count_leading_rows(self) -> int:
        if self.is_time_series or self.options.time_series is not None or len(self.views) < 2:
            return 0
        affordable_count = MAX_LEADING_VALUES // sum(self.feature_counts.values())
        return min(max(affordable_count, MIN_LEADING_ROWS), MAX_LEADING_ROWS, self.n_samples)

    def _compute_statistics(
        self, partition: Partition, n_folds: int, collected_indices: np.ndarray
    ) -> InputStatistics:
        scanner = BlockScanner(
            tuple(self.views),
            self._optional_views,
            n_folds,
            make_fold_assigner(self.n_samples, n_folds, self.options, self.is_time_series),
            collected_indices,
            self.unscreened_views,
            draw_reference_indices(self.n_samples, SCREENING_ROW_COUNT),
        )
        calls, name = partition.zip_views(scanner, self.views), "moments" if n_folds else "scan"
        # A single block runs on the driver, where a large scatter matrix gains from BLAS threads.
        flops = self.n_samples * sum(self.feature_counts.values()) ** 2 if n_folds else 0
        with select_blas_threads(flops ** (1 / 3)):
            return tree_reduce(identity, merge_input_statistics, calls, name=name)


def _encode_block(n_classes: int, block: RawBlock) -> RawBlock:
    return RawBlock(encode_one_hot(block.values, n_classes), {})


def _impute_block(means: np.ndarray, block: RawBlock) -> RawBlock:
    return RawBlock(impute_entries(block.values, means), {})


def _standardize_moments(folds: list[Moments], data: BlockDataset) -> list[Moments]:
    """Convert moments of all raw features to moments of the preprocessed features."""
    views = data.views.values()
    offsets = np.cumsum([0, *(view.features.size for view in views)])[:-1]
    used_indices = np.concatenate(
        [offset + view.used_indices for offset, view in zip(offsets, views, strict=True)]
    )
    if len(used_indices) < len(folds[0].shift):
        folds = [fold.select_features(used_indices) for fold in folds]
    inverse_scale = 1 / np.concatenate([view.scale for view in views])
    scatter_factors = np.outer(inverse_scale, inverse_scale)
    pooled, shift = pool_moments(folds), np.zeros(len(used_indices))
    return [
        Moments(
            fold.n_samples,
            shift,
            fold.compute_mean_difference(pooled) * inverse_scale,
            fold.scatter * scatter_factors,
        )
        for fold in folds
    ]
