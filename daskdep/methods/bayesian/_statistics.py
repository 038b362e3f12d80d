"""Reduces the data to cross-product matrices in the principal axes of each view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from daskdep.contract import MemoryEstimate
from daskdep.errors import InputError
from daskdep.stats.design_inputs import select_main_views
from daskdep.stats.linear import RANK_TOLERANCE, compute_signs, compute_whitening
from daskdep.stats.permutation_threshold import choose_subsample_size
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.aligned import MIN_SAMPLES
from daskdep.views.precision import sum_rounding_variances
from daskdep_workers.kernels.bayesian.latent_products import (
    BOTH_VIEWS,
    PatternStatistics,
    SufficientStatistics,
)
from daskdep_workers.kernels.gaussian_mixture import add_intercept, compute_cluster_products

VIEW_NAMES = "x", "y"
OBSERVATION_PATTERNS = BOTH_VIEWS, (0,), (1,)
"""The sets of views that can be observed in a sample."""
MIN_SAMPLES_PER_FEATURE = 10
"""From this ratio on, the sample covariance is used without regularization or a warning."""

type PatternProducts = dict[tuple[int, ...], np.ndarray]
"""The cross products of [1, x, y] for each observation pattern. A missing view counts as zeros."""


class PrincipalAxes(NamedTuple):
    """A view's coordinates are `rows @ basis`, and its rows are `coordinates @ dual_basis.T`."""

    basis: np.ndarray
    dual_basis: np.ndarray
    variances: np.ndarray
    """The variance of the view along each axis, in descending order."""
    n_features: int
    """The dimension of new samples: the rank, unless there were too few samples to determine it."""

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def mean_variance(self) -> float:
        return float(self.variances.sum() / self.n_features)


@dataclass(frozen=True)
class JointStatistics:
    """The principal axes of both views, and their cross products in those coordinates.

    The coordinates are whitened until `rescale_axes` is applied.
    """

    data_with_design_inputs: BlockDataset
    axes: list[PrincipalAxes]
    products: PatternProducts
    """Only for the patterns that occur."""

    @cached_property
    def data(self) -> BlockDataset:
        return select_main_views(self.data_with_design_inputs)

    @cached_property
    def scheme(self) -> ResamplingScheme:
        return ResamplingScheme.from_dataset(self.data_with_design_inputs)

    @property
    def is_test_conditional(self) -> bool:
        """Whether a test conditions on time, groups or covariates, which the fit does not."""
        return self.scheme.has_covariates or not self.scheme.has_independent_rows

    @property
    def paired_products(self) -> np.ndarray:
        return self.products[BOTH_VIEWS]

    @property
    def n_paired(self) -> int:
        return round(self.paired_products[0, 0])

    @property
    def paired_covariance(self) -> np.ndarray:
        """The second moments of [x, y] in the paired samples, about the mean of all samples."""
        return self.paired_products[1:, 1:] / self.n_paired

    @property
    def ranks(self) -> tuple[int, int]:
        return self.axes[0].rank, self.axes[1].rank

    @property
    def bases(self) -> list[np.ndarray]:
        return [axes.basis for axes in self.axes]

    @property
    def has_full_covariance(self) -> bool:
        """Whether the paired samples can span both views, so that no correlation is trivially 1."""
        return self.n_paired > sum(self.ranks) + 1

    @property
    def has_few_samples(self) -> bool:
        return self.n_paired < MIN_SAMPLES_PER_FEATURE * sum(self.ranks)

    def make_sufficient_statistics(self) -> SufficientStatistics:
        patterns = (
            PatternStatistics.from_products(products, views)
            for views, products in self.products.items()
        )
        return SufficientStatistics(tuple(patterns), self.ranks)

    def downweight_samples(self, fraction: float, max_unpaired: float) -> JointStatistics:
        """Scale the products to `fraction` of the samples.

        A pattern with one view is first capped at `max_unpaired` samples. No pattern is reduced
        below the number of samples that a full-rank covariance requires.
        """
        scaled = {}
        for views, products in self.products.items():
            count = round(products[0, 0])
            requested = fraction * (count if views == BOTH_VIEWS else min(count, max_unpaired))
            effective_count = min(max(round(requested), len(products) + 2), count)
            scaled[views] = products * (effective_count / count)
        return replace(self, products=scaled)

    def rescale_axes(self, variances: Sequence[np.ndarray]) -> JointStatistics:
        """Scale the whitened coordinates to `variances`.

        With the variances of the axes themselves, the coordinates are a rotation of the features.
        """
        scales = [np.sqrt(view_variances) for view_variances in variances]
        scaled_axes = [
            PrincipalAxes(axes.basis * scale, axes.dual_basis / scale, variance, axes.n_features)
            for axes, scale, variance in zip(self.axes, scales, variances, strict=True)
        ]
        joint_scale = np.concatenate([[1], *scales])
        multipliers = np.outer(joint_scale, joint_scale)
        scaled = {views: products * multipliers for views, products in self.products.items()}
        return replace(self, axes=scaled_axes, products=scaled)


