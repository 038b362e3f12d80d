"""The design of the rows of a subsample: its folds, its bootstrap, and tests of dependence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtri

from daskdep.errors import InputError
from daskdep.stats.bootstrap import draw_bootstrap_counts
from daskdep.stats.covariate_basis import expand_covariates
from daskdep.stats.exchangeable import ExchangeableSample, center_strata
from daskdep.stats.folds import COVARIATES, GROUPS, assign_groups
from daskdep.stats.permutation_threshold import (
    MAX_PERMUTED_AXES,
    SIGNIFICANCE_LEVEL,
    SharedComponentTest,
    compute_principal_scores,
    count_shared_components,
)
from daskdep.stats.resampling import SERIAL_NOTE, ResamplingScheme
from daskdep.views import RowBlock
from daskdep_workers.kernels.gram import Kernel, compute_median_distance
from daskdep_workers.kernels.pca import compute_principal_axes
from daskdep_workers.kernels.seeding import assign_folds, make_generator

MAX_KERNEL_AXES = 10
MAX_KERNEL_CENTERS = 48
MAX_FOLD_FRACTION = 0.4
MAX_BOOTSTRAP_BLOCKS = 20
"""A time series is resampled in this many contiguous blocks."""
MIN_BOOTSTRAP_GROUPS = 5
"""Fewer groups are tested only within the groups, so smaller units are resampled."""


@dataclass(frozen=True)
class SubsampleDesign:
    """A scheme with the sorted indices, covariate regressors and group codes of some rows."""

    scheme: ResamplingScheme
    indices: np.ndarray
    regressors: np.ndarray | None
    groups: np.ndarray | None

    @classmethod
    def from_rows(cls, scheme: ResamplingScheme, rows: RowBlock) -> SubsampleDesign:
        """Expand the covariates, because cluster labels are nonlinear functions of the features."""
        regressors, groups = rows.values.get(COVARIATES), rows.values.get(GROUPS)
        if regressors is not None:
            unit_count = len(rows if groups is None else np.unique(groups))
            rng = make_generator(scheme.seed, "covariate_basis")
            regressors = expand_covariates(regressors, rng, sample_count=unit_count)
        return cls(scheme, rows.indices, regressors, groups)

    @property
    def is_conditional(self) -> bool:
        """Whether a test conditions on time, groups or covariates."""
        return self.scheme.has_covariates or not self.scheme.has_independent_rows

    def take(self, mask: np.ndarray) -> SubsampleDesign:
        regressors, groups = (
            None if values is None else values[mask] for values in (self.regressors, self.groups)
        )
        return SubsampleDesign(self.scheme, self.indices[mask], regressors, groups)

    def assign_folds(self, n_folds: int) -> np.ndarray:
        """Return each row's fold: of whole outermost groups, contiguous in time, or random."""
        scheme, row_count = self.scheme, len(self.indices)
        if levels := self._list_group_levels():
            if (group_count := levels[0].max() + 1) < 2:
                raise InputError(f"Cross-validation requires at least 2 groups; got {group_count}.")
            return assign_groups(np.bincount(levels[0]), n_folds, scheme.seed)[levels[0]]
        folds = assign_folds(
            self.indices,
            n=len(scheme.labels),
            n_folds=n_folds,
            seed=scheme.seed,
            contiguous=scheme.is_time_series,
        )
        if np.bincount(folds).max() > MAX_FOLD_FRACTION * row_count:
            # The rows are few, or come from one period of a time series.
            return np.arange(row_count) * n_folds // row_count
        return folds

    def draw_bootstrap_counts(self, rng: np.random.Generator) -> np.ndarray:
        """Return how often each row is drawn: with its group, in a block of a series, or alone."""
        row_count = len(self.indices)
        unit_count = MAX_BOOTSTRAP_BLOCKS if self.scheme.is_time_series else row_count
        levels = (
            codes for codes in self._list_group_levels() if codes.max() >= MIN_BOOTSTRAP_GROUPS - 1
        )
        units = next(levels, np.arange(row_count) * unit_count // row_count)
        return draw_bootstrap_counts(np.bincount(units), rng)[units]

    def _list_group_levels(self) -> list[np.ndarray]:
        """Return the rows' consecutive group codes at each level of nesting, outermost first."""
        if self.groups is None:
            return []
        hierarchy = self.scheme.group_hierarchy
        ancestors = () if hierarchy is None else hierarchy[self.groups].T
        return [np.unique(codes, return_inverse=True)[1] for codes in (*ancestors, self.groups)]

    def prepare_test(
        self, views: Sequence[np.ndarray], *, per_feature: bool
    ) -> list[ExchangeableSample]:
        return self.scheme.prepare_test(
            views, self.indices, self.regressors, self.groups, per_feature=per_feature
        )

    def add_rank_test(
        self, test: SharedComponentTest, views: Sequence[np.ndarray]
    ) -> SharedComponentTest:
        """Combine the first step of `test` with that of the features' normal scores (Bonferroni).

        A few rows dominate the correlations of heavy-tailed views, which leaves `test` little
        power. The later steps stay linear, because ranks change the rank of a cross-covariance.
        """
        linear_p_value = p_value = 2 * test.p_values[0]
        if linear_p_value > SIGNIFICANCE_LEVEL:
            rng = make_generator(self.scheme.seed, "normal_scores")
            components = [_compute_normal_score_components(view, rng) for view in views]
            samples = self.prepare_test(components, per_feature=False)
            rank_test = count_shared_components(samples, 1, self.scheme.seed)
            p_value = np.nanmin([linear_p_value, 2 * rank_test.p_values[0], 1])
        return test._replace(
            p_values=np.maximum.accumulate([p_value, *test.p_values[1:]]),
            is_rank_based=bool(p_value <= SIGNIFICANCE_LEVEL < test.p_values[0]),
        )

    def count_shared_functions(
        self, views: Sequence[np.ndarray], max_count: int
    ) -> SharedComponentTest:
        """Count the linear or nonlinear functions that a view shares with the other views.

        If the views are independent within each of k clusters, the cross-covariance of any
        functions of them has rank at most k - 1. So the count bounds the clusters that are evident.
        Rows in which serial correlation was detected may be merely sorted by class, and a shift
        realigns the classes. For them only the first step is tested, and decides all steps.
        """
        rng, pairs = make_generator(self.scheme.seed, "kernel_centers"), []
        for sample in self.prepare_test(views, per_feature=False):
            for pair in _iter_view_pairs(sample):
                features = [_compute_kernel_features(view, pair.strata, rng) for view in pair.views]
                pairs += [pair, replace(pair, views=features)]
        count = partial(
            count_shared_components, pairs, seed=self.scheme.seed, counts_common_scale=True
        )
        if SERIAL_NOTE not in self.scheme.notes or self.scheme.has_covariates:
            return count(max_count)
        test = count(1)
        return test._replace(p_values=test.p_values.repeat(max_count))


def format_cluster_limit_note(cluster_count: int) -> str:
    return (
        f"n_clusters is limited to {cluster_count}: further clusters show no significant "
        "dependence beyond the trend, calendar, autocorrelation, groups and covariates."
    )


def _iter_view_pairs(sample: ExchangeableSample) -> Iterator[ExchangeableSample]:
    """Pair each view with the concatenation of the others."""
    views = sample.views
    for index in range(len(views) if len(views) > 2 else 1):
        others = np.hstack([*views[:index], *views[index + 1 :]])
        if views[index].any() and others.any():
            yield replace(sample, views=[views[index], others])


def _compute_normal_score_components(view: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the leading principal components of the features' normal scores."""
    scores = ndtri(pd.DataFrame(view).rank().to_numpy() / (len(view) + 1))
    return scores @ compute_principal_axes(scores, MAX_PERMUTED_AXES, rng).directions


def _compute_kernel_features(
    view: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return centered Gaussian kernels of the leading principal components, at random rows."""
    points = compute_principal_scores(view)[:, :MAX_KERNEL_AXES]
    centers = rng.choice(points, min(MAX_KERNEL_CENTERS, len(points)), replace=False)
    kernel = Kernel("gaussian", compute_median_distance(centers) or 1.0)
    return center_strata(kernel(points, centers), strata)
