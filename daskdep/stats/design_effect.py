"""The design effect: the factor by which dependent samples multiply the variance of a correlation.

The effective sample size is the sample size divided by it. For two variables whose own samples have
the correlations a and b, it exceeds 1 by

- 2ab / (1 - ab) in a time series, for lag-one autocorrelations (Bartlett 1935);
- (m - 1)ab in groups of mean size m, for intraclass correlations (Moulton 1986).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.folds import GROUPS
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.memberships import sum_by_label

MAX_COMPONENTS = 10
MAX_AUTOCORRELATION_PRODUCT = 0.999
MAX_GROUP_BUCKETS = 1024
"""Groups are independent, so summing several of them preserves the total variance of the sums."""

type ViewProjection = Callable[[RowBlock], list[np.ndarray]]
"""Returns the centered principal components of a block of each of two views, the largest first."""


class LagOneSums(NamedTuple):
    """A mergeable summary of consecutive samples, with one value per series in each field."""

    squares: np.ndarray
    lagged_products: np.ndarray
    """The sum of the products of each sample with the next."""
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def from_series(cls, series: np.ndarray) -> LagOneSums:
        """Summarize centered `series`, samples by series."""
        lagged_products = (series[1:] * series[:-1]).sum(axis=0)
        first, last = series[:1].sum(axis=0), series[-1:].sum(axis=0)
        return cls((series**2).sum(axis=0), lagged_products, first, last)

    def merge(self, later: LagOneSums) -> LagOneSums:
        """Append the samples that immediately follow these."""
        lagged_products = self.lagged_products + later.lagged_products + self.last * later.first
        return LagOneSums(self.squares + later.squares, lagged_products, self.first, later.last)


def estimate_design_effect(
    scheme: ResamplingScheme, data: BlockDataset, project: ViewProjection
) -> float:
    """Return the design effect, at least 1. Time and each level of the groups take one pass.

    The effects of the pairs of leading components are averaged with themselves as weights, because
    the pairs with the largest effects have the largest spurious correlations.
    """
    effects = np.ones((MAX_COMPONENTS, MAX_COMPONENTS))
    if scheme.is_time_series:
        effects = effects + _estimate_serial_excess(data, project)
    if scheme.has_groups:
        classes = data.views[GROUPS].classes
        assert classes is not None
        ancestors = () if scheme.group_hierarchy is None else scheme.group_hierarchy.T
        for codes in np.arange(len(classes)), *ancestors:
            effects = effects + _estimate_group_excess(data, project, codes)
    effects = effects[np.isfinite(effects)]
    return float(max((effects**2).sum() / effects.sum(), 1)) if effects.size else 1.0


def _estimate_serial_excess(data: BlockDataset, project: ViewProjection) -> np.ndarray:
    summarize = partial(_summarize_series, project)
    sums = data.reduce(summarize, LagOneSums.merge, name="autocorrelation")
    autocorrelations = _divide_by_squares(sums.lagged_products, sums.squares)
    products = np.minimum(np.outer(*np.split(autocorrelations, 2)), MAX_AUTOCORRELATION_PRODUCT)
    return 2 * products / (1 - products)


def _estimate_group_excess(
    data: BlockDataset, project: ViewProjection, level_codes: np.ndarray
) -> np.ndarray | float:
    """`level_codes` maps each innermost group to its group at the level to estimate."""
    summarize = partial(_summarize_groups, project, level_codes)
    sizes, bucket_sums, squares = data.reduce(summarize, name="intraclass_correlation")
    mean_size = sizes @ sizes / sizes.sum()  # Of a random sample's group.
    if not 1 < mean_size < sizes.sum():
        return 0.0
    # Centering removes the fraction mean_size / n of the variance of the group sums.
    ratios = _divide_by_squares((bucket_sums**2).sum(axis=0), squares)
    ratios /= 1 - mean_size / sizes.sum()
    intraclass_correlations = np.clip((ratios - 1) / (mean_size - 1), 0, 1)
    return (mean_size - 1) * np.outer(*np.split(intraclass_correlations, 2))


def _divide_by_squares(sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return NaN for the components that a view lacks."""
    return sums / np.where(squares > 0, squares, np.nan)


def _summarize_series(project: ViewProjection, rows: RowBlock) -> LagOneSums:
    return LagOneSums.from_series(_compute_components(project, rows))


def _summarize_groups(
    project: ViewProjection, level_codes: np.ndarray, rows: RowBlock
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the group sizes, and the components' sums by bucket and sums of squares."""
    components, codes = _compute_components(project, rows), level_codes[rows[GROUPS]]
    return (
        np.bincount(codes, minlength=level_codes.max() + 1),
        sum_by_label(components, codes % MAX_GROUP_BUCKETS, MAX_GROUP_BUCKETS),
        (components**2).sum(axis=0),
    )


def _compute_components(project: ViewProjection, rows: RowBlock) -> np.ndarray:
    """Return `MAX_COMPONENTS` columns per view; 0 beyond its rank and where it is missing."""
    components = np.zeros((2, len(rows), MAX_COMPONENTS))
    for padded, view in zip(components, project(rows), strict=True):
        padded[:, : view.shape[1]] = view[:, :MAX_COMPONENTS]
    return np.nan_to_num(np.hstack(list(components)))
