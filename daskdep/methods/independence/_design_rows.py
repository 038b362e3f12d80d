"""Tests of single features under a `ResamplingScheme`, with closed-form tails.

The features are prepared in column blocks, each independently of the others. A test uses the
residuals of each level with their degrees of freedom, and scales its null variance by the factor
from `NullVariance`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskdep.stats.autocorrelation import compute_scaled_autocorrelations
from daskdep.stats.covariate_basis import expand_covariates
from daskdep.stats.exchangeable import ExchangeableSample, Level
from daskdep.stats.folds import COVARIATES, GROUPS, get_covariates
from daskdep.stats.resampling import ResamplingScheme, combine_p_values
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.seeding import draw_subsample, make_generator

MAX_SEGMENT_ROWS = 50_000
MIN_P_VALUE = 1e-300

type LevelKey = tuple[Level, int]
"""A level's name and depth."""


@dataclass(frozen=True)
class DesignRows:
    """The samples of one test: either of the rows themselves, or of their group means."""

    scheme: ResamplingScheme
    indices: np.ndarray
    covariates: np.ndarray
    regressors: np.ndarray
    groups: np.ndarray | None
    is_between_groups: bool

    @classmethod
    def from_side_inputs(
        cls,
        scheme: ResamplingScheme,
        indices: np.ndarray,
        covariates: np.ndarray,
        groups: np.ndarray | None,
        *,
        is_between_groups: bool,
    ) -> DesignRows:
        """Expand the covariates as far as the tested level's degrees of freedom allow."""
        group_count = 0 if groups is None else len(np.unique(groups))
        sample_count = group_count if is_between_groups else len(indices) - group_count
        rng = make_generator(scheme.seed, "covariate_basis")
        regressors = expand_covariates(covariates, rng, sample_count=sample_count)
        return cls(scheme, indices, covariates, regressors, groups, is_between_groups)

    def take(self, mask: np.ndarray) -> DesignRows:
        if mask.all():
            return self
        groups = None if self.groups is None else self.groups[mask]
        return self.from_side_inputs(
            self.scheme,
            self.indices[mask],
            self.covariates[mask],
            groups,
            is_between_groups=self.is_between_groups,
        )

    def prepare_columns(self, values: np.ndarray) -> dict[LevelKey, ExchangeableSample]:
        """Return the levels at which a column varies. Their one view is the columns' residuals."""
        # `prepare_test` keeps the levels at which two views vary, and this one varies at all.
        views = [values, self._draw_probe()]
        samples = self.scheme.prepare_test(views, self.indices, self.regressors, self.groups)
        return {
            (sample.level, sample.depth): replace(
                sample, views=[sample.remove_nuisance(sample.views[0])]
            )
            for sample in samples
            if (sample.level == "between_groups") == self.is_between_groups
        }

    def describe_levels(self) -> dict[LevelKey, ExchangeableSample]:
        """Return the levels of a column that is complete and varies at all of them."""
        return self.prepare_columns(self._draw_probe())

    def _draw_probe(self) -> np.ndarray:
        return make_generator(self.scheme.seed, "probe").standard_normal((len(self.indices), 1))


class NullVariance(NamedTuple):
    """Vectors for each feature, whose inner products give the null variance of Σ xy.

    That variance is Σ σx²(i) σy²(i) over the rows i. Each σ² is estimated by regressing the squared
    residuals on the strata and the nuisance basis. With strata alone, this is the exact variance
    over all permutations within the strata.
    """

    variances: np.ndarray
    """Features by rows, with a mean square of about 1 / rows. It is 0 for a missing value."""
    autocorrelations: np.ndarray

    @classmethod
    def from_residuals(cls, sample: ExchangeableSample, components: np.ndarray) -> NullVariance:
        """`components` is features by components by rows. A feature's components are pooled."""
        return cls.from_variances(
            _fit_row_variances(sample, components), components, sample.is_serial
        )

    @classmethod
    def from_variances(
        cls, variances: np.ndarray, components: np.ndarray, is_serial: bool
    ) -> NullVariance:
        if not is_serial:
            return cls(variances, variances[:, :0])
        return cls(variances, compute_scaled_autocorrelations(components.swapaxes(0, 1)))

    def compute_inflation(self, other: NullVariance, scale: float | np.ndarray = 1) -> np.ndarray:
        """Return each pair's null variance, relative to that of identically distributed errors.

        `scale` normalizes the products of variances for pairs that have only some rows in common.
        """
        bartlett_factors = 1 + np.maximum(self.autocorrelations @ other.autocorrelations.T, 0)
        return np.maximum(self.variances @ other.variances.T * scale, 1) * bartlett_factors


