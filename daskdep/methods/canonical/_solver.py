"""The interface of the solvers, and the tall solver, which needs one pass for few features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from daskdep.contract import NonNegativeFloat, PerView, PositiveInt, expand_per_view
from daskdep.methods.canonical._cross_validation import RidgeValidation
from daskdep.methods.canonical._eigenproblem import WhitenedViews, WhiteningOptions
from daskdep.methods.canonical._folds import Folds, MomentFolds, RefitFolds, RowFolds
from daskdep.methods.canonical._scores import SampleArray, ScoreCovariances, project_views
from daskdep.methods.canonical._step_regression import DesignSums, StepRegression
from daskdep.methods.canonical._weights import (
    FeatureWeights,
    resolve_feature_weights,
    standardize_with_weights,
)
from daskdep.stats.folds import (
    GROUPS,
    N_FOLDS,
    SAMPLE_WEIGHTS,
    FoldAssigner,
    Split,
    get_outermost_groups,
    get_sample_weights,
    list_main_views,
    list_views_with_covariates,
    make_row_fold_assigner,
)
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep_workers.kernels.canonical.weighted import (
    FoldMoments,
    compute_fold_moments,
    merge_fold_moments,
)
from daskdep_workers.kernels.seeding import draw_subsample

Ridge = PerView[NonNegativeFloat | Literal["auto"]]
PcCount = PerView[PositiveInt | Annotated[float, Field(gt=0, lt=1)] | None]

DEFAULT_COMPONENTS = 10
MIN_ROWS_PER_FEATURE = 10
"""From this ratio on, the automatic ridge is 0."""
MAX_BOOTSTRAP_FOLDS = 64
"""If the rows are too many to keep, a bootstrap resamples the moments of this many folds."""

type SummarizeReplicates = Callable[[Iterable[ScoreCovariances]], dict[str, np.ndarray]]
"""Reduces one view's covariances in several fits to arrays with one row per feature."""


class SolverOptions(NamedTuple):
    """The parameters of a fit. `ridges` and `n_pcs` have one item per view."""

    n_components: int
    ridges: Sequence[float | Literal["auto"]]
    n_pcs: Sequence[float | None]
    feature_weights: FeatureWeights
    max_iter: int
    tol: float

    @classmethod
    def from_parameters(
        cls,
        inputs: AlignedViews,
        n_components: int | None,
        ridge: Ridge,
        n_pcs: PcCount = None,
        feature_weights: FeatureWeights = None,
        max_iter: int = 1,
        tol: float = 0,
    ) -> SolverOptions:
        names = list_main_views(inputs.views)
        ridges: dict[str, float | Literal["auto"]] = expand_per_view("ridge", ridge, names)
        pc_counts: dict[str, float | None] = expand_per_view("n_pcs", n_pcs, names)
        count = n_components or DEFAULT_COMPONENTS
        return cls(count, [*ridges.values()], [*pc_counts.values()], feature_weights, max_iter, tol)


class CoordinateFit(NamedTuple):
    """Each fold's multiplicity in a fit, and each view's weights on the solver's coordinates."""

    counts: np.ndarray
    weights: list[np.ndarray]