def count_features(inputs: AlignedViews) -> int:
    return sum(inputs.feature_counts[name] for name in VIEW_NAMES)


def compute_rank_bound(inputs: AlignedViews) -> int:
    """Return an upper bound on the sum of the ranks of the views."""
    return sum(min(inputs.feature_counts[name], inputs.n_samples) for name in VIEW_NAMES)


def _is_wide(inputs: AlignedViews) -> bool:
    """Return whether the samples take less memory than their cross products."""
    return inputs.n_samples < count_features(inputs)


def estimate_statistics_memory(inputs: AlignedViews) -> MemoryEstimate:
    """Estimate the memory for `compute_statistics` and for the outputs of a Gaussian model."""
    feature_count = count_features(inputs)
    if _is_wide(inputs):
        value_count = 9 * inputs.n_samples * feature_count + 10 * compute_rank_bound(inputs) ** 2
        return MemoryEstimate(driver=8 * value_count)
    pattern_count = len(OBSERVATION_PATTERNS) if inputs.options.join == "outer" else 1
    matrix_bytes = 8 * feature_count**2
    subsample_bytes = 8 * feature_count * choose_subsample_size(inputs.n_samples, feature_count)
    return MemoryEstimate(
        driver=(10 + 3 * pattern_count) * matrix_bytes + 6 * subsample_bytes,
        task=4 * pattern_count * matrix_bytes,
    )


def compute_statistics(inputs: AlignedViews, subsample_size: int = 0) -> JointStatistics:
    """Read the data in one pass, or in two for tall data with join="outer" or a study design.

    By default the subsample has the size for a test of the shared components.
    """
    subsample_size = subsample_size or choose_subsample_size(
        inputs.n_samples, count_features(inputs)
    )
    is_outer_join = inputs.options.join == "outer"
    inputs = inputs if is_outer_join else _require_both_views(inputs)
    if _is_wide(inputs):
        data = inputs.scan(subsample=inputs.n_samples)
        return _summarize_rows(data, data.subsample or data.load_rows())
    if is_outer_join or len(inputs.views) > len(VIEW_NAMES):
        data = inputs.scan(subsample_size)
        products = data.reduce(partial(compute_pattern_products, None), name="moments")
        return _whiten_products(data, products)
    data, (moments,) = inputs.scan_moments(subsample=subsample_size)
    paired_products = scipy.linalg.block_diag(moments.n_samples, moments.scatter)
    return _whiten_products(data, {BOTH_VIEWS: paired_products})


def _require_both_views(inputs: AlignedViews) -> AlignedViews:
    views = {
        name: replace(view, spec=replace(view.spec, allows_missing_samples=False))
        for name, view in inputs.views.items()
    }
    return replace(inputs, views=views)


def project_views(bases: Sequence[np.ndarray], rows: RowBlock) -> list[np.ndarray]:
    return [rows[name] @ basis for name, basis in zip(VIEW_NAMES, bases, strict=True)]