def _fit_row_variances(sample: ExchangeableSample, components: np.ndarray) -> np.ndarray:
    """Return the `variances` of `NullVariance`."""
    squares = np.einsum("fci,fci->if", components, components)
    totals = squares.sum(axis=0)
    squares /= np.sqrt(sample.residual_variances)[:, None]
    squares *= np.sqrt(sample.residual_dof) / np.where(totals > 0, totals, 1)
    return (squares - sample.remove_nuisance(squares)).T


def select_columns(data: BlockDataset, columns: Mapping[str, slice]) -> BlockDataset:
    """Return the named views, each with a range of its features in use."""
    views, preprocessors = {}, {}
    for name, selection in columns.items():
        view = replace(data.views[name], used_indices=data.views[name].used_indices[selection])
        imputes = data.preprocessors[name].fill_values is not None
        views[name] = view
        preprocessors[name] = view.make_preprocessor(view.used_indices, imputes=imputes)
    return replace(data, views=views, preprocessors=preprocessors)


def split_columns(columns: slice, size: int) -> list[slice]:
    starts = range(columns.start, columns.stop, size)
    return [slice(start, min(start + size, columns.stop)) for start in starts]


def requires_design_test(scheme: ResamplingScheme) -> bool:
    return scheme.has_covariates or not scheme.has_independent_rows


def compute_design_p_values(
    data: BlockDataset,
    scheme: ResamplingScheme,
    test_rows: Callable[[DesignRows], np.ndarray],
    max_rows: int = MAX_SEGMENT_ROWS,
    indices: np.ndarray | None = None,
    *,
    is_signed: bool = False,
) -> np.ndarray:
    """Combine the p-values of `test_rows` for the samples at `indices`, by default all.

    Consecutive segments of at most `max_rows` rows are tested separately. If `is_signed`, the
    p-values of `test_rows` have the sign of the association. A group can span segments, so the
    group means come from one subsample of that size.
    """
    indices = np.arange(data.n_samples) if indices is None else indices
    segments = np.array_split(indices, -(-len(indices) // max_rows))
    by_segment = (
        test_rows(_load_design_rows(data, scheme, segment, is_between_groups=False))
        for segment in segments
    )
    combine = _combine_signed_p_values if is_signed else _combine_independent_p_values
    p_values = combine(by_segment) if len(segments) > 1 else np.abs(next(by_segment))
    if not scheme.has_groups:
        return p_values
    subsample = indices[draw_subsample(len(indices), max_rows, scheme.seed)]
    between = test_rows(_load_design_rows(data, scheme, subsample, is_between_groups=True))
    return combine_p_values([p_values, np.abs(between)])


def _load_design_rows(
    data: BlockDataset, scheme: ResamplingScheme, indices: np.ndarray, *, is_between_groups: bool
) -> DesignRows:
    names = [name for name in (COVARIATES, GROUPS) if name in data.views]
    rows = data.select_views(*names).load_rows(indices) if names else RowBlock(indices, {})
    covariates, groups = get_covariates(rows), rows.values.get(GROUPS)
    return DesignRows.from_side_inputs(
        scheme, indices, covariates, groups, is_between_groups=is_between_groups
    )


def _combine_signed_p_values(p_values: Iterable[np.ndarray]) -> np.ndarray:
    """Apply Stouffer's method, which for correlations has the power of one test of all rows."""
    from scipy.special import ndtr, ndtri

    totals, counts = np.zeros(()), np.zeros((), int)
    for values in p_values:
        z_scores = np.copysign(ndtri(np.maximum(np.abs(values), MIN_P_VALUE) / 2), values)
        totals, counts = totals + np.nan_to_num(z_scores), counts + np.isfinite(values)
    return np.where(counts, 2 * ndtr(-np.abs(totals) / np.sqrt(np.maximum(counts, 1))), np.nan)


def _combine_independent_p_values(p_values: Iterable[np.ndarray]) -> np.ndarray:
    """Apply Fisher's method. NaN means not tested."""
    from scipy.special import gammaincc

    totals, counts = np.zeros(()), np.zeros((), int)
    for values in p_values:
        totals = totals - np.nan_to_num(np.log(np.maximum(values, MIN_P_VALUE)))
        counts = counts + np.isfinite(values)
    return np.where(counts, gammaincc(counts, totals), np.nan)


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Adjust the p-values that are not NaN by the Benjamini-Hochberg procedure."""
    from scipy.stats import false_discovery_control

    q_values, is_tested = p_values.copy(), np.isfinite(p_values)
    if is_tested.any():
        q_values[is_tested] = false_discovery_control(p_values[is_tested])
    return q_values


def list_test_notes(scheme: ResamplingScheme, p_values: np.ndarray) -> list[str]:
    """Return the scheme's notes, and one for the p-values that were not computed."""
    if not (untested_count := int(np.isnan(p_values).sum())):
        return list(scheme.notes)
    note = (
        f"{untested_count:,} of {p_values.size:,} p-values are NaN: too few observed samples or "
        "groups, or no variance, remain after conditioning on any time, groups and covariates."
    )
    return [*scheme.notes, note]