@dataclass(frozen=True)
class CcaSolver:
    """The views in coordinates that fit in memory and preserve the weighted features' norms."""

    inputs: AlignedViews
    data: BlockDataset
    folds: Folds
    subsample: RowFolds
    """Some or all of the rows, in order, for tests and bootstraps."""
    subsample_block: RowBlock
    """The indices and side inputs of those rows."""
    feature_weights: list[np.ndarray | None]
    converged: bool = field(default=True, kw_only=True)

    max_validation_folds: ClassVar[int] = N_FOLDS
    tested_splits: ClassVar[tuple[Split, ...]] = tuple((fold,) for fold in range(N_FOLDS))
    """The folds that each fit of a cross-fitted test holds out."""
    is_exact: ClassVar[bool] = True
    """Whether the coordinates span all of each view."""

    @property
    def view_names(self) -> list[str]:
        return list_main_views(self.data.views)

    @cached_property
    def scheme(self) -> ResamplingScheme:
        if self.data.leading_rows is not None or len(self.subsample) < self.data.n_samples:
            return ResamplingScheme.from_dataset(self.data)
        views = zip(self.view_names, self.subsample.views, strict=True)
        numeric = [rows for name, rows in views if self.data.views[name].classes is None]
        return ResamplingScheme.from_dataset(self.data, numeric)

    @property
    def has_independent_rows(self) -> bool:
        """Whether the rows are independent and equally weighted, as classical tests assume."""
        return self.scheme.has_independent_rows and SAMPLE_WEIGHTS not in self.data.views

    @cached_property
    def refit_folds(self) -> RefitFolds | None:
        """Refits the steps anomalies and detrend, if there are any and the coordinates allow it."""
        regression = StepRegression.from_dataset(self.data, len(self.folds.sizes))
        if regression and isinstance(self.folds, RowFolds):
            return partial(regression.refit_rows, self.subsample_block.indices, self.folds)
        if (
            regression
            and isinstance(self.folds, MomentFolds)
            and (sums := self._sum_design(regression))
        ):
            return partial(regression.refit_moments, sums, self.folds)
        return None

    def _sum_design(self, regression: StepRegression) -> DesignSums | None:
        if len(self.subsample) < self.data.n_samples:
            return None
        return regression.sum_rows(self.subsample_block.indices, self.subsample)

    def enlarge_subsample(self, size: int) -> CcaSolver:
        """Return a solver with at least `size` rows in memory, if more can be loaded."""
        return self

    @property
    def min_relative_ridge(self) -> float:
        """The smallest automatic ridge that can be validated in these coordinates."""
        return 0

    def refine_coordinates(self, ridges: np.ndarray, heldout_correlation: np.ndarray) -> CcaSolver:
        """Return a solver whose coordinates contain the solution on all rows."""
        return self

    def correct_validation(
        self, validation: RidgeValidation, ridges: np.ndarray
    ) -> RidgeValidation:
        """Remove what `refit_folds` cannot: the steps' leak from held-out into training rows."""
        return validation

    def compute_total_variances(self, whitened: WhitenedViews) -> list[float]:
        """Return each view's variance after weighting and reduction. Requires `for_ridge`."""
        return [float((1 / squared_norms).sum()) for _, squared_norms in whitened.whitenings]

    def get_view_ranks(self, whitened: WhitenedViews) -> list[int]:
        """Return each view's rank after reduction, including directions outside the coordinates."""
        return whitened.ranks

    def compute_whitened_rows(self, whitened: WhitenedViews) -> list[np.ndarray] | None:
        """Return each view's whitened rows, or None unless all of the data is in memory."""
        if not self.is_exact or len(self.subsample) < self.data.n_samples:
            return None
        return self.subsample.compute_scores(whitened, [basis for basis, _ in whitened.whitenings])

    def compute_score_covariances(self, fit: CoordinateFit) -> list[ScoreCovariances]:
        """Convert a fit from the coordinates to the features, which may take a pass."""
        return self.folds.compute_score_covariances(*fit)

    def compute_scores(
        self, fit: CoordinateFit, covariances: Sequence[ScoreCovariances]
    ) -> dict[str, SampleArray]:
        """Return each view's scores by output path."""
        views = zip(self.view_names, covariances, strict=True)
        return project_views(self.data, {name: view.projection for name, view in views})

    def make_bootstrap_folds(self, block_length: int) -> Folds:
        """Return one fold per resampling unit: a group, or `block_length` consecutive rows."""
        return self.split_subsample(block_length)

    def split_subsample(self, block_length: int) -> RowFolds:
        """Return the rows in memory, with one fold per resampling unit."""
        units = self.subsample_block.indices // block_length
        if GROUPS in self.data.views:
            units = get_outermost_groups(self.data)[self.subsample_block[GROUPS]]
        units = np.unique(units, return_inverse=True)[1]
        return replace(self.subsample, fold_indices=units, options=self.folds.options)

    def summarize_replicates(
        self, folds: Folds, fits: Sequence[CoordinateFit], summarize: SummarizeReplicates
    ) -> list[dict[str, np.ndarray]]:
        """Summarize each view's score covariances over `fits`."""
        by_fit = [folds.compute_score_covariances(*fit) for fit in fits]
        return [summarize(replicates) for replicates in zip(*by_fit, strict=True)]

    def to_row_dataset(self) -> BlockDataset:
        return self.data