def compute_pattern_products(bases: list[np.ndarray] | None, rows: RowBlock) -> PatternProducts:
    """Return the cross products of a block, after projection on `bases` if they are given."""
    views = [rows[name] for name in VIEW_NAMES] if bases is None else project_views(bases, rows)
    is_observed = np.column_stack([~np.isnan(view[:, 0]) for view in views])
    augmented = add_intercept(*map(np.nan_to_num, views))
    # The index in OBSERVATION_PATTERNS of a sample with no view, x only, y only, or both.
    pattern_indices = np.array([-1, 1, 2, 0])[is_observed @ [1, 2]]
    products = compute_cluster_products(augmented, pattern_indices, len(OBSERVATION_PATTERNS))
    return dict(zip(OBSERVATION_PATTERNS, products, strict=True))


def _whiten_products(data: BlockDataset, products: PatternProducts) -> JointStatistics:
    view_axes = []
    for view, name in enumerate(VIEW_NAMES):
        total = np.sum([matrix for views, matrix in products.items() if view in views], axis=0)
        columns = select_main_views(data).view_slices[name]
        scatter, rounding = total[1:, 1:][columns, columns], data.views[name].rounding_variances
        view_axes.append(_decompose_scatter(scatter, round(total[0, 0]), rounding))
    basis = scipy.linalg.block_diag(1, *(axes.basis for axes in view_axes))
    whitened = {views: basis.T @ matrix @ basis for views, matrix in products.items()}
    return _make_statistics(data, view_axes, whitened)


def _summarize_rows(data: BlockDataset, rows: RowBlock) -> JointStatistics:
    view_axes = [
        _decompose_rows(
            rows[name][~np.isnan(rows[name][:, 0])], data.views[name].rounding_variances
        )
        for name in VIEW_NAMES
    ]
    products = compute_pattern_products([axes.basis for axes in view_axes], rows)
    return _make_statistics(data, view_axes, products)


def _make_statistics(
    data: BlockDataset, axes: list[PrincipalAxes], products: PatternProducts
) -> JointStatistics:
    if (n_paired := round(products[BOTH_VIEWS][0, 0])) < MIN_SAMPLES:
        raise InputError(
            f"At least {MIN_SAMPLES} samples with both x and y are required; got {n_paired}."
        )
    nonempty = {views: matrix for views, matrix in products.items() if matrix[0, 0]}
    return JointStatistics(data, axes, nonempty)


def _decompose_scatter(
    scatter: np.ndarray, n_samples: int, rounding_variances: np.ndarray | None
) -> PrincipalAxes:
    covariance = scatter / n_samples
    basis, squared_norms = compute_whitening(
        covariance, n_samples, for_ridge=True, rounding_variances=rounding_variances
    )
    order = np.argsort(squared_norms, kind="stable")
    basis = basis[:, order] * compute_signs(basis[:, order])
    n_features = len(order) if len(scatter) < n_samples else len(scatter)
    return PrincipalAxes(basis, covariance @ basis, 1 / squared_norms[order], n_features)


def _decompose_rows(rows: np.ndarray, rounding_variances: np.ndarray | None) -> PrincipalAxes:
    n_samples, n_features = rows.shape
    if n_features < n_samples:
        return _decompose_scatter(rows.T @ rows, n_samples, rounding_variances)
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T / n_samples)
    is_nonzero = eigenvalues > RANK_TOLERANCE * n_features * eigenvalues[-1]
    is_nonzero &= n_samples * eigenvalues > sum_rounding_variances(rounding_variances)
    rank = min(int(is_nonzero.sum()), n_samples - 1)
    variances = eigenvalues[::-1][:rank]
    dual_basis = rows.T @ eigenvectors[:, ::-1][:, :rank] / np.sqrt(n_samples)
    dual_basis *= compute_signs(dual_basis)
    return PrincipalAxes(dual_basis / variances, dual_basis, variances, n_features)