@dataclass(frozen=True)
class TallSolver(CcaSolver):
    """The coordinates are the features, and the folds hold their joint moments."""

    def _sum_design(self, regression: StepRegression) -> DesignSums:
        assign_folds = make_row_fold_assigner(self.data, self.inputs, N_FOLDS)
        return super()._sum_design(regression) or regression.sum_dataset(self.data, assign_folds)

    def enlarge_subsample(self, size: int) -> CcaSolver:
        if len(self.subsample) >= min(size, self.data.n_samples):
            return self
        indices = draw_subsample(self.data.n_samples, size, self.data.options.seed)
        rows = self.data.load_rows(indices)
        subsample = _make_subsample(self.data, self.inputs, rows, self.subsample.options)
        return replace(self, subsample=subsample, subsample_block=rows)

    def make_bootstrap_folds(self, block_length: int) -> Folds:
        if len(self.subsample) == self.data.n_samples:
            return super().make_bootstrap_folds(block_length)
        n_folds = min(MAX_BOOTSTRAP_FOLDS, self.data.n_samples // block_length)
        data = replace(self.data, is_time_series=self.scheme.is_time_series)
        moments, sizes = _reduce_fold_moments(data, self.inputs, n_folds)
        nonempty = [fold for fold, size in zip(moments, sizes, strict=True) if size]
        return MomentFolds(
            nonempty, sizes[sizes > 0], self.folds.feature_counts, self.folds.options
        )


def build_tall_solver(
    inputs: AlignedViews,
    options: SolverOptions,
    subsample_size: int,
    data: BlockDataset | None = None,
) -> TallSolver:
    """Take one pass, a second for groups and a third for weights. Pass `data` if it is scanned."""
    if data is None and not inputs.views.keys() & {SAMPLE_WEIGHTS, GROUPS}:
        data, moments = inputs.scan_moments(N_FOLDS, subsample_size)
        sizes = np.array([fold.n_samples for fold in moments])
    else:
        data = data or inputs.scan(subsample_size)
        if SAMPLE_WEIGHTS in data.views:
            data, _ = standardize_with_weights(data)
        moments, sizes = _reduce_fold_moments(data, inputs, N_FOLDS)
    names, rows = list_main_views(data.views), data.subsample
    assert rows is not None
    feature_weights: list[np.ndarray | None] = [None] * len(names)
    if options.feature_weights is not None:
        feature_weights = resolve_feature_weights(options.feature_weights, data)
    whitening_options = [
        WhiteningOptions(weights, rounding_variances=data.views[name].rounding_variances)
        for name, weights in zip(names, feature_weights, strict=True)
    ]
    feature_counts = [data.views[name].feature_count for name in names]
    folds = MomentFolds(moments, sizes, feature_counts, whitening_options)
    subsample = _make_subsample(data, inputs, rows, whitening_options)
    return TallSolver(inputs, data, folds, subsample, rows, feature_weights)


def _make_subsample(
    data: BlockDataset, inputs: AlignedViews, rows: RowBlock, options: list[WhiteningOptions]
) -> RowFolds:
    fold_indices = make_row_fold_assigner(data, inputs, N_FOLDS)(rows)
    views = [rows[name] for name in list_main_views(data.views)]
    return RowFolds.from_block(rows, views, fold_indices, options)


def _reduce_fold_moments(data: BlockDataset, inputs: AlignedViews, n_folds: int) -> FoldMoments:
    assign_folds = make_row_fold_assigner(data, inputs, n_folds)
    summarize = partial(_summarize_block, list_views_with_covariates(data), assign_folds, n_folds)
    return data.reduce(summarize, merge_fold_moments, name="moments")


def _summarize_block(
    names: Sequence[str], assign_folds: FoldAssigner, n_folds: int, rows: RowBlock
) -> FoldMoments:
    arrays = [rows[name] for name in names]
    return compute_fold_moments(arrays, get_sample_weights(rows), assign_folds(rows), n_folds)
